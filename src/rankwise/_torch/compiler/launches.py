"""What the code that Inductor generates for the virtual device calls, at run time.

For each kernel it calls `touch` for each of the program's operators that were fused into it, and then `run`.
"""

import contextvars
import ctypes
import functools
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import codecache

from rankwise._torch.dry import kernels
from rankwise._torch.patching import required

KERNEL_NAME = "RANKWISE_KERNEL"
"""What a kernel's source calls its function."""

# Reading torch's headers takes the compiler longer than a kernel does, so kernels share a library.
_KERNELS_IN_A_LIBRARY = 12

_ATEN = "torch.ops.aten."
_LAYOUT_CHECKS = {"assert_size_stride", "assert_tensor_metadata"}

_host_operators = torch.library.Library("compiled", "FRAGMENT")
_native = torch.ops.rankwise_virtual
touch = _native.touch_for_kernel.default
"""Takes an operator's name, the views read, the views written, and whether it picks only some elements."""


@dataclass
class Kernel:
    group: "Kernels"
    types: list[str]
    source: str
    address: int = 0

    @functools.cached_property
    def is_written(self) -> list[bool]:
        return [not kind.startswith("const ") for kind in self.types if kind.endswith("*")]


def run(kernel: Kernel, tensors: list[torch.Tensor], numbers: list[int | float]) -> None:
    """The one place where a kernel is built or run. It goes on the current stream."""
    if not kernels.is_worth_running(tensors, kernel.is_written):
        return
    if not kernel.address:
        kernel.group.build()
    _native.run_compiled_kernel.default(kernel.address, tensors, kernel.is_written, numbers)


def touch_on_host(
    name: str, reads: list[torch.Tensor], writes: list[torch.Tensor], is_selective: bool
) -> None:
    """As `touch`, for a kernel of the CPU's."""
    _doing_nothing(re.sub(r"\W", "_", name))(reads, writes)


@functools.cache
def _doing_nothing(name: str) -> Any:
    """An operator, because the device watches those of the CPU while a copy is unfinished."""
    _host_operators.define(f"{name}(Tensor[] reads, Tensor(a!)[] writes) -> ()")
    _host_operators.impl(name, lambda reads, writes: None, "CPU")
    return getattr(torch.ops.compiled, name).default


def mend_layouts(names: dict[str, Any]) -> None:
    """A CPU's kernel may lay a result out unlike a GPU's. `names` are a generated module's globals."""
    for name in _LAYOUT_CHECKS & names.keys():
        names[name] = functools.partial(_check_or_mend, names[name])


def _check_or_mend(check: Callable[..., None], result: Any, sizes: Any, strides: Any, *rest: Any) -> None:
    try:
        check(result, sizes, strides, *rest)
    except AssertionError:
        # Other operators are the program's, and their mistake shows on a GPU too.
        if not rest or not rest[-1].startswith(_ATEN) or result.shape != sizes:
            raise
        result.set_(result.new_empty_strided(sizes, strides).copy_(result))
        check(result, sizes, strides, *rest)


def allocator(kind: str) -> Callable[..., torch.Tensor]:
    """In place of torch's shortcut to a real GPU's allocator."""
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=kind)


class Kernels:
    """Those of one graph. They are built together, when the first of them is to run."""

    def __init__(self) -> None:
        self._kernels: list[Kernel] = []
        self._settings = contextvars.copy_context()  # Inductor's, under which the source was written.

    def add(self, types: list[str], source: str) -> Kernel:
        self._kernels.append(Kernel(self, types, source))
        return self._kernels[-1]

    def build(self) -> None:
        starts = range(0, len(self._kernels), _KERNELS_IN_A_LIBRARY)
        batches = [self._kernels[start : start + _KERNELS_IN_A_LIBRARY] for start in starts]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            start = functools.partial(_Libraries.load_async, submit_fn=pool.submit)
            loaders = [self._settings.copy().run(start, _library_source(batch)) for batch in batches]
        for batch, load in zip(batches, loaders, strict=True):
            library = load()
            for number, kernel in enumerate(batch):
                kernel.address = ctypes.cast(library[f"launch_{number}"], ctypes.c_void_p).value or 0


_prefix_header = required(codecache, "_get_cpp_prefix_header")
required(codecache.CppCodeCache, "_get_uncompiled_header")


class _Libraries(codecache.CppCodeCache):
    """Built as the CPU's kernels are, in the same cache, but with no binding that needs Python's headers."""

    cache: dict[str, Any] = {}  # noqa: RUF012
    cpp_compile_command_flags = codecache.CppPythonBindingsCodeCache.cpp_compile_command_flags

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> Any:
        return _prefix_header(device)


def _library_source(kernels: Sequence[Kernel]) -> str:
    """Each kernel, and a function with the one signature that native/operators/compiled.cpp calls."""
    parts = []
    for number, kernel in enumerate(kernels):
        parts.append(kernel.source.replace(KERNEL_NAME, f"kernel_{number}"))
        parts.append(
            f'extern "C" void launch_{number}(void* const* pointers, const int64_t* numbers) '
            f"{{ kernel_{number}({', '.join(_arguments(kernel))}); }}"
        )
    return "\n".join(parts)


def _arguments(kernel: Kernel) -> list[str]:
    """Inductor puts the pointers first."""
    pointers = len(kernel.is_written)
    arguments = [f"({kind})pointers[{at}]" for at, kind in enumerate(kernel.types[:pointers])]
    for at, kind in enumerate(kernel.types[pointers:]):
        arguments.append(f"c10::bit_cast<double>(numbers[{at}])" if "float" in kind else f"numbers[{at}]")
    return arguments
