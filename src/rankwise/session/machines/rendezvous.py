"""How the machines find each other: through torchrun's rendezvous, or under torchrun itself."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rankwise.config.settings import MAX_WORLD_SIZE
from rankwise.launch.network import address_towards, can_listen, is_loopback
from rankwise.support.errors import UsageError

if TYPE_CHECKING:
    from rankwise._torch.comm.rendezvous import Meeting

MEETING_SECONDS = 600

_BACKENDS = ("c10d", "static")
_DEFAULT_PORT = 29400
_ENDPOINT = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?")


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    least: int
    most: int
    backend: str = "c10d"
    run_id: str = "none"
    local_address: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_flags(
        cls,
        *,
        nnodes: str,
        rdzv_endpoint: str | None,
        rdzv_backend: str | None,
        rdzv_id: str,
        rdzv_conf: str,
        node_rank: int | None,
        master_addr: str | None,
        master_port: int,
        local_addr: str | None,
    ) -> "Rendezvous | None":
        """None for a single machine."""
        least, most = _machine_range(nnodes)
        if most == 1:
            return None
        endpoint = rdzv_endpoint or (master_addr and f"{master_addr}:{master_port}")
        if not endpoint:
            raise UsageError("several machines need --rdzv-endpoint HOST:PORT, or --master-addr")
        backend = (rdzv_backend or ("c10d" if node_rank is None and rdzv_endpoint else "static")).lower()
        if backend not in _BACKENDS:
            raise UsageError(f"--rdzv-backend must be c10d or static, not {rdzv_backend!r}")
        options: dict[str, Any] = _options(rdzv_conf)
        if backend == "static":
            options["rank"] = node_rank or 0
            if not 0 <= options["rank"] < most:
                raise UsageError(f"--node-rank must be from 0 to {most - 1}")
        return cls(*_host_and_port(endpoint), least, most, backend, rdzv_id, local_addr, options)

    def address(self) -> str:
        return socket.gethostbyname(self.local_address) if self.local_address else address_towards(self.host)

    def meet(self) -> "Meeting":
        from rankwise._torch.comm.rendezvous import meet

        options = dict(self.options)
        address = self.address()
        # torch looks the endpoint up by this machine's name, which misses an address that has no name.
        if self.backend == "c10d" and not is_loopback(address):
            options.setdefault("is_host", can_listen(self.host, self.port))
        options.setdefault("read_timeout", MEETING_SECONDS)
        endpoint = f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
        return meet(self.backend, endpoint, self.run_id, self.least, self.most, address, options)


@dataclass(frozen=True)
class UnderTorchrun:
    """torchrun has held the rendezvous, and started one of us on each machine."""

    machine: int
    machines: int
    host: str
    port: int

    @classmethod
    def from_environment(cls) -> "UnderTorchrun | None":
        variables = os.environ
        if "TORCHELASTIC_RUN_ID" not in variables or variables.get("GROUP_WORLD_SIZE", "1") == "1":
            return None
        host, port = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        return cls(int(variables["GROUP_RANK"]), int(variables["GROUP_WORLD_SIZE"]), host, port)

    def address(self) -> str:
        return address_towards(self.host)

    def meet(self) -> "Meeting":
        import torch.distributed as dist

        from rankwise._torch.comm.rendezvous import Meeting

        if int(os.environ["WORLD_SIZE"]) != self.machines:
            raise UsageError("start pytest once on each machine: torchrun --nproc-per-node 1")
        timeout = timedelta(seconds=MEETING_SECONDS)
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return Meeting(dist.PrefixStore(f"attempt{attempt}", store), self.machine, self.machines)


def _machine_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text.strip())
    least, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= least <= most <= MAX_WORLD_SIZE:
        raise UsageError(f"--nnodes must be N or MIN:MAX, from 1 to {MAX_WORLD_SIZE}, not {text!r}")
    return least, most


def _host_and_port(endpoint: str) -> tuple[str, int]:
    match = _ENDPOINT.fullmatch(endpoint.strip())
    port = int(match["port"] or _DEFAULT_PORT) if match else 0
    if match is None or not 0 < port < 2**16:
        raise UsageError(f"the rendezvous endpoint must be HOST:PORT, not {endpoint!r}")
    return match["ipv6"] or match["host"], port


def _options(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise UsageError(f"--rdzv-conf must be KEY=VALUE,..., not {text!r}")
    return {key.strip(): value.strip() for key, _, value in pairs}
