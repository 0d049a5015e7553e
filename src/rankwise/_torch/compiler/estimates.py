"""The speeds by which Inductor orders computation and communication, which it would ask Triton for."""

import importlib
import sys
from typing import Any

import torch

from rankwise._torch.patching import replace, required

_IMPORTERS = ("torch._inductor.utils", "torch._inductor.scheduler", "torch.utils._runtime_estimation")


def _teraflops(dtype: torch.dtype) -> float:
    return 312.0 if dtype.itemsize <= 2 else 19.5


def give_an_a100s() -> None:
    for name in _IMPORTERS:
        if module := sys.modules.get(name):
            replace(module, "get_gpu_dram_gbps", lambda _: lambda: 1555)
            replace(module, "get_device_tflops", lambda _: _teraflops)
    timer = required(importlib.import_module("torch._inductor.runtime.benchmarking"), "benchmarker")
    on_host = required(timer, "benchmark_cpu")

    def time_on_host(call: Any, *arguments: Any, **options: Any) -> Any:
        return on_host(call, warmup=1, rep=1)

    replace(timer, "benchmark_gpu", lambda _: time_on_host)
