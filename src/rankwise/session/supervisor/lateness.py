"""Reads from a late rank's stack what it was doing: waiting in which call, or turning in which loop."""

import ast
import linecache
import warnings

from rankwise.launch.process.stacks import Stack
from rankwise.support.frames import Line, Owner, Route, module_of, owner_of, route_of

_C10D = "torch.distributed.distributed_c10d"
_FRAMES_SEARCHED_FOR_A_LOOP = 2


def route_in(stack: Stack) -> Route | None:
    """Of the first thread that runs the user's code, or failing that, a library's."""
    for thread in stack.threads:
        route = route_of((frame.path, frame.line) for frame in thread)
        if route is not None and route.line == stack.user_line:
            return route
    return None


def awaited_call(stack: Stack) -> str:
    """Such as `barrier`."""
    for thread in stack.waits:
        for frame in reversed(thread):
            if module_of(frame.path) == _C10D and not frame.function.startswith("_"):
                return frame.function
    return "a communication call"


def open_loop(stack: Stack) -> Line | None:
    """The `while` that the rank is turning in. A `for` ends by itself, so it does not count."""
    frames = stack.threads[0] if stack.threads else ()
    written = [frame for frame in frames if owner_of(frame.path) is not Owner.MACHINERY]
    for frame in written[:_FRAMES_SEARCHED_FOR_A_LOOP]:
        loop = _loop_around(frame.path, frame.line)
        if loop is not None:
            return (frame.path, loop.lineno) if isinstance(loop, ast.While) else None
    return None


def _loop_around(path: str, line: int) -> ast.While | ast.For | None:
    """The innermost in the line's own function."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, RecursionError):
        return None
    loop = None
    for node in ast.walk(tree):  # Outer nodes come first.
        if not isinstance(node, ast.stmt) or not node.lineno <= line <= (node.end_lineno or 0):
            continue
        if isinstance(node, ast.While | ast.For):
            loop = node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            loop = None
    return loop
