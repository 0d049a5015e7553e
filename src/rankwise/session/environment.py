"""The variables that torchrun gives its workers, and the description of a run's surroundings."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Sequence
from datetime import datetime, timezone

from rankwise.records.run import Environment

_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


def rank_environment(rank: int, size: int, address: str, port: int, run_id: str) -> dict[str, str]:
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
        **({"OMP_NUM_THREADS": "1"} if size > 1 else {}),
    }
    return {
        **{name: value for name, value in defaults.items() if name not in os.environ},
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": run_id,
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
