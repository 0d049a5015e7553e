"""What torch's own code allocates memory for, going by its frames."""

import enum
import re

from rankwise.memory.analysis.kind import Kind


class Purpose(enum.Enum):
    UNKNOWN = Kind.OTHER, ""
    PARAMETERS = Kind.PARAMETERS, ""
    FORWARD = Kind.ACTIVATIONS, ""
    BACKWARD = Kind.GRADIENTS, ""
    OPTIMIZER_STATE = Kind.OPTIMIZER, "optimizer state"
    OPTIMIZER_STEP = Kind.OPTIMIZER, "optimizer step"
    FSDP_REDUCE_SCATTER = Kind.COMMUNICATION, "FSDP reduce-scatter"
    FSDP_ALL_GATHER = Kind.COMMUNICATION, "FSDP all-gather"
    FSDP_UNSHARDED = Kind.PARAMETERS, "FSDP unsharded parameters"
    FSDP_SHARDS = Kind.PARAMETERS, "FSDP shards"
    FSDP_MOVE = Kind.PARAMETERS, "FSDP moves the module"
    COLLECTIVE = Kind.COMMUNICATION, "a collective"
    DDP_BUCKETS = Kind.COMMUNICATION, "DDP buckets"
    PIPELINE_OUTPUTS = Kind.ACTIVATIONS, "the last pipeline stage's outputs"
    BLAS_WORKSPACE = Kind.OTHER, "a BLAS workspace"

    def __init__(self, kind: Kind, words: str) -> None:
        self.kind = kind
        self.words = words


# A path below torch/, a colon and a function. The first that matches decides.
_IN_PYTHON = {
    r"optim/.*:(_init_group|__init__|load_state_dict)$": Purpose.OPTIMIZER_STATE,
    r"(distributed/)?optim/": Purpose.OPTIMIZER_STEP,
    r"distributed/fsdp/.*:(foreach_reduce|_reduce_grad)$": Purpose.FSDP_REDUCE_SCATTER,
    r"distributed/fsdp/.*:(alloc_storage|init_all_gather_outputs)$": Purpose.FSDP_UNSHARDED,
    r"distributed/fsdp/.*:_alloc_padded_unsharded_flat_param$": Purpose.FSDP_UNSHARDED,
    r"distributed/fsdp/.*all_gather": Purpose.FSDP_ALL_GATHER,
    r"distributed/fsdp/.*:_init_(sharded_param|param_handle_from_params)$": Purpose.FSDP_SHARDS,
    r"distributed/fsdp/.*:_move_\w+_to_device$": Purpose.FSDP_MOVE,
    # Any operator on a collective's result passes through here.
    r"distributed/_functional_collectives\.py:__torch_dispatch__$": Purpose.UNKNOWN,
    r"distributed/(distributed_c10d|_functional_collectives)\.py:": Purpose.COLLECTIVE,
    r"nn/parallel/distributed\.py:(_ddp_init_helper|_pre_forward)$": Purpose.DDP_BUCKETS,
    r"nn/modules/.*:(__init__|_apply)$|nn/parameter\.py:": Purpose.PARAMETERS,
    r"nn/modules/module\.py:_call_impl$|utils/checkpoint\.py:": Purpose.FORWARD,
    r"autograd/graph\.py:_engine_run_backward$": Purpose.BACKWARD,
}
_IN_CPP = {
    r"(get|set)(New|Current)?Workspace|WorkspaceForCurrentStream": Purpose.BLAS_WORKSPACE,
    r"c10d::Reducer::": Purpose.DDP_BUCKETS,
    r"c10d::": Purpose.COLLECTIVE,
}


def purpose_in_python(path_below_torch: str, function: str) -> Purpose:
    for pattern, purpose in _IN_PYTHON.items():
        if re.match(pattern, f"{path_below_torch}:{function}"):
            return purpose
    return Purpose.UNKNOWN


def purpose_in_cpp(signature: str) -> Purpose:
    name = signature.partition("(")[0]
    for pattern, purpose in _IN_CPP.items():
        if re.search(pattern, name):
            return purpose
    return Purpose.UNKNOWN
