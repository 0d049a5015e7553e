"""Sees optimizers made and backward passes begin, and reads the allocator's settings."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rankwise._torch.comm.hooks import in_backward
from rankwise._torch.patching import never_compiled, replace


def before_backward(callback: Callable[[], None]) -> None:
    """Not for the passes that checkpointing makes within another."""

    def announces(original: Any) -> Any:
        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("accumulate_grad") and not in_backward():
                callback()
            return original(*args, **kwargs)

        return never_compiled(backward)

    replace(torch.autograd, "_engine_run_backward", announces)


def on_new_optimizer(callback: Callable[[], None]) -> None:
    def announces(original: Any) -> Any:
        def patch_step_function(optimizer: torch.optim.Optimizer) -> None:
            callback()
            original(optimizer)

        return never_compiled(patch_step_function)

    replace(torch.optim.Optimizer, "_patch_step_function", announces)


def watch_allocator_settings(callback: Callable[[str], None]) -> None:
    """For a program that sets them by a call, in place of `PYTORCH_ALLOC_CONF`."""
    replace(torch._C, "_accelerator_setAllocatorSettings", lambda _: callback)
