"""The `rankwise` command: parse options, call down, print."""

import importlib
import os
import pkgutil
import signal
import sys
from typing import NoReturn

import click

from rankwise.cli import commands
from rankwise.support.errors import UsageError
from rankwise.support.text import as_plain_text


class _LazyGroup(click.Group):
    """Imports only the command that is asked for, so that `lint` does not wait for torch."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{commands.__name__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rankwise")
def rankwise() -> None:
    """Run distributed PyTorch code on any accelerator or on none, and be told why it failed."""


def main(arguments: list[str] | None = None) -> NoReturn:
    """Each command returns its exit status."""
    try:
        sys.exit(rankwise.main(arguments, prog_name="rankwise", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _refuse(error.format_message())
    except UsageError as error:
        _refuse(str(error))
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)


def _refuse(message: str) -> NoReturn:
    click.echo(f"rankwise: {' '.join(as_plain_text(message).split())}", err=True)
    sys.exit(2)
