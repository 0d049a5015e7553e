"""Runs a rank's instruments, and keeps one that crashes from harming the run."""

import contextlib
import traceback
from collections.abc import Callable, Iterator

from rankwise.launch.rank_process import Uplink
from rankwise.records.errors import FindingError
from rankwise.records.finding import Finding
from rankwise.records.ignoring import ignored_codes
from rankwise.records.instrument import Instrument
from rankwise.records.record_file import encode
from rankwise.records.run import Attachment
from rankwise.session.instruments import parts
from rankwise.session.job import Job
from rankwise.session.messages import Attached, Reported


def crash_finding(part: str, error: BaseException, ranks: tuple[int, ...] = ()) -> Finding:
    return Finding(
        code="instrument-crashed",
        severity="warning",
        message=f"the {part} checks crashed and were switched off: {type(error).__name__}: {error}",
        hint="this is a fault in Rankwise. The run went on without these checks.",
        ranks=ranks,
        details="".join(traceback.format_exception(error)),
    )


class RankProbe:
    """The `Probe` of one instrument. Its events start with one byte that says whose they are."""

    def __init__(self, uplink: Uplink, rank: int, size: int, device: str, part: str = "") -> None:
        self.rank, self.size, self.device = rank, size, device
        self._uplink = uplink
        self._part = part
        self._prefix = bytes([list(parts()).index(part)]) if part else b""
        self.instrument: Instrument | None = None
        self.is_muted = False

    def wants(self, code: str) -> bool:
        return code not in ignored_codes()

    def report(self, finding: Finding) -> None:
        if self.wants(finding.code) and not self.is_muted:
            self._uplink.send(encode(Reported(finding)))

    def attach(self, attachment: Attachment) -> None:
        self._uplink.send(encode(Attached(attachment)))

    def publish(self, event: bytes) -> None:
        if not self.is_muted:
            self._uplink.publish(self._prefix + event)

    def crashed(self, error: Exception) -> None:
        instrument, self.instrument = self.instrument, None
        self.report(crash_finding(self._part, error, (self.rank,)))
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


class Instruments:
    def __init__(self) -> None:
        self._probes: list[RankProbe] = []

    def start(self, job: Job, make_probe: Callable[[str], RankProbe]) -> None:
        for name, part in parts().items():
            probe = make_probe(name)
            with probe.guard():
                probe.instrument = part.instrument(job) if hasattr(part, "instrument") else None
                if probe.instrument is not None:
                    self._probes.append(probe)
                    probe.instrument.start(probe)

    def mute(self) -> None:
        """What a rank does after it has failed or skipped would only hide the cause."""
        for probe in self._probes:
            probe.is_muted = True

    def explain(self, error: BaseException) -> Finding | None:
        for probe in self._probes:
            with probe.guard():
                finding = probe.instrument and probe.instrument.explain(error)
                if finding and probe.wants(finding.code):
                    return finding
        return None

    def end(self, *, finished: bool) -> None:
        for probe in self._probes:
            with probe.guard():
                if finished and probe.instrument is not None:
                    probe.instrument.finish()
        while self._probes:
            probe = self._probes.pop()
            with probe.guard():
                if probe.instrument is not None:
                    probe.instrument.stop()
