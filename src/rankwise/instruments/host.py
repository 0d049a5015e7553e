"""Runs the instruments of one process, and keeps one that crashes from harming the program."""

import contextlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from rankwise.instruments.catalogue import CHECKERS, Checker
from rankwise.instruments.scope import Scope
from rankwise.records.finding import Finding, FindingError
from rankwise.records.ignoring import ignored_codes, is_ignored
from rankwise.records.instrument import Instrument
from rankwise.records.run import Attachment

INSTRUMENT_CRASHED = "instrument-crashed"


class Sink(Protocol):
    """Where all that a process's instruments see goes. Any thread may use it."""

    def report(self, finding: Finding) -> None: ...

    def attach(self, attachment: Attachment) -> None: ...

    def publish(self, frame: bytes) -> None:
        """A checker's number, then its event. A number alone says that the checker has crashed."""


@dataclass
class Seat:
    """A process's place among the ranks. Under another launcher it is known only once they meet."""

    rank: int
    size: int
    device: str


def crash_finding(checker: str, error: BaseException, ranks: tuple[int, ...] = ()) -> Finding:
    return Finding(
        code=INSTRUMENT_CRASHED,
        message=f"with torch {torch_version()}, the {checker} checks crashed and were switched off: "
        f"{type(error).__name__}: {error}",
        hint="this is a fault in Rankwise, and the run went on without these checks. "
        f"To accept that, ignore {INSTRUMENT_CRASHED}.",
        ranks=ranks,
        details="".join(traceback.format_exception(error)),
    )


def split_off_crashes(findings: Iterable[Finding]) -> tuple[list[Finding], list[Finding]]:
    """Those of crashed checkers, and the others. A crash fails the run, but stops and explains nothing."""
    crashes, others = [], []
    for finding in findings:
        if finding.code == INSTRUMENT_CRASHED:
            crashes.append(finding)
        else:
            others.append(finding)
    return crashes, others


def torch_version() -> str:
    """Without loading torch into a process that only watches."""
    if "torch" in sys.modules:
        return str(sys.modules["torch"].__version__)
    import importlib.metadata

    return importlib.metadata.version("torch")


class Host:
    def __init__(self, sink: Sink, seat: Seat) -> None:
        self.sink = sink
        self.seat = seat
        self._slots: list[_Slot] = []

    def start(self, scope: Scope, checkers: Iterable[Checker] = CHECKERS) -> None:
        for checker in checkers:
            slot = _Slot(self, checker)
            with slot.guard():
                slot.instrument = checker.instrument(scope)
                if slot.instrument is not None:
                    self._slots.append(slot)
                    slot.instrument.start(slot)

    def report(self, finding: Finding) -> None:
        """For a finding that no instrument made."""
        if not is_ignored(finding):
            self.sink.report(finding)

    def mute(self) -> None:
        """What a rank does after it has failed or skipped would only hide the cause."""
        for slot in self._slots:
            slot.is_muted = True

    def explain(self, error: BaseException) -> Finding | None:
        for slot in self._slots:
            if slot.instrument is None:
                continue
            with slot.guard():
                finding = slot.instrument.explain(error)
                if finding is not None and not is_ignored(finding):
                    return finding
        return None

    def end(self, *, finished: bool) -> None:
        """`finished`: the program ended without an error, so what it left undone is a fault."""
        for slot in self._slots:
            with slot.guard():
                if finished and slot.instrument is not None:
                    slot.instrument.finish()
        while self._slots:
            slot = self._slots.pop()
            with slot.guard():
                if slot.instrument is not None:
                    slot.instrument.stop()


class _Slot:
    """Holds one checker's instrument, and is its `Reporter`."""

    def __init__(self, host: Host, checker: Checker) -> None:
        self._host = host
        self._checker = checker
        self._prefix = bytes([checker.number])
        self.instrument: Instrument | None = None
        self.is_muted = False

    @property
    def rank(self) -> int:
        return self._host.seat.rank

    @property
    def size(self) -> int:
        return self._host.seat.size

    @property
    def device(self) -> str:
        return self._host.seat.device

    def wants(self, code: str) -> bool:
        return code not in ignored_codes()

    def report(self, finding: Finding) -> None:
        if not self.is_muted:
            self._host.report(finding)

    def attach(self, attachment: Attachment) -> None:
        self._host.sink.attach(attachment)

    def publish(self, event: bytes) -> None:
        if not self.is_muted:
            self._host.sink.publish(self._prefix + event)

    def crashed(self, error: Exception) -> None:
        instrument, self.instrument = self.instrument, None
        self.report(crash_finding(self._checker.name, error, (self.rank,)))
        self.publish(b"")  # Its watcher would draw wrong conclusions from the silence that follows.
        if instrument is not None:
            with contextlib.suppress(Exception):
                instrument.stop()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except FindingError as error:
            self.report(error.finding)
        except Exception as error:
            self.crashed(error)
