"""`track()`: measures a block of code and its phases, and holds them to their budgets."""

import contextlib
import difflib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import CodeType, TracebackType

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankwise._torch.memory import fake_tensors
from rankwise._torch.tensors.storages import live_objects
from rankwise.memory.analysis.budget import Limit, as_budget
from rankwise.memory.analysis.usage import Usage
from rankwise.memory.live import census, oom
from rankwise.memory.live.listening import listeners, on_rank
from rankwise.memory.live.measurement import Measurement, Notes, Visit, measure
from rankwise.memory.live.recording import Recording, cannot_measure
from rankwise.memory.live.variables import name_holders
from rankwise.records.finding import Finding, FindingError
from rankwise.records.ignoring import ignored_codes
from rankwise.support.errors import UsageError
from rankwise.support.frames import calling_line
from rankwise.support.suggest import unknown_name

_STEPS_LABELLED = 2
_MOST_BYTES_OF_FAKES = 2**20
"""Fake tensors keep a few small constants for real."""
_ONLY_FAKE = (
    "fake tensors have no memory to measure. To size a model without its data, leave FakeTensorMode out and "
    "use `rankwise dry-run`, or @pytest.mark.ranks(n, dry_run=True) in a test"
)

_running_trackers: list["Tracker"] = []


def track(
    budget: Limit | None = None,
    *,
    device: torch.device | str | None = None,
    phases: Mapping[str, Limit] | None = None,
    warm_up: Callable[[], object] | bool = False,
) -> "Tracker":
    """Measure the tensor memory of a `with` block. Going over a budget raises `FindingError` at its end.

    With no `device`, it is the accelerator if the block allocates there, and otherwise the CPU.
    `phases` gives the budgets of `Tracker.phase` by name, and takes an `fsdp_budget`. `warm_up` runs
    before the baseline is taken; `True` runs a small matrix product, forward and backward, which makes
    BLAS libraries allocate their workspaces.
    """
    return Tracker(budget, device, phases, warm_up)


def current() -> "Tracker":
    """The innermost tracker that is running, such as the one that a `memory_budget` marker started."""
    if not _running_trackers:
        raise UsageError("no memory tracker is running; use track() or the memory_budget marker")
    return _running_trackers[-1]


class Tracker:
    """Made by `track()`. Its figures are bytes over the baseline, and can be read in the block or after."""

    def __init__(
        self,
        budget: Limit | None = None,
        device: torch.device | str | None = None,
        phases: Mapping[str, Limit] | None = None,
        warm_up: Callable[[], object] | bool = False,
        code: CodeType | None = None,
    ) -> None:
        """`code` is the function that is measured, where it is not the one that enters the tracker."""
        if not isinstance(phases, Mapping | None):
            raise UsageError(
                f"phases must map names to budgets, such as {{'forward': '1GiB'}}, not {phases!r}"
            )
        if not (callable(warm_up) or isinstance(warm_up, bool)):
            raise UsageError(f"warm_up must be True, False or a function, not {warm_up!r}")
        self._device = _as_device(device)
        self._budgets = {name: as_budget(limit) for name, limit in (phases or {}).items()}
        self._warm_up = warm_up
        self._code = code
        line = calling_line() if code is None else (code.co_filename, code.co_firstlineno)
        self._notes = Notes(None if budget is None else as_budget(budget), line)
        self._steps: defaultdict[int, int] = defaultdict(int)
        self._running = contextlib.ExitStack()
        self._recording: Recording | None = None
        self._final: Measurement | None = None
        self._was_entered = False
        self._fake_entries = 0

    @property
    def usage(self) -> Usage:
        return self._measurement().usage

    @property
    def peak_bytes(self) -> int:
        return self.usage.peak_bytes

    @property
    def peak_active_bytes(self) -> int:
        return self.usage.peak_active_bytes

    @property
    def phases(self) -> dict[str, Usage]:
        """For a phase entered many times, the highest of its visits."""
        return self._measurement().phases

    @property
    def findings(self) -> list[Finding]:
        """Errors first."""
        return self._measurement().findings

    @contextlib.contextmanager
    def phase(self, name: str, budget: Limit | None = None, *, at_end: bool = False) -> Iterator[None]:
        """Name a part of the block. With `at_end`, its budget bounds what it leaves, not its peak."""
        recording = self._active_recording()
        bound = self._budgets.get(name) if budget is None else as_budget(budget)
        if bound is not None and at_end:
            bound = replace(bound, at_end=True)
        line, is_later, start = calling_line(), bool(self._steps), recording.mark()
        try:
            yield
        finally:
            self._notes.visits.append(Visit(name, start, recording.mark(), bound, line, is_later))

    def step(self) -> None:
        """Mark the end of a step. Growth from each step to the next is then a `memory-leak` error."""
        self._notes.marked_steps.append(self._active_recording().mark())

    def __enter__(self) -> "Tracker":
        if self._was_entered:
            raise UsageError("a tracker measures one block; call track() again for the next")
        self._was_entered = True
        if fake_tensors.is_in_fake_mode():
            raise UsageError(_ONLY_FAKE)
        self._fake_entries = fake_tensors.entries_by_user()
        if self._warm_up:
            _warm_up_workspaces(self._device) if self._warm_up is True else self._warm_up()
        with contextlib.ExitStack() as running:
            self._recording = Recording(self._device, self._code or sys._getframe(1).f_code, running)
            running.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
            running.enter_context(register_module_parameter_registration_hook(self._on_new_parameter))
            _running_trackers.append(self)
            running.callback(_running_trackers.remove, self)
            self._running = running.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            # What the block itself raised matters more than a measurement that failed with it.
            with contextlib.suppress(UsageError) if error else contextlib.nullcontext():
                self._final = self._measure(error)
        finally:
            self._recording = None
            self._running.close()
        if self._final is None:
            return
        for curve in self._final.curves:
            listeners[-1].attach(curve)
        for warning in self._final.warnings if error is None else ():
            listeners[-1].report(warning)
        if error is not None:
            if self._final.out_of_memory is not None:
                oom.attach(error, self._final.out_of_memory)
        elif self._final.error is not None:
            raise FindingError(self._final.error)
        else:
            self._check_phase_names()

    def _check_phase_names(self) -> None:
        """A budget under a mistyped name would pass by measuring nothing."""
        visits = self._notes.visits
        unused = sorted(self._budgets.keys() - {visit.name for visit in visits})
        for name in {visit.name for visit in visits if visit.budget is None}:
            if difflib.get_close_matches(name.lower(), unused, cutoff=0.8):
                raise unknown_name("phase", name, unused)
        if unused and len(unused) == len(self._budgets):
            raise UsageError(f"no phase with a budget was entered; use tracker.phase({unused[0]!r})")
        # A computed budget covers all of training, of which a test may run only a part.
        for name in (name for name in unused if not self._budgets[name].is_computed):
            message = f"the budget for phase {name!r} cannot fail: the phase was never entered"
            if "slack-budget" not in ignored_codes():
                finding = Finding(code="slack-budget", severity="warning", message=message)
                listeners[-1].report(on_rank(finding, listeners[-1].rank))

    def _active_recording(self) -> Recording:
        if self._recording is None:
            raise UsageError("the tracker is not running; use it inside `with track() as tracker:`")
        return self._recording

    def _measurement(self) -> Measurement:
        return self._final or self._measure(None)

    def _measure(self, error: BaseException | None) -> Measurement:
        recording = self._active_recording()
        ran_out = error is not None and oom.is_out_of_memory(error)
        now, devices = recording.mark(), recording.read()
        measurement = measure(devices, self._notes, ran_out=ran_out)
        was_faked = fake_tensors.entries_by_user() > self._fake_entries
        if was_faked and measurement.usage.peak_active_bytes < _MOST_BYTES_OF_FAKES:
            raise UsageError(_ONLY_FAKE)
        if measurement.error is None:
            return measurement
        # A search of all objects takes too long to be made for a block that has nothing to explain.
        if ran_out and error is not None:
            for device in devices:
                name_holders(device.trace, error, torch.device(device.device))
        self._notes.labels.append((now, census.label(*live_objects())))
        return measure([device.afresh() for device in devices], self._notes, ran_out=ran_out)

    def _label(self, labels: census.Labels) -> None:
        if self._recording is not None:
            self._notes.labels.append((self._recording.mark(), labels))

    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        if torch.compiler.is_compiling() or self._recording is None:
            return
        self._steps[id(optimizer)] += 1
        if self._steps[id(optimizer)] <= _STEPS_LABELLED:
            self._label(census.label((), [optimizer]))
        if id(optimizer) == next(iter(self._steps)):
            self._notes.optimizer_steps.append(self._recording.mark())

    def _on_new_parameter(self, _module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> None:
        if not torch.compiler.is_compiling():
            self._label(census.label([parameter]))


def _as_device(device: torch.device | str | None) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise cannot_measure(repr(device), "torch knows no such device") from error


def _warm_up_workspaces(device: torch.device | None) -> None:
    device = device or torch.accelerator.current_accelerator(check_available=True)
    with torch.inference_mode(False), torch.enable_grad():
        matrix = torch.ones(64, 64, device=device, requires_grad=True)
        torch.nn.functional.linear(matrix, matrix, matrix[0]).sum().backward()
