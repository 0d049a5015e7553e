"""Finds the source of the project's own modules, without importing them."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from rankwise.lint.source import SourceError, decode, read_bytes
from rankwise.lint.tree import Tree


def find_module(qualified: str, importer: Path) -> tuple[Path, str] | None:
    """The file of the longest module in a dotted name, and the rest of the name."""
    return _find_module(qualified, importer.absolute().parent)


@functools.lru_cache(maxsize=4096)
def _find_module(qualified: str, folder: Path) -> tuple[Path, str] | None:
    name = qualified.lstrip(".")
    dots = len(qualified) - len(name)
    parts = name.split(".")
    roots = [folder, *folder.parents][dots - 1 : dots] if dots else _import_roots(folder)
    for root in roots:
        for count in range(len(parts), -1 if dots else 0, -1):
            stem = root.joinpath(*parts[:count])
            for path in (stem / "__init__.py", *([Path(f"{stem}.py")] if count else [])):
                if os.path.isfile(path):
                    return path, ".".join(parts[count:])
    return None


def _import_roots(folder: Path) -> Iterator[Path]:
    for above in (folder, *folder.parents):
        yield above
        yield above / "src"
        if os.path.exists(above / ".git"):
            return


@functools.lru_cache(maxsize=256)
def text_of(path: Path) -> str:
    try:
        return decode(read_bytes(path)).text
    except SourceError:
        return ""


@functools.lru_cache(maxsize=32)
def tree_of(path: Path) -> Tree | None:
    try:
        return Tree(text_of(path), path)
    except SourceError:
        return None


def forget() -> None:
    """Files may have changed since the last run in this process."""
    for cached in (_find_module, text_of, tree_of):
        cached.cache_clear()
