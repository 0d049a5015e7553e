"""Lets compiled code recompute a random operator in backward, as activation checkpointing does."""

from types import ModuleType
from typing import Any

import torch

from rankwise._torch.patching import patch_on_import, replace, required, set_defaults

_SELECT = torch._C.DispatchKey.BackendSelect


def allow_random_operators(kind: str) -> None:
    # That way swaps generators as a CUDA graph needs. The other saves a generator's state.
    defaults = {"graphsafe_rng_functionalization": False}
    patch_on_import("torch._functorch.config", lambda config: set_defaults(config, defaults))
    if kind != "cuda":
        patch_on_import("torch._prims.rng_prims", lambda operators: _serve(operators, kind))


def _kind_of_call(arguments: Any, options: Any) -> str | None:
    if options.get("device"):
        return torch.device(options["device"]).type
    return next((each.device.type for each in arguments if isinstance(each, torch.Tensor)), None)


def _serve(operators: ModuleType, kind: str) -> None:
    """The partitioner expects the CPU's state of any device but CUDA, so ours is padded to that size."""
    module = getattr(torch, kind)

    def saving(stock: Any) -> Any:
        def kernel(operator: Any, *arguments: Any, **options: Any) -> Any:
            if _kind_of_call(arguments, options) != kind:
                return stock(operator, *arguments, **options)
            state, padded = module.get_rng_state(), torch.get_rng_state()
            padded[: len(state)] = state
            return padded, operator(*arguments, **options)

        return kernel

    def restoring(stock: Any) -> Any:
        def kernel(padded: torch.Tensor, operator: Any, *arguments: Any, **options: Any) -> Any:
            if _kind_of_call(arguments, options) != kind:
                return stock(padded, operator, *arguments, **options)
            outer = module.get_rng_state()
            module.set_rng_state(padded[: len(outer)])
            try:
                return operator(*arguments, **options)
            finally:
                module.set_rng_state(outer)

        return kernel

    def as_on_cpu(stock: Any) -> Any:
        """Only tracing still asks this about our device."""
        return lambda *call: "cpu" if _kind_of_call(*call) == kind else stock(*call)

    for name, wrap in (("run_and_save_rng_state", saving), ("run_with_rng_state", restoring)):
        operator = required(operators, name)
        kernels = required(operator, "py_kernels")
        kernels[_SELECT] = wrap(kernels[_SELECT])
        required(operator, "_dispatch_cache").clear()
    replace(operators, "get_device", as_on_cpu)
