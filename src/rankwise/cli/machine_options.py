"""torchrun's flags for several machines."""

from collections.abc import Callable
from typing import Any

import click

from rankwise.support.errors import UsageError

Command = Callable[..., int]


def _refuse_restarts(_context: click.Context, _parameter: click.Parameter, restarts: int) -> None:
    if restarts:
        raise UsageError("--max-restarts must be 0: Rankwise reports a failure and does not restart")


_OPTIONS: dict[str, dict[str, Any]] = {
    "nnodes": {"default": "1", "metavar": "N", "help": "The number of machines, or MIN:MAX."},
    "rdzv-endpoint": {"metavar": "HOST:PORT", "help": "Where the machines meet."},
    "rdzv-backend": {"help": "c10d, or static, which is the default with --node-rank."},
    "rdzv-id": {"default": "none", "help": "The same on every machine of one run."},
    "rdzv-conf": {"default": "", "metavar": "KEY=VALUE,...", "help": "Options of the rendezvous."},
    "node-rank": {"type": int, "help": "This machine's number, for a static rendezvous."},
    "master-addr": {"help": "With --master-port, the endpoint of a static rendezvous."},
    "master-port": {"type": int, "default": 29500},
    "local-addr": {"help": "This machine's address, as the others reach it."},
    "max-restarts": {
        "type": int,
        "default": 0,
        "callback": _refuse_restarts,
        "expose_value": False,
        "hidden": True,
    },
    "standalone": {"is_flag": True, "expose_value": False, "hidden": True},
}


def machine_options(command: Command) -> Command:
    for name, settings in reversed(_OPTIONS.items()):
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        command = click.option(*spellings, **settings)(command)
    return command
