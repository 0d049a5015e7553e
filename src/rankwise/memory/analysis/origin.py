"""Reads a stack, Python's or C++'s, and says which line allocated and why."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from rankwise.memory.analysis.kind import Kind
from rankwise.support.frames import Line, Owner, owner_of

Frame = tuple[str, int, str]
"""A file name, a line number and a function name."""

Stack = tuple[Frame, ...]
"""Innermost first."""

SUMMING = "gradient accumulation in backward: autograd summed two gradients out of place"
WIDENING = "a gradient of the whole tensor's size for one piece of it"
_TAKES_A_PIECE = {"select", "slice", "index", "index_select", "gather", "narrow", "take"}


class Backward(NamedTuple):
    """What the autograd engine was doing."""

    node: str = ""
    forward: Stack = ()
    """The stack that made the node."""
    is_summing: bool = False
    has_ended: bool = False
    """No node is running: this is one of the engine's final callbacks, or backward is over."""


class Provenance(NamedTuple):
    line: Line | None = None
    kind: Kind = Kind.OTHER
    """As far as the stack tells; an allocation's lifetime can overrule it."""
    what: str = ""
    operator: str = ""
    backward: Backward | None = None
    stack: Stack = ()


# A path below torch/, a function, and what they allocate. The innermost frame that matches decides.
_PURPOSES = [
    (re.compile(pattern), kind, what)
    for pattern, kind, what in [
        (r"optim/.*:(_init_group|__init__|load_state_dict)$", Kind.OPTIMIZER, "optimizer state"),
        (r"(distributed/)?optim/", Kind.OPTIMIZER, "optimizer step"),
        (r"distributed/fsdp/.*:(foreach_reduce|_reduce_grad)$", Kind.COMMUNICATION, "FSDP reduce-scatter"),
        (
            r"distributed/fsdp/.*:(alloc_storage|init_all_gather_outputs|_alloc_padded_unsharded_flat_param)$",
            Kind.PARAMETERS,
            "FSDP unsharded parameters",
        ),
        (r"distributed/fsdp/.*all_gather", Kind.COMMUNICATION, "FSDP all-gather"),
        (
            r"distributed/fsdp/.*:_init_(sharded_param|param_handle_from_params)$",
            Kind.PARAMETERS,
            "FSDP shards",
        ),
        (r"distributed/fsdp/.*:_move_\w+_to_device$", Kind.PARAMETERS, "FSDP moves the module"),
        (r"distributed/(distributed_c10d|_functional_collectives)\.py:", Kind.COMMUNICATION, "a collective"),
        (r"nn/parallel/distributed\.py:(_ddp_init_helper|_pre_forward)$", Kind.COMMUNICATION, "DDP buckets"),
        (r"nn/modules/.*:(__init__|_apply)$|nn/parameter\.py:", Kind.PARAMETERS, ""),
        (r"nn/modules/module\.py:_call_impl$|utils/checkpoint\.py:", Kind.ACTIVATIONS, ""),
        (r"autograd/graph\.py:_engine_run_backward$", Kind.GRADIENTS, ""),
    ]
]
_NATIVE_PURPOSES = [
    (re.compile(pattern), kind, what)
    for pattern, kind, what in [
        (r"(get|set)(New|Current)?Workspace|WorkspaceForCurrentStream", Kind.OTHER, "a BLAS workspace"),
        (r"c10d::Reducer::", Kind.COMMUNICATION, "DDP buckets"),
        (r"c10d::", Kind.COMMUNICATION, "a collective"),
    ]
]
_ENGINE_ENTRY = "_engine_run_backward"
_NODE = re.compile(
    r"torch::autograd::(?:generated::)?(\w+Backward\d*|AccumulateGrad|CopySlices)(?:::|_)apply"
)
_OPERATOR = re.compile(r"at::_ops::(\w+?)(?:_(?:Tensor|Scalar|dim|dtype|int|self|memory_format)\w*)?::call\b")
_TORCH_PATH = re.compile(r"(?:-packages|pytorch|\.runfiles|link-tree)/torch/(.*)")
_FOREIGN_MACHINERY = re.compile(
    r"-packages/(_pytest|pluggy|rankwise)/|/(lib/python3[.\d]*|Lib)/(?!.*-packages/)"
)


def is_python(frame: Frame) -> bool:
    return frame[0].endswith((".py", ">", ".ipynb")) or (frame[1] > 0 and not _looks_native(frame))


def _looks_native(frame: Frame) -> bool:
    return "::" in frame[2] or frame[0].endswith(
        (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".S", "??")
    )


@functools.lru_cache(maxsize=8192)
def _torch_path(filename: str) -> str | None:
    """The path below torch/, also for a torch installed on another machine."""
    path = filename.replace("\\", "/")
    if match := _TORCH_PATH.search(path):
        return match.group(1)
    is_ours = owner_of(filename) is Owner.MACHINERY and "/torch/" in path
    return path.rpartition("/torch/")[2] if is_ours else None


@functools.lru_cache(maxsize=8192)
def _owner(filename: str) -> Owner:
    if _torch_path(filename) is not None or _FOREIGN_MACHINERY.search(filename.replace("\\", "/")):
        return Owner.MACHINERY
    return owner_of(filename)


def line_of(stack: Sequence[Frame]) -> Line | None:
    """The innermost line of the user's own code, or failing that, of a library."""
    for owner in (Owner.USER, Owner.LIBRARY):
        for frame in stack:
            if _owner(frame[0]) is owner and is_python(frame):
                return frame[0], frame[1]
    return None


@functools.lru_cache(maxsize=65536)
def _purpose(frame: Frame) -> tuple[Kind, str] | None:
    filename, _, function = frame
    if not is_python(frame):
        subject, purposes = function.partition("(")[0], _NATIVE_PURPOSES
        return next(((kind, what) for pattern, kind, what in purposes if pattern.search(subject)), None)
    if (path := _torch_path(filename)) is None:
        return None
    subject = f"{path}:{function}"
    return next(((kind, what) for pattern, kind, what in _PURPOSES if pattern.match(subject)), None)


def read_stack(stack: Stack, backward: Backward | None = None, operator: str = "") -> Provenance:
    """`backward` and `operator` are given where they were watched; otherwise the stack must show them."""
    if backward is not None and backward.has_ended and (line_of(stack) or not stack):
        backward = None
    native = [frame[2] for frame in stack if not is_python(frame)]
    entry = next((index for index, frame in enumerate(stack) if frame[2] == _ENGINE_ENTRY), None)
    backward = backward or _native_backward(native) or (None if entry is None else Backward())
    inner = stack[:entry]
    unknown = Kind.OTHER if backward is None else Kind.GRADIENTS
    kind, what = next(filter(None, map(_purpose, inner)), (unknown, ""))
    operator = operator or _outermost_operator(native)
    hook_line = line_of(inner)
    line = hook_line or (backward and line_of(backward.forward)) or line_of(stack)
    if backward is not None:
        backward = backward._replace(is_summing=backward.is_summing and not hook_line)
        what = _backward_words(backward, what, operator, line)
    if any("functorch::" in name for name in native) or any("/_functorch/eager" in at[0] for at in stack):
        what = f"{what or operator or 'an operator'}, inside a torch.func transform"
    return Provenance(line, kind, what or operator, operator, backward, stack)


def _native_backward(names: Sequence[str]) -> Backward | None:
    if not any("autograd::Engine::" in name for name in names):
        return None
    for name in names:
        if "autograd::InputBuffer::add" in name or name.startswith("torch::autograd::accumulate("):
            return Backward(is_summing=True)
        if match := _NODE.search(name):
            return Backward(match.group(1))
    return Backward()


def _outermost_operator(names: Sequence[str]) -> str:
    operator = ""
    for name in names:
        if "autograd::Engine::" in name:
            break
        if match := _OPERATOR.match(name):
            operator = match.group(1)
    return operator


def _backward_words(backward: Backward, purpose: str, operator: str, line: Line | None) -> str:
    if backward.is_summing:
        return SUMMING
    if purpose:
        return f"{purpose} in backward"
    if backward.node.endswith("AccumulateGrad"):
        return "a parameter's .grad, stored in backward"
    words = f"backward of {forward_operator(backward.node)}" if backward.node else "backward"
    if forward_operator(backward.node) in _TAKES_A_PIECE:
        words += f": {WIDENING}"
    elif operator and not operator.endswith("_backward"):
        words += f", in {operator}"
    forward = line_of(backward.forward)
    return (
        f"{words}, for {forward[0].rpartition('/')[2]}:{forward[1]}" if forward and forward != line else words
    )


def forward_operator(node: str) -> str:
    """`log_softmax` for `LogSoftmaxBackward0`."""
    name = re.sub(r"Backward\d*$", "", node.rpartition("::")[2]) or node
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def readable_stack(origin: Provenance) -> tuple[str, ...]:
    """The Python frames; or where there are none, the C++ frames that say something."""
    python = [_show(frame) for frame in origin.stack if is_python(frame)]
    telling = ("at::_ops::", "torch::autograd::", "c10d::", "at::native::")
    lines = python or [at[2].partition("(")[0] for at in origin.stack if at[2].startswith(telling)]
    if origin.backward and origin.backward.forward:
        return (*lines[:24], "for this forward call:", *map(_show, origin.backward.forward[:24]))
    return tuple(lines[:48])


def _show(frame: Frame) -> str:
    return f"{frame[0]}:{frame[1]} in {frame[2]}"
