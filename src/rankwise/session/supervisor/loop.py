"""Follows one job from its start until every rank has ended or been stopped.

A rank goes through these states, which `RankState` records:

    starting -> running -> finished -> released -> exited
                   |          `-> idle, if all passed and the job allows reuse
                   `-> stopped, by a signal of ours

A rank is finished only when its device is. It then waits to be released, because its exit closes sockets that
a slower peer may still need. While running, it may also conclude: it fails or skips, and goes on to its
teardown.

The job is in one of three moods, which decide what the clock is checked against:

- All is well. Only the time-outs count: one for starting, and the job's own from then on.
- A rank has skipped (`_concluded_at`). The others run on, since they may yet fail, and are stopped only when
  all of them wait for a rank that will never come.
- A fault is known (`_stop_at`). The others get a short grace to fail on their own or to notice, and are then
  stopped. Those that have concluded get longer, for their teardown. A job that `hears_every_rank` instead
  lets them run on, as after a skip.
"""

import math
import signal
import time
from collections import deque
from collections.abc import Iterable

from rankwise.instruments.host import INSTRUMENT_CRASHED
from rankwise.instruments.watchers import Watchers
from rankwise.launch.crew import Exited, Printed, Published, Sent
from rankwise.launch.output import Echo, Transcript
from rankwise.records.finding import has_error
from rankwise.records.ignoring import is_ignored
from rankwise.session import messages
from rankwise.session.job import Job
from rankwise.session.messages import Order
from rankwise.session.supervisor.blame import lost_machine_finding, timeout_finding
from rankwise.session.supervisor.result import RankState, Result
from rankwise.session.supervisor.site import Lost, SiteNews
from rankwise.session.supervisor.team import Team

_TICK_SECONDS = 0.02
"""Events do not wake the supervisor, so this is how late it may see one."""
_CALM_TICK_SECONDS = 0.1
_CALM_AFTER_SECONDS = 2
_MOST_CALM_EVENTS = 200
"""About what the smallest pipe holds."""
_START_SECONDS = 300
"""For imports and for making the group, which the job's own time-out does not cover."""
_GRACE_SECONDS = 1.0
"""After a failure, for the other ranks to fail on their own or to notice."""
_FINDING_GRACE_SECONDS = 0.2
"""The same after a watcher's error, which has waited for late ranks already."""
_CLEAN_UP_SECONDS = 10
"""For the teardown of a rank that has failed, and for any rank's exit handlers."""
_LINGER_SECONDS = 1.0
"""How long a finished rank keeps its sockets open for slower peers, if it cannot wait for them all."""
_TERMINATE_SECONDS = 0.3
"""From SIGTERM to SIGKILL."""
_SAMPLE_SECONDS = 0.5
"""Between two looks at the stacks of ranks that may be stranded."""


def run_job(team: Team, job: Job, echo: Echo | None = None) -> Result:
    team.assign(job)
    return Supervisor(team, job, echo).run()


class Supervisor:
    def __init__(self, team: Team, job: Job, echo: Echo | None) -> None:
        self._team = team
        self._job = job
        self._watchers = Watchers(job.scope)
        self._result = Result([RankState(rank) for rank in range(job.size)], Transcript(echo))
        self._ranks = self._result.ranks
        self._debuggers: deque[int] = deque()
        # All times are on this clock, which stands still while a debugger is open.
        self._clock = 0.0
        self._started_at = math.inf
        self._concluded_at = math.inf
        self._stop_at = math.inf
        self._sampled_at = 0.0
        self._changed_at = dict.fromkeys(range(job.size), 0.0)
        self._has_timed_out = False

    def run(self) -> Result:
        began = last = time.monotonic()
        heard: list[SiteNews] = []
        while not self._is_over():
            heard = self._team.poll(_CALM_TICK_SECONDS if self._is_calm(heard) else _TICK_SECONDS)
            for news in heard:
                self._hear(news)
            now = time.monotonic()
            self._clock += 0 if self._debuggers else now - last
            last = now
            self._watch(now)
            if not self._debuggers:
                self._release_finished_ranks()
                self._enforce_deadlines()
        self._watch(time.monotonic())
        self._result.transcript.flush()
        self._result.attachments += self._watchers.attachments()
        self._result.checked += self._watchers.checked()
        self._result.duration = time.monotonic() - began
        return self._result

    def _is_over(self) -> bool:
        return self._result.reusable or not self._team.running

    def _is_calm(self, heard: list[SiteNews]) -> bool:
        """Each look takes a core from a rank, so a long job in which little happens gets fewer."""
        events = sum(len(news.frames) for news in heard if isinstance(news, Published))
        is_training = self._clock > self._started_at + _CALM_AFTER_SECONDS and self._stop_at == math.inf
        return is_training and events < _MOST_CALM_EVENTS

    def _hear(self, news: SiteNews) -> None:
        state = self._ranks[news.rank]
        match news:
            case Published():
                self._watchers.receive(news.rank, news.frames)
            case Printed():
                self._result.transcript.add(news.rank, news.stream, news.data)
            case Sent():
                message = messages.decode(news.frame)
                if isinstance(message, messages.OfChildren):
                    self._hear_of_children(message)
                elif not state.stopped:
                    self._hear_message(state, message)
            case Exited():
                self._hear_exit(state, news)
            case Lost():
                state.stopped, state.exit_status = True, -signal.SIGKILL
                self._result.findings.append(lost_machine_finding(news.reason, news.rank))
                self._pass_terminal(state.rank, is_wanted=False)
                self._conclude(state, is_fault=True)

    def _hear_message(self, state: RankState, message: messages.Message) -> None:
        match message:
            case messages.Started():
                state.started = True
                if all(other.started for other in self._ranks):
                    self._started_at = self._clock
            case messages.Failure():
                state.failures.append(message)
                self._conclude(state, is_fault=not message.lost_peer or self._concluded_at == math.inf)
            case messages.Skip():
                state.skip = state.skip or message
                self._conclude(state, is_fault=False)
            case messages.Reported():
                self._result.findings.append(message.finding)
            case messages.Attached():
                self._result.attachments.append(message.attachment)
            case messages.Data():
                state.data.append(message)
            case messages.Debugging():
                self._pass_terminal(state.rank, is_wanted=message.wants_terminal)
            case messages.Returned():
                state.returned = True
                self._watchers.rank_ended(state.rank, cleanly=True)
            case messages.Finished():
                state.finished, state.reusable = True, message.reusable
                self._changed_at[state.rank] = self._clock
                self._watchers.rank_ended(state.rank, cleanly=True)

    def _hear_of_children(self, message: messages.OfChildren) -> None:
        self._result.of_children += message.findings
        self._result.child_casualties += message.casualties
        self._result.checked += message.checked
        if has_error(message.findings):
            # They may have been stopped, and their parent may wait for them for ever.
            self._stop_at = min(self._stop_at, self._clock + _CLEAN_UP_SECONDS)

    def _hear_exit(self, state: RankState, exited: Exited) -> None:
        state.exit_status = exited.status
        self._pass_terminal(state.rank, is_wanted=False)
        if state.stopped:
            return
        state.stack = exited.stack
        is_clean = exited.status == 0 and (state.finished or self._job.is_script)
        state.crashed = not is_clean and not (self._job.may_crash and state.started)
        if state.crashed:
            self._conclude(state, is_fault=True)
        self._watchers.rank_ended(state.rank, cleanly=True)

    def _conclude(self, state: RankState, *, is_fault: bool) -> None:
        self._watchers.rank_ended(state.rank, cleanly=False)
        self._concluded_at = min(self._concluded_at, self._clock)
        if is_fault:
            self._stop_at = min(self._stop_at, self._clock + _GRACE_SECONDS)

    def _watch(self, now: float) -> None:
        findings = [
            found for found in self._watchers.poll(now) if not is_ignored(found, self._job.ignored_codes)
        ]
        if self._has_timed_out:
            return
        self._result.findings += findings
        if has_error(found for found in findings if found.code != INSTRUMENT_CRASHED):
            self._stop_at = min(self._stop_at, self._clock + _FINDING_GRACE_SECONDS)

    def _pass_terminal(self, rank: int, *, is_wanted: bool) -> None:
        holder = self._debuggers[0] if self._debuggers else None
        if is_wanted:
            self._debuggers.append(rank)
        elif rank in self._debuggers:
            self._debuggers.remove(rank)
        if self._debuggers and self._debuggers[0] != holder:
            self._team.tell(self._debuggers[0], Order.TAKE_TERMINAL)

    def _release_finished_ranks(self) -> None:
        """An exit closes a rank's sockets: that wakes a failed rank's peers, but would fail a slow peer."""
        waiting = [state for state in self._ranks if state.finished and not state.released]
        if not waiting:
            return
        is_troubled = min(self._concluded_at, self._stop_at) < math.inf
        if any(state.is_busy for state in self._ranks):
            if self._started_at == math.inf:
                return
            if not is_troubled:
                # With no watcher, only the exit tells a peer on gloo that it waits in vain. NCCL is not told.
                exit_is_noticed = not self._watchers and not self._job.device.profile.queues_on_streams
                may_linger = self._job.is_script or exit_is_noticed
                since = self._clock - _LINGER_SECONDS
                waiting = [state for state in waiting if may_linger and self._changed_at[state.rank] < since]
                if waiting and not self._job.is_script and not self._only_wait_for_peers():
                    return
        elif not is_troubled and self._can_be_reused():
            self._result.reusable = True
            return
        for state in waiting:
            state.released = True
            self._changed_at[state.rank] = self._clock
            self._team.tell(state.rank, Order.EXIT)

    def _only_wait_for_peers(self) -> bool:
        """Whether every busy rank is blocked in communication, and not merely slow."""
        if self._clock < self._sampled_at + _SAMPLE_SECONDS:
            return False
        self._sampled_at = self._clock
        return self._are_blocked([state.rank for state in self._ranks if state.is_busy])

    def _can_be_reused(self) -> bool:
        idle = all(
            state.reusable and not state.released and state.exit_status is None for state in self._ranks
        )
        return idle and not has_error(self._result.findings) and not self._watchers.leaked()

    def _enforce_deadlines(self) -> None:
        busy = [state for state in self._ranks if state.is_busy and not state.stopped]
        self._hurry_exits()
        if self._stop_at < math.inf and self._must_hear(busy):
            self._hear_out(busy)
        elif self._stop_at < math.inf:
            self._wind_down(busy)
        elif busy:
            self._enforce_time_outs(busy)

    def _hurry_exits(self) -> None:
        for state in self._ranks:
            if state.exit_status is not None:
                continue
            waited = self._clock - self._changed_at[state.rank]
            if state.stopped and waited > _TERMINATE_SECONDS:
                self._team.signal(state.rank, signal.SIGKILL)
            elif state.released and not state.stopped and waited > _CLEAN_UP_SECONDS:
                self._time_out([state], f"did not exit within {_CLEAN_UP_SECONDS} s")

    def _must_hear(self, busy: list[RankState]) -> bool:
        if not self._job.hears_every_rank or self._has_timed_out or self._started_at == math.inf:
            return False
        return not all(state.has_concluded for state in busy)

    def _hear_out(self, busy: list[RankState]) -> None:
        """The time for teardown counts from when the last rank has had its say."""
        if self._clock <= self._stop_at:
            return
        self._stop_at = self._clock + _SAMPLE_SECONDS
        if self._job.timeout and self._clock > self._started_at + self._job.timeout:
            self._time_out(busy, f"did not finish within {self._job.timeout:g} s")
            return
        stranded = self._watchers.stranded()
        if self._are_blocked([state.rank for state in busy if state.rank not in stranded]):
            self._stop(busy)

    def _wind_down(self, busy: list[RankState]) -> None:
        if self._clock > self._stop_at + _CLEAN_UP_SECONDS:
            self._stop(busy)
        elif self._clock > self._stop_at:
            self._stop([state for state in busy if not state.has_concluded])
            self._stop_if_all_are_stranded([state for state in busy if state.has_concluded])

    def _enforce_time_outs(self, busy: list[RankState]) -> None:
        if self._job.timeout and self._clock > self._started_at + self._job.timeout:
            self._time_out(busy, f"did not finish within {self._job.timeout:g} s")
        elif self._started_at == math.inf and self._clock > _START_SECONDS:
            self._time_out(busy, f"did not start within {_START_SECONDS} s")
        elif self._clock > self._concluded_at + _GRACE_SECONDS:
            self._stop_if_all_are_stranded(busy)

    def _stop_if_all_are_stranded(self, busy: list[RankState]) -> None:
        """After a skip the others run on, since they may yet fail, unless they only wait for the absent."""
        if not busy or self._clock < self._sampled_at + _SAMPLE_SECONDS:
            return
        self._sampled_at = self._clock
        stranded = self._watchers.stranded()
        unknown = [state for state in busy if state.rank not in stranded and not state.returned]
        # Where a watcher sees the ranks' calls, its word is final for those that still run the user's code.
        is_watched = bool(self._watchers) and self._started_at < math.inf
        if is_watched and not all(state.has_concluded for state in unknown):
            return
        if self._are_blocked([state.rank for state in unknown]):
            self._stop(busy)

    def _are_blocked(self, ranks: list[int]) -> bool:
        """One look would also catch a rank that only passes through torch.distributed on its way to fail."""
        stacks = self._team.stacks(ranks)
        if not all(rank in stacks and stacks[rank].is_communicating for rank in ranks):
            return False
        again = self._team.stacks(ranks)
        return all(rank in again and again[rank].waits == stacks[rank].waits for rank in ranks)

    def _time_out(self, late: list[RankState], what: str) -> None:
        self._stop(late)
        self._has_timed_out = True
        self._stop_at = min(self._stop_at, self._clock)
        self._result.findings.append(timeout_finding(late, what))

    def _stop(self, states: Iterable[RankState]) -> None:
        states = list(states)
        stacks = self._team.stacks([state.rank for state in states]) if states else {}
        for state in states:
            state.stopped = True
            state.stack = stacks.get(state.rank, state.stack)
            self._changed_at[state.rank] = self._clock
            self._watchers.rank_ended(state.rank, cleanly=False)
            self._team.signal(state.rank, signal.SIGTERM if self._job.is_script else signal.SIGKILL)
