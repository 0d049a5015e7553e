"""Reads the oldest torch that a project says it supports, without running its setup.py."""

import re
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from rankwise.config.tables import MAX_TOML_BYTES
from rankwise.lint.syntax.source import SourceError, decode, read_bytes
from rankwise.support.errors import UsageError
from rankwise.support.files import read_text

_FILES = ("pyproject.toml", "setup.cfg", "setup.py", "requirements.txt")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_CLAUSE = r"(?:[<>=!~]=?|\^)[ \t]*\d[\w.*+]*"
# One form serves all four files: `torch>=2.4,<3` as pip writes it, and `torch = "^2.4"` as Poetry does.
_REQUIREMENT = re.compile(
    r"""(?<![\w./-])torch(?:\[[\w, -]*\])?[ \t]*(?:=[ \t]*(?:\{[ \t]*version[ \t]*=[ \t]*)?["']|\()?"""
    rf"[ \t]*({_CLAUSE}(?:[ \t]*,[ \t]*{_CLAUSE})*)",
    re.IGNORECASE,
)


def declared_torch(root: Path) -> tuple[int, int] | None:
    """The lowest bound in the first of the project's files that gives one."""
    for name in _FILES:
        if (root / name).is_file():
            text = _COMMENT.sub("", _text_of(root / name))
            if bounds := [bound for found in _REQUIREMENT.findall(text) for bound in _lower_bounds(found)]:
                return min(bounds)
    return None


def _text_of(path: Path) -> str:
    if path.suffix != ".py":
        return read_text(path, max_bytes=MAX_TOML_BYTES)
    try:
        return decode(read_bytes(path)).text  # Python source may declare its own encoding.
    except SourceError as error:
        raise UsageError(f"{path}: {error}") from error


def _lower_bounds(clauses: str) -> list[tuple[int, int]]:
    try:
        specifiers = SpecifierSet(clauses.replace("^", ">="))
        lower = [each for each in specifiers if each.operator in (">=", ">", "==", "~=")]
        versions = [Version(each.version.removesuffix(".*")) for each in lower]
    except (InvalidSpecifier, InvalidVersion):
        return []  # Not a requirement after all, such as a comparison in setup.py.
    return [(version.major, version.minor) for version in versions]
