"""The options and the context that `triage`, `known` and `report` share."""

import importlib.metadata
from pathlib import Path

import click

from rankwise.config.settings import load_project
from rankwise.triage.ledger.file import Ledger, read_ledger

ledger_option = click.option(
    "--ledger",
    "--known-failures",
    "ledger_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The known failures, instead of the project's known-failures.toml.",
)
base_option = click.option(
    "--base",
    "base_files",
    multiple=True,
    metavar="FILE",
    help="Results from before the change; may be repeated.",
)
device_option = click.option(
    "--device",
    default="",
    callback=lambda _context, _parameter, name: name.strip().lower(),
    help="The device that the tests ran on, where the files do not say.",
)


def find_ledger(given: Path | None) -> Path:
    project = load_project(Path.cwd())
    return given or project.root / project.settings.known_failures


def open_ledger(given: Path | None) -> Ledger:
    return read_ledger(find_ledger(given), must_exist=given is not None)


def installed_torch() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return ""
