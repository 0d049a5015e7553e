"""Finds the tests whose verdicts differ between devices, and puts them together by cause."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rankwise.records.group import Difference
from rankwise.records.node_ids import without_device
from rankwise.triage.causes import Cause, cause_from, shape_of
from rankwise.triage.names import file_of, without_parameters
from rankwise.triage.results import Results

NOT_RUN = "not run"

_WORST_FIRST = ("failed", NOT_RUN, "skipped", "xfailed", "xpassed", "passed")
_MAX_EVIDENCE = 5


class _Verdict(NamedTuple):
    status: str
    cause: Cause | None = None
    warnings: tuple[str, ...] = ()

    @property
    def rank(self) -> int:
        return _WORST_FIRST.index(self.status)


class _Table:
    """Each test's verdict on each device."""

    def __init__(self, inputs: Sequence[Results]) -> None:
        self.rows: dict[str, dict[str, _Verdict]] = defaultdict(dict)
        self.meant_for_all: set[str] = set()
        """The tests whose ids name a device, so that their absence on another means something."""
        self._files: dict[tuple[str, str], _Verdict] = {}
        """By file and device, those that failed or were skipped as a whole."""
        for results in inputs:
            self._add(results)
        self.devices = list(dict.fromkeys(device for row in self.rows.values() for device in row))
        self.devices += sorted({device for _, device in self._files}.difference(self.devices))
        self._join_namesakes()

    def whole_row(self, test: str) -> dict[str, _Verdict]:
        row, whole = self.rows[test], {}
        for device in self.devices:
            verdict = row.get(device) or self._files.get((file_of(test), device))
            verdict = verdict or self._files.get(("", device))
            if verdict is None and test in self.meant_for_all:
                verdict = _Verdict(NOT_RUN, cause_from(f"not collected on {device}, or not reached"))
            if verdict is not None:
                whole[device] = verdict
        return whole

    def _add(self, results: Results) -> None:
        for test, device, verdict in _verdicts_in(results):
            if test == file_of(test):
                self._files[test, device] = verdict
                continue
            name = without_device(test, device)
            if name != test:
                self.meant_for_all.add(name)
            earlier = self.rows[name].get(device, verdict)
            self.rows[name][device] = min(earlier, verdict, key=lambda one: one.rank)

    def _join_namesakes(self) -> None:
        """`test_add_cuda` on one device is `test_add_xpu` on another."""
        first_names: dict[str, str] = {}
        for test, row in list(self.rows.items()):
            if len(row) > 1:
                continue
            (device,) = row
            path, mark, rest = test.partition("::")
            kind = re.escape(device.removeprefix("virtual-"))
            first = first_names.setdefault(path + mark + re.sub(kind, "\0", rest, flags=re.IGNORECASE), test)
            if first != test and device not in self.rows[first]:
                self.rows[first] |= self.rows.pop(test)


def find_differences(inputs: Sequence[Results]) -> list[Difference]:
    devices = {device for results in inputs for device in results.devices.values()}
    devices.update(outcome.device for results in inputs for outcome in results.outcomes if outcome.device)
    if len(devices) < 2:
        return []
    table = _Table(inputs)
    gathered: dict[Hashable, dict[str, dict[str, _Verdict]]] = defaultdict(dict)
    for test in table.rows:
        row = table.whole_row(test)
        statuses = tuple((device, verdict.status) for device, verdict in row.items())
        if len({status for _, status in statuses}) > 1:
            gathered[statuses, _likeness(test, _worst(row).cause)][test] = row
    ordered = sorted(gathered.values(), key=lambda rows: (_worst(next(iter(rows.values()))).rank, -len(rows)))
    return list(map(_describe, ordered))


def _verdicts_in(results: Results) -> Iterator[tuple[str, str, _Verdict]]:
    """Each test with its device and verdict."""
    causes: dict[tuple[str, str], Cause] = {}
    for failure in sorted(results.failures, key=lambda failure: failure.excuse is not None):
        causes.setdefault((failure.test, failure.device), failure.cause)
    warnings: dict[str, list[str]] = defaultdict(list)
    for outcome in results.outcomes:
        warnings[outcome.test] += [one.headline for one in outcome.findings if one.severity == "warning"]
        # A file has one name on every device, so `statuses` has only its worst.
        if outcome.device and outcome.test == file_of(outcome.test):
            cause = causes.get((outcome.test, outcome.device)) or cause_from(outcome.message)
            yield outcome.test, outcome.device, _Verdict(_merged(outcome.status), cause)
    for test, device in results.devices.items():
        if test == file_of(test):
            continue
        status, reason = _merged(results.statuses[test]), results.skip_reasons.get(test)
        found = cause_from(reason) if status == "skipped" and reason else causes.get((test, device))
        yield test, device, _Verdict(status, found, tuple(warnings.get(test, ())))


def _merged(status: str) -> str:
    return "failed" if status == "error" else status


def _worst(row: dict[str, _Verdict]) -> _Verdict:
    return min(row.values(), key=lambda verdict: verdict.rank)


def _likeness(test: str, cause: Cause | None) -> Hashable:
    """As for groups of failures, a generic message counts only together with its place."""
    if cause is None:
        return None
    if not cause.is_generic:
        return cause.shape
    if cause.location is None:
        return cause.shape, without_parameters(test)
    return cause.kind, cause.location.path, cause.location.line


def _describe(rows: dict[str, dict[str, _Verdict]]) -> Difference:
    first = next(iter(rows.values()))
    worst = _worst(first)
    evidence: dict[str, str] = {}
    for row in rows.values():
        elsewhere = {
            text for verdict in row.values() if verdict is not _worst(row) for text in verdict.warnings
        }
        evidence |= {shape_of(text): text for text in _worst(row).warnings if text not in elsewhere}
    return Difference(
        cause=worst.cause.headline if worst.cause else f"{worst.status}, and the file gives no reason",
        verdicts={device: verdict.status for device, verdict in first.items()},
        tests=tuple(rows),
        location=worst.cause.location if worst.cause else None,
        evidence=tuple(evidence.values())[:_MAX_EVIDENCE],
    )
