"""Judges a job afterwards from its stored event logs, as an overseer would have if it had seen every rank."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from rankwise.instruments.catalogue import is_communication
from rankwise.instruments.evidence import nothing_checked
from rankwise.instruments.scope import Scope
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding, Location, has_error, locate, name_ranks
from rankwise.records.run import Attachment, Environment, Outcome, Run, Timeline, TimelineCall
from rankwise.sanitize.matching.trimming import Alignment, last_stall
from rankwise.session import event_log
from rankwise.session.supervisor.blame import fold
from rankwise.session.supervisor.outcomes import outcome_of_findings
from rankwise.session.supervisor.overseer.archive import SUFFIX, StoredLog
from rankwise.session.supervisor.overseer.worlds import Member, Tidings, Worlds
from rankwise.support.errors import UsageError

_SETTLING_LOOKS = 4
"""A watcher reports a fault once it has stood for a while, so it is asked again at later times."""


def read_event_logs(folder: Path) -> Run:
    """One outcome for each world. The folder may have a subfolder for each machine."""
    logs = [StoredLog(path) for path in sorted(folder.rglob(f"*{SUFFIX}"))]
    if not logs:
        raise UsageError(f"{folder} holds no event log; write those with rankwise exec --events")
    by_world: defaultdict[str, list[StoredLog]] = defaultdict(list)
    for log in logs:
        by_world[log.preface.joined.world if log.preface.joined else ""].append(log)
    outcomes = []
    checked = Checked()
    above_failures: set[tuple[str, int]] = set()
    # The processes that joined no world come last, since a launcher only repeats its ranks' failure.
    for name, members in sorted(by_world.items(), key=lambda world: not world[0]):
        if not name:
            members = [log for log in members if _identity(log) not in above_failures]
        if not members:
            continue
        outcome, checked_here = _judge(name, members)
        outcomes.append(outcome)
        checked += checked_here
        if outcome.status == "failed":
            above_failures.update(ancestor for log in members for ancestor in _ancestors(log))
    has_failed = any(outcome.status == "failed" for outcome in outcomes)
    if not has_failed:
        warnings = nothing_checked(checked, _scope_of(logs[0]), is_device_named=False)
        outcomes[0] = msgspec.structs.replace(outcomes[0], findings=(*outcomes[0].findings, *warnings))
    return Run(environment=Environment(), outcomes=outcomes, exit_status=int(has_failed))


def _identity(log: StoredLog) -> tuple[str, int]:
    return log.preface.hello.machine, log.preface.hello.pid


def _ancestors(log: StoredLog) -> list[tuple[str, int]]:
    return [(log.preface.hello.machine, pid) for pid in log.preface.hello.ancestors]


def _scope_of(log: StoredLog) -> Scope:
    return Scope(log.preface.device, 1, log.preface.ignored, packages=log.preface.packages)


def _judge(name: str, logs: Sequence[StoredLog]) -> tuple[Outcome, Checked]:
    first, scope = logs[0].preface, _scope_of(logs[0])
    try:
        with scope.in_force():
            findings, tidings = _Replay(scope, logs).run()
    except msgspec.DecodeError as error:
        raise UsageError(f"{logs[0].path.parent}: damaged event log: {error}") from error
    title = f"{first.hello.program} (world {name[:12]})" if name else first.hello.program
    return outcome_of_findings(title, first.device.name, findings, tidings.attachments), tidings.checked


class _Replay:
    def __init__(self, scope: Scope, logs: Sequence[StoredLog]) -> None:
        self._logs = logs
        self._worlds = Worlds(scope, may_lack_ranks=True)
        self._members = [self._admit(log) for log in logs]
        dropped = {member.state.rank: log.preface.dropped for member, log in self._pairs()}
        self._alignment = Alignment(dropped)
        self._ends: dict[Member, event_log.Ended] = {}

    def run(self) -> tuple[list[Finding], Tidings]:
        # In turns, so that few calls wait for their partners at any time.
        for _ in itertools.zip_longest(*(self._feed(member, log) for member, log in self._pairs())):
            pass
        # First as things stood before the job was killed, since a deadlock is proved among living ranks.
        tidings = Tidings()
        for second in range(_SETTLING_LOOKS):
            tidings.add(self._worlds.poll(second))
        unfinished = [member for member in self._members if member.world and member.state.is_busy]
        self._worlds.is_stopping = True
        for member, ended in self._ends.items():
            self._worlds.hear_end(member, ended)
        tidings.add(self._worlds.poll(_SETTLING_LOOKS, is_last=True))
        findings = fold(tidings.findings)
        if not has_error(findings):
            findings += fold(tidings.casualties)
        if not has_error(findings):
            findings += self._gaps(unfinished, tidings.attachments)
        return sorted(findings, key=lambda finding: finding.severity != "error"), tidings

    def _pairs(self) -> list[tuple[Member, StoredLog]]:
        return list(zip(self._members, self._logs, strict=True))

    def _admit(self, log: StoredLog) -> Member:
        member = self._worlds.admit(log.preface.hello)
        if log.preface.joined is not None:
            self._worlds.hear(member, [event_log.encode(log.preface.joined)])
        return member

    def _feed(self, member: Member, log: StoredLog) -> Iterator[None]:
        remaining = _frames_before_the_echo(log)
        for batch in log.batches():
            frames = []
            for frame in batch:
                remaining -= 1
                if frame[0] == event_log.ENTRY and isinstance(
                    end := event_log.decode(frame), event_log.Ended
                ):
                    self._ends[member] = end
                elif remaining < 0:
                    continue
                elif not is_communication(frame) or self._alignment.keeps(member.state.rank, frame[1:]):
                    frames.append(frame)
            self._worlds.hear(member, frames)
            yield

    def _gaps(self, unfinished: list[Member], attachments: list[Attachment]) -> list[Finding]:
        """No fault was found. That is a pass only if every rank was heard to its end."""
        findings = []
        joined = self._logs[0].preface.joined
        ranks = {member.state.rank for member in self._members}
        if joined is not None and (absent := set(range(joined.size)) - ranks):
            message = f"there is no event log of {name_ranks(absent)}, so the world's calls were not matched"
            hint = "gather the logs of every machine. A rank that died before it joined has none."
            findings.append(
                Finding(code="incomplete-run", message=message, hint=hint, ranks=tuple(sorted(absent)))
            )
        elif unfinished:
            findings.append(_cut_off(unfinished, attachments))
        if dropped := max(log.preface.dropped.total for log in self._logs):
            message = f"a log has dropped its first {dropped:,} calls, so those were not matched here"
            findings.append(Finding(code="unwatched", severity="warning", message=message))
        return findings


def _frames_before_the_echo(log: StoredLog) -> int:
    """A kill reaches the ranks one by one, and the later ones wake with an error that hides their wait."""
    frames = [frame for batch in log.batches() for frame in batch]
    entries = [event_log.decode(frame) for frame in frames if frame[0] == event_log.ENTRY]
    if any(isinstance(entry, event_log.Failed) and entry.failure.lost_peer for entry in entries):
        places = [index for index, frame in enumerate(frames) if is_communication(frame)]
        stall = last_stall([frames[index][1:] for index in places])
        if stall is not None:
            return places[stall] + 1
    return len(frames)


def _cut_off(unfinished: list[Member], attachments: list[Attachment]) -> Finding:
    """No cycle was proved, so the ranks that others waited for were busy or stuck outside any call."""
    last_calls: dict[int, TimelineCall] = {}
    open_calls: dict[int, TimelineCall] = {}
    for timeline in attachments:
        for call in timeline.calls if isinstance(timeline, Timeline) else ():
            last_calls[call.rank] = call
            if call.waits_for:
                open_calls.setdefault(call.rank, call)
    awaited = {rank for call in open_calls.values() for rank in call.waits_for} - set(open_calls)
    ranks = [member.state.rank for member in unfinished]
    message = f"the job was killed while {name_ranks(ranks)} still ran"
    if awaited:
        message = f"the job was killed while {name_ranks(open_calls)} waited for {name_ranks(awaited)}"
    locations: list[Location] = []
    for member in sorted(unfinished, key=lambda member: member.state.rank not in awaited):
        rank = member.state.rank
        shown = open_calls.get(rank) or last_calls.get(rank)
        if rank not in open_calls:
            locations += locate(member.state.stack.user_line, rank, "stood here")
        if shown is not None and shown.location is not None:
            note = f"waited in {shown.op}" if rank in open_calls else f"its last call, {shown.op}"
            locations.append(msgspec.structs.replace(shown.location, note=note))
    return Finding(
        code="timeout", message=message, ranks=tuple(sorted(awaited or ranks)), locations=tuple(locations)
    )
