"""Publishes small digests of the values that the program takes to be equal on several ranks."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankwise._torch.comm.replica_hooks import is_plain, local_part, replica_groups, unsynchronised_names
from rankwise._torch.tensors.access import storage_of, version_of
from rankwise.records import comm
from rankwise.sanitize.capture.calls import Call
from rankwise.sanitize.capture.checks.digests import MOST_DIGESTS, VALUE_SAMPLE, Digests, Named
from rankwise.sanitize.capture.groups import Group, Groups
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.capture.parameter_names import ParameterNames
from rankwise.sanitize.capture.threads import Threads
from rankwise.sanitize.guesses.blanks import is_given_a_blank
from rankwise.sanitize.guesses.call_sites import MODEL_AVERAGING
from rankwise.support.frames import Route, calling_route

_CODE = "replica-divergence"
_PARAMETER_SAMPLE = 64
_EVERY_STEP_UNTIL = 8


@dataclass(slots=True, eq=False)
class _Model:
    group: Group
    name: str
    route: Route | None
    parameters: Callable[[], Named]
    is_wrapped: bool = False
    """By DDP. Otherwise `parameters` are an optimizer's, and come with their places in it for names."""
    stepped_at: Route | None = None
    loaded_at: Route | None = None
    steps: int = 0
    next_sample: int = 1


class ReplicaDigests:
    """Implements `ReplicaListener`. It holds no parameter even weakly, for `swap_tensors`."""

    def __init__(
        self, outlet: Outlet, digests: Digests, groups: Groups, threads: Threads, names: ParameterNames
    ) -> None:
        self._outlet = outlet
        self._digests = digests
        self._groups = groups
        self._threads = threads
        self._names = names
        self._counts: Counter[tuple[str, str]] = Counter()
        self._models: list[_Model] = []
        self._trained: weakref.WeakKeyDictionary[torch.optim.Optimizer, list[_Model]] = (
            weakref.WeakKeyDictionary()
        )
        self._by_hand: dict[int, tuple[weakref.ref[torch.UntypedStorage], Group]] = {}
        self._finalizers: list[Any] = []
        self._seen_routes: set[Route | None] = set()

    def data_parallel(self, wrapper: DistributedDataParallel) -> None:
        with self._outlet.guard():
            if (group := self._shared(wrapper.process_group)) is None:
                return
            module, skipped = weakref.ref(wrapper.module), unsynchronised_names(wrapper)

            def parameters() -> Named:
                named = alive.named_parameters() if (alive := module()) is not None else ()
                return [(name, parameter) for name, parameter in named if name not in skipped]

            model = self._add(group, parameters, calling_route())
            model.is_wrapped = True
            self._finalizers.append(weakref.finalize(wrapper, self._last_word, model, wrapper.module))

    def loaded(self, module: torch.nn.Module) -> None:
        with self._outlet.guard():
            for model in self._models_with(module.parameters()) if self._models else ():
                model.loaded_at = calling_route()

    def gradient_reduced(self, call: Call, parameter: torch.Tensor | None) -> None:
        """Data parallelism by hand: whoever sums a gradient over a group has its parameter on all members."""
        group = call.group
        if parameter is not None and is_plain(parameter) and group is not None and group.shared:
            self._by_hand[id(parameter)] = weakref.ref(parameter.untyped_storage()), group

    def check_for_averaging(self, call: Call, writes: Sequence[torch.Tensor]) -> None:
        """Parameters that are averaged, as in local SGD, are meant to differ in between."""
        if call.op != "all_reduce" or not writes:
            return
        by_torch, storage = MODEL_AVERAGING in call.name, storage_of(writes[0])
        for model in list(self._models):
            parameters = (p for _, p in model.parameters() if isinstance(p, torch.Tensor))
            if by_torch or (storage is not None and any(storage_of(p) is storage for p in parameters)):
                self._digests.announce(comm.Replicas(model.group.key, "parameters", model.name, 0, {}))
                self._models.remove(model)
                self._trained.clear()

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._trained:
            self._trained[optimizer] = self._models_of(optimizer)
        for model in self._trained[optimizer]:
            model.steps += 1
            if model.steps == model.next_sample:
                model.next_sample += 1 if model.steps < _EVERY_STEP_UNTIL else model.steps // 2
                model.stepped_at = calling_route()
                self._sample(model, last=False)

    def checkpoint(self, state: Mapping[str, Any], group: dist.ProcessGroup) -> None:
        with self._outlet.guard():
            if (shared := self._shared(group)) is not None:
                route = calling_route()
                if route is None and (borrowed := self._threads.borrowed_line()):
                    route = Route(borrowed)
                self._publish(
                    shared, "checkpoint", self._name(shared, "checkpoint"), _leaves(state, ""), route
                )

    def replicated(self, tensor: torch.Tensor, groups: Callable[[], list[dist.ProcessGroup]]) -> None:
        with self._outlet.guard():
            route = calling_route()
            if route is None or route in self._seen_routes:
                return
            self._seen_routes.add(route)
            # A tensor that is about to be loaded into holds nothing yet.
            version = version_of(tensor)
            was_written = version is not None and version.writes > 0
            if not was_written and is_given_a_blank(sys._getframe(), "local_tensor"):
                return
            for group in filter(None, map(self._shared, groups())):
                self._publish(group, "dtensor", str(route), [("", tensor)], route)

    def blinded(self, error: Exception) -> None:
        self._outlet.crashed(error)

    def finish(self) -> None:
        for model in list(self._models):
            self._last_word(model)

    def close(self) -> None:
        for finalizer in self._finalizers:
            finalizer.detach()

    def _shared(self, handle: dist.ProcessGroup) -> Group | None:
        group = self._groups.find(handle)
        return group if group is not None and group.shared and len(group.members) > 1 else None

    def _name(self, group: Group, kind: str) -> str:
        self._counts[group.key, kind] += 1
        return str(self._counts[group.key, kind])

    def _add(self, group: Group, parameters: Callable[[], Named], route: Route | None) -> _Model:
        self._models.append(model := _Model(group, self._name(group, "parameters"), route, parameters))
        self._trained.clear()
        return model

    def _models_of(self, optimizer: torch.optim.Optimizer) -> list[_Model]:
        held = _parameters_of(optimizer)
        known = {id(parameter) for model in self._models for _, parameter in model.parameters()}
        shares: dict[Group, set[int]] = {}
        for parameter in held:
            for group in () if id(parameter) in known else self._replicating(parameter):
                shares.setdefault(group, set()).add(id(parameter))
        for group, share in shares.items():
            self._add(group, functools.partial(_share_of, weakref.ref(optimizer), share), None)
        return self._models_with(held)

    def _models_with(self, parameters: Iterable[torch.Tensor]) -> list[_Model]:
        ids = set(map(id, parameters))
        return [model for model in self._models if any(id(p) in ids for _, p in model.parameters())]

    def _replicating(self, parameter: torch.Tensor) -> list[Group]:
        if handles := replica_groups(parameter):
            return [group for group in map(self._shared, handles) if group]
        storage, group = self._by_hand.get(id(parameter), (None, None))
        return [group] if storage and group and storage() is storage_of(parameter) else []

    def _last_word(self, model: _Model, *_kept_alive: object) -> None:
        with self._outlet.guard():
            if model in self._models:
                self._models.remove(model)
                if model.steps or model.is_wrapped:
                    self._sample(model, last=True)

    def _sample(self, model: _Model, *, last: bool) -> None:
        if self._outlet.reporter.wants(_CODE):
            local = ((name, local_part(parameter)) for name, parameter in model.parameters())
            routes = tuple(filter(None, (model.stepped_at, model.loaded_at, model.route)))
            labels = self._labels(model)
            event = comm.Replicas(
                model.group.key, "parameters", model.name, model.steps, {}, routes, last, labels
            )
            self._digests.sample(event, local, _PARAMETER_SAMPLE)

    def _labels(self, model: _Model) -> dict[str, str]:
        labels = {}
        for key, parameter in () if model.is_wrapped else model.parameters():
            if isinstance(parameter, torch.Tensor):
                labels[key] = self._names.name(parameter) or f"{key} of the optimizer"
        return labels

    def _publish(
        self, group: Group, kind: comm.ReplicaKind, name: str, values: Named, route: Route | None
    ) -> None:
        if self._outlet.reporter.wants(_CODE):
            event = comm.Replicas(group.key, kind, name, 0, {}, (route,) if route else ())
            self._digests.sample(event, values, VALUE_SAMPLE)


def _parameters_of(optimizer: torch.optim.Optimizer | None) -> list[torch.Tensor]:
    return (
        [parameter for group in optimizer.param_groups for parameter in group["params"]] if optimizer else []
    )


def _share_of(optimizer: weakref.ref[torch.optim.Optimizer], ids: set[int]) -> Named:
    share = (parameter for parameter in _parameters_of(optimizer()) if id(parameter) in ids)
    return [(f"parameter {number}", parameter) for number, parameter in enumerate(share)]


def _leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple) and len(value) <= MOST_DIGESTS:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{name}.{index}")
    else:
        yield name, value
