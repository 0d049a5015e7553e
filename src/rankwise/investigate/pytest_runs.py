"""Runs pytest in a new interpreter and reads what it did from its run record."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rankwise.records.checked import Checked
from rankwise.records.record_file import read_record
from rankwise.records.run import Outcome
from rankwise.support.errors import UsageError
from rankwise.triage.readers.scanner import Scanner

_FINISHED = (0, 1, 5)
_FAILED = 1
_USAGE_ERROR = 4
_KEPT_OUTPUT_BYTES = 2**18
_MAX_CRASHES = 20
_NOT_FOUND = re.compile(r"^ERROR: (?:file or directory )?not found: ", re.MULTILINE)


@dataclass(frozen=True)
class Pytest:
    folder: Path
    options: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    checked: list[Checked] = field(default_factory=list)
    """What the closing line said, for each session so far that had one."""

    def run(self, tests: Sequence[str]) -> list[Outcome]:
        """Tests that do not exist have no outcome. A test that takes pytest down with it has failed."""
        attempt = self._start(tests)
        if attempt.status == _USAGE_ERROR:
            return self._after_refusal(tests, attempt)
        outcomes = list(attempt.outcomes)
        if not attempt.has_ended:
            self._go_on_after_crashes(tests, attempt, outcomes)
        elif attempt.status == _FAILED and not any(one.status in ("failed", "error") for one in outcomes):
            raise UsageError(
                "pytest ended with status 1, though no test failed; a plugin or a hook failed it"
            )
        elif attempt.status not in _FINISHED:
            raise UsageError(f"pytest stopped with status {attempt.status}: {attempt.last_error}")
        return outcomes

    def _after_refusal(self, tests: Sequence[str], attempt: "_Attempt") -> list[Outcome]:
        if "while loading conftest" in attempt.output:
            return [Outcome(test="", status="error", message=attempt.last_error, traceback=attempt.output)]
        if not attempt.outcomes and not _NOT_FOUND.search(attempt.output):
            raise UsageError(f"pytest refused to run: {attempt.last_error}")
        # One name that is missing, or whose file cannot be collected, stops them all.
        return attempt.outcomes if len(tests) <= 1 else [one for test in tests for one in self.run([test])]

    def _go_on_after_crashes(
        self, tests: Sequence[str], attempt: "_Attempt", outcomes: list[Outcome]
    ) -> None:
        root, waiting = self._collect(tests)
        for _ in range(_MAX_CRASHES):
            done = {outcome.test for outcome in outcomes if not outcome.subtest}
            waiting = [test for test in waiting if test not in done]
            if not waiting:
                break
            outcomes.append(Outcome(test=waiting.pop(0), status="failed", message=attempt.last_error))
            if not waiting:
                return
            attempt = self._start([f"{root}/{test}" for test in waiting])
            outcomes += attempt.outcomes
            if attempt.has_ended and attempt.status in _FINISHED:
                return
        raise UsageError(f"pytest did not run to its end: {attempt.last_error}")

    def _collect(self, tests: Sequence[str]) -> tuple[Path, list[str]]:
        lines = self._start(
            tests, "--collect-only", "-o", "verbosity_test_cases=-1", keep_all=True
        ).output.splitlines()
        roots = [line.removeprefix("rootdir: ") for line in lines if line.startswith("rootdir: ")]
        return Path(roots[0]) if roots else self.folder, [
            line for line in lines if re.match(r"\S+::\S", line)
        ]

    def _start(self, tests: Sequence[str], *extra: str, keep_all: bool = False) -> "_Attempt":
        with tempfile.TemporaryDirectory(prefix="rankwise-") as scratch, tempfile.TemporaryFile() as log:
            record, names = Path(scratch, "run.jsonl"), Path(scratch, "tests.txt")
            summary = Path(scratch, "run.json")
            names.write_text("".join(f"{test}\n" for test in tests), encoding="utf-8")
            options = [f"--rankwise-record={record}", "--continue-on-collection-errors", "--maxfail=0"]
            options += [f"--rankwise-json={summary}", "--color=no", "--verbosity=0", *self.options, *extra]
            status = subprocess.run(
                [sys.executable, "-m", "pytest", *options, f"@{names}"],
                cwd=self.folder,
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                check=False,
            ).returncode
            log.seek(0 if keep_all else max(0, log.tell() - _KEPT_OUTPUT_BYTES))
            output = log.read().decode(errors="replace")
            run = read_record(record) if record.exists() else None
            if checked := _checked_in(summary):
                self.checked.append(checked)
        return _Attempt(
            status, output, run.outcomes if run else [], run is not None and run.exit_status is not None
        )


class _Summary(msgspec.Struct):
    checked: Checked


def _checked_in(summary: Path) -> Checked | None:
    """None if pytest did not come to its end, or no test asked for ranks."""
    if not summary.exists():
        return None
    checked = msgspec.json.decode(summary.read_bytes(), type=_Summary).checked
    if checked.is_empty:
        return None
    return msgspec.structs.replace(checked, device_operators=checked.device_operators or None)


@dataclass(frozen=True)
class _Attempt:
    status: int
    output: str
    outcomes: list[Outcome]
    has_ended: bool

    @property
    def last_error(self) -> str:
        causes = Scanner().feed_text(self.output).causes()
        return causes[0].headline if causes else f"pytest ended with status {self.status}"
