"""Whether a test that passes after a change does so only because less is asked of it."""

import ast
import functools
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

from rankwise.config.settings import load_project
from rankwise.investigate.demands import ANY_CODE, Demands, add_demands, code_named_by
from rankwise.records.codes import ranks
from rankwise.triage.names import function_of

_SETTINGS_FILES = frozenset(
    {"pyproject.toml", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg"}
)
_NOT_OF_CHECKERS = frozenset(code.name for code in ranks.CODES)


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

    def how_it_hides(self, test: str, codes: Collection[str], passes_on_old_code: bool) -> str:
        """Empty if it does not. `codes` are those of the findings that the test failed with."""
        function = function_of(test)
        if switched_off := self._switched_off(function, set(codes) - _NOT_OF_CHECKERS):
            return switched_off
        if self._files and all(Path(name).name in _SETTINGS_FILES for name in self._files):
            return "the change touches only settings"
        if passes_on_old_code and (weaker := _weaker(*self._demands(function, self._test_files))):
            return f"the test {weaker}, and passes on the old code too"
        return ""

    def _switched_off(self, function: str, codes: set[str]) -> str:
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
    if before.statements - after.statements and not after.statements - before.statements:
        return "has only lost statements"
    return ""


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
