"""Compares the tests before and after a change, and says whether it is a fix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from rankwise.records.finding import Finding
from rankwise.records.run import Outcome
from rankwise.triage.names import file_of
from rankwise.triage.readers.record import causes_of_outcome
from rankwise.triage.results import UNEXPECTED_PASS

State = Literal["passed", "failed", "expected to fail", "skipped", "absent"]
Change = Literal["regressed", "hidden", "not fixed", "fixed", "not reproduced"]
HowItHides = Callable[[str, Sequence[Finding], bool], str]
"""From a test, its error findings and whether it passes on the old code, to how its fault is hidden."""

_WORST_FIRST: tuple[Change, ...] = ("regressed", "hidden", "not fixed", "fixed")
_FAILING: tuple[State, ...] = ("failed", "expected to fail")
_STATES: tuple[State, ...] = ("absent", "passed", "skipped", "expected to fail", "failed")
_STATE_OF_STATUS: dict[str, State] = {
    "passed": "passed",
    "xpassed": "passed",
    "failed": "failed",
    "error": "failed",
    "xfailed": "expected to fail",
    "skipped": "skipped",
}


class Row(msgspec.Struct, frozen=True, kw_only=True):
    test: str
    before: State
    after: State
    verdict: Change | None
    """None when the test does not bear on the verdict."""
    note: str = ""


class _Seen(NamedTuple):
    state: State
    outcome: Outcome | None = None

    @property
    def was_not_collected(self) -> bool:
        return self.outcome is not None and "::" not in self.outcome.test

    @property
    def words(self) -> str:
        if self.outcome is None or self.state == "passed":
            return ""
        return causes_of_outcome(self.outcome)[0].headline if self.state == "failed" else self.outcome.message


class _Table:
    """The worst outcome of each test and subtest, however often it ran."""

    def __init__(self, outcomes: Iterable[Outcome]) -> None:
        self.seen: dict[tuple[str, str], _Seen] = {}
        for outcome in outcomes:
            is_fixed_but_listed = any(finding.code == UNEXPECTED_PASS for finding in outcome.findings)
            state = "passed" if is_fixed_but_listed else _STATE_OF_STATUS[outcome.status]
            key = (outcome.test, outcome.subtest)
            if _STATES.index(state) > _STATES.index(self.seen.get(key, _Seen("absent")).state):
                self.seen[key] = _Seen(state, outcome)

    def of(self, test: str, subtest: str) -> _Seen:
        """A test shares the fate of a file or a folder that could not be collected."""
        if own := self.seen.get((test, subtest)):
            return own
        if whole := self.seen.get((test, "")):
            return whole if whole.state != "passed" else _Seen("absent")
        parts = file_of(test).split("/")
        owners = ("/".join(parts[:length]) for length in range(len(parts), -1, -1))
        return next((self.seen[owner, ""] for owner in owners if (owner, "") in self.seen), _Seen("absent"))


def compare(
    before: Sequence[Outcome],
    mixed: Sequence[Outcome],
    after: Sequence[Outcome],
    how_it_hides: HowItHides | None = None,
) -> list[Row]:
    """`mixed` is the new tests on the old code."""
    tables = _Table(before), _Table(mixed), _Table(after)
    rows = []
    for test, subtest in _keys(*tables):
        old, on_old_code, new = (table.of(test, subtest) for table in tables)
        row = _row(test, subtest, old, on_old_code, new)
        failed = old if old.state in _FAILING else on_old_code
        if how_it_hides and row.verdict == "fixed" and failed.outcome and not failed.was_not_collected:
            errors = [finding for finding in failed.outcome.findings if finding.severity == "error"]
            if how := how_it_hides(test, errors, on_old_code.state == "passed"):
                row = replace(row, verdict="hidden", note=how)
        rows.append(row)
    return rows


def verdict_of(rows: Sequence[Row]) -> Change:
    found = {row.verdict for row in rows}
    for verdict in _WORST_FIRST:
        if verdict in found:
            return verdict
    return "not fixed" if any(row.after in _FAILING for row in rows) else "not reproduced"


def _keys(before: _Table, mixed: _Table, after: _Table) -> Iterator[tuple[str, str]]:
    """Every test, each subtest that did not pass, and each file that has no tests to speak for it."""
    keys = dict.fromkeys([*before.seen, *after.seen])
    files = {file_of(test) for test, _ in keys if "::" in test}
    for key in keys:
        test, subtest = key
        if subtest:
            if any(
                key in table.seen and table.seen[key].state in _FAILING for table in (before, mixed, after)
            ):
                yield key
        elif "::" in test or (test not in files and (key in after.seen or file_of(test))):
            yield key


def _row(test: str, subtest: str, old: _Seen, mixed: _Seen, new: _Seen) -> Row:
    before, note = old, ""
    if old.state == "absent" and mixed.state != "absent":
        before, note = mixed, "a new test, run on the old code"
    elif old.state not in _FAILING and mixed.state == "failed" and not mixed.was_not_collected:
        before, note = mixed, "a changed test, run on the old code"
    elif old.state in _FAILING and mixed.state == new.state == "passed":
        note = "the changed test passes on the old code too, so check that it still tests the same"
    verdict = _judge(before.state, new.state)
    if old.state == "passed" and new.state != "passed":
        verdict = _judge(old.state, new.state)
    if verdict == "fixed" and (shrunk := _shrunk(before, new)):
        verdict, note = "hidden", shrunk
    words = new.words or (before.words and f"was: {before.words}")
    return Row(
        test=f"{test or 'conftest.py'} {subtest}".strip(),
        before=before.state,
        after=new.state,
        verdict=verdict,
        note="; ".join(filter(None, (note, words.partition("\n")[0]))) if verdict else "",
    )


def _judge(before: State, after: State) -> Change | None:
    if after == "passed":
        return "fixed" if before in _FAILING else None
    if after == "failed":
        return "not fixed" if before in _FAILING else "regressed"
    return None if before in (after, "skipped", "absent") else "hidden"


def _shrunk(before: _Seen, after: _Seen) -> str:
    """A test can also be hidden by moving it away from where it fails."""
    old, new = before.outcome, after.outcome
    if old is None or new is None:
        return ""
    if new.status == "xpassed" and before.state == "failed":
        return "it passed, but is now marked as expected to fail"
    if old.device and new.device and new.device != old.device:
        return f"it failed on {old.device} and now runs on {new.device}"
    if len(new.ranks) < len(old.ranks):
        return f"it failed on {len(old.ranks)} ranks and now runs on {len(new.ranks) or 'none'}"
    return ""
