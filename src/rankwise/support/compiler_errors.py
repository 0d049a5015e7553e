"""Reads the errors in which `torch.compile` wraps what went wrong."""

import re
import traceback

_COMPILER_ERRORS = "torch._dynamo.exc"
_CAUSES = (
    re.compile(r"backend=.* raised:\n(.+)"),
    re.compile(r"Dynamo failed to run FX node with fake tensors: (?s:.*?): got (\w+\(.+)"),
    re.compile(r"\n +Explanation: (.+)"),
)


def cause_beneath(error: BaseException) -> str:
    """One line. Empty unless the error is the compiler's, whose own first line seldom says enough."""
    if type(error).__module__ == _COMPILER_ERRORS:
        for pattern in _CAUSES:
            if found := pattern.search(str(error)):
                return found[1]
    return ""


def traced_lines(error: BaseException) -> list[tuple[str, int]]:
    """Where Dynamo was in the program, outermost first. Those lines never ran, so no traceback has them."""
    stack = vars(error).get("real_stack")
    if not isinstance(stack, traceback.StackSummary):
        return []
    return [(frame.filename, frame.lineno) for frame in stack if frame.lineno]
