"""Notes which module is running, and which module's parameters each tensor belongs to."""

import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from rankwise._torch.comm.hooks import in_backward
from rankwise._torch.patching import never_compiled
from rankwise._torch.tensors.storages import address_of, gradients_of, storages_of
from rankwise._torch.training.calls import children_of, class_name, wrapped_module
from rankwise.memory.live.recording import Mark

_LAYERS_PART = re.compile(r".*?\.\*(\.[^.*]+)?(?=\.|$)")


class ModuleLog:
    def __init__(self, mark: Callable[[], Mark]) -> None:
        self.changes: list[tuple[Mark, str]] = []
        """From each mark on, this module runs. The name is empty between modules."""
        self.forward_starts: list[Mark] = []
        self._mark = mark
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._running = [""]

    @never_compiled
    def enter(self, module: nn.Module, *_arguments: Any) -> None:
        is_outermost = len(self._running) == 1
        if is_outermost and not in_backward():
            self.forward_starts.append(self._mark())
            if module not in self._names:
                self._name(module, "")
        self._running.append(self._names.get(module, self._running[-1]))
        self._note_change(self._running[-2])

    @never_compiled
    def leave(self, *_arguments: Any) -> None:
        if len(self._running) > 1:
            self._note_change(self._running.pop())

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for module in list(self._names) for parameter in module.parameters(recurse=False)]

    def owners(self, optimizers: Iterable[torch.optim.Optimizer]) -> dict[int, str]:
        """By address. Parameters that share a buffer give it the name of the module around them."""
        states = [getattr(optimizer, "state", {}) for optimizer in optimizers]
        sharers: defaultdict[int, list[list[str]]] = defaultdict(list)
        for module, name in list(self._names.items()):
            for parameter in module.parameters(recurse=False):
                owned: list[object] = [parameter, *gradients_of([parameter])]
                for state in states:
                    if isinstance(values := state.get(parameter), dict):
                        owned += values.values()
                for storage in storages_of(owned):
                    sharers[address_of(storage)].append(name.split("."))
        return {address: _around(names) for address, names in sharers.items()}

    def _name(self, module: nn.Module, name: str) -> None:
        """All layers of a stack share their names, and these end one level below the layer."""
        if inner := wrapped_module(module):
            self._name(inner, name)
            self._names[module] = self._names[inner]
            return
        name = name or class_name(module)
        layers_part = _LAYERS_PART.match(name)
        self._names[module] = layers_part[0] if layers_part else name
        for child_name, child in children_of(module):
            self._name(child, f"{name}.{'*' if child_name.isdecimal() else child_name}")

    def _note_change(self, before: str) -> None:
        if self._running[-1] != before:
            self.changes.append((self._mark(), self._running[-1]))


def _around(names: list[list[str]]) -> str:
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*names, strict=False))
    return ".".join(parts[0] for parts in shared)
