"""Reads a stack, Python's or C++'s, and says which line allocated and why."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from rankwise.memory.analysis.kind import Kind
from rankwise.memory.analysis.purposes import Purpose, purpose_in_cpp, purpose_in_python
from rankwise.records.finding import shown_path
from rankwise.support.frames import Line, Route, installed_path, route_of

Frame = tuple[str, int, str]
"""A file name, a line number and a function name."""

Stack = tuple[Frame, ...]
"""Innermost first."""

_SUMMING = "gradient accumulation in backward: autograd summed two gradients out of place"
_WIDENING = "a gradient of the whole tensor's size for one piece of it"
_TAKES_A_PIECE = {"select", "slice", "index", "index_select", "gather", "narrow", "take"}


class Backward(NamedTuple):
    """What the autograd engine was doing."""

    node: str = ""
    forward: Stack = ()
    """The stack that made the node."""
    is_summing: bool = False
    has_ended: bool = False
    """No node is running: this is one of the engine's final callbacks, or backward is over."""

    @property
    def is_widening(self) -> bool:
        """The forward call took a piece of a tensor, whose gradient has the size of the whole."""
        return forward_operator(self.node) in _TAKES_A_PIECE


class Provenance(NamedTuple):
    route: Route | None = None
    purpose: Purpose = Purpose.UNKNOWN
    """As far as the stack tells; an allocation's lifetime can overrule its kind."""
    what: str = ""
    """For people to read."""
    operator: str = ""
    backward: Backward | None = None
    stack: Stack = ()
    holder: str = ""
    """The variable that kept it alive, which is known only once memory has run out."""

    @property
    def line(self) -> Line | None:
        return None if self.route is None else self.route.line

    @property
    def kind(self) -> Kind:
        return self.purpose.kind

    @property
    def is_gradient_sum(self) -> bool:
        return self.backward is not None and self.backward.is_summing

    @property
    def is_extra_gradient(self) -> bool:
        """A sum of gradients or a widened one. Both come of using one tensor many times."""
        is_widened = self.backward is not None and self.backward.is_widening and not self.purpose.words
        return self.is_gradient_sum or is_widened


_ENGINE_ENTRY = "_engine_run_backward"
_NODE = re.compile(
    r"torch::autograd::(?:generated::)?(\w+Backward\d*|AccumulateGrad|CopySlices)(?:::|_)apply"
)
_OPERATOR = re.compile(r"at::_ops::(\w+?)(?:_(?:Tensor|Scalar|dim|dtype|int|self|memory_format)\w*)?::call\b")


def is_python(frame: Frame) -> bool:
    return frame[0].endswith((".py", ">", ".ipynb")) or (frame[1] > 0 and not _looks_native(frame))


def _looks_native(frame: Frame) -> bool:
    return "::" in frame[2] or frame[0].endswith(
        (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".S", "??")
    )


def _route(stack: Sequence[Frame]) -> Route | None:
    return route_of((frame[0], frame[1]) for frame in stack if is_python(frame))


@functools.lru_cache(maxsize=65536)
def _purpose_of_frame(frame: Frame) -> Purpose:
    filename, _, function = frame
    if not is_python(frame):
        return purpose_in_cpp(function)
    package, _, below = installed_path(filename).partition("/")
    return purpose_in_python(below, function) if package == "torch" else Purpose.UNKNOWN


def _purpose(stack: Stack, *, in_backward: bool) -> Purpose:
    """The innermost frame that has one decides."""
    for frame in stack:
        if (purpose := _purpose_of_frame(frame)) is not Purpose.UNKNOWN:
            return purpose
    return Purpose.BACKWARD if in_backward else Purpose.UNKNOWN


def read_stack(stack: Stack, backward: Backward | None = None, operator: str = "") -> Provenance:
    """`backward` and `operator` are given where they were watched; otherwise the stack must show them."""
    if backward is not None and backward.has_ended and (_route(stack) or not stack):
        backward = None
    native = [frame[2] for frame in stack if not is_python(frame)]
    functions = [frame[2] for frame in stack]
    backward = backward or _native_backward(native)
    inner, outer = stack, stack[:0]
    if _ENGINE_ENTRY in functions:
        entry = functions.index(_ENGINE_ENTRY)
        inner, outer = stack[:entry], stack[entry:]
        backward = backward or Backward()
    purpose = _purpose(inner, in_backward=backward is not None)
    operator = operator or _outermost_operator(native)
    if backward is not None and _route(backward.forward):
        outer = backward.forward  # It says more than the line that called backward().
    route = _route(inner + outer)
    what = purpose.words
    if backward is not None:
        is_in_hook = _route(inner) is not None
        backward = backward._replace(is_summing=backward.is_summing and not is_in_hook)
        what = _backward_words(backward, what, operator, route)
    if any("functorch::" in name for name in native) or any("/_functorch/eager" in at[0] for at in stack):
        what = ", ".join(filter(None, [what or operator, "inside a torch.func transform"]))
    return Provenance(route, purpose, what or operator, operator, backward, stack)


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


def _backward_words(backward: Backward, purpose: str, operator: str, route: Route | None) -> str:
    if backward.is_summing:
        return _SUMMING
    if purpose:
        return f"{purpose} in backward"
    if backward.node.endswith("AccumulateGrad"):
        return "a parameter's .grad, stored in backward"
    words = f"backward of {forward_operator(backward.node)}" if backward.node else "backward"
    if backward.is_widening:
        words += f": {_WIDENING}"
    elif operator and not operator.endswith("_backward"):
        words += f", in {operator}"
    forward = _route(backward.forward)
    if forward is None or (route is not None and forward.line == route.line):
        return words
    path, number = forward.line
    return f"{words}, for {path.rpartition('/')[2]}:{number}"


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
    return f"{shown_path(frame[0])}:{frame[1]} in {frame[2]}"
