"""Recognises the frames of decorators such as `torch.no_grad()`, which pass their arguments on unchanged."""

from types import FrameType

import torch

from rankwise._torch.patching import TorchChangedError

_HOME = "torch.utils._contextlib"


def require_decorators_at_home() -> None:
    wrapper = torch.no_grad()(lambda: None)
    if wrapper.__globals__["__name__"] != _HOME:
        raise TorchChangedError(f"wrapper for torch.no_grad() in {_HOME}")


def is_decorator_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == _HOME
