"""Finds the source of the project's own modules, without importing them."""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rankwise.lint.discovery import python_files
from rankwise.lint.options import Options
from rankwise.lint.syntax.source import SourceError, decode, read_bytes
from rankwise.lint.syntax.tree import MAX_HOPS, Tree

MAX_SEARCHED_FILES = 50_000
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t][\w. \t]*)?import\s(?:\([^()]*|.*)", re.MULTILINE)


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


def class_text(qualified: str, importer: Path) -> str:
    """The source of an imported class, through the packages that pass it on. It parses nothing."""
    for _ in range(MAX_HOPS):
        found = find_module(qualified, importer)
        if found is None or not found[1].isidentifier():
            break
        (importer, name), text = found, text_of(found[0])
        if body := class_in(text, name):
            return body
        origin = re.search(rf"^from (\S+) import (?:\([^()]*|.*)\b{name}\b", text, re.MULTILINE)
        if origin is None:
            break
        qualified = f"{origin[1]}{'' if origin[1].endswith('.') else '.'}{name}"
    return ""


def class_in(text: str, name: str) -> str:
    found = re.search(rf"^class {name}\b.*?(?=^\w|\Z)", text, re.MULTILINE | re.DOTALL)
    return found.group() if found else ""


def may_be_imported(name: str, path: Path, options: Options) -> bool:
    """Whether another file of the project may take the name from this one."""
    if path.name == "__init__.py":
        return True
    others = (other for other in _importers(options).get(path.stem, ()) if other != path.resolve())
    return any(re.search(rf"\b{name}\b|import\s*\*", text_of(other)) for other in others)


@functools.lru_cache(maxsize=4)
def _importers(options: Options) -> dict[str, list[Path]]:
    """For each word in an import statement, the files that have it."""
    files: dict[str, list[Path]] = {}
    for path in itertools.islice(python_files(options.root, options), MAX_SEARCHED_FILES):
        for word in set(re.findall(r"\w+", " ".join(_IMPORT.findall(text_of(path))))):
            files.setdefault(word, []).append(path)
    return files


def forget() -> None:
    """Files may have changed since the last run in this process."""
    for cached in (_find_module, _importers, text_of, tree_of):
        cached.cache_clear()
