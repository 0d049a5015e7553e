"""Tells which features of torch the program asks for, and for which device.

The functions themselves are left as they are, because torch.compile and TorchScript read them, and their
warnings name their caller. Each assigns an attribute on its way, and that assignment is what is watched.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, Protocol, TypeVar

import torch

from rankwise._torch.patching import TorchChangedError, never_compiled, patch_on_import, required
from rankwise.support.frames import Route, calling_route


class FeatureListener(Protocol):
    def autocast_made(self, kind: str, dtype: torch.dtype, route: Route | None) -> None:
        """One that is meant to be on. If it was made with nobody listening, this comes when it is used."""

    def autocast_suspended(self, kind: str, caller: FrameType) -> None:
        """A block with autocast off is being entered."""

    def scaler_made(self, kind: str, route: Route | None) -> None:
        """The same."""

    def custom_forward_called(self, kind: str, function: CodeType | None) -> None: ...

    def pinning_dropped(self) -> None:
        """By torch's checkpoint stager."""

    def crashed(self, error: Exception) -> None:
        """One of the methods above has raised."""


listener: FeatureListener | None = None

_News = Callable[[FeatureListener], None]
_Notice = Callable[[FrameType, Any], _News | None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _only_inlined(function: _Function) -> _Function:
    """torch.compile may trace through it, as for a subclass of autocast, but never compiles it by itself."""
    delattr(never_compiled(function), "_torchdynamo_disable")
    return function


class _WatchedAttribute:
    """Behaves as a plain attribute, and tells `notice` when one particular function assigns it.

    If `can_wait`, news that nobody hears, as on import, is told to each listener under which it is read.
    """

    def __init__(self, name: str, assigner: CodeType, notice: _Notice, *, can_wait: bool) -> None:
        self._can_wait = can_wait
        self._unheard: dict[int, _News] = {}
        """By `id`, since a subclass may not be hashable."""
        self._name = name
        self._assigner = assigner
        self._notice = notice

    @_only_inlined
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self._name not in instance.__dict__:
            raise AttributeError(self._name)
        if not torch.compiler.is_compiling():
            self._tell_late(instance)
        return instance.__dict__[self._name]

    @_only_inlined
    def __set__(self, instance: object, value: object) -> None:
        instance.__dict__[self._name] = value
        if not torch.compiler.is_compiling():
            self._tell(instance, value)

    def __delete__(self, instance: object) -> None:
        del instance.__dict__[self._name]

    @never_compiled
    def _tell(self, instance: object, value: object) -> None:
        frame = sys._getframe(2)
        if frame.f_code is not self._assigner:
            return
        if listener is not None:
            _guarded(lambda told: (self._notice(frame, value) or _nothing)(told))
        elif self._can_wait:
            with contextlib.suppress(KeyError):  # If torch has changed, the first listener will hear of that.
                if news := self._notice(frame, value):
                    self._unheard[id(instance)] = news
                    weakref.finalize(instance, self._unheard.pop, id(instance), None)

    @never_compiled
    def _tell_late(self, instance: object) -> None:
        if news := self._unheard.get(id(instance)):
            _guarded(news)


def _guarded(news: _News) -> None:
    told = listener
    if told is None:
        return
    try:
        news(told)
    except Exception as error:
        told.crashed(error)


def _nothing(told: FeatureListener) -> None:
    pass


@functools.cache
def install() -> None:
    made, entered = torch.autocast.__init__.__code__, torch.autocast.__enter__.__code__
    _watch(torch.autocast, "_cache_enabled", made, _autocast_made, can_wait=True)
    _watch(torch.autocast, "prev", entered, _autocast_entered)
    _watch(
        torch.amp.GradScaler, "_enabled", torch.amp.GradScaler.__init__.__code__, _scaler_made, can_wait=True
    )
    forward = torch.amp.custom_fwd(bool, device_type="cpu").__code__
    _watch(required(torch.autograd.function, "BackwardCFunction"), "_fwd_used_autocast", forward, _forward)
    patch_on_import("torch.distributed.checkpoint._state_dict_stager", _watch_stager)


def _watch(owner: type, name: str, assigner: CodeType, notice: _Notice, *, can_wait: bool = False) -> None:
    if name not in assigner.co_names:
        raise TorchChangedError(f"attribute {name} in {owner.__name__}")
    setattr(owner, name, _WatchedAttribute(name, assigner, notice, can_wait=can_wait))


def _watch_stager(module: ModuleType) -> None:
    stager = required(module, "StateDictStager")
    _watch(stager, "pin_memory", stager.__init__.__code__, _stager_made)


def _autocast_made(frame: FrameType, _value: object) -> _News | None:
    if not frame.f_locals["enabled"]:
        return None
    kind, dtype, route = frame.f_locals["device_type"], frame.f_locals["self"].fast_dtype, calling_route()
    return lambda told: told.autocast_made(kind, dtype, route)


def _autocast_entered(frame: FrameType, _value: object) -> _News | None:
    autocast = frame.f_locals["self"]
    if autocast._enabled:
        return None
    caller = frame
    while caller.f_back is not None and ".amp." in caller.f_globals.get("__name__", ""):
        caller = caller.f_back
    return lambda told: told.autocast_suspended(autocast.device, caller)


def _scaler_made(frame: FrameType, is_enabled: object) -> _News | None:
    if not is_enabled:
        return None
    kind, route = frame.f_locals["device"], calling_route()
    return lambda told: told.scaler_made(kind, route)


def _forward(frame: FrameType, _value: object) -> _News:
    function = getattr(frame.f_locals["fwd"], "__code__", None)
    return lambda told: told.custom_forward_called(frame.f_locals["device_type"], function)


def _stager_made(frame: FrameType, pins: object) -> _News | None:
    if not frame.f_locals["pin_memory"] or pins:
        return None
    return lambda told: told.pinning_dropped()
