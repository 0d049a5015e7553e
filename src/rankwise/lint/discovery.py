"""Finds the Python files below a path, as Git sees them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from rankwise.lint.options import Options
from rankwise.support.errors import UsageError
from rankwise.support.files import read_text

MAX_IGNORE_BYTES = 2**22
_TOOL_FOLDERS = frozenset(
    {".git", ".hg", ".svn", ".eggs", ".nox", ".tox", ".venv", ".ipynb_checkpoints"}
    | {"__pycache__", "node_modules", "site-packages"}
)

_Ignores = tuple[tuple[str, GitIgnoreSpec], ...]
"""Each folder that has ignore rules, outermost first, with its rules."""


def python_files(path: Path, options: Options) -> Iterator[Path]:
    """A path that is named is checked even if Git ignores it. A folder that cannot be listed is yielded."""
    if options.excludes(path):
        return
    if path.is_dir():
        real = path.resolve()
        inherited = _inherited(real)
        yield from _walk(path, real, () if _is_ignored(f"{real}/", inherited) else inherited, options)
    else:
        yield path


def _walk(folder: Path, real: Path, ignores: _Ignores, options: Options) -> Iterator[Path]:
    ignores += _rules(real, ".gitignore")
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    for entry in entries:
        path = folder / entry.name
        if entry.is_dir(follow_symlinks=False):
            is_tool = entry.name in _TOOL_FOLDERS or os.path.exists(path / "pyvenv.cfg")
            if not (is_tool or _is_ignored(f"{real / entry.name}/", ignores) or options.excludes(path)):
                yield from _walk(path, real / entry.name, ignores, options)
        elif (
            entry.name.endswith(".py")
            and entry.is_file(follow_symlinks=False)  # A fix must not reach out of the tree through a link.
            and not (_is_ignored(str(real / entry.name), ignores) or options.excludes(path))
        ):
            yield path


def _inherited(folder: Path) -> _Ignores:
    ignores: _Ignores = ()
    for above in (folder, *folder.parents):
        if above != folder:
            ignores = _rules(above, ".gitignore") + ignores
        if (above / ".git").exists():
            return _rules(above, ".git/info/exclude") + ignores
    return ()


def _rules(folder: Path, name: str) -> _Ignores:
    path = folder / name
    if not os.path.isfile(path):
        return ()
    try:
        text = read_text(path, max_bytes=MAX_IGNORE_BYTES)
    except UsageError as error:
        if not isinstance(error.__cause__, UnicodeDecodeError):
            raise
        text = os.fsdecode(path.read_bytes())  # To Git the lines are bytes, as file names are.
    patterns: list[Any] = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, re.error):  # Git passes over a malformed line too.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return ((os.path.join(folder, ""), GitIgnoreSpec(patterns)),)


def _is_ignored(path: str, ignores: _Ignores) -> bool:
    for folder, rules in reversed(ignores):
        if path != folder and (verdict := rules.check_file(path.removeprefix(folder)).include) is not None:
            return verdict
    return False
