"""Refuses gloo's reductions and transfers of "cuda" tensors. Without real CUDA, its reductions crash."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.comm.operators import Operator, operators
from rankwise._torch.comm.registry import backend_name
from rankwise._torch.patching import never_compiled, wrap_method

_CUDA = torch.device("cuda")


def refuse_when_gloo_serves_cuda(unsupported: Callable[[str], str]) -> None:
    """Until a program has such a group, its calls pay nothing."""

    def registers(original: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if backend_name(self, _CUDA) == "gloo":
                _guard_operators(unsupported)

        return method

    wrap_method(dist.ProcessGroup, "_register_backend", registers)


@functools.cache
def _guard_operators(unsupported: Callable[[str], str]) -> torch.library.Library:
    """The cache keeps the library alive."""
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # These replace torch's kernels.
        for operator in operators():
            if operator.reduction_at is not None or operator.name in ("send", "recv"):
                kernel = _guarded(operator, unsupported)
                library.impl(operator.overload, kernel, "CUDA", with_keyset=True, allow_override=True)
    return library


def _guarded(operator: Operator, unsupported: Callable[[str], str]) -> Callable[..., Any]:
    original: Any = torch.library.get_kernel(operator.overload, "CUDA")

    def kernel(keys: Any, *args: Any) -> Any:
        if backend_name(operator.group(args), _CUDA) == "gloo":
            raise NotImplementedError(unsupported(f"gloo's {operator.name} of a CUDA tensor"))
        return original.call_boxed(keys, *args)

    return never_compiled(kernel)
