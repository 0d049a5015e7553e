"""A program's own Triton kernels in compiled code, and what their launches need of torch."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from rankwise._torch.patching import patch_on_import, replace, required

Runs = list[tuple[int, int, int, int]]
"""Bytes of a storage. Each has an offset, a count of rows, their distance and their length."""

_launchers: list[Callable[..., None]] = []


def introduce(kind: str) -> None:
    if importlib.util.find_spec("triton") is None:
        return
    # It goes by the names of the devices. Dynamo asks it before it takes anything for a kernel.
    patch_on_import("torch.utils._triton", _count_as_having_triton)
    patch_on_import("torch._higher_order_ops.triton_kernel_wrap", _keep_out_of_cache)
    patch_on_import("torch._inductor.ir", lambda ir: _launch_as_in_eager_code(ir, kind))


def _count_as_having_triton(module: ModuleType) -> None:
    replace(module, "has_triton", lambda stock: required(module, "has_triton_package"))


def _keep_out_of_cache(module: ModuleType) -> None:
    """The generated code knows a kernel by a number that holds only in this process."""
    for name in ("triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional"):
        replace(required(module, name), "_cacheable", lambda stock: False)


def _launch_as_in_eager_code(ir: ModuleType, kind: str) -> None:
    """Inductor would copy the kernel's source into its own file, and compile it for a GPU."""

    def for_our_device(codegen: Any) -> Any:
        def method(node: Any, wrapper: Any) -> None:
            if node.get_device().type != kind:
                codegen(node, wrapper)
            else:
                _write_launch(ir, node, wrapper)

        return method

    replace(required(ir, "UserDefinedTritonKernel"), "codegen", for_our_device)


def _write_launch(ir: ModuleType, node: Any, wrapper: Any) -> None:
    """Of an autotuned kernel's configurations, each of which has a grid, it takes the first."""
    kernel, configurations, *_ = node.get_kernel_and_metadata()
    constants = dict(configurations[0].kwargs) if configurations else {}
    variables = []
    for name, value in node.kwargs.items():
        if isinstance(value, ir.IRNode):
            variables.append(f"{name!r}: {value.codegen_reference()}")
        elif isinstance(value, ir.sympy.Basic):
            variables.append(f"{name!r}: {wrapper.codegen_sizevar(value)}")
        else:
            constants[name] = value
    _launchers.append(functools.partial(kernel.run, warmup=False, **constants))
    grid = ", ".join(wrapper.codegen_sizevar(ir.sympy.sympify(size)) for size in node.grid[0])
    wrapper.add_import_once(f"from {__package__} import triton_kernels")
    wrapper.writeline(f"triton_kernels.launch({len(_launchers) - 1}, [{grid}], {{{', '.join(variables)}}})")


def launch(number: int, grid: list[int], arguments: dict[str, Any]) -> None:
    _launchers[number](grid=grid, **arguments)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """The program's modes see nothing of what a kernel does inside."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("rankwise_virtual", "FRAGMENT")
    library.define("await_peers(Tensor nothing) -> ()")
    for key in ("CPU", "Meta"):
        library.impl("await_peers", lambda nothing: None, key)
    return library


def await_peers(kind: str) -> None:
    """Until the current stream has what its peers send. The device does that before any custom operator."""
    _library()
    with unobserved():
        torch.ops.rankwise_virtual.await_peers(torch.empty(0, device=kind))


def touch_bytes(kernel: str, touches: list[tuple[torch.Tensor, bool, Runs, bool]]) -> None:
    """Each has a tensor, whether it was written, where in its storage, and whether those bytes are exact."""
    touch = torch.ops.rankwise_virtual.touch_for_kernel
    with unobserved():
        for wanted in (True, False):
            reads: list[torch.Tensor] = []
            writes: list[torch.Tensor] = []
            for tensor, is_written, runs, is_exact in touches:
                if is_exact == wanted and not tensor.is_cpu:
                    (writes if is_written else reads).extend(_views(tensor, runs))
            if reads or writes:
                touch(kernel, reads, writes, not wanted)
        # The device follows one piece of pinned memory for each call, and takes all its bytes as touched.
        for tensor, is_written, runs, is_exact in touches:
            for view in _views(tensor, runs) if tensor.is_cpu else ():
                pieces = [view if is_exact else view[:1, :1]]
                touch(kernel, [] if is_written else pieces, pieces if is_written else [], False)


def _views(tensor: torch.Tensor, runs: Runs) -> Iterator[torch.Tensor]:
    for offset, rows, distance, length in runs:
        view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        yield view.set_(tensor.untyped_storage(), offset, (rows, length), (distance, 1))
