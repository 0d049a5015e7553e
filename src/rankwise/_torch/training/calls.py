"""Sees every call of a module from outside its hooks, and tells real calls from repeated and trial ones."""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from rankwise._torch.patching import required

_STAGE_FILE = os.path.join("distributed", "pipelining", "stage.py")
_SHAPE_INFERENCE = ("_shape_inference", "_forward_metadata_inference")
_STATE_DICT_FILE = os.path.join("distributed", "checkpoint", "state_dict.py")


def watch_module_calls(
    before: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None],
    after: Callable[[nn.Module, Any], None],
) -> Callable[[], None]:
    """`after` is given None if the call raised. Returns the function that ends the watch.

    torch's global hooks would not do: they miss keyword arguments, and see an output before the module's
    own hooks have summed it over the ranks.
    """
    original = required(nn.Module, "_call_impl")

    def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        before(module, args, kwargs)
        output = None
        try:
            output = original(module, *args, **kwargs)
            return output
        finally:
            after(module, output)

    # torch.compile must pass over this frame, and still compile the forward pass beneath it.
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(_call_impl.__code__, strategy)
    nn.Module._call_impl = _call_impl  # type: ignore[method-assign,assignment]
    return lambda: setattr(nn.Module, "_call_impl", original)


def is_repeat_or_trial() -> bool:
    """Checkpointing repeats a forward pass during backward, and pipelining tries one on blank memory."""
    return torch._C._current_graph_task_id() != -1 or _is_called_from(_STAGE_FILE, _SHAPE_INFERENCE)


def is_trial_step() -> bool:
    """`get_state_dict` and `set_state_dict` step at a rate of zero, to have the optimizer make its state."""
    return _is_called_from(_STATE_DICT_FILE, ("_init_optim_state",))


def _is_called_from(file: str, functions: tuple[str, ...]) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in functions and frame.f_code.co_filename.endswith(file):
            return True
        frame = frame.f_back
    return False


def expects_backward() -> bool:
    """Reentrant checkpointing turns gradients off too, but inside an autograd function."""
    if torch.is_inference_mode_enabled():
        return False
    return torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module inside one of torch's wrappers, which add a level to every name."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return module._modules.get("module")
    for name in ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"):
        if name in module._modules:
            return module._modules[name]
    return None


def is_compiled(module: nn.Module) -> bool:
    """Whether it is what `torch.compile` returns for a module."""
    return "_orig_mod" in module._modules


def class_name(module: nn.Module) -> str:
    """`fully_shard` and `replicate` give a module a new class, whose last base is the old one."""
    kind = type(module)
    while len(kind.__bases__) == 2 and kind.__bases__[0].__module__.startswith("torch.distributed."):
        kind = kind.__bases__[1]
    return kind.__name__


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in module._modules.items() if child is not None]
