"""Finds the source of the project's own modules, without importing them."""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rankwise.lint.discovery import python_files
from rankwise.lint.options import Options
from rankwise.lint.syntax.source import SourceError, decode, read_bytes
from rankwise.lint.syntax.tree import MAX_HOPS, Tree

MAX_SEARCHED_FILES = 50_000
MAX_SEARCHED_LOOSE_FILES = 2_000
"""For a folder that is no project, which may be someone's whole home."""
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t][\w. \t]*)?import\s(?:\([^()]*|.*)", re.MULTILINE)
_MOCK = re.compile(r"""(?:patch|object|setattr)\(\s*["']?[\w.]*?(torch\.(?:cuda|xpu))(?:\.|,\s*["'])(\w+)""")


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


def definition_text(qualified: str, importer: Path) -> str:
    """The source of an imported class, function or constant, through the packages that pass it on."""
    for _ in range(MAX_HOPS):
        found = find_module(qualified, importer)
        if found is None or not found[1].isidentifier():
            break
        (importer, name), text = found, text_of(found[0])
        if body := definition_in(text, name):
            return body
        origin = re.search(rf"^from (\S+) import (?:\([^()]*|.*)\b{name}\b", text, re.MULTILINE)
        if origin is None:
            break
        qualified = f"{origin[1]}{'' if origin[1].endswith('.') else '.'}{name}"
    return ""


def definition_in(text: str, name: str) -> str:
    found = re.search(rf"^(?:(?:class|def) {name}\b|{name} = ).*?(?=^\w|\Z)", text, re.MULTILINE | re.DOTALL)
    return found.group() if found else ""


def may_be_imported(name: str, path: Path, options: Options) -> bool:
    """Whether another file of the project may take the name from this one."""
    if path.name == "__init__.py":
        return True
    return any(re.search(rf"\b{name}\b|import\s*\*", text) for text in importer_texts(path, options))


def importer_texts(path: Path, options: Options) -> Iterator[str]:
    """The source of each other file that names this one in an import."""
    for other in _index(options.root, options.exclude).importers.get(path.stem, ()):
        if other != path.resolve():
            yield text_of(other)


def is_mocked(name: str, options: Options) -> bool:
    """Whether any file of the project patches a function such as `torch.cuda.set_device`."""
    return name in _index(options.root, options.exclude).mocked


def files_with(words: Sequence[str], options: Options) -> Iterator[tuple[Path, str]]:
    for path in _index(options.root, options.exclude).files:
        text = text_of(path)
        if any(word in text for word in words):
            yield path, text


class _Index(NamedTuple):
    files: list[Path]
    importers: dict[str, list[Path]]
    """For each word in an import statement, the files that have it."""
    mocked: set[str]


@functools.lru_cache(maxsize=4)
def _index(root: Path, exclude: tuple[str, ...]) -> _Index:
    is_project = any((root / name).exists() for name in (".git", "pyproject.toml", "setup.py"))
    limit = MAX_SEARCHED_FILES if is_project else MAX_SEARCHED_LOOSE_FILES
    files = itertools.islice(python_files(root, Options(root, exclude=exclude)), limit)
    index = _Index(list(files), {}, set())
    for path in index.files:
        text = text_of(path)
        for word in set(re.findall(r"\w+", " ".join(_IMPORT.findall(text)))):
            index.importers.setdefault(word, []).append(path)
        index.mocked.update(f"{module}.{name}" for module, name in _MOCK.findall(text))
    return index


def forget() -> None:
    """Files may have changed since the last run in this process."""
    for cached in (_find_module, _index, text_of, tree_of):
        cached.cache_clear()
