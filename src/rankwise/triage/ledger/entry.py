"""One known failure, and whether it covers a failure that has happened."""

import datetime
import functools
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from rankwise.config.tables import convert_table
from rankwise.support.errors import UsageError
from rankwise.triage.causes import Cause, shape_of
from rankwise.triage.results import Excuse

_GROUP_OR_SET = re.compile(r"(?<!\\)[(\[]")
_NOT_LITERAL = re.compile(r"\\.|.?[*?]|.?\{[\d,]*\}|[.+^$]")


class Setting(NamedTuple):
    """Where and when a test ran. An empty device or version is unknown, and then no limit is met."""

    device: str
    torch: str
    today: datetime.date


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    tests: tuple[str, ...] = ()
    issue: str
    match: str
    devices: tuple[str, ...] = ()
    torch: str = ""
    flaky: bool = False
    expires: datetime.date | None = None
    """The last day on which it holds."""
    reason: str = ""
    source: str = ""
    """Text of the line that raises the error. Its numbers and spaces do not count."""

    @property
    def excuse(self) -> Excuse:
        return Excuse(self.issue, self.flaky)

    def matches(self, cause: Cause) -> bool:
        if not cause.message or not self._is_raised_at_source(cause):
            return False
        patterns = _patterns_of(self.match)
        return any(pattern.search(text) for pattern in patterns for text in (cause.message, cause.headline))

    def _is_raised_at_source(self, cause: Cause) -> bool:
        line = cause.location.source if cause.location else ""
        return _outline(self.source) in _outline(line)

    @property
    def literals(self) -> list[str]:
        """Text that every matching error holds, as far as it can be told without parsing the pattern."""
        if "|" in self.match.replace("\\|", ""):
            return []
        before_groups = _GROUP_OR_SET.split(self.match, maxsplit=1)[0]
        return _NOT_LITERAL.split(before_groups)

    def has_expired(self, today: datetime.date) -> bool:
        return self.expires is not None and self.expires < today

    def why_not_in(self, setting: Setting) -> str:
        """Empty if the entry holds there."""
        if self.has_expired(setting.today):
            return f"it expired on {self.expires}"
        if self.devices and setting.device not in self.devices:
            here = (
                f"not {setting.device}" if setting.device else "and the device is not known (give --device)"
            )
            return f"it is limited to {', '.join(self.devices)}, {here}"
        if self.torch and not _admits(self.torch, setting.torch):
            return f"it is limited to torch {self.torch}, not {setting.torch or 'an unknown version'}"
        return ""


def make_entry(fields: object, where: str) -> Entry:
    """Check a table of the ledger or the arguments of a marker. `where` starts each error."""
    if isinstance(fields, Mapping):
        fields = {key: _in_usual_form(key.strip().lower(), value) for key, value in fields.items()}
    entry = convert_table(fields, Entry, where)
    if not entry.issue:
        raise UsageError(f"{where}: `issue` is empty; name the issue that tracks this failure")
    if not entry.match.strip():
        raise UsageError(f"{where}: `match` is empty; give some words of the error")
    if not all(entry.tests):
        raise UsageError(f"{where}: `tests` has an empty name")
    try:
        SpecifierSet(entry.torch)
    except InvalidSpecifier as error:
        raise UsageError(
            f"{where}: `torch` is {entry.torch!r}; write it like '>=2.13' or '==2.13.*'"
        ) from error
    return entry


def _in_usual_form(key: str, value: object) -> object:
    if key in ("tests", "devices") and isinstance(value, str):
        value = value.split(",") if key == "devices" else [value]
    if key in ("tests", "devices") and isinstance(value, list | tuple):
        names = [name.strip() if isinstance(name, str) else name for name in value]
        return [name.lower() if key == "devices" and isinstance(name, str) else name for name in names]
    if key == "issue" and isinstance(value, int | str) and not isinstance(value, bool):
        return " ".join(str(value).split())
    return value.date() if isinstance(value, datetime.datetime) else value


def _outline(source: str) -> str:
    return "".join(shape_of(source).split())


@functools.lru_cache(maxsize=4096)
def _patterns_of(match: str) -> list[re.Pattern[str]]:
    """As plain text and as a regular expression. A number at its end is a whole one: 2 is not 25."""
    end = r"(?!\d)" if match[-1:].isdigit() else ""
    patterns = [re.compile(re.escape(match) + end)]
    if (pattern := _as_pattern(match + end)) is not None:
        patterns.append(pattern)
    return patterns


def _as_pattern(match: str) -> re.Pattern[str] | None:
    """None for plain text that is no regular expression, or one that every error would match by accident."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pattern = re.compile(match)
    except (re.error, RecursionError, OverflowError):
        return None
    is_bracketed_text = match.startswith("[") and pattern.search(match[1])  # Such as `[Errno 28]`.
    return None if is_bracketed_text or (pattern.search("") and match != ".*") else pattern


@functools.lru_cache(maxsize=1024)
def _admits(specifier: str, version: str) -> bool:
    try:
        # A nightly or a source build of 2.14 is 2.14.
        return SpecifierSet(specifier).contains(Version(version).base_version)
    except InvalidVersion:
        return False
