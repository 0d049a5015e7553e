"""Finds the tensors in a nested state, and copies everything around them as `copy.deepcopy` would."""

import copy
import copyreg
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rankwise._torch.tensors.parts import Parts, attributes_of, take_apart, unchanging_types
from rankwise.staging.errors import StagingError

_ATOMS = frozenset({str, int, float, bool, bytes, complex, type(None)})
_NEVER_COPIED = (
    type,
    property,
    weakref.ref,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.CodeType,
)

Memo = dict[int, Any]


class Structure:
    def __init__(self, state: object) -> None:
        self.dense: list[torch.Tensor] = []
        """The tensors whose memory is to be staged."""
        self._state = state
        self._joined: list[tuple[torch.Tensor, Parts]] = []
        self._attributes: list[tuple[torch.Tensor, dict[str, Any]]] = []
        self._unchanging_types = unchanging_types()
        self._unchanging: Memo = {}
        self._seen: Memo = {}  # It keeps temporary objects alive, so that no id is used twice.
        self._search([state])

    def rebuild(self, memo: Memo) -> Any:
        """The copy of the state, given the filled host tensor for the `id` of each of `dense`."""
        memo.update(self._unchanging)
        for tensor, parts in self._joined:
            memo[id(tensor)] = parts.join(*(memo[id(part)] for part in parts.dense))
        for tensor, attributes in self._attributes:
            for name, value in attributes.items():
                object.__setattr__(memo[id(tensor)], name, _copy(value, memo))
        return _copy(self._state, memo)

    def _search(self, values: Iterable[Any]) -> None:
        seen = self._seen
        for value in values:
            kind = type(value)
            if kind in _ATOMS or id(value) in seen:
                continue
            seen[id(value)] = value
            if kind is torch.Tensor and _is_plain(value):
                self.dense.append(value)
            elif kind is dict or kind is OrderedDict:
                self._search(value)
                self._search(value.values())
                self._search(getattr(value, "__dict__", {}).values())
            elif kind is list or kind is tuple:
                self._search(value)
            elif isinstance(value, torch.Tensor):
                self._add_tensor(value)
            elif isinstance(value, self._unchanging_types):
                self._unchanging[id(value)] = value
            elif not isinstance(value, _NEVER_COPIED) and not hasattr(value, "__deepcopy__"):
                self._search(_contents(value))

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if (parts := take_apart(tensor)) is None:
            return
        self.dense += parts.dense
        self._joined.append((tensor, parts))
        if attributes := attributes_of(tensor):
            self._attributes.append((tensor, attributes))
            self._search(attributes.values())


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (
        tensor.__dict__ or tensor.is_quantized or tensor.is_meta or tensor.is_nested
    )


def _contents(value: object) -> list[Any]:
    """What `deepcopy` will make the object from."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    except TypeError as error:
        raise StagingError(f"cannot stage a {type(value).__qualname__} object: {error}") from error
    if isinstance(reduced, str):
        return []
    return [*reduced[1:3], *(list(items) for items in reduced[3:5] if items is not None)]


def _copy(value: Any, memo: Memo) -> Any:
    """`deepcopy`, several times faster on the containers that hold most tensors."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is dict or kind is OrderedDict:
        mapping = memo[id(value)] = kind()
        for key, item in value.items():
            copied = memo.get(id(item))
            mapping[key if type(key) is str else _copy(key, memo)] = (
                _copy(item, memo) if copied is None else copied
            )
        for name, item in getattr(value, "__dict__", {}).items():
            setattr(mapping, name, _copy(item, memo))
        return mapping
    if kind is list:
        items = memo[id(value)] = []
        items += [_copy(item, memo) for item in value]
        return items
    with _StraysToHost():
        return copy.deepcopy(value, memo)


class _StraysToHost(TorchFunctionMode):
    """Copies tensors that have no place in the arena, such as those an object makes while it is copied."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not torch.Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor, memo = args
        stray = tensor.detach().clone() if tensor.is_meta or tensor.is_cpu else tensor.detach().cpu()
        if type(tensor) is torch.Tensor:
            memo[id(tensor)] = stray
            vars(stray).update(_copy(vars(tensor), memo))
        return stray
