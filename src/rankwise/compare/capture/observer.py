"""Follows a training loop through its module calls and optimizer steps, and records each tensor.

A step's updates are read when the next forward pass begins, since several optimizers may take part in a
step, and a program may hand new weights round after them.
"""

import contextlib
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise._torch.patching import never_compiled
from rankwise._torch.training.calls import (
    expects_backward,
    is_compiled,
    is_repeat_or_trial,
    is_trial_step,
    watch_module_calls,
)
from rankwise.compare.capture import draws
from rankwise.compare.capture.jitter import Jitter
from rankwise.compare.capture.models import Models, unwrapped
from rankwise.compare.capture.state import State
from rankwise.compare.capture.tensors import summarise, tensors_in
from rankwise.compare.recording import Key, ModuleInfo, Phase, RankRecording, RunConditions, TensorEntry
from rankwise.compare.summarising import change_between
from rankwise.support.frames import Line, calling_line

ROOM_FOR_ACTIVATIONS = 512 * 2**20
_BYTES_PER_ENTRY = 256
_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")


class Weights(NamedTuple):
    """What a parameter is in the reference."""

    name: str
    shape: tuple[int, ...]


def weights_of(reference: Iterable[RankRecording]) -> dict[str, Weights]:
    """By each of the names that a parameter has."""
    places = [place for recording in reference for place in recording.tensors if place.whole_shape]
    return {place.path: Weights(place.name, place.whole_shape) for place in places}


@dataclass
class _Call:
    info: ModuleInfo | None
    """None for a call that is not recorded."""
    number: int = 0
    line: Line | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    generator: bytes = b""
    has_weights: bool = False
    compiled: nn.Module | None = None
    """The module for whose call this one of its wrapper stands, since a call that is traced is not seen."""


class Observer:
    def __init__(
        self,
        rank: int,
        conditions: RunConditions,
        *,
        jitter_seed: int | None = None,
        weights: Mapping[str, Weights] | None = None,
        after_each_step: Callable[[int], object] = lambda _steps: None,
        after_last_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`after_last_step` is called in place of the first optimizer step that is not recorded."""
        self.recording = RankRecording(rank=rank)
        self._conditions = conditions
        self._jitter = None if jitter_seed is None else Jitter(jitter_seed)
        self._weights = weights or {}
        self._after_each_step = after_each_step
        self._after_last_step = after_last_step
        self._models = Models(self.recording)
        self._owner = os.getpid(), threading.get_ident()
        self._calls: list[_Call] = []
        self._call_counts: Counter[str] = Counter()
        self._is_muted = False
        self._is_evaluation = False
        self._activation_bytes = 0
        self._stepping: list[Optimizer] = []
        self._stepped: list[Optimizer] = []
        self._optimized: set[int] = set()
        self._step_line: Line | None = None

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self._conditions.no_dropout:
                undo.enter_context(draws.without_dropout())
            undo.callback(watch_module_calls(self._before_call, self._after_call))
            undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
            undo.enter_context(register_optimizer_step_post_hook(self._after_step))
            undo.enter_context(
                nn.modules.module.register_module_module_registration_hook(self._models.note_parent)
            )
            yield

    def finish(self) -> RankRecording:
        """A program that steps no optimizer is judged by the gradients and weights that it leaves."""
        self._close_step()
        if self.recording.steps == 0:
            for state in self._started():
                state.refresh(set())
                if state.tensor.requires_grad and state.tensor.is_leaf:
                    self._record_gradients([state])
                    self._record_update(state)
        return self.recording

    @property
    def _step(self) -> int:
        return self.recording.steps + 1

    def _is_elsewhere(self) -> bool:
        """Data loaders call modules too, in threads and forks."""
        return self._owner != (os.getpid(), threading.get_ident())

    @never_compiled
    def _before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_elsewhere():
            return
        if not self._calls:
            self._begin_pass(module)
        compiled = unwrapped(module) if is_compiled(module) else None
        module = module if compiled is None else compiled
        is_recorded_already = any(call.compiled is module for call in self._calls)
        info = None if self._is_muted or is_recorded_already else self._models.info(module)
        if info is None:
            self._calls.append(_Call(None))
            return
        if not info.was_called:
            info.was_called = True
            info.caller = next((call.info.name for call in reversed(self._calls) if call.info), None)
        for state in self._models.states_of(module):
            self._start(state)
            self._mark_used(state)
        call = _Call(info, self._call_counts[info.name], calling_line(), compiled=compiled)
        call.has_weights = any(state.is_parameter for state in self._models.states_of(module))
        self._call_counts[info.name] += 1
        inputs = [*tensors_in(args), *tensors_in(kwargs)]
        if inputs:
            call.device = inputs[0][1].device
        self._record_activations("input", call, inputs)
        call.generator = draws.generator_state(call.device)
        self._calls.append(call)

    @never_compiled
    def _after_call(self, _module: nn.Module, output: object) -> None:
        if self._is_elsewhere():
            return
        call = self._calls.pop()
        if call.info is None or output is None:
            return
        outputs = list(tensors_in(output if isinstance(output, tuple | list) else (output,)))
        if self._jitter is not None:
            for _, tensor in outputs:
                if (call.has_weights or tensor.requires_grad) and not isinstance(tensor, nn.Parameter):
                    self._jitter.disturb(tensor, is_sum=call.has_weights)
        drew = draws.generator_state(call.device) != call.generator
        self._record_activations("forward", call, outputs, drew)

    def _begin_pass(self, module: nn.Module) -> None:
        self._is_muted = self.recording.was_cut_short or is_repeat_or_trial()
        if self._is_muted:
            return
        if not self._stepping:
            self._close_step()
        self._is_evaluation = not expects_backward()
        self._call_counts.clear()
        self._models.info(module)
        for state in self._models.states_below(module):
            if state.last_values is None:
                state.refresh(self._optimized)
                self._start(state)

    def _start(self, state: State) -> None:
        if state.last_values is not None or nn.parameter.is_lazy(state.tensor):
            return
        for place in state.places:
            place.whole_shape = state.whole_shape
        if self._conditions.same_weights and state.is_parameter and state.tensor.is_floating_point():
            self._give_weights(state)
        state.last_values = state.values()
        if state.last_values is not None:
            key = Key(self._step, "init", state.name)
            self.recording.entries.append(
                TensorEntry(key, state.last_values, state.made_at or calling_line())
            )

    def _give_weights(self, state: State) -> None:
        name, shape = self._weights.get(state.name, (state.name, state.whole_shape))
        # A vector that is not a bias is nearly always a scale that starts at one.
        if self._step == 1 and (len(shape) > 1 or name.endswith("bias")):
            state.replace_weights(name, shape, self.recording.rank)

    def _record_activations(
        self, phase: Phase, call: _Call, tensors: list[tuple[str, torch.Tensor]], drew: bool = False
    ) -> None:
        assert call.info is not None
        for slot, tensor in tensors:
            if self._activation_bytes > ROOM_FOR_ACTIVATIONS:
                self.recording.full_at_step = self.recording.full_at_step or self._step
            elif summary := summarise(tensor):
                self._activation_bytes += len(summary.sums) + _BYTES_PER_ENTRY
                key = Key(self._step, phase, call.info.name, slot, call.number, self._is_evaluation)
                self.recording.entries.append(TensorEntry(key, summary, call.line, drew))

    @never_compiled
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if is_trial_step():
            self._stepping.append(optimizer)
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        is_new = not self._stepping and self._begin_step(optimizer)
        self._stepping.append(optimizer)
        if not is_new:
            self._see_settings(optimizer)  # The one that began the step has handed the work on.
        elif callable(closure):
            return (args[0], *args[2:]), kwargs | {"closure": self._seeing_gradients(closure, optimizer)}
        else:
            self._see_gradients(optimizer)
        return None

    def _begin_step(self, optimizer: Optimizer) -> bool:
        if self.recording.was_cut_short:
            return False
        if any(optimizer is earlier for earlier in self._stepped):
            self._close_step()
        if self._step > self._conditions.steps:
            self._cut_short()
            return False
        self._stepped.append(optimizer)
        self._step_line = calling_line()
        return True

    def _seeing_gradients(self, closure: Callable[[], object], optimizer: Optimizer) -> Callable[[], object]:
        """The gradients of a step with a closure exist once that has first been called."""
        calls = itertools.count()

        def observed() -> object:
            loss = closure()
            if next(calls) == 0:
                self._see_gradients(optimizer)
            return loss

        return observed

    @never_compiled
    def _after_step(self, _optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        self._stepping.pop()

    def _cut_short(self) -> None:
        """Evaluation after the last step is kept. The training pass that has led here is not."""
        recording = self.recording
        recording.was_cut_short = True
        recording.entries = [
            entry for entry in recording.entries if entry.key.step < self._step or entry.key.is_evaluation
        ]
        self._after_last_step()

    def _see_settings(self, optimizer: Optimizer) -> list[State]:
        """Returns what the optimizer holds."""
        settings = _settings_by_tensor(optimizer)
        held = [state for state in self._models.states if id(state.tensor) in settings]
        for state in held:
            state.settings = settings[id(state.tensor)]
        return held

    def _see_gradients(self, optimizer: Optimizer) -> None:
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        self._optimized.update(map(id, tensors))
        for state in self._models.states:
            state.refresh(self._optimized)
        self._models.adopt(tensors)
        held = self._see_settings(optimizer)
        for state in held:
            self._start(state)
        if self._jitter is not None:
            for tensor in tensors:
                if tensor.grad is not None:
                    self._jitter.disturb(tensor.grad, is_sum=True)
        # A float32 copy of a weight is given a gradient without requiring one.
        self._record_gradients(it for it in held if it.tensor.requires_grad or it.tensor.grad is not None)

    def _record_gradients(self, states: Iterable[State]) -> None:
        for state in states:
            if summary := state.gradient():
                self.recording.entries.append(
                    TensorEntry(Key(self._step, "gradient", state.name), summary, self._step_line)
                )
                if summary.norm:
                    self._mark_used(state)

    def _close_step(self) -> None:
        if not self._stepped:
            return
        for state in self._started():
            state.refresh(self._optimized)
            self._record_update(state)  # A frozen one too: the other run may train it, or average into it.
            state.settings = {}
        self._stepped.clear()
        self.recording.steps += 1
        self._after_each_step(self.recording.steps)

    def _record_update(self, state: State) -> None:
        before, after = state.last_values, state.values()
        if before is None or after is None:
            return
        state.last_values = after
        key = Key(self._step, "update", state.name)
        if not state.is_parameter:
            self.recording.entries.append(TensorEntry(key, after, self._step_line))
        elif before.shape == after.shape:
            change = change_between(before, after)
            self.recording.entries.append(
                TensorEntry(key, change, self._step_line, False, state.settings, after.norm)
            )

    def _started(self) -> list[State]:
        return [state for state in self._models.states if state.last_values is not None]

    def _mark_used(self, state: State) -> None:
        for place in state.places:
            place.is_used = True


def _settings_by_tensor(optimizer: Optimizer) -> dict[int, dict[str, str]]:
    by_tensor: dict[int, dict[str, str]] = {}
    for group in optimizer.param_groups:
        settings = {"optimizer": type(optimizer).__name__}
        for name in _SETTINGS:
            values = group.get(name)
            values = values if isinstance(values, tuple | list) else [values]
            if all(isinstance(value, int | float | torch.Tensor) for value in values):
                settings[name] = ", ".join(f"{float(value):.6g}" for value in values)
        by_tensor |= dict.fromkeys(map(id, group["params"]), settings)
    return by_tensor
