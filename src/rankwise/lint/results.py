"""What linting a file gives."""

import enum
from pathlib import Path
from typing import Literal

import msgspec

from rankwise.records.finding import Finding, Location


class Mode(enum.Enum):
    CHECK = enum.auto()
    FIX = enum.auto()
    DIFF = enum.auto()


class LintFinding(Finding, frozen=True, kw_only=True):
    fix: Literal["safe", "unsafe"] | None = None


class FileResult(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    findings: tuple[LintFinding, ...] = ()
    """After a fix, those that are left. With `--diff`, those of the file as it is."""
    fixed: int = 0
    diff: bytes = b""
    parsed: bool = False
    needs_new_module: bool = False
    """With `--diff`: the patch imports a module with the shared constant, which the project lacks."""


def failure(path: Path, code: str, message: str, line: int = 1, column: int = 1) -> LintFinding:
    return LintFinding(code=code, message=message, locations=(Location(str(path), line, column=column),))
