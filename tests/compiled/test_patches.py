"""Each patch of the compiler's private parts fails loudly if torch has lost its target."""

import importlib
import os

import pytest

from rankwise._torch.patching import TorchChangedError
from tests.support import run_on_ranks

TARGETS = """
_dynamo.trace_rules:check_file  _dynamo.trace_rules:torch_name_rule_map
_dynamo.device_interface:get_registered_device_interfaces  _dynamo.variables.torch:constant_fold_functions
_dynamo.variables.torch:TorchInGraphFunctionVariable._get_handlers
_dynamo.variables.user_defined:UserDefinedClassVariable._in_graph_classes
_dynamo.output_graph:OutputGraph.call_user_compiler
_dynamo.graph_bytecode_inputs:index_to_external_object_weakref
_prims.rng_prims:get_device  _prims.rng_prims:run_with_rng_state
_functorch.config:graphsafe_rng_functionalization
_inductor.config:cuda_backend  _inductor.config:compile_threads  _inductor.config:loop_ordering_after_fusion
_inductor.config:fallback_by_default  _inductor.config:triton.cudagraphs
_inductor.utils:GPU_TYPES  _inductor.utils:get_gpu_dram_gbps
_inductor.scheduler:has_triton  _inductor.scheduler:BaseSchedulerNode.is_cpu
_inductor.scheduler:Scheduler.create_backend  _inductor.scheduler:Scheduler.enter_context
_inductor.lowering:_make_reduction_inner  _inductor.lowering:is_triton
_inductor.codecache:FxGraphHashDetails  _inductor.codecache:_get_cpp_prefix_header
_inductor.codecache:CppCodeCache._get_uncompiled_header
_inductor.lowering:fallback_handler  nn.attention.flex_attention:_validate_device
_ops:_higher_order_ops  _inductor.compile_fx:get_input_idxs_to_check
_inductor.codegen.common:register_backend_for_device
_inductor.codegen.wrapper:PythonWrapperCodegen.write_header  _inductor.codegen.cpp:CppScheduling.flush
_inductor.codegen.cpp:CppScheduling.ready_to_flush  _inductor.codegen.cpp:KernelGroup.call_kernel
""".split()  # noqa: SIM905


def remove(target):
    module, _, path = target.partition(":")
    owner = importlib.import_module(f"torch.{module}")
    if module.endswith(".config"):
        del owner._config[path]
        return
    *classes, name = path.split(".")
    for each in classes:
        owner = getattr(owner, each)
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            delattr(holder, name)


def is_missed_loudly(target):
    from rankwise._torch.compiler import dynamo, origins
    from rankwise.virtual import install

    remove(target)
    dynamo.keep_out.cache_clear()
    origins.install.cache_clear()
    try:
        install()
    except TorchChangedError as error:
        return target.rpartition(":")[2].rpartition(".")[2] in str(error)
    return False


@pytest.mark.slow
def test_a_missing_target_is_named():
    def program():
        importlib.import_module("torch._inductor.compile_fx")
        importlib.import_module("torch._inductor.codegen.cpp")
        unnoticed = []
        for target in TARGETS:
            if (child := os.fork()) == 0:
                status = 1
                try:
                    status = not is_missed_loudly(target)
                finally:
                    os._exit(status)
            if os.waitpid(child, 0)[1]:
                unnoticed.append(target)
        return unnoticed

    ran = run_on_ranks(program, ranks=1, device="cpu", init=False)
    assert ran.values == [[]], ran
