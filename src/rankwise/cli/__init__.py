"""The `rankwise` command: parse options, call down, print."""

import errno
import importlib
import os
import pkgutil
import signal
import sys
from typing import NoReturn

import click

from rankwise.cli import commands
from rankwise.session.watched import boot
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

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args:
            _ask_for_a_command(ctx)
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if isinstance(command, click.Group) and not rest:
            _ask_for_a_command(click.Context(command, parent=ctx, info_name=name))
        return name, command, rest


def _ask_for_a_command(ctx: click.Context) -> NoReturn:
    """click 8.1 would call this a success, and later versions raise an error that 8.1 lacks."""
    click.echo(ctx.get_help(), err=True)
    ctx.exit(2)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rankwise")
def rankwise() -> None:
    """Run distributed PyTorch code on any accelerator or on none, and be told why it failed."""


def main(arguments: list[str] | None = None) -> NoReturn:
    """Each command returns its exit status."""
    boot.disarm()
    try:
        sys.exit(rankwise.main(arguments, prog_name="rankwise", standalone_mode=False))
    except click.ClickException as error:
        _refuse(error.format_message())
    except UsageError as error:
        _refuse(str(error))
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        click.echo(f"rankwise: cannot write {error.filename or 'the output'}: {error.strerror}", err=True)
        os._exit(2)  # Python would try once more to flush, and say so.


def _refuse(message: str) -> NoReturn:
    click.echo(f"rankwise: {' '.join(as_plain_text(message).split())}", err=True)
    sys.exit(2)
