"""Runs the suites in `suites/`, which are written as their harness's users would write them."""

import shutil
from pathlib import Path

from tests.runner.suite import run_suite

SUITES = Path(__file__).with_name("suites")


def run_sample(folder, *arguments, files, settings="", **options):
    """`files` maps each name in the project to its source in `suites/`."""
    for name, source in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(SUITES / source, folder / name)
    (folder / "pyproject.toml").write_text(f"[tool.rankwise]\n{settings}\n")
    return run_suite(folder, None, *arguments, **options)


def blame(outcome):
    finding = outcome.findings[0]
    return finding.code, finding.ranks


def journal(run, name):
    """The lines that the suite's processes appended to a file."""
    return (run.folder / f"{name}.txt").read_text().splitlines()
