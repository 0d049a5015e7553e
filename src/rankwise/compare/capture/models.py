"""Names the modules, parameters and buffers that a program uses, without being told of them."""

import weakref
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from rankwise._torch.training.calls import children_of, class_name, wrapped_module
from rankwise._torch.training.shards import FlatMember, flat_members, own_tensors, partition_of
from rankwise.compare.capture.state import State
from rankwise.compare.recording import ModuleInfo, RankRecording, TensorPlace
from rankwise.support.frames import Line, Owner, calling_line, owner_of


class Models:
    def __init__(self, recording: RankRecording) -> None:
        self.states: list[State] = []
        self._recording = recording
        self._infos: dict[str, ModuleInfo] = {}
        self._named: dict[int, tuple[nn.Module, ModuleInfo]] = {}
        self._parents: dict[int, list[weakref.ref[nn.Module]]] = {}
        self._made_at: dict[int, Line | None] = {}
        self._by_tensor: dict[tuple[int, int], State] = {}
        self._by_module: dict[int, list[State]] = {}
        self._roots: Counter[str] = Counter()
        self._loose_parameters = 0

    def note_parent(self, parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        """A program may call a container's modules and never the container, which holds their names."""
        self._parents.setdefault(id(child), []).append(weakref.ref(parent))
        self._made_at.setdefault(id(child), calling_line())

    def info(self, module: nn.Module) -> ModuleInfo | None:
        """None for a wrapper."""
        inner = unwrapped(module)
        if id(inner) not in self._named:
            self._name_model(self._outermost(module))
        return self._named[id(module)][1] if inner is module else None

    def states_of(self, module: nn.Module) -> list[State]:
        return self._by_module.get(id(module), [])

    def states_below(self, module: nn.Module) -> Iterator[State]:
        for inner in module.modules():
            yield from self.states_of(inner)

    def adopt(self, optimized: list[torch.Tensor]) -> None:
        """Name an optimizer's parameters that no module holds."""
        known = {id(state.tensor) for state in self.states}
        for tensor in optimized:
            if id(tensor) not in known and tensor.grad is not None:
                name = f"parameter {self._loose_parameters}"
                self._loose_parameters += 1
                place = TensorPlace(name=name, module="", attribute=name, is_parameter=True)
                self._recording.tensors.append(place)
                self.states.append(State([place], tensor))

    def _outermost(self, module: nn.Module) -> nn.Module:
        for reference in self._parents.get(id(module), []):
            parent = reference()
            if parent is None or id(unwrapped(parent)) in self._named:
                continue
            if any(child is module for _, child in children_of(parent)):
                return self._outermost(parent)
        return module

    def _name_model(self, model: nn.Module) -> None:
        members: dict[int, list[FlatMember]] = {}
        for wrapper in model.modules():
            for member in flat_members(wrapper):
                members.setdefault(id(member.module), []).append(member)
        tree = list(self._unnamed_tree(model, "", None, set()))
        held = {path: _held_by(module, members.get(id(module), [])) for path, module, _ in tree}
        names = {_join(path, attribute) for path in held for attribute in held[path]}
        label, prefix = class_name(tree[0][1]), ""
        # Stages of one model on one rank have different parameters. A second model has the same names again.
        if any(state.name in names for state in self.states):
            self._roots[label] += 1
            label = prefix = f"{label}#{self._roots[label] + 1}"
        for path, module, parent in tree:
            name = _join(prefix, path) if path else label
            parent_name = None if parent is None else self._named[id(parent)][1].name
            info = self._module_info(name, module, parent_name)
            info.is_later_model = name == prefix
            self._named[id(module)] = module, info
            for attribute, tensor in held[path].items():
                is_parameter = isinstance(tensor, nn.Parameter | FlatMember)
                full_name = _join(_join(prefix, path), attribute)
                place = TensorPlace(
                    name=full_name,
                    path=full_name,
                    module=name,
                    attribute=attribute,
                    is_parameter=is_parameter,
                )
                self._add_place(place, module, tensor)

    def _unnamed_tree(
        self, module: nn.Module, path: str, parent: nn.Module | None, seen: set[int]
    ) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
        module = unwrapped(module)
        if id(module) in seen or id(module) in self._named:
            return
        seen.add(id(module))
        yield path, module, parent
        for name, child in children_of(module):
            yield from self._unnamed_tree(child, _join(path, name), module, seen)

    def _module_info(self, name: str, module: nn.Module, parent: str | None) -> ModuleInfo:
        if name not in self._infos:
            code = getattr(type(module).forward, "__code__", None)
            info = self._infos[name] = ModuleInfo(name=name, kind=class_name(module), parent=parent)
            info.first_step = self._recording.steps + 1
            if code is not None and owner_of(code.co_filename) is Owner.USER:
                info.definition = code.co_filename, code.co_firstlineno
            self._recording.modules.append(info)
        return self._infos[name]

    def _add_place(self, place: TensorPlace, module: nn.Module, held: torch.Tensor | FlatMember) -> None:
        if isinstance(held, FlatMember):
            identity = id(held.flat), held.position
            state = State([], held.given_to_optimizer, module, held)
        else:
            identity = id(held), 0
            state = State([], held, module, partition=partition_of(held))
        earlier = self._by_tensor.get(identity)
        if earlier is not None and earlier.tensor is state.tensor:
            state = earlier
            place.name = state.name
        else:
            state.made_at = self._made_at.get(id(module))
            self._by_tensor[identity] = state
            self.states.append(state)
        state.places.append(place)
        self._recording.tensors.append(place)
        self._by_module.setdefault(id(module), []).append(state)


def _held_by(module: nn.Module, members: list[FlatMember]) -> dict[str, torch.Tensor | FlatMember]:
    return {**own_tensors(module), **{member.attribute: member for member in members}}


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_module(module)) is not None:
        module = inner
    return module


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
