"""The body of another harness's test as a job's task."""

import contextlib
import functools
import inspect
import logging
import os
import pickle
import re
import sys
import threading
import unittest
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from unittest import mock

import cloudpickle
import pytest

from rankwise._torch.harness.adapting import show_device_in_rank
from rankwise.launch.process import shutdown
from rankwise.plugin import internals
from rankwise.plugin.coverage_data import CoverageSettings, measuring
from rankwise.plugin.harnesses.importing import import_test_module
from rankwise.session.messages import Failure, Skip
from rankwise.support.errors import UsageError

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]

BEGAN = "began"
EXITED = "exited"

_TORCHRUN_VARIABLE = re.compile(r".*(RANK|WORLD_SIZE)|(MASTER|ROLE|TORCHELASTIC|TORCH_NCCL)_.*")

_inherited_config: pytest.Config | None = None
_environment_of_last_test: dict[str, str] | None = None


class Body(Protocol):
    @property
    def owner(self) -> Any:
        """The test's class."""

    @property
    def name(self) -> str:
        """The method that `run` must end up calling."""

    def set_up(self, rank: int, size: int, folder: Path) -> None:
        """Once in each process. The ranks share `folder`."""

    def run(self, rank: int) -> None: ...

    def skip_reason(self, status: object) -> str | None:
        """Why the test is skipped, if its harness skips by exiting with this status."""


@contextlib.contextmanager
def inherited_by_forks(config: pytest.Config) -> Iterator[None]:
    global _inherited_config
    _inherited_config = config
    try:
        yield
    finally:
        _inherited_config = None


@dataclass
class BodyTask:
    pickled_body: bytes
    """With the arguments of its memory budget. They can be read only once its module is imported."""
    module: tuple[str, str]
    """Its name and its file."""
    environment: Mapping[str, str]
    has_torchrun_variables: bool
    coverage: CoverageSettings | None
    search_path: list[str] = field(default_factory=lambda: list(sys.path))
    directory: str = field(default_factory=os.getcwd)

    @classmethod
    def of(
        cls,
        body: Body,
        budget: pytest.Mark | None,
        environment: Mapping[str, str],
        has_torchrun_variables: bool,
        coverage: CoverageSettings | None,
    ) -> "BodyTask":
        try:
            pickled = cloudpickle.dumps((body, budget and (budget.args, budget.kwargs)))
        except (pickle.PicklingError, TypeError, RecursionError) as error:
            raise UsageError(f"the test's arguments cannot be sent to the ranks: {error}") from None
        name = body.owner.__module__
        module = name, getattr(sys.modules.get(name), "__file__", None) or ""
        return cls(pickled, module, environment, has_torchrun_variables, coverage)

    def prepare(self, rank: "Rank") -> None:
        from rankwise.session.rank.script import debug_on_terminal

        is_first = _environment_of_last_test is None
        self._take_surroundings(rank)
        if is_first:
            _leave_pytest()
            show_device_in_rank(rank.job.device)
        debug_on_terminal(rank)
        with _concluding(rank):
            import_test_module(*self.module)
            self._body, self._budget = pickle.loads(self.pickled_body)
        if is_first and not rank.has_concluded:
            with _concluding(rank, self._body):
                self._body.set_up(rank.world.rank, rank.world.size, rank.scratch)

    def run(self, rank: "Rank") -> None:
        global _environment_of_last_test
        if rank.has_concluded:
            return
        with (
            measuring(self.coverage, rank),
            _concluding(rank, self._body),
            _Witness(rank, self._budget).watching(self._body),
        ):
            self._body.run(rank.world.rank)
        _environment_of_last_test = dict(os.environ)

    def _take_surroundings(self, rank: "Rank") -> None:
        """As a process that the harness had started just now would find them."""
        ours = {
            name: value
            for name, value in rank.environment.items()
            if self.has_torchrun_variables or not _TORCHRUN_VARIABLE.fullmatch(name)
        }
        os.environ.clear()
        os.environ.update({**(_environment_of_last_test or self.environment), **ours})
        sys.path[:] = self.search_path
        os.chdir(self.directory)


class _Witness:
    """Sees the test's method start and end, whatever the harness around it makes of that."""

    def __init__(self, rank: "Rank", budget: Arguments | None) -> None:
        self._rank = rank
        self._budget = budget
        self._has_returned = False
        self._error: BaseException | None = None

    @contextlib.contextmanager
    def watching(self, body: Body) -> Iterator[None]:
        method = inspect.getattr_static(body.owner, body.name)
        with mock.patch.object(body.owner, body.name, self._around(method, getattr(body.owner, body.name))):
            try:
                yield
            except SystemExit as request:
                if self._error is None and request.code not in (0, None):
                    raise
                if body.skip_reason(request.code) and not isinstance(self._error, unittest.SkipTest):
                    raise  # The harness takes this error for a reason to skip.
        if self._error is not None:
            raise self._error
        if not self._has_returned:
            self._rank.fail(Failure(message=f"its harness ended without having called {body.name}"))

    def _around(self, method: Any, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def witnessed(case: object, /, *arguments: object, **keywords: object) -> object:
            self._rank.send(BEGAN, True)
            try:
                with self._tracking(function):
                    value = method.__get__(case, type(case))(*arguments, **keywords)
                if inspect.isawaitable(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
                    raise TypeError("the test is a coroutine or a generator, which its harness never runs")
            except BaseException as error:
                self._end_if_forked(error)
                self._error = error
                raise
            self._end_if_forked(None)
            self._has_returned = True
            return value

        return witnessed

    def _end_if_forked(self, error: BaseException | None) -> None:
        """The test has forked, and this is the child. It must not speak for the rank."""
        if self._rank.is_forked_child():
            shutdown.leave_fork(error)

    def _tracking(self, function: Callable[..., object]) -> contextlib.AbstractContextManager[object]:
        if self._budget is None:
            return contextlib.nullcontext()
        from rankwise.memory.live.tracker import Tracker

        arguments, keywords = self._budget
        return Tracker(
            *arguments, **{**keywords, "code": getattr(inspect.unwrap(function), "__code__", None)}
        )


@contextlib.contextmanager
def _concluding(rank: "Rank", body: Body | None = None) -> Iterator[None]:
    """The ways in which a test of another harness skips. Any other exception is a failure."""
    try:
        yield
    except pytest.xfail.Exception as request:
        rank.skip(Skip(request.msg or "", is_expected_failure=True))
    except (unittest.SkipTest, pytest.skip.Exception) as request:
        rank.skip(Skip(str(request)))
    except SystemExit as request:
        if body is not None and (reason := body.skip_reason(request.code)):
            rank.skip(Skip(reason))
        elif rank.job.may_crash and isinstance(request.code, int | None):
            rank.send(EXITED, int(request.code or 0))
        else:
            raise


def _leave_pytest() -> None:
    """A fork of pytest would otherwise hand its logs and stray errors to a pytest that no longer runs."""
    if _inherited_config is None:
        return
    internals.send_output_to_standard_streams(_inherited_config)
    sys.unraisablehook, threading.excepthook = sys.__unraisablehook__, threading.__excepthook__
    for handler in list(logging.root.handlers):
        if type(handler).__module__.startswith("_pytest."):
            logging.root.removeHandler(handler)
    # pytest's `filterwarnings` never reached the harness's processes, which had Python's own.
    warnings.resetwarnings()
    for category in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
        warnings.simplefilter("ignore", category)
    warnings._processoptions(sys.warnoptions)  # type: ignore[attr-defined]
