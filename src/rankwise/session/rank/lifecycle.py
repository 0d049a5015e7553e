"""A job as one rank lives it: set up, run the task under instruments, and say how it went."""

import os
import pickle
import sys
import threading
from os import getpid  # By name, since tests patch `os`.

import msgspec
import torch
import torch.distributed as dist

from rankwise._torch.comm import default_group, groups, stores, worlds
from rankwise._torch.device.custom_device import make_default_in_groups
from rankwise._torch.forking import accelerator_has_started, reseed_unless_seeded
from rankwise.instruments.host import Host, Seat
from rankwise.launch.process import shutdown
from rankwise.launch.process.uplink import Uplink
from rankwise.records.finding import Finding
from rankwise.records.record_file import encode
from rankwise.records.run import Attachment
from rankwise.session import failures
from rankwise.session.device_choice import install
from rankwise.session.job import Assignment
from rankwise.session.messages import (
    Attached,
    Data,
    Debugging,
    Failure,
    Finished,
    Message,
    Order,
    Reported,
    Returned,
    Skip,
    Started,
)
from rankwise.session.watched import attaching, boot, endings
from rankwise.session.watched.presence import Presence
from rankwise.session.world import World

_MAX_GROUPS_WHEN_REUSED = 32


def serve(uplink: Uplink) -> None:
    """A rank process's whole life: one job, or with reuse, several."""
    rank = None
    while (frame := uplink.receive()) is not None:
        assignment = pickle.loads(frame)
        if assignment is Order.EXIT:
            if rank is not None and rank.job.reuse and not rank.has_concluded:
                shutdown.run_exit_handlers()  # First, since a fixture that was kept may stop its thread.
                shutdown.join_threads()
            return
        rank = Rank(uplink, assignment, previous=rank)
        rank.run()


class _ToSupervisor:
    """A `Sink`."""

    def __init__(self, uplink: Uplink) -> None:
        self._send = uplink.send
        self.publish = uplink.publish

    def report(self, finding: Finding) -> None:
        self._send(encode(Reported(finding)))

    def attach(self, attachment: Attachment) -> None:
        self._send(encode(Attached(attachment)))


class Rank:
    def __init__(self, uplink: Uplink, assignment: Assignment, previous: "Rank | None") -> None:
        self.uplink = uplink
        self.job = assignment.job
        self.environment = assignment.environment
        self.scratch = assignment.tmp_path.parent
        """A folder that outlasts the job, until the run ends."""
        self.has_concluded = False
        self._assignment = assignment
        self._is_first = previous is None
        self._has_terminal = False
        self._pid = getpid()
        # One object for the process, because a fixture of wide scope may hold it from test to test.
        self.world: World = previous.world if previous else self._new_world()
        self.world.tmp_path = assignment.tmp_path
        seat = Seat(self.world.rank, self.world.size, str(self.world.device))
        self._own_host = Host(_ToSupervisor(uplink), seat)
        self._presence: Presence | None = None
        """Set once this process has joined a world that is not the job's."""

    @property
    def host(self) -> Host:
        return self._presence.host if self._presence else self._own_host

    def run(self) -> None:
        reusable = False
        with self.job.scope.in_force():
            try:
                self._set_up()
                before = _leakable_state()
                self.host.start(self.job.scope)
                self.uplink.post(encode(Started()))
                self.job.task.run(self)
                self.end_instruments()
                self._wait_for_device()
                reusable = self.job.reuse and self._presence is None and _tidy_up(before)
            except BaseException as error:
                if self.is_forked_child():
                    shutdown.leave_fork(error)
                self.fail(error)
                self.end_instruments()
        self._send(Finished(reusable))

    def is_forked_child(self) -> bool:
        """The user's code has forked, and this is the child. It must not speak for the rank."""
        return getpid() != self._pid

    def send(self, topic: str, value: object) -> None:
        self._send(_data(topic, value))

    def post(self, topic: str, value: object) -> None:
        """Like `send`, but it does not wake the supervisor, which would take a core from a rank."""
        self.uplink.post(encode(_data(topic, value)))

    def describe(self, error: BaseException, traceback: str | None = None) -> Failure:
        return failures.describe(error, self.host, traceback)

    def fail(self, failure: BaseException | Failure) -> None:
        self._conclude(failure if isinstance(failure, Failure) else self.describe(failure))

    def skip(self, skip: Skip) -> None:
        self._conclude(skip)

    def end_instruments(self) -> None:
        if not self.has_concluded and not self.job.reuse:
            self._await_threads()
        self._own_host.end(finished=not self.has_concluded)
        if self._presence is not None:
            self._presence.leave()

    def take_terminal(self) -> None:
        """For a debugger. Waits for this rank's turn; the run's clocks stand still until it is given back."""
        if self._has_terminal:
            return
        self._send(Debugging(wants_terminal=True))
        self.uplink.receive()
        self._has_terminal = True
        self.uplink.read_from_terminal()
        self.uplink.write_to_terminal()
        os.write(1, f"\nDebugging rank {self.world.rank} of {self.world.size}\n".encode())

    def give_back_terminal(self) -> None:
        if self._has_terminal:
            self._has_terminal = False
            sys.stdout.flush()
            self.uplink.write_to_supervisor()
            self._send(Debugging(wants_terminal=False))

    def _await_threads(self) -> None:
        """What a thread does after the task has returned is still part of the job."""
        if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
            return

        def fail_with(raised: threading.ExceptHookArgs) -> None:
            if raised.exc_value is not None and raised.exc_type is not SystemExit:
                self.fail(raised.exc_value)

        threading.excepthook = fail_with
        shutdown.join_threads()

    def _conclude(self, message: Failure | Skip) -> None:
        self.has_concluded = True
        self.host.mute()
        if self._presence is not None:
            self._presence.fail(message if isinstance(message, Failure) else None)
        self._send(message)

    def _send(self, message: Message) -> None:
        if isinstance(message, Finished):
            self.give_back_terminal()
        self.uplink.send(encode(message))

    def _new_world(self) -> World:
        job, assignment = self.job, self._assignment
        kind = job.device.kind
        device = torch.device(kind) if kind == "cpu" else torch.device(kind, assignment.local_rank)
        return World(
            assignment.rank, job.size, device, job.backend or job.device.backend, assignment.tmp_path
        )

    def _set_up(self) -> None:
        job, environment = self.job, self.environment
        os.environ.update(environment)
        stores.limit_agent_store_to(int(environment["MASTER_PORT"]))
        boot.reach_descendants()
        endings.follow(None)
        worlds.listen(self._notice_world)
        if job.device.is_virtual:
            from rankwise.virtual import state  # Slow to import, and other devices do not need it.

            state.fail_at_exit = self._fail_at_exit
        if self._is_first:
            install(job.device, int(environment["LOCAL_WORLD_SIZE"]))
            reseed_unless_seeded()
            if "OMP_NUM_THREADS" in environment:
                torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
        job.task.prepare(self)
        if self._is_first and (job.init or job.selects_device) and job.device.kind != "cpu":
            torch.accelerator.set_device_index(self.world.device)
        if self._is_first and job.init:
            self._join_group()

    def _wait_for_device(self) -> None:
        """A kernel may fail after the test has returned, and a last collective may still be queued.

        The instruments have ended, so this does not count as a wait of the program's.
        """
        job = self.job
        if job.is_script or job.may_crash or self.has_concluded:
            return
        if job.device.kind != "cpu" and accelerator_has_started():
            self.uplink.post(encode(Returned()))
            torch.accelerator.synchronize()
            if job.init:  # The test may have left another device selected.
                torch.accelerator.synchronize(self.world.device)

    def _fail_at_exit(self, error: Exception) -> None:
        """Only for a script: a test has waited for its device, or has ended early."""
        if self.job.is_script and not self.has_concluded:
            self.fail(error)

    def _notice_world(self, world: worlds.NewWorld) -> None:
        """A lone rank may start peers and join them, as Lightning does. A fork is never the job's rank."""
        is_fork = self.is_forked_child()
        if is_fork or (self.job.size == 1 and world.size > 1):
            self._own_host.end(finished=False)
            self._presence = attaching.move_out(self.job.scope, world, is_fork=is_fork)

    def _join_group(self) -> None:
        world, environment = self.world, self.environment
        backend = world.backend
        if world.device.type != "cpu":
            if self.job.device.is_real:  # For "cpu:gloo,xpu:xccl", torch may choose no default at all.
                make_default_in_groups(world.device.type)
            backend = self.job.backend or f"cpu:gloo,{world.device.type}:{backend}"
        store = stores.reach_store(environment["MASTER_ADDR"], int(environment["MASTER_PORT"]))
        dist.init_process_group(
            backend, store=dist.PrefixStore("rankwise", store), rank=world.rank, world_size=world.size
        )
        default_group.put_device_first(world.device.type, world.backend)


def _data(topic: str, value: object) -> Data:
    return Data(topic, msgspec.to_builtins(value, str_keys=True, enc_hook=str))


def _leakable_state() -> tuple[object, set[threading.Thread]]:
    return dist.group.WORLD, {thread for thread in threading.enumerate() if not thread.daemon}


def _tidy_up(before: tuple[object, set[threading.Thread]]) -> bool:
    """Whether the next test would find this rank as this one did."""
    groups.clear_sharding_caches()
    group, threads = _leakable_state()
    return group is before[0] and threads <= before[1] and groups.group_count() <= _MAX_GROUPS_WHEN_REUSED
