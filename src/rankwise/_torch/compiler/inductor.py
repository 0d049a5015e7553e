"""Makes Inductor plan for a device as for a GPU, and write C++ kernels for it where a GPU has Triton's."""

import functools
import hashlib
import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from rankwise._torch.compiler import estimates, origins
from rankwise._torch.patching import patch_on_import, replace, require_settings, required, set_defaults

Options = dict[str, Any]
"""Inductor's settings by name, as in `torch.compile(options=...)`."""

_DEFAULTS: Options = {
    # A device that Inductor does not know is given CUDA's, and with it Triton's rules for dtypes.
    "cuda_backend": "cpp",
    "xpu_backend": "cpp",
    "loop_ordering_after_fusion": False,
    "shape_padding": False,  # It is decided by timing.
}
_UNFUSED = "fallback_by_default"
_GPU_ONLY = {
    "device graphs": ("triton.cudagraphs",),
    "autotuning": (
        *("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning"),
        *("benchmark_fusion", "benchmark_kernel", "triton.autotune_at_compile_time"),
    ),
    "combined Triton kernels": ("combo_kernels",),
}


@dataclass(frozen=True)
class Backend:
    kind: str
    wants_fusion: Callable[[], bool]
    """If not, every operator is left to its eager kernel, and no C++ is written."""
    on_left_out: Callable[[str], None]
    """Is told of each feature that the program asks for and only a GPU has."""
    unsupported: Callable[[str], str]


def introduce(backend: Backend) -> None:
    origins.install()
    # Its pool of processes serves Triton alone, and would start before the device is looked at.
    patch_on_import("torch._inductor.config", lambda config: set_defaults(config, {"compile_threads": 1}))
    patch_on_import("torch._inductor.utils", lambda utils: _count_as_gpu(utils, backend.kind))
    patch_on_import("torch._inductor.compile_fx", lambda entry: _register(entry, backend))


def _count_as_gpu(utils: ModuleType, kind: str) -> None:
    """Only a GPU gets a device guard, streams and pinned copies."""
    kinds = required(utils, "GPU_TYPES")
    if kind not in kinds:
        kinds.append(kind)
    required(utils, "get_gpu_type").cache_clear()


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"torch._inductor.{name}")


def _register(entry: ModuleType, backend: Backend) -> None:
    from rankwise._torch.compiler import codegen

    kind, common = backend.kind, _module("codegen.common")
    set_defaults(_module("config"), _DEFAULTS)
    require_settings(_module("config"), [_UNFUSED, *itertools.chain(*_GPU_ONLY.values())])
    in_cpp = codegen.refusing_wrapper(backend.unsupported("Inductor's C++ wrapper, which AOTInductor needs,"))
    in_fx = codegen.refusing_wrapper(backend.unsupported("Inductor's FX wrapper"))
    required(common, "register_backend_for_device")(kind, codegen.Scheduling, codegen.Wrapper, in_cpp, in_fx)
    required(common, "get_device_op_overrides")("cpu")  # Torch's own are registered now, and not over ours.
    required(common, "register_device_op_overrides")(kind, codegen.DeviceCalls(kind))
    _schedule_as_on_cpu(_module("scheduler"), kind)
    _keep_logical_indices(_module("lowering"), kind)
    codegen.declare_host_kernels()
    estimates.give_an_a100s()
    _add_version_to_key(_module("codecache"))
    replace(entry, "compile_fx", functools.partial(_with_our_options, backend))
    replace(entry, "get_input_idxs_to_check", functools.partial(_at_any_alignment, kind))


def _schedule_as_on_cpu(scheduler: ModuleType, kind: str) -> None:
    """The scheduler takes whatever is not the CPU for Triton."""

    def counting_ours(is_cpu: Any) -> Any:
        return lambda node: is_cpu(node) or getattr(node.get_device(), "type", "") == kind

    def needing_no_triton(create_backend: Any) -> Any:
        def method(self: Any, device: torch.device) -> Any:
            with mock.patch.object(scheduler, "has_triton", return_value=True):
                return create_backend(self, device)

        return method

    required(scheduler, "has_triton")
    replace(required(scheduler, "BaseSchedulerNode"), "is_cpu", counting_ours)
    replace(required(scheduler, "Scheduler"), "create_backend", needing_no_triton)


def _keep_logical_indices(lowering: ModuleType, kind: str) -> None:
    """Unless it is for Triton or the CPU, `argmax` of a transposed tensor counts in the order of memory."""
    is_triton = required(lowering, "is_triton")

    def as_for_triton(make_reduction: Any) -> Any:
        def function(x: Any, **options: Any) -> Any:
            with mock.patch.object(
                lowering, "is_triton", lambda x: x.get_device().type == kind or is_triton(x)
            ):
                return make_reduction(x, **options)

        return function

    def on_a_copy(make_reduction: Any) -> Any:
        def function(x: Any, **options: Any) -> Any:
            if x.get_device().type == kind and options.get("reduction_type") in ("argmax", "argmin"):
                x = lowering.TensorBox(lowering.ir.ExternKernel.require_contiguous(x))
            return make_reduction(x, **options)

        return function

    # Before 2.13, the C++ kernels cannot carry an index beside each value.
    replace(lowering, "_make_reduction_inner", on_a_copy if torch.__version__ < "2.13" else as_for_triton)


def _add_version_to_key(codecache: ModuleType) -> None:
    """Code from another Rankwise, or for the real device that this one stands in for, must not be loaded."""
    package = Path(__file__).parents[2]
    sources = sorted([*package.glob("_torch/compiler/**/*.py"), *package.glob("virtual/compiling/**/*.py")])
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()

    def with_version(initialise: Any) -> Any:
        def method(self: Any, *arguments: Any, **options: Any) -> None:
            initialise(self, *arguments, **options)
            self.rankwise_version = version

        return method

    replace(required(codecache, "FxGraphHashDetails"), "__init__", with_version)


def _uses(graph: object, kind: str) -> bool:
    for node in origins.nodes_of(graph):
        value = node.meta.get("val", node.meta.get("example_value"))
        if isinstance(value, torch.Tensor) and value.device.type == kind:
            return True
    return False


def _with_our_options(backend: Backend, compile_fx: Any) -> Any:
    config = _module("config")

    @functools.wraps(compile_fx)
    def function(graph: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = any(isinstance(each, torch.Tensor) and each.device.type == backend.kind for each in inputs)
        if is_ours or _uses(graph, backend.kind):
            asked = keywords.get("config_patches") or {}
            # It calls itself again under these options, when there is nothing more to change.
            if changes := _changes_to(config.get_config_copy() | asked, backend):
                keywords["config_patches"] = asked | changes
        return compile_fx(graph, inputs, *arguments, **keywords)

    return function


def _changes_to(options: Options, backend: Backend) -> Options:
    changes = {}
    for feature, names in _GPU_ONLY.items():
        for name in filter(options.get, names):
            changes[name] = False
            backend.on_left_out(feature)
    if not backend.wants_fusion() and not options[_UNFUSED]:
        changes[_UNFUSED] = True
    return changes


def _at_any_alignment(kind: str, inputs_to_align: Any) -> Any:
    """Only Triton needs the copy, which reads the gaps of a view too and would race with their writer."""

    def function(inputs: Any, *arguments: Any) -> list[int]:
        return [at for at in inputs_to_align(inputs, *arguments) if inputs[at].device.type != kind]

    return function
