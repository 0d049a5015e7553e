"""Gathers the errors in a stretch of output, from all ranks, and picks those that are the cause."""

import re
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

import msgspec

from rankwise.records.finding import name_ranks
from rankwise.triage.causes import BROKEN_HARDWARE, MAX_HEADLINE, Cause, Weight, cause_from
from rankwise.triage.readers.line_errors import error_in_line
from rankwise.triage.readers.lines import MAX_LINE, Line, clean
from rankwise.triage.readers.printed_findings import (
    FINDING_START,
    MAX_FINDING_LINES,
    cause_of_summary,
    causes_of_printed,
)
from rankwise.triage.readers.tracebacks import Error, TracebackReader

CLUES = ("retry", "succe")
_MAX_ERRORS = 512
_MAX_WRITERS = 4096
_MAX_CAUSES = 8
_RETRY_DISTANCE = 40
"""An infrastructure error with more lines than this before the job fails was overcome, by a retry."""
_LAST_LINES = 150
_MAX_QUOTE = 200

_NO_OUTPUT = ("+", "##[", "::", "^^^ +++")
_BAD_NEWS = re.compile(
    r"error|fail|regress|conflict|denied|invalid|dirty|missing|cannot|\bnot\b", re.IGNORECASE
)
_RECOVERY = re.compile(r"retrying|will retry|retry in |succe(?:ss|eded)", re.IGNORECASE)
_DIED = re.compile(r"^a process (?:exited|was killed)|exit (?:code|status) (?:124|13\d)\b")
_FROM_THE_TESTS = re.compile(r"^Command took >|^Watchdog caught|^\S+ \d+/\d+ failed!")
_NEXT_ERROR_IS_FROM = re.compile(
    r"(?:Process|Thread) (\d{1,6}) (?:exited with (?:error code \d+ and )?exception|terminated with the f)"
    r"|^\s*rank +: (\d{1,6}) \(local_rank"
)
_LAST_ERROR_WAS_FROM = re.compile(r"exiting (?:process|thread) (\d{1,6})")
_STARTED = re.compile(r"Started process (\d{1,6}) with pid (\d+)")
_ENDED = re.compile(
    r"^(?P<name>SIG[A-Z]+)\(\d+\), PID: (?P<pid>\d+)"
    r"|^\s*exitcode +: (?P<code>-?\d{1,4}) \(pid"
    r"|failed \(exitcode: (?P<local_code>-?\d{1,4})\) local_rank: (?P<local_rank>\d{1,6})"
    r"|process (?P<rank>\d{1,6}) terminated with signal (?P<spawn_name>SIG[A-Z]+)"
    r"|exit code (?:\d+ )?but got (?P<test_code>-\d{1,2}) for pid"
)
_NAMED_LATECOMERS = re.compile(r"Ranks? ([\d, ]{1,200}) failed to pass monitoredBarrier")
_SIGNAL_NAMES = {-number: number.name for number in signal.Signals}


class _PrintedFinding(Error):
    def causes(self) -> list[Cause]:
        return causes_of_printed(self.lines)


class Scanner:
    def __init__(self) -> None:
        self.errors: list[Error] = []
        self.job_failed = False
        self._readers: dict[tuple[object, ...], TracebackReader] = {}
        self._ranks_by_pid: dict[str, int] = {}
        self._size = 0
        self._ordinary_lines = 0
        """Until the job failed."""
        self._recovered_at = 0
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._local_exit: Error | None = None
        self._finding: list[str] | None = None
        """The lines so far of one of our own findings."""

    @property
    def is_idle(self) -> bool:
        """Whether it has seen nothing but ordinary output."""
        return not (self.errors or self._size) and all(reader.is_idle for reader in self._readers.values())

    @property
    def is_inside_error(self) -> bool:
        """Whether a traceback or a finding is still open."""
        return self._finding is not None or any(reader.awaits_error for reader in self._readers.values())

    @property
    def last_error(self) -> Error | None:
        return self.errors[-1] if self.errors else None

    @property
    def has_unfinished_traceback(self) -> bool:
        return any(reader.is_unfinished for reader in self._readers.values())

    def feed(self, line: Line) -> bool:
        """Says whether the line stands by itself, outside any traceback or finding."""
        text = line.text
        if (self._finding or text.startswith("error[")) and self._read_finding(text):
            return False
        reader = self._readers.get(line[1:]) or self._add_reader(line)
        if text:
            self._last_lines.append(text)
        if "rocess" in text or "rank" in text or "hread" in text or "exit" in text:
            self._follow_ranks(text[:2000], reader)
        rest = reader.feed(text)
        if not rest:
            return False
        if error := error_in_line(rest):
            error.rank = line.rank
            reader.add_line_error(error)
        elif not self.job_failed:
            self._ordinary_lines += 1
            if self.errors and _RECOVERY.search(rest):
                self._recovered_at = self._ordinary_lines
        return True

    def pass_over(self, raw: str) -> None:
        """Stands for `feed`, with a line that is known to be ordinary output."""
        self._last_lines.append(raw)
        self._ordinary_lines += not self.job_failed

    def feed_text(self, text: str) -> "Scanner":
        for raw in text.splitlines():
            for line in clean(raw[:MAX_LINE]):
                self.feed(line)
        return self

    def note_job_failed(self, words: str) -> None:
        self.job_failed = True
        if re.search(r"exit(?:ed with)? (?:code|status)", words):
            self._add(Error(self._with_last_output(words), weight=Weight.WRAPPER))
        else:
            self._add(Error([words], weight=Weight.HINT))

    def causes(self) -> list[Cause]:
        """The heaviest errors, each with the ranks that had it."""
        return self.choose(self.standing_causes())[:_MAX_CAUSES]

    def choose(self, found: Sequence[Cause]) -> list[Cause]:
        if not found:
            return []
        weight = max(cause.weight for cause in found)
        chosen = _merge_ranks(cause for cause in found if cause.weight is weight)
        if weight in (Weight.LOST_PEER, Weight.TIMEOUT):
            return [self._blame_the_absent(chosen[0], found)]
        if weight is Weight.HINT:
            before = "\n".join(cause.headline for cause in chosen[-_MAX_CAUSES:-1])
            chosen = [msgspec.structs.replace(chosen[-1], stack=before)]
        elif weight is not Weight.ERROR:
            chosen = [_with_place(next((cause for cause in chosen if cause.ranks), chosen[0]), chosen)]
        return [_in_context(cause, found) for cause in chosen]

    def standing_causes(self) -> list[Cause]:
        """All of them, but for trouble with the infrastructure that the job got over."""
        causes = []
        for error in self._current_errors():
            for cause in error.causes():
                if cause.weight is not Weight.INFRASTRUCTURE or not self._was_overcome(error, cause):
                    causes.append(cause)
        return _without_survived(causes)

    def _was_overcome(self, error: Error, cause: Cause) -> bool:
        """It explains a failure only if it is the job's last word."""
        allowed = 0 if _RECOVERY.search(cause.headline) else _RETRY_DISTANCE
        return self._ordinary_lines - error.seen_at > allowed or self._recovered_at > error.seen_at

    def _with_last_output(self, words: str) -> list[str]:
        """A script that only prints a complaint and exits has left no other trace."""
        lines = []
        for raw in self._last_lines:
            text = clean(raw)[0].text[:_MAX_QUOTE]
            if not text.startswith(_NO_OUTPUT) and text.strip() not in words:
                lines.append(text.strip())
        if not lines:
            return [words]
        telling = [text for text in lines if _BAD_NEWS.search(text)][-2:] or lines[-1:]
        return [f"{words} Before that: {' / '.join(telling)}", *lines[-10:]]

    def _read_finding(self, text: str) -> bool:
        if FINDING_START.match(text):
            self._finding = [text]
            self._add(_PrintedFinding(self._finding, weight=Weight.ERROR, is_marked=True))
        elif self._finding and (not text or text.startswith("  ")):
            if len(self._finding) < MAX_FINDING_LINES:
                self._finding.append(text[:MAX_HEADLINE])
        else:
            self._finding = None
        return self._finding is not None

    def _current_errors(self) -> list[Error]:
        errors = [error for error in self.errors if not error.is_replaced]
        # After the first, a build's errors mostly follow from it.
        first = next((error for error in errors if error.is_build_error), None)
        return [error for error in errors if not error.is_build_error or error is first]

    def _add_reader(self, line: Line) -> TracebackReader:
        if len(self._readers) >= _MAX_WRITERS:
            del self._readers[next(iter(self._readers))]
        reader = self._readers[line[1:]] = TracebackReader(self._add, line.rank)
        return reader

    def _add(self, error: Error) -> None:
        error.seen_at = self._ordinary_lines
        if len(self.errors) >= _MAX_ERRORS:
            self.errors = _thinned(self._current_errors())
        self.errors.append(error)

    def _follow_ranks(self, text: str, reader: TracebackReader) -> None:
        if found := _NEXT_ERROR_IS_FROM.search(text):
            reader.rank = int(found[1] or found[2])
            self._size = max(self._size, reader.rank + 1)
        elif (found := _LAST_ERROR_WAS_FROM.search(text)) and reader.last:
            reader.last.rank = int(found[1])
        elif (found := _STARTED.search(text)) and len(self._ranks_by_pid) < _MAX_WRITERS:
            self._ranks_by_pid[found[2]] = int(found[1])
            self._size = max(self._size, int(found[1]) + 1)
        elif found := _ENDED.search(text):
            self._add_exit(found, reader)

    def _add_exit(self, found: re.Match[str], reader: TracebackReader) -> None:
        code = found["code"] or found["local_code"] or found["test_code"]
        name = found["name"] or found["spawn_name"] or _SIGNAL_NAMES.get(int(code))
        number = found["rank"] or found["local_rank"]
        rank = int(number) if number else self._ranks_by_pid.get(found["pid"], reader.rank)
        if found["code"] and self._local_exit:
            self._local_exit.is_replaced = True  # torchrun's table follows, and it has the global rank.
        if name == "SIGTERM" and not found["local_code"]:
            return
        weight = {None: Weight.WRAPPER, "SIGTERM": Weight.WRAPPER, "SIGABRT": Weight.ABORT}.get(
            name, Weight.CRASH
        )
        words = f"a process was killed by {name}" if name else f"a process exited with status {code}"
        error = Error(
            [f"{words} (segmentation fault)" if name == "SIGSEGV" else words], rank=rank, weight=weight
        )
        if found["test_code"] and reader.last:
            # MultiProcessTestCase reports a crash of rank 0 as a failed comparison of exit codes.
            reader.last.weight, error.rank = Weight.WRAPPER, 0
        if found["local_code"]:
            self._local_exit = error
        self._add(error)

    def _blame_the_absent(self, cause: Cause, found: Sequence[Cause]) -> Cause:
        """A rank that waited in vain is not at fault. If all but one waited, that one is."""
        if named := _NAMED_LATECOMERS.search(cause.headline):
            return msgspec.structs.replace(cause, ranks=tuple(map(int, re.findall(r"\d{1,6}", named[1]))))
        weights = (Weight.LOST_PEER, Weight.TIMEOUT)
        waiting = {rank for other in found if other.weight in weights for rank in other.ranks}
        if not waiting:
            return cause
        absent = tuple(rank for rank in range(self._size) if rank not in waiting)
        note = f"{name_ranks(waiting)} waited for a peer or lost one"
        if len(absent) == 1:
            note += f", and only {name_ranks(absent)} did not"
        return msgspec.structs.replace(cause, ranks=absent if len(absent) == 1 else (), note=note)


def causes_in(report: str, output: str, summary: str) -> list[Cause]:
    """Why a test failed, given the texts. The output, which can be long, is read only if it is needed."""
    return causes_of(Scanner().feed_text(report), lambda: Scanner().feed_text(output), summary or report)


def causes_of(report: Scanner, read_output: Callable[[], Scanner], summary: str) -> list[Cause]:
    """Why a test failed. Its output counts only if the report points to a failure somewhere else."""
    errors = [error for error in report.errors if not error.is_replaced]
    raised = [error for error in errors if error.is_marked] or [error for error in errors if error.frames]
    own = _causes_of_all(raised)
    if own and all(cause.weight is Weight.WRAPPER for cause in own):
        own += _causes_of_all(error for error in errors if error not in raised)
    own = own or [cause_of_summary(summary)]
    weight = max(cause.weight for cause in own)
    if weight > Weight.TIMEOUT:
        return report.choose(own)
    output = read_output()
    if weight is Weight.TIMEOUT:
        return output.choose(own + [cause for cause in output.causes() if cause.ranks or cause.note])
    return output.choose(
        own + [cause for cause in output.standing_causes() if cause.weight is not Weight.HINT]
    )


def _causes_of_all(errors: Iterable[Error]) -> list[Cause]:
    return [cause for error in errors for cause in error.causes()]


def _without_survived(found: Sequence[Cause]) -> list[Cause]:
    """If the job went on to hang or die after trouble with the network, that trouble was not the cause.

    An exception, though, is how a process that then exits has died.
    """
    kept = []
    has_gone_on = has_died = False
    for cause in reversed(found):
        is_passing = cause.weight is Weight.INFRASTRUCTURE and not BROKEN_HARDWARE.search(cause.headline)
        if not (is_passing and (has_gone_on or (has_died and not cause.stack))):
            kept.append(cause)
        has_gone_on |= _is_of_the_tests(cause)
        has_died |= bool(_DIED.search(cause.headline))
    return kept[::-1]


def _is_of_the_tests(cause: Cause) -> bool:
    has_waited = cause.weight in (Weight.LOST_PEER, Weight.TIMEOUT) and bool(cause.stack)
    return has_waited or cause.weight is Weight.ABORT or bool(_FROM_THE_TESTS.match(cause.headline))


def _thinned(errors: Sequence[Error]) -> list[Error]:
    """Makes room by dropping repeats, and then the later errors of each weight."""
    kept: dict[tuple[str, int | None], Error] = {}
    counts: Counter[Weight] = Counter()
    for error in errors:
        cause = cause_from(error.lines[0])
        weight = error.weight or cause.weight
        if (cause.shape, error.rank) not in kept and counts[weight] < _MAX_ERRORS // 2 // len(Weight):
            kept[cause.shape, error.rank] = error
            counts[weight] += 1
    return list(kept.values())


def _merge_ranks(causes: Iterable[Cause]) -> list[Cause]:
    merged: list[Cause] = []
    for cause in causes:
        index = next((index for index, other in enumerate(merged) if other.is_like(cause)), None)
        if index is None:
            merged.append(cause)
        else:
            ranks = tuple(sorted({*merged[index].ranks, *cause.ranks}))
            merged[index] = msgspec.structs.replace(merged[index], ranks=ranks)
    return merged


def _with_place(cause: Cause, others: Sequence[Cause]) -> Cause:
    """A launcher knows which rank crashed, and faulthandler knows where."""
    placed = next((other for other in (cause, *others) if other.location), cause)
    return msgspec.structs.replace(cause, location=placed.location, stack=placed.stack)


def _in_context(cause: Cause, found: Sequence[Cause]) -> Cause:
    """Adds what the lighter errors tell: the rank that ended first, the test, and who only lost a peer."""
    bystanders = {rank for other in found if other.weight is Weight.LOST_PEER for rank in other.ranks}
    ranks = cause.ranks
    if not ranks:
        ended = {rank for other in found if other.weight is Weight.WRAPPER for rank in other.ranks}
        ranks = tuple(sorted(ended - bystanders))
    bystanders -= set(ranks)
    return msgspec.structs.replace(
        cause,
        ranks=ranks,
        test=cause.test or next((other.test for other in found if other.test), ""),
        note=f"{name_ranks(bystanders)} only lost a peer" if bystanders else cause.note,
    )
