"""Finds the text of a snapshot's lines, where this machine has the same code.

A snapshot may come from anywhere. So a line is read only from a Python file, and only if it lies in a
function of the name that the snapshot recorded for it.
"""

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from rankwise.memory.analysis.holdings import shortened
from rankwise.memory.analysis.origin import Provenance
from rankwise.records.finding import Finding
from rankwise.records.memory import Holding
from rankwise.support.frames import Line, installed_path

_LARGEST_FILE = 2**21
_DEEPEST_PATH = 32


class Sources:
    def __init__(self, origins: Iterable[Provenance]) -> None:
        self._functions: dict[Line, str] = {}
        for origin in origins:
            for path, line, function in origin.stack:
                self._functions[path, line] = function

    def add_to_holding(self, holding: Holding) -> Holding:
        return replace(
            holding,
            source=self._text(holding.path, holding.line),
            library_source=self._text(holding.library_path, holding.library_line),
        )

    def add_to_finding(self, finding: Finding) -> Finding:
        locations = (replace(at, source=shortened(self._text(at.path, at.line))) for at in finding.locations)
        return replace(finding, locations=tuple(locations))

    def _text(self, path: str, line: int) -> str:
        function = self._functions.get((path, line))
        local = _local_copy(path)
        if function is None or local is None or function not in _scopes_at(local, line):
            return ""
        return linecache.getline(local, line).strip()


@functools.lru_cache(maxsize=1024)
def _local_copy(path: str) -> str | None:
    for candidate in _candidates(path.replace("\\", "/")):
        try:
            if (
                candidate.suffix == ".py"
                and candidate.is_file()
                and candidate.stat().st_size <= _LARGEST_FILE
            ):
                return str(candidate.absolute())
        except (OSError, ValueError):
            continue
    return None


def _candidates(path: str) -> Iterator[Path]:
    """The path itself, then the same module in this environment, or the same file in this checkout."""
    yield Path(path)
    if module_path := installed_path(path):
        yield from (Path(folder, module_path) for folder in sys.path)
        return
    parts = PurePosixPath(path).parts[-_DEEPEST_PATH:]
    yield from (Path(*parts[first:]) for first in range(1, len(parts)))


def _scopes_at(path: str, line: int) -> set[str]:
    """What Python could call the code at that line."""
    names = set()
    for first, last, name in _scopes(path):
        if first <= line <= last:
            names.add(name)
    return names


@functools.lru_cache(maxsize=256)
def _scopes(path: str) -> list[tuple[int, int, str]]:
    lines = linecache.getlines(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(lines))
    except (SyntaxError, ValueError, RecursionError):
        return []
    scopes = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            scopes.append((node.lineno, node.end_lineno or 0, node.name))
        elif isinstance(node, ast.Lambda | ast.ListComp | ast.DictComp | ast.SetComp):
            scopes.append((node.lineno, node.end_lineno or 0, f"<{type(node).__name__.lower()}>"))
        elif isinstance(node, ast.GeneratorExp):
            scopes.append((node.lineno, node.end_lineno or 0, "<genexpr>"))
    for statement in tree.body:
        if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            scopes.append((statement.lineno, statement.end_lineno or 0, "<module>"))
    return scopes
