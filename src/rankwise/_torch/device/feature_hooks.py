"""Tells which features of torch the program asks for, and for which device.

The functions themselves are left as they are, because torch.compile and TorchScript read them, and their
warnings name their caller. Each assigns an attribute on its way, and that assignment is what is watched.
"""

import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, Protocol, TypeVar

import torch

from rankwise._torch.patching import TorchChangedError, never_compiled, patch_on_import, required


class FeatureListener(Protocol):
    def autocast_made(self, kind: str, dtype: torch.dtype) -> None:
        """One that is meant to be on."""

    def autocast_suspended(self, kind: str, caller: FrameType) -> None:
        """A block with autocast off is being entered."""

    def scaler_made(self, kind: str) -> None:
        """One that is meant to be on."""

    def custom_forward_called(self, kind: str, function: CodeType | None) -> None: ...

    def pinning_dropped(self) -> None:
        """By torch's checkpoint stager."""

    def crashed(self, error: Exception) -> None:
        """One of the methods above has raised."""


listener: FeatureListener | None = None

_Notice = Callable[[FeatureListener, FrameType, Any], None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _only_inlined(function: _Function) -> _Function:
    """torch.compile may trace through it, as for a subclass of autocast, but never compiles it by itself."""
    delattr(never_compiled(function), "_torchdynamo_disable")
    return function


class _WatchedAttribute:
    """Behaves as a plain attribute, and tells `notice` when one particular function assigns it."""

    def __init__(self, name: str, assigner: CodeType, notice: _Notice) -> None:
        self._name = name
        self._assigner = assigner
        self._notice = notice

    @_only_inlined
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self._name not in instance.__dict__:
            raise AttributeError(self._name)
        return instance.__dict__[self._name]

    @_only_inlined
    def __set__(self, instance: object, value: object) -> None:
        instance.__dict__[self._name] = value
        if not torch.compiler.is_compiling():
            self._tell(value)

    def __delete__(self, instance: object) -> None:
        del instance.__dict__[self._name]

    @never_compiled
    def _tell(self, value: object) -> None:
        frame = sys._getframe(2)
        told = listener
        if told is None or frame.f_code is not self._assigner:
            return
        try:
            self._notice(told, frame, value)
        except Exception as error:
            told.crashed(error)


@functools.cache
def install() -> None:
    made, entered = torch.autocast.__init__.__code__, torch.autocast.__enter__.__code__
    _watch(torch.autocast, "_cache_enabled", made, _autocast_made)
    _watch(torch.autocast, "prev", entered, _autocast_entered)
    _watch(torch.amp.GradScaler, "_enabled", torch.amp.GradScaler.__init__.__code__, _scaler_made)
    forward = torch.amp.custom_fwd(bool, device_type="cpu").__code__
    _watch(required(torch.autograd.function, "BackwardCFunction"), "_fwd_used_autocast", forward, _forward)
    patch_on_import("torch.distributed.checkpoint._state_dict_stager", _watch_stager)


def _watch(owner: type, name: str, assigner: CodeType, notice: _Notice) -> None:
    if name not in assigner.co_names:
        raise TorchChangedError(f"attribute {name} in {owner.__name__}")
    setattr(owner, name, _WatchedAttribute(name, assigner, notice))


def _watch_stager(module: ModuleType) -> None:
    stager = required(module, "StateDictStager")
    _watch(stager, "pin_memory", stager.__init__.__code__, _stager_made)


def _autocast_made(listener: FeatureListener, frame: FrameType, _value: object) -> None:
    if frame.f_locals["enabled"]:
        listener.autocast_made(frame.f_locals["device_type"], frame.f_locals["self"].fast_dtype)


def _autocast_entered(listener: FeatureListener, frame: FrameType, _value: object) -> None:
    autocast = frame.f_locals["self"]
    if autocast._enabled:
        return
    caller = frame
    while caller.f_back is not None and ".amp." in caller.f_globals.get("__name__", ""):
        caller = caller.f_back
    listener.autocast_suspended(autocast.device, caller)


def _scaler_made(listener: FeatureListener, frame: FrameType, is_enabled: object) -> None:
    if is_enabled:
        listener.scaler_made(frame.f_locals["device"])


def _forward(listener: FeatureListener, frame: FrameType, _value: object) -> None:
    function = getattr(frame.f_locals["fwd"], "__code__", None)
    listener.custom_forward_called(frame.f_locals["device_type"], function)


def _stager_made(listener: FeatureListener, frame: FrameType, pins: object) -> None:
    if frame.f_locals["pin_memory"] and not pins:
        listener.pinning_dropped()
