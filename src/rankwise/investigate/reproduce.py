"""Repeats a failing test, then varies its world size and device, and concludes what the failure needs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from rankwise.investigate.pytest_runs import Pytest
from rankwise.records.checked import Checked
from rankwise.records.node_ids import without_device
from rankwise.records.run import Outcome
from rankwise.support.errors import UsageError
from rankwise.triage.causes import Cause
from rankwise.triage.labels import device_of_test
from rankwise.triage.readers.record import causes_of_outcome

TrialResult = Literal["fails", "passes", "fails another way", "did not run"]

_STAND_INS = ("cpu", "virtual")


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    device: str
    ranks: int
    """0 for a test that does not run on ranks."""
    result: TrialResult
    failures: int = 0
    runs: int = 0
    note: str = ""


class Reproduction(msgspec.Struct, frozen=True, kw_only=True):
    test: str
    cause: Cause | None
    """None when the test did not fail."""
    trials: tuple[Trial, ...]
    """The first is the test as it stands."""
    checked: Checked = Checked()
    """In the runs of that first trial."""

    @property
    def conclusion(self) -> str:
        first = self.trials[0]
        if self.cause is None:
            where = f" on {_setting(first)}" if first.ranks else ""
            return f"passed {first.runs} of {first.runs} runs{where}: not reproduced"
        lead = (
            "" if first.failures == first.runs else f"flaky ({first.failures} of {first.runs} runs failed); "
        )
        return lead + _conclude(first, self.trials[1:])


def reproduce(
    test: str,
    *,
    devices: Sequence[str],
    ranks: int | None,
    repeat: int,
    strict: bool,
    tell: Callable[[Trial], None],
) -> Reproduction:
    """The first of `devices` is where the test fails, and the others are tried in place of the usual ones."""
    search = _Search(test, repeat, tell, strict=strict)
    first = search.begin(devices[0] if devices else "", ranks)
    checked = search.checked
    if search.cause is not None:
        for size in (size for size in (1, 2) if size < first.ranks):
            search.vary(first.device, size)
        # Only a virtual device can be taken away from a test that does not run on ranks.
        usual = _STAND_INS if first.ranks else ("cpu",) if first.device.startswith("virtual") else ()
        for device in devices[1:] or usual:
            if device != first.device:
                search.vary(device, first.ranks)
    return Reproduction(test=search.test, cause=search.cause, trials=tuple(search.trials), checked=checked)


class _Search:
    def __init__(self, test: str, repeat: int, tell: Callable[[Trial], None], *, strict: bool) -> None:
        self.test = test
        self.cause: Cause | None = None
        self.trials: list[Trial] = []
        self.checked = Checked()
        self._strict = strict
        self._repeat = repeat
        self._tell = tell
        self._path = test.partition("::")[0]

    def begin(self, device: str, ranks: int | None) -> Trial:
        if not Path(self._path).is_file():
            raise UsageError(f"{self._path} is not a file; name a test like tests/test_x.py::test_y")
        runs = [self._run(device, ranks)]
        if not runs[0] and not device and (device := device_of_test(self.test)):
            runs = [self._run(device, ranks)]
        self._check_that_it_ran(runs[0])
        runs += [self._run(device, ranks) for _ in range(self._repeat - 1)]
        failed = [outcome for run in runs for outcome in run if _has_failed(outcome)]
        chosen = (failed or [outcome for outcome in runs[0] if outcome.status == "passed"])[0]
        self.test = f"{self._path}::{chosen.test.partition('::')[2]}"
        self.cause = causes_of_outcome(chosen)[0] if failed else None
        whole = next((one for one in runs[0] if one.test == chosen.test and not one.subtest), chosen)
        own = [[outcome for outcome in run if outcome.test == chosen.test] for run in runs]
        return self._add(whole.device or device, len(whole.ranks), own)

    def vary(self, device: str, ranks: int) -> None:
        """A flaky failure gets as many chances as at first."""
        first = self.trials[0]
        try:
            runs = [
                self._run(device, ranks or None)
                for _ in range(1 if first.failures == first.runs else first.runs)
            ]
        except UsageError as error:
            runs = [[Outcome(test=self.test, status="skipped", message=str(error))]]
        if instead := _other_setting(runs[0], device, ranks):
            runs = [[Outcome(test=self.test, status="skipped", message=instead)]]
        self._add(device, ranks, runs)

    def _check_that_it_ran(self, outcomes: Sequence[Outcome]) -> None:
        if not outcomes:
            raise UsageError(f"pytest finds no test {self.test}")
        for outcome in outcomes:
            if "::" not in outcome.test and outcome.status == "error":
                raise UsageError(
                    f"{self._path} cannot be collected: {causes_of_outcome(outcome)[0].headline}"
                )
        if not any(outcome.status == "passed" or _has_failed(outcome) for outcome in outcomes):
            raise UsageError(f"{self.test} is skipped here: {outcomes[0].message}")

    def _run(self, device: str, ranks: int | None) -> list[Outcome]:
        options = ["--runxfail"]
        options += ["--rankwise-strict"] if self._strict else []
        options += [f"--rankwise-device={device}"] if device else []
        options += [f"--rankwise-ranks={ranks}"] if ranks else []
        pytest = Pytest(Path.cwd(), options)
        outcomes = pytest.run([self.test])
        shorter = without_device(self.test, device_of_test(self.test))
        if not outcomes and device and shorter != self.test:
            outcomes = pytest.run([shorter])
            self.test = shorter if outcomes else self.test
        self.checked = sum(pytest.checked, self.checked)
        return outcomes

    def _add(self, device: str, ranks: int, runs: Sequence[Sequence[Outcome]]) -> Trial:
        causes = [
            [cause for one in run if _has_failed(one) for cause in causes_of_outcome(one)] for run in runs
        ]
        failures = sum(any(map(self._is_the_failure, found)) for found in causes)
        other = next((found[0].headline for found in causes if found), "")
        passes = any(one.status == "passed" and not one.subtest for run in runs for one in run)
        result: TrialResult = (
            "fails" if failures else "fails another way" if other else "passes" if passes else "did not run"
        )
        reason = next((one.message for run in runs for one in run), "") if result == "did not run" else ""
        note = other if result == "fails another way" else reason
        trial = Trial(device=device, ranks=ranks, result=result, failures=failures, runs=len(runs), note=note)
        self.trials.append(trial)
        self._tell(trial)
        return trial

    def _is_the_failure(self, cause: Cause) -> bool:
        """The values in a failed comparison change with the world size, but its line does not."""
        first = self.cause
        if first is None:
            return False
        is_same_check = first.kind == cause.kind and first.location == cause.location
        return first.is_like(cause) or (is_same_check and first.location is not None)


def _has_failed(outcome: Outcome) -> bool:
    return outcome.status in ("failed", "error")


def _other_setting(outcomes: Sequence[Outcome], device: str, ranks: int) -> str:
    """Other harnesses' tests, and those with a device in their name, ignore what was asked for."""
    for outcome in outcomes:
        if outcome.subtest or outcome.status == "skipped" or "::" not in outcome.test:
            continue
        if outcome.device not in ("", device):
            return f"the test chooses its own device, {outcome.device}"
        if outcome.ranks and len(outcome.ranks) != ranks:
            return f"the test chooses its own world size, {len(outcome.ranks)}"
    return ""


def _setting(trial: Trial) -> str:
    return f"{trial.device} with {trial.ranks} rank{'s' * (trial.ranks > 1)}"


def _conclude(first: Trial, others: Sequence[Trial]) -> str:
    by_size = [trial for trial in others if trial.device == first.device]
    by_device = [trial for trial in others if trial.device != first.device]
    failing = [first.device, *(trial.device for trial in by_device if trial.result == "fails")]
    passing = [trial.device for trial in by_device if trial.result == "passes"]
    sizes, is_distributed = _about_sizes(first, by_size)
    if not first.ranks and not by_device:
        return "fails, and is not a ranks test, so its world size and device were not varied"
    facts = f"fails on {' and '.join(failing)}{sizes}"
    if passing:
        facts += f" and passes on {' and '.join(passing)}"
    is_device = True if passing else False if len(failing) > 1 else None
    return f"{facts}: {_KINDS[is_device, is_distributed]}"


def _about_sizes(first: Trial, by_size: Sequence[Trial]) -> tuple[str, bool | None]:
    """The words, and whether the failure needs several ranks, if that could be told."""
    if not first.ranks:
        return "", None  # It may start processes by itself.
    if first.ranks == 1:
        return " with one rank", False
    failing = sorted(trial.ranks for trial in (first, *by_size) if trial.result == "fails")
    if len(failing) == len(by_size) + 1:
        return " at any world size", False
    words = f" with {' or '.join(map(str, failing))} ranks"
    passing = [str(trial.ranks) for trial in by_size if trial.result == "passes"]
    words += f" but not {' or '.join(passing)}" if passing else ""
    return words, False if 1 in failing else True if passing else None


_KINDS: dict[tuple[bool | None, bool | None], str] = {
    (True, False): "a device bug, not a distributed one",
    (True, True): "a bug that needs both the device and several ranks",
    (True, None): "a device bug; fewer ranks could not be compared",
    (False, False): "neither a device bug nor a distributed one",
    (False, True): "a distributed bug, not a device one",
    (False, None): "not a device bug; fewer ranks could not be compared",
    (None, False): "not a distributed bug; no other device could be compared",
    (None, True): "a distributed bug; no other device could be compared",
    (None, None): "neither fewer ranks nor another device could be compared",
}
