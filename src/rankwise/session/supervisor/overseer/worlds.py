"""Sorts event logs into worlds, and says what went wrong in each. The logs may be live or stored."""

import dataclasses
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from rankwise.instruments.catalogue import is_communication
from rankwise.instruments.host import split_off_crashes
from rankwise.instruments.scope import Scope
from rankwise.instruments.watchers import Watchers
from rankwise.launch.output import Transcript
from rankwise.launch.process.stacks import Stack
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding, has_error, name_ranks
from rankwise.records.ignoring import is_ignored
from rankwise.records.run import Attachment
from rankwise.session import event_log
from rankwise.session.supervisor.blame import judge
from rankwise.session.supervisor.result import RankState, Result

_MOST_EVENTS_WITHOUT_ALL = 200_000
"""The calls of a world with absent ranks never meet, so they would pile up for ever."""


@dataclass
class Tidings:
    """What has become known since the last look."""

    findings: list[Finding] = field(default_factory=list)
    """From the checkers. They count whatever the program makes of them."""
    casualties: list[Finding] = field(default_factory=list)
    """Processes that failed or died. A program may expect that, so they count only if it fails too."""
    attachments: list[Attachment] = field(default_factory=list)
    checked: Checked = field(default_factory=Checked)
    supervised: Checked = field(default_factory=Checked)
    """What a supervisor among the processes has checked, and has judged by itself."""

    def add(self, other: "Tidings") -> None:
        self.findings += other.findings
        self.casualties += other.casualties
        self.attachments += other.attachments
        self.checked += other.checked
        self.supervised += other.supervised


@dataclass(eq=False)
class Member:
    """One process. It is in one world at a time, or in none."""

    hello: event_log.Hello
    state: RankState
    world: "Gathering | None" = None
    reported: list[Finding] = field(default_factory=list)
    last_frames: dict[int, bytes] = field(default_factory=dict)
    """Each checker's last, while there is no world: that it has crashed, or what it has counted."""


class Gathering:
    """The members of one world that have come so far."""

    def __init__(self, scope: Scope) -> None:
        self.size = scope.size
        self.watchers = Watchers(scope)
        self.members: dict[int, Member] = {}
        self.states: dict[int, RankState] = {}
        self.findings: list[Finding] = []
        self.is_doomed = False
        """A watcher has found an error, after which the ranks may hang or compute nonsense."""
        self._events = 0

    @property
    def running(self) -> list[Member]:
        return [self.members[rank] for rank, state in self.states.items() if state.is_busy]

    @property
    def is_whole(self) -> bool:
        return len(self.states) == self.size

    def receive(self, rank: int, frames: Sequence[bytes]) -> None:
        self._events += len(frames)
        if not self.is_whole and self._events > _MOST_EVENTS_WITHOUT_ALL:
            self.watchers.give_up()
        self.watchers.receive(rank, frames)

    def expect_no_more(self) -> None:
        for rank in range(self.size):
            self.watchers.rank_ended(rank, cleanly=False)


class Worlds:
    def __init__(self, scope: Scope, *, may_lack_ranks: bool = False) -> None:
        """`may_lack_ranks`: a world may have ranks on other machines, whose logs are matched afterwards."""
        self.scope = scope
        self._may_lack_ranks = may_lack_ranks
        self._ranks_pids: set[int] = set()
        self.open: dict[str, Gathering] = {}
        self.is_stopping = False
        """The run is being ended, so a process that is killed has done nothing wrong."""
        self._tidings = Tidings()
        self._troubled_pids: set[int] = set()
        """The processes above one that failed. When they fail too, that is only an echo."""
        self._failed_alone: list[Member] = []
        self._failed_since_poll: set[Member] = set()

    def admit(self, hello: event_log.Hello) -> Member:
        if hello.size > 1:
            self._ranks_pids.add(hello.pid)
        return Member(hello, RankState(hello.rank, started=True))

    def hear(self, member: Member, frames: Iterable[bytes]) -> None:
        events: list[bytes] = []
        for frame in frames:
            if frame[0] != event_log.ENTRY:
                events.append(frame)
                continue
            self._pass_on(member, events)
            events = []
            self._hear_entry(member, event_log.decode(frame))
        self._pass_on(member, events)

    def hear_end(self, member: Member, end: event_log.Ended) -> None:
        """The process's log has ended. Only its parent learns its status, so that is told from its stack."""
        state, stack, fatal_signal = member.state, end.stack, end.fatal_signal
        if member.world is None:
            self._count_lone_process(member)
        if state.stopped or (state.exit_status is not None and fatal_signal is None):
            state.exit_status = state.exit_status or 0
            state.stack = state.stack if state.stack.threads else stack
            return
        state.stack = stack
        state.exit_status = -(fatal_signal or (signal.SIGTERM if stack.threads else signal.SIGKILL))
        # A launcher kills the other ranks when one fails, and a program may kill its idle workers.
        is_first = member.world is not None and not self.is_stopping and not self._is_troubled(member.world)
        state.crashed = fatal_signal is not None or is_first
        state.stopped = not state.crashed
        self._note_trouble(member, is_fault=state.crashed)

    def stopped(self, member: Member, stack: Stack) -> None:
        """The overseer is about to end this process."""
        member.state.stopped, member.state.stack = True, stack
        self._note_trouble(member, is_fault=False)

    def poll(self, now: float, *, is_last: bool = False) -> Tidings:
        for name, world in list(self.open.items()):
            if is_last:
                world.expect_no_more()
            found = [one for one in world.watchers.poll(now) if not is_ignored(one, self.scope.ignored)]
            world.findings += found
            world.is_doomed = world.is_doomed or has_error(split_off_crashes(found)[1])
            self._tidings.findings += found
            if is_last or (world.is_whole and self._all_have_exited(world)):
                self._conclude(self.open.pop(name))
        self._conclude_lone_processes()
        self._failed_since_poll.clear()
        tidings, self._tidings = self._tidings, Tidings()
        return tidings

    def _pass_on(self, member: Member, events: list[bytes]) -> None:
        if member.world is not None:
            member.world.receive(member.state.rank, events)
        else:
            member.last_frames.update({event[0]: event for event in events})

    def _hear_entry(self, member: Member, entry: event_log.Entry) -> None:
        match entry:
            case event_log.Joined():
                self._join(member, entry)
            case event_log.Found() if not member.state.stopped:
                self._tidings.findings.append(entry.finding)
                (member.world.findings if member.world else member.reported).append(entry.finding)
            case event_log.Kept():
                self._tidings.attachments.append(entry.attachment)
            case event_log.Supervised():
                self._tidings.supervised += entry.checked
            case event_log.Failed() if not member.state.stopped:
                member.state.failures.append(entry.failure)
                self._drop_early_echoes(member)
                self._note_trouble(member, is_fault=True)
            case event_log.Left():
                self._leave(member, entry.status)
            case event_log.Ended():
                self.hear_end(member, entry)

    def _join(self, member: Member, entry: event_log.Joined) -> None:
        self._leave(member, 0)
        if entry.world not in self.open:
            self.open[entry.world] = Gathering(dataclasses.replace(self.scope, size=entry.size))
        world = member.world = self.open[entry.world]
        member.state = world.states[entry.rank] = RankState(entry.rank, started=True)
        world.members[entry.rank] = member
        world.findings += member.reported
        world.receive(entry.rank, [frame for frame in member.last_frames.values() if len(frame) == 1])
        member.reported, member.last_frames = [], {}
        self._ranks_pids.add(member.hello.pid)

    def _leave(self, member: Member, status: int) -> None:
        state = member.state
        state.finished, state.exit_status = status == 0, status
        if status != 0 and not state.failures and not state.stopped:
            state.crashed = True
            self._note_trouble(member, is_fault=True)
        elif member.world is not None:
            member.world.watchers.rank_ended(state.rank, cleanly=True)

    def _drop_early_echoes(self, failed: Member) -> None:
        """Logs are read one after the other, so a parent's failure may be heard just before its cause."""
        for earlier in list(self._failed_alone):
            if earlier in self._failed_since_poll and earlier.hello.pid in failed.hello.ancestors:
                self._failed_alone.remove(earlier)
        self._failed_since_poll.add(failed)

    def _note_trouble(self, member: Member, *, is_fault: bool) -> None:
        if member.world is not None:
            member.world.watchers.rank_ended(member.state.rank, cleanly=False)
        elif is_fault and member.hello.pid not in self._troubled_pids:
            self._failed_alone.append(member)
        if is_fault or member.world is not None:
            self._troubled_pids.update(member.hello.ancestors)

    def _is_troubled(self, world: Gathering) -> bool:
        if has_error(world.findings) or any(one.failures or one.crashed for one in world.states.values()):
            return True
        # A rank may have failed before it could join.
        return not world.is_whole and bool(self._troubled_pids)

    def _all_have_exited(self, world: Gathering) -> bool:
        return all(state.exit_status is not None for state in world.states.values())

    def _conclude(self, world: Gathering) -> None:
        states = [world.states[rank] for rank in sorted(world.states)]
        is_cut_short = any(state.stopped or state.is_busy for state in states)
        self._tidings.attachments += world.watchers.attachments()
        self._tidings.checked += replace(world.watchers.checked(), ranks=len(states))
        if not world.is_whole:
            self._tidings.checked += Checked(not_checked=("matching (some ranks were not heard here)",))
            has_cause = is_cut_short or any(state.failures for state in states)
            if not has_cause and not self._may_lack_ranks:
                self._tidings.findings.append(_absent_ranks(world))
        if not is_cut_short or any(state.own_failures or state.crashed for state in states):
            self._add_casualties(states, world.findings)

    def _count_lone_process(self, member: Member) -> None:
        """It counts as a rank if it was launched as one or used the device. A launcher does neither."""
        watchers = Watchers(dataclasses.replace(self.scope, size=1))
        watchers.receive(0, [frame for frame in member.last_frames.values() if not is_communication(frame)])
        checked = watchers.checked()
        was_launched = member.hello.size > 1 and self._ranks_pids.isdisjoint(member.hello.ancestors)
        if was_launched or checked.device_operators:
            self._tidings.checked += checked

    def _conclude_lone_processes(self) -> None:
        for member in [one for one in self._failed_alone if one.state.exit_status is not None]:
            self._failed_alone.remove(member)
            self._add_casualties([member.state], member.reported)

    def _add_casualties(self, states: list[RankState], told: list[Finding]) -> None:
        """The verdict is that of any job, less what has been told already."""
        codes = {finding.code for finding in told}
        for finding in judge(Result(states, Transcript(), list(told))).findings:
            if finding.code not in codes:
                self._tidings.casualties.append(finding)


def _absent_ranks(world: Gathering) -> Finding:
    absent = [rank for rank in range(world.size) if rank not in world.states]
    return Finding(
        code="unwatched",
        severity="warning",
        message=f"the calls of a world of {world.size} were not matched, "
        f"because nothing was heard from {name_ranks(absent)}",
        hint="if those ranks are on other machines, run `rankwise exec --events DIR` on each, "
        "and then `rankwise triage DIR`.",
    )
