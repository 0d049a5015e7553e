"""Inductor's C++ kernels for a device whose memory is the host's, with each launch declared."""

from collections import defaultdict
from typing import Any

from torch._inductor.codegen.common import DeviceOpOverrides
from torch._inductor.codegen.cpp import CppScheduling, KernelGroup
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.ir import DeviceCopy
from torch._inductor.utils import get_fused_kernel_name
from torch._inductor.virtualized import V

from rankwise._torch.compiler import launches
from rankwise._torch.compiler.accesses import Access, accesses_of, operator_name
from rankwise._torch.compiler.origins import comment_for
from rankwise._torch.compiler.views import is_whole
from rankwise._torch.patching import overrides, replace

_IMPORT = f"from {__package__} import launches"


class Scheduling(CppScheduling):
    @overrides(CppScheduling)
    def ready_to_flush(self) -> bool:
        """One launch for each fused node, as on a GPU. The CPU's way allocates for many loops at once."""
        return True

    @overrides(CppScheduling)
    def flush(self) -> None:
        group = self.kernel_group
        if source := group.codegen_group(launches.KERNEL_NAME):
            _, arguments, types = group.args.cpp_argdefs()
            kernel = _define(source, types, group.scheduled_nodes)
            _declare("touch", accesses_of(group.scheduled_nodes, group.args, _is_on_device))
            pointers = sum(kind.endswith("*") for kind in types)
            tensors = ", ".join(arguments[:pointers])
            numbers = ", ".join(map(_expression, list(group.args.sizevars)))
            V.graph.wrapper_code.writeline(f"launches.run({kernel}, [{tensors}], [{numbers}])")
        self.reset_kernel_group()  # type: ignore[no-untyped-call]


def declare_host_kernels() -> None:
    """The CPU's own kernels may touch a tensor that a non-blocking copy is still using."""

    def declaring(call_kernel: Any) -> Any:
        def method(group: Any, wrapper: Any, name: str) -> None:
            if not V.graph.cpp_wrapper and not V.graph.fx_wrapper:
                wrapper.add_import_once(_IMPORT)
                _declare("touch_on_host", accesses_of(group.scheduled_nodes, group.args, _may_be_under_copy))
            call_kernel(group, wrapper, name)

        return method

    replace(KernelGroup, "call_kernel", declaring)


def _is_on_device(buffer: Any) -> bool:
    return bool(buffer.get_device().type != "cpu")


def _may_be_under_copy(buffer: Any) -> bool:
    return isinstance(buffer, DeviceCopy) or buffer.get_name() in V.graph.graph_inputs


def _define(source: str, types: list[str], steps: list[Any]) -> str:
    wrapper = V.graph.wrapper_code
    if source not in wrapper.src_to_kernel:
        name = f"cpp_{get_fused_kernel_name(steps, 'original_aten')}_{wrapper.next_kernel_suffix()}"
        text = source.replace("#pragma CMT", "//")
        wrapper.define_kernel(name, f"kernels.add({types!r}, r'''\n{text}''')", gpu=False)
        wrapper.src_to_kernel[source] = name
    return str(wrapper.src_to_kernel[source])


def _declare(function: str, accesses: list[Access]) -> None:
    """Each operator has a line of its own, under its origin, so that a finding can name it."""
    calls: dict[tuple[str, str, bool], list[Access]] = defaultdict(list)
    for access in accesses:
        calls[comment_for(access.operator), operator_name(access.operator), access.view is None].append(
            access
        )
    for (origin, name, is_selective), members in calls.items():
        reads = ", ".join(_tensor(access) for access in members if not access.writes)
        writes = ", ".join(_tensor(access) for access in members if access.writes)
        V.graph.wrapper_code.writeline(origin)
        V.graph.wrapper_code.writeline(
            f"launches.{function}({name!r}, [{reads}], [{writes}], {is_selective})"
        )


def _tensor(access: Access) -> str:
    if access.view is None or is_whole(access.view, V.graph.get_buffer(access.buffer)):
        return access.buffer
    sizes, strides = ("".join(f"{_expression(each)}, " for each in part) for part in access.view[:2])
    return f"reinterpret_tensor({access.buffer}, ({sizes}), ({strides}), {_expression(access.view.offset)})"


def _expression(number: Any) -> str:
    return str(V.graph.wrapper_code.codegen_sizevar(number))


class Wrapper(PythonWrapperCodegen):
    """A subgraph keeps torch's own wrapper, since its code goes into this one's file."""

    @staticmethod
    @overrides(PythonWrapperCodegen)
    def create(is_subgraph: bool, *arguments: Any, **options: Any) -> Any:
        if is_subgraph:
            return PythonWrapperCodegen.create(True, *arguments, **options)
        return Wrapper()  # type: ignore[no-untyped-call]

    @overrides(PythonWrapperCodegen)
    def write_header(self) -> None:
        super().write_header()
        kind = V.graph.device_type
        self.imports.writeline(_IMPORT)
        self.header.writeline("kernels = launches.Kernels()")
        self.header.writeline(f"empty_strided_{kind} = launches.allocator({kind!r})")

    @overrides(PythonWrapperCodegen)
    def generate_end(self, result: Any) -> None:
        super().generate_end(result)
        result.writeline("launches.mend_layouts(globals())")


class DeviceCalls(DeviceOpOverrides):
    def __init__(self, kind: str) -> None:
        self._module = f"torch.{kind}"

    def import_get_raw_stream_as(self, name: str) -> str:
        return f"{name} = lambda index: {self._module}.current_stream(index).stream_id"

    def set_device(self, device_idx: int) -> str:
        return f"{self._module}.set_device({device_idx})"

    def synchronize(self) -> str:
        return f"{self._module}.synchronize()"

    def device_guard(self, device_idx: int) -> str:
        return f"{self._module}._DeviceGuard({device_idx})"

    def current_stream(self) -> str:
        return f"{self._module}.current_stream()"


def refusing_wrapper(message: str) -> Any:
    class Refusal:
        supports_caching = False

        @staticmethod
        def create(*arguments: object) -> None:
            raise NotImplementedError(message)

    return Refusal
