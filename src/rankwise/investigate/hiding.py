"""Whether a test that passes after a change does so only because less is asked of it."""

import ast
import functools
import warnings
from collections.abc import Sequence
from pathlib import Path

from rankwise.config.settings import load_project
from rankwise.investigate.demands import ANY_CODE, Demands, add_demands, code_named_by
from rankwise.records.finding import Finding
from rankwise.triage.names import file_of, function_of

_SETTINGS_FILES = frozenset(
    {"pyproject.toml", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg"}
)
_PROSE_SUFFIXES = frozenset({".md", ".rst"})
_NOT_OF_CHECKERS = frozenset({"rank-failed", "rank-crashed", "timeout", "machine-lost"})


class Edit:
    def __init__(
        self, old: Path, new: Path, folder: Path, files: Sequence[str], tests: Sequence[str]
    ) -> None:
        """From the tree `old` to `new`. pytest ran in `folder`. `tests` are among the changed `files`."""
        self._old, self._new = old, new
        self._settings = load_project(old / folder).settings, load_project(new / folder).settings
        self._files = files
        self._test_files = tests
        self._parse = functools.cache(_parse)

    def how_it_hides(self, test: str, errors: Sequence[Finding], passes_on_old_code: bool) -> str:
        """Empty if it does not. `errors` are the findings that the test failed with."""
        function = function_of(test)
        of_checkers = [error for error in errors if error.code not in _NOT_OF_CHECKERS]
        if switched_off := self._switched_off(function, of_checkers):
            return switched_off
        if self._touches_only_settings:
            return "the change touches only settings"
        if not passes_on_old_code:
            return ""
        before, after = self._demands(function, self._test_files)
        weaker = _weaker(before, after)
        # A test can hold the fault itself, such as a barrier on one rank, and is then mended by losing it.
        may_lose_lines = after.checks > 0 and _lie_in(file_of(test), of_checkers)
        if not weaker and not may_lose_lines and _has_only_lost_statements(before, after):
            weaker = "has only lost statements"
        return f"the test {weaker}, and passes on the old code too" if weaker else ""

    @functools.cached_property
    def _touches_only_settings(self) -> bool:
        are_settings = [Path(name).name in _SETTINGS_FILES for name in self._files if self._may_act(name)]
        return bool(are_settings) and all(are_settings)

    def _may_act(self, name: str) -> bool:
        """An entry in a changelog or a new comment mends nothing."""
        old, new = self._old / name, self._new / name
        if new.suffix == ".py" and old.is_file() and new.is_file():
            return ast.dump(self._parse(old)) != ast.dump(self._parse(new))
        return new.suffix not in _PROSE_SUFFIXES

    def _switched_off(self, function: str, errors: Sequence[Finding]) -> str:
        codes = {error.code for error in errors}
        if not codes:
            return ""
        before, after = self._demands(function, self._files)
        for demands, settings in zip((before, after), self._settings, strict=True):
            demands.switched_off.update(map(code_named_by, settings.ignore))
            demands.switched_off[ANY_CODE] += not settings.sanitize
        added = after.switched_off - before.switched_off
        for code in sorted(codes):
            if added[code] or added[ANY_CODE]:
                return f"the change switches off {code}, which it failed with"
        was_strict, is_strict = (settings.strict for settings in self._settings)
        if was_strict and not is_strict:
            return "the change switches strict off, so a warning no longer fails it"
        if "over-budget" in codes and before.budgets - after.budgets:
            return "the change moves or drops the memory budget that it was over"
        return ""

    def _demands(self, function: str, files: Sequence[str]) -> tuple[Demands, Demands]:
        before, after = Demands(), Demands()
        for name in files:
            if name.endswith(".py"):
                add_demands(self._parse(self._old / name), function, before)
                add_demands(self._parse(self._new / name), function, after)
        return before, after


def _weaker(before: Demands, after: Demands) -> str:
    if after.checks < before.checks:
        return "has fewer assertions that can fail"
    if after.equalities < before.equalities:
        return "no longer compares a value"
    if after.escapes > before.escapes:
        return "now returns early, catches the error or replaces what it tests"
    if after.conditions > before.conditions and after.checks == before.checks:
        return "now asserts only under a condition"
    if _is_more_tolerant(before, after):
        return "has a wider tolerance"
    return ""


def _has_only_lost_statements(before: Demands, after: Demands) -> bool:
    return bool(before.statements - after.statements) and not after.statements - before.statements


def _lie_in(test_file: str, errors: Sequence[Finding]) -> bool:
    """Whether there are findings, and every line that they show is in that file."""
    names = {Path(at.path).name for error in errors for at in error.locations}
    return names == {Path(test_file).name}


def _is_more_tolerant(before: Demands, after: Demands) -> bool:
    dropped = before.tolerances - after.tolerances
    for name, value in after.tolerances - before.tolerances:
        earlier = [old_value for old_name, old_value in dropped if old_name == name]
        if value > max(earlier, default=0):
            return True
    return False


def _parse(path: Path) -> ast.Module:
    """A file that is missing or broken demands nothing."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])
