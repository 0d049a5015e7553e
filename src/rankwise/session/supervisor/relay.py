"""Follows a dry run, whose ranks run a few at a time and are matched afterwards.

A rank starts when a processor is free. One that waits for another's letter does not count as busy, and the
sender starts out of turn. If every running rank has stalled on letters that cannot come, they are stuck, and
the matcher will say why. After a failure no more ranks start.
"""

import contextlib
import dataclasses
import itertools
import os
import pickle
import signal
import tempfile
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rankwise._torch.comm.stores import host_store
from rankwise.dry.analysis.answer import gather
from rankwise.dry.analysis.calls import CallLog
from rankwise.dry.analysis.choice import RankChoice
from rankwise.dry.made_files import MadeFiles
from rankwise.dry.plan import DryRun
from rankwise.instruments.catalogue import is_communication
from rankwise.instruments.evidence import NOTHING_CHECKED
from rankwise.instruments.watchers import Watchers
from rankwise.launch import WATCH_VARIABLE
from rankwise.launch.crew import Crew, Exited, News, Printed, Published, Terminal
from rankwise.launch.network import LOOPBACK, interface_of, listen
from rankwise.launch.output import Echo, Transcript
from rankwise.launch.template import Template
from rankwise.records import comm
from rankwise.records.checked import Checked
from rankwise.records.dry import RankAccount
from rankwise.records.finding import Finding, has_error, name_ranks, short_path
from rankwise.records.ignoring import is_ignored
from rankwise.session import messages
from rankwise.session.environment import rank_environment
from rankwise.session.job import Assignment, Job, Placement
from rankwise.session.messages import Order
from rankwise.session.rank.dry import STEP_BEGINS, DryTask, account_file
from rankwise.session.rank.lifecycle import serve
from rankwise.session.supervisor.blame import timeout_finding
from rankwise.session.supervisor.letters import Letters
from rankwise.session.supervisor.result import RankState, Result
from rankwise.support.spool import Spool

_TICK_SECONDS = 0.02
_STUCK_SECONDS = 1.0
_GRACE_SECONDS = 1.0
"""After a failure, for the ranks that are running to fail on their own."""
_CLEAN_UP_SECONDS = 30
_MOST_BUSY = 8
_MOST_ALIVE = 128
"""Each takes 50 to 150 MiB."""


@dataclass
class _Runner:
    state: RankState
    log: CallLog
    crew: Crew
    frames: Spool = field(default_factory=Spool)
    is_stuck: bool = False


def run_dry(
    job: Job, plan: DryRun, templates: Sequence[Template], terminal: Terminal, echo: Echo | None
) -> Result:
    with tempfile.TemporaryDirectory(dir=templates[0].scratch) as folder:
        with contextlib.closing(_Relay(job, plan, Path(folder), templates, terminal, echo)) as relay:
            relay.run()
        return relay.conclude()


class _Relay:
    def __init__(
        self,
        job: Job,
        plan: DryRun,
        folder: Path,
        templates: Sequence[Template],
        terminal: Terminal,
        echo: Echo | None,
    ) -> None:
        device = dataclasses.replace(job.device, count=min(plan.per_machine, job.size), memory=plan.memory)
        self._job = dataclasses.replace(job, task=DryTask(job.task, plan, folder), device=device)
        self._plan, self._folder, self._terminal = plan, folder, terminal
        self._templates = itertools.cycle(templates)
        self._result = Result([], Transcript(echo))
        self._choice = RankChoice(plan, job.size)
        self._letters = Letters(folder)
        self._made_files = MadeFiles(folder)
        self._made_files.open()
        self._shared_folder = Path(tempfile.mkdtemp(dir=folder))
        self._store = host_store(listen(LOOPBACK, 0))
        self._run_id = str(uuid.uuid4())
        self._runners: dict[int, _Runner] = {}
        self._alive: dict[int, _Runner] = {}
        self._checkpoints: list[str] = []
        self._began = time.monotonic()
        self._failed_at: float | None = None
        self._stuck_since: float | None = None

    def run(self) -> None:
        while self._alive or (self._choice.waiting and self._failed_at is None):
            awaited = {
                rank: senders
                for rank, senders in self._letters.awaited_senders().items()
                if rank in self._alive
            }
            if self._failed_at is None:
                self._start_ranks(awaited)
            self._stop_if_due(awaited)
            heard = [news for runner in list(self._alive.values()) for news in runner.crew.poll(0)]
            for news in heard:
                self._hear(self._runners[news.rank], news)
            time.sleep(_TICK_SECONDS)
        self._result.transcript.flush()

    def close(self) -> None:
        for runner in self._alive.values():
            runner.crew.close()
        self._checkpoints = self._made_files.remove_checkpoints()

    def conclude(self) -> Result:
        result, job = self._result, self._job
        result.ranks = [self._runners[rank].state for rank in sorted(self._runners)]
        findings = self._match()
        done = [state.rank for state in result.ranks if account_file(self._folder, state.rank).exists()]
        is_whole = len(done) == len(self._choice.chosen) and not any(state.failures for state in result.ranks)
        accounts = ((self._account_of(rank), self._runners[rank].log.traffic()) for rank in done)
        notes = [f"the made-up checkpoint {short_path(path)} was removed" for path in self._checkpoints[:3]]
        result.answer, of_memory = gather(accounts, self._plan, job.size, notes=notes, is_whole=is_whole)
        findings += of_memory
        if is_whole and not any(figures.peak_bytes for figures in result.answer.simulated):
            result.answer = msgspec.structs.replace(result.answer, is_whole=False)
            if not any(state.skip for state in result.ranks):
                findings.append(_nothing_measured(job.device.name))
        result.findings += [finding for finding in findings if not is_ignored(finding, job.ignored_codes)]
        if absent := job.size - len(result.ranks):
            result.checked += Checked(not_checked=(f"{absent:,} other ranks (not run)",))
        result.duration = time.monotonic() - self._began
        return result

    def _account_of(self, rank: int) -> RankAccount:
        return msgspec.msgpack.decode(account_file(self._folder, rank).read_bytes(), type=RankAccount)

    def _match(self) -> list[Finding]:
        watchers = Watchers(dataclasses.replace(self._job.scope, present=frozenset(self._runners)))
        for rank in range(self._job.size):
            runner = self._runners.get(rank)
            if runner is None:
                watchers.rank_ended(rank, cleanly=True)
                continue
            watchers.receive(rank, list(runner.frames))
            state = runner.state
            if not runner.is_stuck:
                watchers.rank_ended(rank, cleanly=not (state.has_concluded or state.crashed or state.stopped))
        findings = watchers.poll(time.monotonic())
        self._result.attachments += watchers.attachments()
        self._result.checked += msgspec.structs.replace(watchers.checked(), ranks=len(self._runners))
        stuck = [runner.state for runner in self._runners.values() if runner.is_stuck]
        if stuck and not has_error(findings) and not any(state.skip for state in self._result.ranks):
            findings.append(timeout_finding(stuck, "waited for a value that no rank was going to send"))
        return findings

    def _start_ranks(self, awaited: dict[int, set[int]]) -> None:
        needed = sorted(set().union(*awaited.values()) - self._runners.keys())
        processors = min(len(os.sched_getaffinity(0)), _MOST_BUSY)
        while len(self._alive) - len(awaited) < processors and len(self._alive) < _MOST_ALIVE:
            if needed:
                self._start(needed.pop(0))
            elif self._choice.waiting and len(self._alive) < processors:
                self._start(self._choice.waiting[0])
            else:
                return

    def _start(self, rank: int) -> None:
        self._choice.take(rank)
        size, per_machine = self._job.size, self._plan.per_machine
        machine, local_rank = divmod(rank, per_machine)
        first = machine * per_machine
        placement = Placement(
            first,
            min(per_machine, size - first),
            machine,
            -(-size // per_machine),
            LOOPBACK,
            self._store.port,
            self._run_id,
        )
        environment = rank_environment(rank, size, placement, interface_of(LOOPBACK))
        environment[WATCH_VARIABLE] = ""
        crew = Crew([next(self._templates)], [rank], serve, self._terminal)
        self._runners[rank] = self._alive[rank] = _Runner(RankState(rank), CallLog(size), crew)
        crew.send(
            rank, pickle.dumps(Assignment(self._job, rank, local_rank, self._shared_folder, environment))
        )

    def _hear(self, runner: _Runner, news: News) -> None:
        state = runner.state
        if isinstance(news, Published):
            self._hear_events(runner, news.frames)
        elif isinstance(news, Printed):
            self._result.transcript.add(news.rank, news.stream, news.data)
        elif isinstance(news, Exited):
            state.exit_status = news.status
            is_clean = news.status == 0 and (
                state.has_concluded or account_file(self._folder, state.rank).exists()
            )
            if not state.stopped and not is_clean:
                state.crashed, state.stack = True, news.stack
                self._note_failure()
            del self._alive[state.rank]
        elif not state.stopped:
            self._hear_message(runner, messages.decode(news.frame))

    def _hear_events(self, runner: _Runner, frames: Sequence[bytes]) -> None:
        for frame in frames:
            if frame == STEP_BEGINS:
                runner.log.begin_step()
            elif is_communication(frame):
                runner.log.add(comm.decode(frame[1:]))
        runner.frames.extend(frame for frame in frames if frame != STEP_BEGINS)
        self._choice.learn(runner.state.rank, runner.log)

    def _hear_message(self, runner: _Runner, message: messages.Message) -> None:
        state = runner.state
        match message:
            case messages.Started():
                state.started = True
            case messages.Failure():
                state.failures.append(message)
                self._note_failure()
            case messages.Skip():
                state.skip = state.skip or message
            case messages.Reported():
                self._result.findings.append(message.finding)
            case messages.Attached():
                self._result.attachments.append(message.attachment)
            case messages.Data():
                state.data.append(message)
            case messages.Debugging(wants_terminal=True):
                runner.crew.send(state.rank, pickle.dumps(Order.TAKE_TERMINAL))
            case messages.Finished():
                state.finished = state.released = True
                runner.crew.send(state.rank, pickle.dumps(Order.EXIT))

    def _note_failure(self) -> None:
        self._failed_at = self._failed_at or time.monotonic()

    def _stop_if_due(self, awaited: dict[int, set[int]]) -> None:
        now, running = (
            time.monotonic(),
            [runner for runner in self._alive.values() if not runner.state.stopped],
        )
        if not running:
            return
        if self._failed_at is not None:
            waited = now - self._failed_at
            for runner in running:
                if waited > (_CLEAN_UP_SECONDS if runner.state.has_concluded else _GRACE_SECONDS):
                    self._stop(runner)
        elif self._job.timeout and now > self._began + self._job.timeout:
            for runner in running:
                self._stop(runner)
            late = [runner.state for runner in running]
            self._result.findings.append(
                timeout_finding(late, f"did not finish within {self._job.timeout:g} s")
            )
        elif not all(runner.state.rank in awaited and runner.log.is_stalled for runner in running):
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = now
        elif now > self._stuck_since + _STUCK_SECONDS:
            if len(running) >= _MOST_ALIVE:
                self._result.findings.append(_too_many_wait(running))
            for runner in running:
                runner.is_stuck = len(running) < _MOST_ALIVE
                self._stop(runner)

    def _stop(self, runner: _Runner) -> None:
        state = runner.state
        state.stopped, state.stack = True, runner.crew.stacks([state.rank]).get(state.rank, state.stack)
        runner.crew.signal(state.rank, signal.SIGKILL)
        self._note_failure()


def _nothing_measured(device: str) -> Finding:
    return Finding(
        code=NOTHING_CHECKED,
        message=f"the ranks never allocated on the {device} device, so there is nothing to size",
        hint="a program that asks only for CUDA needs --device virtual-cuda.",
    )


def _too_many_wait(runners: Sequence[_Runner]) -> Finding:
    ranks = tuple(runner.state.rank for runner in runners)
    return Finding(
        code="timeout",
        message=f"{name_ranks(ranks)} wait for whole numbers from further ranks, and no more can run at once",
        hint=f"a dry run keeps at most {_MOST_ALIVE} ranks alive. Try the job with fewer ranks.",
        ranks=ranks,
    )
