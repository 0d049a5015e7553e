"""Takes the place of Triton's compiler and driver, if and when the program imports Triton.

A kernel stays the object that `triton.jit` makes for a GPU, so torch.compile knows it, and it does not
matter whether Triton or the device came first.
"""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from rankwise._torch.compiler import triton_kernels
from rankwise._torch.patching import never_compiled
from rankwise.support.importing import when_imported
from rankwise.virtual import state
from rankwise.virtual.cuda.functions import DeviceProperties


def register() -> None:
    when_imported("triton", _take_over)
    triton_kernels.introduce(state.kind)


def _take_over(triton: ModuleType) -> None:
    kernel_type = triton.JITFunction
    kernel_type.run, kernel_type.__call__ = _run, _call
    # With TRITON_INTERPRET=1, `triton.jit` makes these instead.
    when_imported("triton.runtime.interpreter", _take_over_interpreted)
    # Time means nothing here, so the first configuration wins. A GPU must not find that in the cache.
    triton.runtime.Autotuner._bench = lambda *arguments, **options: [0.0, 0.0, 0.0]
    triton.runtime.Autotuner.check_disk_cache = lambda tuner, key, configurations, measure: measure()
    triton.runtime.driver._default = triton.runtime.driver._active = _Driver(triton)


def _take_over_interpreted(interpreter: ModuleType) -> None:
    from triton import JITFunction

    stock_run, stock_call = interpreter.InterpretedFunction.run, interpreter.InterpretedFunction.__call__

    def run(kernel: Any, *arguments: Any, **options: Any) -> Any:
        devices = {getattr(value, "device", None) for value in (*arguments, *options.values())}
        if not any(device.type == state.kind for device in devices if isinstance(device, torch.device)):
            return stock_run(kernel, *arguments, **options)
        compiled = JITFunction(kernel.fn)
        compiled.pre_run_hooks = kernel.pre_run_hooks
        return _run(compiled, *arguments, **options)

    def call(kernel: Any, *arguments: Any, **options: Any) -> Any:
        from rankwise.virtual.triton import launch

        return (_call if launch.is_running() else stock_call)(kernel, *arguments, **options)

    interpreter.InterpretedFunction.run, interpreter.InterpretedFunction.__call__ = run, call


@never_compiled
def _run(kernel: Any, /, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
    from rankwise.virtual.triton import launch

    if not warmup:
        launch.run(kernel, grid, arguments, options)


def _call(kernel: Any, /, *arguments: Any, **options: Any) -> Any:
    from rankwise.virtual.triton import launch

    return launch.call(kernel.fn, arguments, options)


class _Driver:
    """It answers questions about the device. torch also needs a target, to find what a kernel writes."""

    def __init__(self, triton: ModuleType) -> None:
        self._triton = triton
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def get_current_target(self) -> Any:
        capability = 10 * DeviceProperties._field_defaults["major"]
        return self._triton.backends.compiler.GPUTarget("cuda", capability, 32)

    def get_device_interface(self) -> Any:
        return torch.get_device_module(state.kind)

    def get_active_torch_device(self) -> torch.device:
        return torch.device(state.kind, self.get_current_device())

    def get_current_device(self) -> int:
        return state.index_of(None)

    def get_current_stream(self, index: int) -> int:
        return torch.accelerator.current_stream(index).stream_id

    def get_benchmarker(self) -> Callable[..., Any]:
        benchmarker: Callable[..., Any] = self._triton.testing.do_bench
        return benchmarker

    def get_empty_cache_for_benchmark(self) -> None:
        pass

    def clear_cache(self, cache: None) -> None:
        pass

    def _properties(self, index: int) -> dict[str, int]:
        card = DeviceProperties._field_defaults
        return {
            "multiprocessor_count": card["multi_processor_count"],
            "max_shared_mem": card["shared_memory_per_block_optin"],
            "max_num_regs": card["regs_per_multiprocessor"],
            "warpSize": card["warp_size"],
        }

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(state.unsupported(f"{name} of Triton's driver"))
