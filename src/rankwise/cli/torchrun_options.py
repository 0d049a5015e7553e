"""torchrun's flags and `PET_*` variables.

torchrun's own parser could run only after torch's import, which would delay both a usage error and the
second interpreter. A test holds this table to that parser instead.
"""

import signal
from collections.abc import Callable
from typing import Any

import click

from rankwise.session.machines.rendezvous import Rendezvous
from rankwise.session.torchrun import LogOptions, TorchrunOptions
from rankwise.support.errors import UsageError

Command = Callable[..., int]

_MAX_PORT = 65535
_WITHOUT_VARIABLE = ("logs-specs", "numa-binding", "print-completion")
_SHORT = {"nproc-per-node": "-n", "module": "-m", "redirects": "-r", "tee": "-t"}
_FLAGS: dict[str, dict[str, Any]] = {
    "nproc-per-node": {
        "default": "2",
        "metavar": "N",
        "help": "The number of ranks, auto for one on each device, or cpu for one on each core. [default: 2]",
    },
    "module": {"is_flag": True, "help": "Run SCRIPT as a module, like python -m."},
    "no-python": {"is_flag": True, "help": "Run SCRIPT as a program of any kind."},
    "run-path": {"is_flag": True, "hidden": True},
    "nnodes": {"default": "1", "metavar": "N", "help": "The number of machines, or MIN:MAX."},
    "rdzv-endpoint": {"metavar": "HOST:PORT", "help": "Where the machines meet."},
    "rdzv-backend": {"help": "c10d, or static, which is the default with --node-rank."},
    "rdzv-id": {"help": "The same on every machine of one run."},
    "rdzv-conf": {"default": "", "metavar": "KEY=VALUE,...", "help": "Options of the rendezvous."},
    "standalone": {"is_flag": True, "help": "Use a free port of this machine, whatever else is given."},
    "node-rank": {"type": int, "help": "This machine's number, for a static rendezvous."},
    "master-addr": {"help": "With --master-port, the endpoint of a static rendezvous."},
    "master-port": {
        "type": click.IntRange(0, _MAX_PORT),
        "help": "By default a free one, or 29500 for several machines.",
    },
    "local-addr": {"help": "This machine's address, as the others reach it."},
    "max-restarts": {"type": click.IntRange(min=0), "default": 0, "help": "Start again after a rank fails."},
    "role": {"default": "default", "help": "The ranks' ROLE_NAME."},
    "log-dir": {"help": "Where the files of --redirects and --tee go."},
    "redirects": {"default": "0", "help": "Write output to files: 1 is stdout, 2 is stderr and 3 is both."},
    "tee": {"default": "0", "help": "Like --redirects, and show the output too."},
    "local-ranks-filter": {"default": "", "metavar": "N,...", "help": "Show only these ranks' output."},
    "duplicate-stdout-filters": {"default": "", "hidden": True},
    "duplicate-stderr-filters": {"default": "", "hidden": True},
    "logs-specs": {"hidden": True},
    "signals-to-handle": {"default": "SIGTERM,SIGINT,SIGHUP,SIGQUIT", "hidden": True},
    "shutdown-timeout": {"type": click.IntRange(min=0), "hidden": True},
    "virtual-local-rank": {"is_flag": True, "hidden": True},
    # A rank's end is noticed at once, and a script is started in one way only, under torchrun too.
    "monitor-interval": {"type": float, "expose_value": False, "hidden": True},
    "start-method": {
        "type": click.Choice(["spawn", "fork", "forkserver"]),
        "expose_value": False,
        "hidden": True,
    },
    "event-log-handler": {"default": "null", "hidden": True},
    "numa-binding": {"hidden": True},
    "print-completion": {"hidden": True},
    # Lines keep the label that findings use.
    "log-line-prefix-template": {"expose_value": False, "hidden": True},
}


def torchrun_options(command: Command) -> Command:
    for name, settings in reversed(_FLAGS.items()):
        word = name.replace("-", "_")
        spellings = dict.fromkeys(filter(None, [_SHORT.get(name), f"--{name}", f"--{word}"]))
        variable = None if name in _WITHOUT_VARIABLE else f"PET_{word.upper()}"
        command = click.option(*spellings, word, envvar=variable, **settings)(command)
    return command


def whole_flag(name: str) -> str:
    """torchrun takes any start of a flag that no other flag shares, such as `--nproc`."""
    start = name.replace("_", "-")
    if len(name) == 1 or start in _FLAGS:
        return name
    matches = [flag for flag in _FLAGS if flag.startswith(start)]
    if len(matches) > 1:
        raise UsageError(f"--{name} could be {' or '.join(f'--{flag}' for flag in matches)}")
    return matches[0] if matches else name


def read_flags(flags: dict[str, Any]) -> tuple[TorchrunOptions, Rendezvous | None]:
    """There is no rendezvous on a single machine."""
    _refuse_what_cannot_be_honoured(flags)
    rendezvous = _rendezvous(flags)
    address, port = (None, 0) if rendezvous or flags["standalone"] else _own_store(flags)
    logs = LogOptions(
        folder=flags["log_dir"],
        redirects=flags["redirects"],
        tee=flags["tee"],
        shown_ranks=_local_ranks(flags["local_ranks_filter"]),
        specs=flags["logs_specs"],
        stdout_filters=_filters(flags["duplicate_stdout_filters"]),
        stderr_filters=_filters(flags["duplicate_stderr_filters"]),
    )
    options = TorchrunOptions(
        address=address,
        port=port,
        run_id=None if flags["standalone"] else flags["rdzv_id"],
        role=flags["role"],
        max_restarts=flags["max_restarts"],
        has_virtual_local_rank=flags["virtual_local_rank"],
        signals=_signals(flags["signals_to_handle"]),
        shutdown_seconds=flags["shutdown_timeout"],
        logs=logs,
    )
    return options, rendezvous


def _refuse_what_cannot_be_honoured(flags: dict[str, Any]) -> None:
    advice = "use `rankwise exec -- torchrun ...`"
    if flags["numa_binding"] is not None:
        raise UsageError(f"--numa-binding is not supported; {advice}")
    if flags["event_log_handler"] != "null":
        raise UsageError(f"--event-log-handler is not supported, since no elastic agent runs; {advice}")
    if flags["print_completion"] is not None:
        raise UsageError("--print-completion is not supported, since it describes torchrun's own command")
    if flags["module"] and flags["no_python"]:
        raise UsageError("--no-python and --module cannot be used together")


def _rendezvous(flags: dict[str, Any]) -> Rendezvous | None:
    if flags["standalone"] and flags["nnodes"].strip().rpartition(":")[2] != "1":
        raise UsageError("--standalone is for one machine, so --nnodes must be 1")
    return Rendezvous.from_flags(
        nnodes=flags["nnodes"],
        rdzv_endpoint=flags["rdzv_endpoint"],
        rdzv_backend=flags["rdzv_backend"],
        rdzv_id=flags["rdzv_id"] or "none",
        rdzv_conf=flags["rdzv_conf"],
        node_rank=flags["node_rank"],
        master_addr=flags["master_addr"],
        master_port=flags["master_port"] or 29500,
        local_addr=flags["local_addr"],
    )


def _own_store(flags: dict[str, Any]) -> tuple[str | None, int]:
    """On one machine only a static rendezvous fixes the ranks' MASTER_ADDR and MASTER_PORT."""
    if (flags["rdzv_backend"] or "static").lower() != "static":
        return None, 0
    if not flags["rdzv_endpoint"]:
        return flags["master_addr"], flags["master_port"] or 0
    host, _, port = flags["rdzv_endpoint"].strip().rpartition(":")
    if not host or not port.isdecimal() or int(port) > _MAX_PORT:
        return None, 0
    return host.strip("[]"), int(port)


def _local_ranks(text: str) -> frozenset[int]:
    try:
        return frozenset(int(rank) for rank in text.split(",")) if text.strip() else frozenset()
    except ValueError:
        raise UsageError(f"--local-ranks-filter must be numbers with commas between, not {text!r}") from None


def _filters(text: str) -> tuple[str, ...]:
    """Two commas stand for one within a filter."""
    parts = text.replace(",,", "\0").split(",")
    return tuple(part.replace("\0", ",") for part in parts if part)


def _signals(text: str) -> tuple[int, ...]:
    names = [name.strip().upper() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise UsageError(f"--signals-to-handle names {name}, which is no signal that can be handled")
    return tuple(signal.Signals[name] for name in names)
