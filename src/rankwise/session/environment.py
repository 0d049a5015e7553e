"""The variables that torchrun gives its workers, and the description of a run's surroundings."""

import importlib.metadata
import os
import platform
from collections.abc import Sequence
from datetime import datetime, timezone

from rankwise.records.run import Environment
from rankwise.session.job import Placement


def rank_environment(rank: int, size: int, placement: Placement, interface: str | None) -> dict[str, str]:
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface if placement.machines == 1 else None,
        "OMP_NUM_THREADS": "1" if placement.local_size > 1 else None,
    }
    return {
        **{name: value for name, value in defaults.items() if value and name not in os.environ},
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "LOCAL_RANK": str(rank - placement.first_rank),
        "LOCAL_WORLD_SIZE": str(placement.local_size),
        "GROUP_RANK": str(placement.machine),
        "GROUP_WORLD_SIZE": str(placement.machines),
        "MASTER_ADDR": placement.address,
        "MASTER_PORT": str(placement.port),
        "TORCHELASTIC_RESTART_COUNT": str(placement.attempt),
        "TORCHELASTIC_RUN_ID": placement.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def describe_environment(command: Sequence[str]) -> Environment:
    return Environment(
        rankwise=_version("rankwise"),
        python=platform.python_version(),
        torch=_version("torch"),
        platform=platform.platform(),
        command=tuple(command),
        directory=os.getcwd(),
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""
