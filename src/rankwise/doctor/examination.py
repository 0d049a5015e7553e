"""Runs conformance probes on live ranks, so that one which crashes, hangs or corrupts spoils no other."""

import os
import re
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec
import torch
import torch.distributed as dist

from rankwise._torch.comm.stores import reach_store
from rankwise.devices import conformance
from rankwise.devices.conformance import Place, Probe, Unsupported, Untested, WrongResult
from rankwise.devices.device import Device
from rankwise.doctor import stagers
from rankwise.records.capabilities import Capabilities, Capability, Support
from rankwise.records.finding import FindingError
from rankwise.session import failures
from rankwise.session.drivers.spawn import run_on_fresh_ranks
from rankwise.session.job import Job
from rankwise.session.supervisor.blame import judge
from rankwise.session.supervisor.result import Result

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

PROBES: dict[str, Probe] = conformance.PROBES | stagers.PROBES
PROBE_SECONDS = 60.0
"""Generous, since a first collective may set up a communicator on a busy machine."""

_MAX_DETAIL_CHARACTERS = 200
_SOURCE_PREFIX = re.compile(r"\[[^\]]*:\d+\] ")
_WORST_FIRST: tuple[Support, ...] = ("wrong", "unsupported", "untested")
_FORETOLD: dict[str, Support] = {
    **dict.fromkeys(("deadlock", "missing-rank", "order-mismatch", "group-mismatch"), "hangs"),
    **dict.fromkeys(
        ("stream-race", "host-race", "use-after-free", "buffer-race", "layout-mismatch"), "wrong"
    ),
}

Runner = Callable[[Job], Result]

_known: dict[tuple[Device, str, str], Capability] = {}


class _Answer(msgspec.Struct):
    """One rank's view of one probe."""

    support: Support
    detail: str = ""
    is_harmless: bool = False
    """Whether the rank is as good as new."""


def missing_capabilities(
    device: Device, names: Iterable[str], *, backend: str | None = None, run: Runner = run_on_fresh_ranks
) -> dict[str, str]:
    """Why each of these capabilities is missing, if it is. Each is probed once for a device and backend.

    `names` come from `check_capability_names`. Ranks that cannot start are a `FindingError`, not a lack.
    """
    keys = {name: (device, backend or device.backend, name) for name in names}
    unknown = {name: PROBES[name] for name, key in keys.items() if key not in _known}
    size = min(2, device.count) if device.is_real else 2
    for capability in probe(device, size, unknown, backend=backend, run=run).probed:
        _known[keys[capability.name]] = capability
    return {name: str(_known[key]) for name, key in keys.items() if _known[key].support != "works"}


def probe(
    device: Device,
    size: int,
    probes: Mapping[str, Probe] = PROBES,
    *,
    backend: str | None = None,
    seconds: float = PROBE_SECONDS,
    run: Runner = run_on_fresh_ranks,
) -> Capabilities:
    """Probes share ranks while all goes well. A failure counts only on ranks that ran nothing before it."""

    def attempt(names: list[str]) -> list[Capability]:
        task = _ProbeTask({name: probes[name] for name in names}, seconds)
        result = run(Job(task, device, size, backend=backend, sanitize=False))
        if not all(state.started for state in result.ranks):
            raise FindingError(*judge(result).findings)
        settled = _settled(result, names, seconds)
        # Nothing is settled when the ranks ended badly after several probes that all seemed to work.
        return settled or [capability for name in names for capability in attempt([name])]

    probed: list[Capability] = []
    while len(probed) < len(probes):
        probed += attempt(list(probes)[len(probed) :])
    return Capabilities(
        device=device.name, backend=backend or device.backend, ranks=size, probed=tuple(probed)
    )


def probe_alone(device: Device, size: int, name: str, each: Probe, seconds: float) -> Capability:
    """On new ranks, whose default group has only the device's backend.

    A real device runs unchecked, to show what it does itself. On a virtual one, a checker's finding stands
    for what it foretells.
    """
    # The sanitizer can prove that a rank will never come only once that rank has finished.
    task = _ProbeTask({name: each}, seconds, waits_for_peers=not device.is_virtual)
    result = run_on_fresh_ranks(Job(task, device, size, backend=device.backend, sanitize=device.is_virtual))
    findings = judge(result).findings
    if not all(state.started for state in result.ranks):
        raise FindingError(*findings)
    for finding in findings:
        if finding.severity == "error" and finding.code in _FORETOLD:
            return Capability(name, _FORETOLD[finding.code], _one_line(f"{finding.code}: {finding.message}"))
    return _settled(result, [name], seconds)[0]


def _settled(result: Result, names: list[str], seconds: float) -> list[Capability]:
    """What this run of the ranks has proved about the first few of `names`."""
    settled: list[Capability] = []
    for name in names:
        answers = [
            msgspec.convert(answer, _Answer) for state in result.ranks for answer in state.values(name)
        ]
        if len(answers) < len(result.ranks) or not all(answer.is_harmless for answer in answers):
            return settled or [_failure(result, name, answers, seconds)]
        settled.append(_worst(name, answers) or Capability(name, "works"))
    if judge(result).failed:
        return [_failure(result, names[0], [], seconds)] if len(names) == 1 else []
    return settled


def _worst(name: str, answers: list[_Answer]) -> Capability | None:
    faults = (answer for support in _WORST_FIRST for answer in answers if answer.support == support)
    return next((Capability(name, answer.support, answer.detail) for answer in faults), None)


def _failure(result: Result, name: str, answers: list[_Answer], seconds: float) -> Capability:
    if worst := _worst(name, answers):
        return worst
    if any(state.exit_status == -signal.SIGALRM for state in result.ranks):
        return Capability(name, "hangs", f"it had not ended after {seconds:g} s")
    return Capability(name, "crashes", _one_line(judge(result).findings[0].message))


def _one_line(text: str) -> str:
    line = _SOURCE_PREFIX.sub("", text.strip().partition("\n")[0])
    return line if len(line) <= _MAX_DETAIL_CHARACTERS else f"{line[:_MAX_DETAIL_CHARACTERS]}..."


@dataclass(frozen=True)
class _ProbeTask:
    probes: dict[str, Probe]
    seconds: float
    waits_for_peers: bool = True

    def prepare(self, rank: "Rank") -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It ends a rank even in a call that holds the GIL.
        # A fork of pytest has the project's defaults, under which a sound device could fail a probe.
        warnings.simplefilter("ignore")
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)

    def run(self, rank: "Rank") -> None:
        world = rank.world
        store = reach_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        for name, each in self.probes.items():
            place = Place(world.rank, world.size, world.device, dist.PrefixStore(f"probe/{name}", store))
            answer = self._try(each, place)
            rank.send(name, answer)
            # The ranks keep in step through the store, since the backend is what is in doubt.
            place.store.set(f"rank{world.rank}", str(answer.is_harmless))
            if not answer.is_harmless:
                raise RuntimeError(answer.detail)  # So that peers which wait for this rank are stopped.
            peers = range(world.size) if self.waits_for_peers else ()
            if any(place.store.get(f"rank{peer}") != b"True" for peer in peers):
                return

    def _try(self, each: Probe, place: Place) -> _Answer:
        signal.setitimer(signal.ITIMER_REAL, self.seconds)
        try:
            each(place)
            if place.device.type != "cpu":
                torch.accelerator.synchronize()
        except WrongResult as error:
            return _Answer("wrong", str(error))
        except Unsupported as error:
            return _Answer("unsupported", str(error), is_harmless=True)
        except Untested as error:
            return _Answer("untested", str(error), is_harmless=True)
        except Exception as error:
            if failures.lost_peer(error):
                raise
            return _Answer("unsupported", _one_line(failures.summarize(error)))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return _Answer("works", is_harmless=True)
