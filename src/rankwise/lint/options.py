"""`[tool.rankwise.lint]`, with what the command line overrides."""

import ast
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from pathspec import GitIgnoreSpec

from rankwise.config.settings import load_project
from rankwise.config.tables import convert_table
from rankwise.lint.oldest_torch import declared_torch
from rankwise.records.codes.lint import CODES
from rankwise.support.errors import UsageError
from rankwise.support.suggest import unknown_name

SYNTAX_ERROR = "syntax-error"
UNREADABLE_FILE = "unreadable-file"
RULES = frozenset(code.name for code in CODES) - {SYNTAX_ERROR, UNREADABLE_FILE}

Release = tuple[int, int]
DEFAULT_MIN_TORCH = (2, 11)


class SharedConstant(NamedTuple):
    """A constant with the device type that a file can import, in place of defining its own."""

    name: str
    statement: str
    new_module: Path | None = None
    """Where to write it, if the project does not have it yet."""


class _Table(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    select: tuple[str, ...] = ("all",)
    ignore: tuple[str, ...] = ()
    per_file_ignores: dict[str, tuple[str, ...]] = {}
    exclude: tuple[str, ...] = ()
    device: str = ""
    device_import: str = ""
    min_torch: str | msgspec.UnsetType = msgspec.UNSET
    unsafe_fixes: bool = False


@dataclass(frozen=True)
class Options:
    root: Path = Path()
    codes: frozenset[str] = RULES
    per_file_ignores: tuple[tuple[str, frozenset[str]], ...] = ()
    exclude: tuple[str, ...] = ()
    device: str = ""
    """The project's own expression for the device type, such as `torch_device`."""
    device_import: str = ""
    shared_constant: SharedConstant | None = None
    min_torch: Release = DEFAULT_MIN_TORCH
    may_fall_back: bool = False
    """Whether a fix may ask for torch's version, and stay on CUDA where it is too old for anything else."""
    unsafe_fixes: bool = False

    def codes_for(self, path: Path) -> frozenset[str]:
        ignored = (codes for pattern, codes in self.per_file_ignores if self._matches((pattern,), path))
        return self.codes.difference(*ignored)

    def excludes(self, path: Path) -> bool:
        return bool(self.exclude) and self._matches(self.exclude, path)

    def _matches(self, patterns: tuple[str, ...], path: Path) -> bool:
        path = path.resolve()
        name = path.relative_to(self.root) if path.is_relative_to(self.root) else Path(path.name)
        return _compile(patterns).match_file(f"{name}/" if path.is_dir() else name)


def load_options(start: Path, overrides: Mapping[str, object]) -> Options:
    """The options of the project that holds `start`. `overrides` has the table's keys, with underscores."""
    root, settings = load_project(start.resolve())
    where = f"{root / 'pyproject.toml'}: [tool.rankwise.lint]"
    table = convert_table(settings.lint, _Table, where)
    try:
        options = _checked(table, root)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from error
    if not overrides:
        return options
    changes = dict(overrides)
    if "select" in changes:
        changes.setdefault("ignore", ())  # As in Ruff, a selection on the command line starts afresh.
    elif isinstance(more := changes.get("ignore"), tuple):
        changes["ignore"] = table.ignore + more
    return _checked(msgspec.structs.replace(table, **changes), root)


def rule_names(names: Iterable[str]) -> frozenset[str]:
    """Codes as people type them: in any case, with underscores, or several in one string."""
    words = {word for name in names for word in re.findall(r"[^,\s]+", name.lower().replace("_", "-"))}
    for unknown in sorted(words - RULES - {"all"}):
        raise unknown_name("lint code", unknown, RULES)
    return RULES if "all" in words else frozenset(words)


def _checked(table: _Table, root: Path) -> Options:
    _compile((*table.exclude, *table.per_file_ignores))
    codes = rule_names(table.select) - rule_names(table.ignore)
    if not codes:
        raise UsageError("`select` and `ignore` leave no code to check")
    device, device_import = table.device.strip(), table.device_import.strip()
    if device and not re.fullmatch(r"(?!\d)\w+(\.(?!\d)\w+|\(\))*", device):
        raise UsageError(f"`device` must be a name such as torch_device or get_device(), not {device!r}")
    if device_import:
        _check_import(device_import, device)
    min_torch = declared_torch(root) if table.min_torch is msgspec.UNSET else _release(table.min_torch)
    return Options(
        root=root,
        codes=codes,
        per_file_ignores=tuple((files, rule_names(off)) for files, off in table.per_file_ignores.items()),
        exclude=table.exclude,
        device=device,
        device_import=device_import,
        min_torch=min_torch or DEFAULT_MIN_TORCH,
        may_fall_back=table.min_torch is msgspec.UNSET,
        unsafe_fixes=table.unsafe_fixes,
    )


def _check_import(statement: str, device: str) -> None:
    try:
        body = ast.parse(statement).body
    except (SyntaxError, ValueError):
        body = []
    names = body[0].names if len(body) == 1 and isinstance(body[0], ast.Import | ast.ImportFrom) else []
    if first_name(device) not in [first_name(name.asname or name.name) for name in names]:
        raise UsageError(f"`device-import` must be one import statement for `device`, not {statement!r}")


def first_name(expression: str) -> str:
    return re.split(r"[.(]", expression)[0]


def _release(text: str) -> Release:
    match = re.fullmatch(r"(?:>=|v)?\s*(\d{1,3})\.(\d{1,3})(?:\.\d+)?", text.strip())
    if match is None:
        raise UsageError(f'`min-torch` must be a release such as "2.9", not {text!r}')
    return int(match[1]), int(match[2])


@functools.cache
def _compile(patterns: tuple[str, ...]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(pattern.removeprefix("./") for pattern in patterns)
    except (ValueError, re.error) as error:
        raise UsageError(f"bad file pattern: {error}") from error
