"""torch's multi-process test classes: where they start their processes, and what each process then calls."""

import contextlib
import functools
import inspect
import multiprocessing
import os
import sys
import types
import unittest
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.harness import devices as harness_devices
from rankwise._torch.harness.names import DISTRIBUTED, PENDING, UTILITIES, Patch
from rankwise._torch.patching import replace, required


class _TorchTest:
    def skip_reason(self, status: object) -> str | None:
        """torch's decorators skip by exiting with one of these statuses."""
        for skip in sys.modules[DISTRIBUTED].TEST_SKIPS.values():
            if skip.exit_code == status:
                return str(skip.message)
        return None


@dataclass(frozen=True)
class IsolatedTest(_TorchTest):
    """A test of a `MultiProcessTestCase`."""

    owner: Any
    name: str
    file_name: str
    fake_pg: bool
    world_size: object
    devices: int
    """How many pytest's process saw when it read `world_size`."""

    def set_up(self, rank: int, size: int, folder: Path) -> None:
        replace(sys.modules[DISTRIBUTED].MultiProcessTestCase, "run_test", lambda _own: _run_test)
        if torch.accelerator.device_count() != self.devices:  # The class may work its size out from them.
            self.owner.world_size = self.world_size
        harness_devices.enter_rank()

    def run(self, rank: int) -> None:
        _unread, pipe = multiprocessing.Pipe()
        self.owner._run(rank, self.name, self.file_name, pipe, fake_pg=self.fake_pg)


@dataclass(frozen=True)
class ContinuousTest(_TorchTest):
    """A test of a `MultiProcContinuousTest`. Its ranks are set up once for several tests."""

    owner: Any
    name: str
    test_id: str
    rendezvous: str = field(default_factory=lambda: uuid.uuid4().hex)

    def set_up(self, rank: int, size: int, folder: Path) -> None:
        harness_devices.enter_rank()
        self.owner.rank, self.owner.world_size = rank, size
        self.owner._init_pg(rank, size, str(folder / self.rendezvous))

    def run(self, rank: int) -> None:
        self.owner._run_test_given_id(self.test_id)


@dataclass(frozen=True)
class Launch:
    test: IsolatedTest | ContinuousTest
    size: int
    timeout: float
    environment: Mapping[str, str]
    may_crash: bool = False
    first_rank_status: int | None = None
    """The status that rank 0 must exit with, if the test names one."""

    @property
    def reuse(self) -> bool:
        return isinstance(self.test, ContinuousTest)


StartRanks = Callable[[Launch], None]


def replace_launchers(module: Any, patch: Patch, launch: StartRanks) -> None:
    """A subclass that starts or awaits its processes in a way of its own keeps them."""
    _replace_isolated(module, patch, launch)
    _replace_continuous(module, patch, launch)


def _replace_isolated(module: Any, patch: Patch, launch: StartRanks) -> None:
    base = required(module, "MultiProcessTestCase")
    start_own_processes = required(base, "_start_processes")
    join_own_processes = required(base, "_join_processes")

    def start_processes(case: Any, process_class: object) -> None:
        # A fork has what `setUp` left in memory, and our ranks would not.
        if process_class is not multiprocessing.get_context("spawn").Process or _overrides(
            type(case), base, "join_or_run", "_join_processes", "_check_return_codes"
        ):
            start_own_processes(case, process_class)
            return
        test = IsolatedTest(
            type(case),
            case._current_test_name(),
            case.file_name,
            getattr(case, "fake_pg", False),
            case.world_size,
            torch.accelerator.device_count(),
        )
        case.processes = []
        setattr(case, PENDING, (test, int(case.world_size), dict(os.environ)))

    def join_processes(case: Any, method: object) -> None:
        if getattr(case, "processes", None):
            join_own_processes(case, method)
            return
        if not hasattr(case, PENDING):
            raise RuntimeError("the test did not run: its setUp must call self._spawn_processes()")
        test, size, environment = vars(case).pop(PENDING)
        status = getattr(case, "special_return_code_checks", {}).get(method) or None
        may_crash = status is not None or method in getattr(case, "skip_return_code_checks", ())
        launch(Launch(test, size, module.get_timeout(case.id()), environment, may_crash, status))

    patch(base, "_start_processes", start_processes)
    patch(base, "_join_processes", join_processes)


def _replace_continuous(module: Any, patch: Patch, launch: StartRanks) -> None:
    base = required(module, "MultiProcContinuousTest")
    start_own_workers = required(base, "_spawn_processes").__func__
    wait_for_own_workers = required(base, "_worker_run_main_wait")

    def spawn_processes(owner: Any, size: int) -> None:
        if _overrides(owner, base, "_worker_loop", "_worker_run_main_wait"):
            start_own_workers(owner, size)
            return
        owner.processes, owner.task_queues, owner.completion_queues = [], [], []
        owner.rdvz_file = ""

    def run_or_wait(case: Any, method: Callable[[], object]) -> object:
        as_before = wait_for_own_workers(case, method)

        @functools.wraps(method)
        def wrapper(case: Any) -> None:
            if case.rank != case.MAIN_PROCESS_RANK or getattr(case, "processes", None):
                as_before()
                return
            test = ContinuousTest(type(case), case.id().rpartition(".")[2], case.id())
            launch(Launch(test, int(case.world_size), module.get_timeout(case.id()), dict(os.environ)))

        return types.MethodType(wrapper, case)

    patch(base, "_spawn_processes", classmethod(spawn_processes))
    patch(base, "_worker_run_main_wait", run_or_wait)


def _overrides(owner: type, base: type, *names: str) -> bool:
    return any(inspect.getattr_static(owner, name) is not vars(base)[name] for name in names)


def _run_test(case: unittest.TestCase, name: str, _pipe: object) -> None:
    """torch's own would turn an exception into an exit status, and take over the fatal signals."""
    sys.modules[UTILITIES].set_rng_seed()
    getattr(case, name)()
    if getattr(case, "destroy_pg_upon_exit", True):
        with contextlib.suppress(AssertionError, ValueError):
            dist.destroy_process_group()
