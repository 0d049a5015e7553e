"""What torchrun's flags ask of `rankwise run`, beyond the job itself."""

import signal
from dataclasses import dataclass, field


@dataclass(frozen=True)
class LogOptions:
    folder: str | None = None
    redirects: str = "0"
    tee: str = "0"
    shown_ranks: frozenset[int] = frozenset()
    """Local ranks; empty for all."""
    specs: str | None = None
    """The name of an entry point that lays the files out in its own way."""
    stdout_filters: tuple[str, ...] = ()
    stderr_filters: tuple[str, ...] = ()


@dataclass(frozen=True)
class TorchrunOptions:
    address: str | None = None
    port: int = 0
    """These two are where a single machine's store must be. By default it has a free port on loopback."""
    run_id: str | None = None
    role: str = "default"
    max_restarts: int = 0
    has_virtual_local_rank: bool = False
    """Each rank sees only its own device, as device 0."""
    signals: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    """Those that are passed on to the ranks."""
    shutdown_seconds: int | None = None
    logs: LogOptions = field(default_factory=LogOptions)
