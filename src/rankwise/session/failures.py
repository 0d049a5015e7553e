"""Describes an exception in a rank, and tells its own errors from the echoes of another rank's."""

import dis
import traceback
from collections.abc import Iterator

from rankwise.instruments.host import Host
from rankwise.records.finding import FindingError, locate
from rankwise.session.messages import Failure
from rankwise.support.compiler_errors import cause_beneath
from rankwise.support.frames import Owner, owner_of, raising_line
from rankwise.support.lost_peers import sounds_like_lost_peer
from rankwise.support.text import cut_middle

MAX_MESSAGE_CHARACTERS = 4_000
MAX_TRACEBACK_CHARACTERS = 60_000


def describe(error: BaseException, host: Host, shown_traceback: str | None = None) -> Failure:
    stopped = next((cause for cause in causes(error) if isinstance(cause, FindingError)), None)
    text = format_traceback(error) if shown_traceback is None else shown_traceback
    return Failure(
        message=summarize(error),
        location=next(iter(locate(raising_line(error), host.seat.rank)), None),
        traceback=cut_middle(text, MAX_TRACEBACK_CHARACTERS),
        lost_peer=lost_peer(error),
        explanation=stopped.finding if stopped else host.explain(error),
    )


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then what it was raised from or while handling, down to the first."""
    seen: set[int] = set()
    current: BaseException | None = error
    while current is not None and id(current) not in seen:
        seen.add(id(current))
        yield current
        current = current.__cause__ or (None if current.__suppress_context__ else current.__context__)


def lost_peer(error: BaseException) -> bool:
    """Backends are native code, so an error from a `raise` statement is the rank's own, whatever it says."""
    *_, first = causes(error)
    if isinstance(first, AssertionError | OSError) or _was_raised_in_python(first):
        return False
    return sounds_like_lost_peer(summarize(first))


def _was_raised_in_python(error: BaseException) -> bool:
    innermost = error.__traceback__
    if innermost is None:
        return False
    while innermost.tb_next is not None:
        innermost = innermost.tb_next
    instruction = innermost.tb_frame.f_code.co_code[innermost.tb_lasti]
    return dis.opname[instruction] == "RAISE_VARARGS"


def summarize(error: BaseException) -> str:
    try:
        text = str(error).strip()
        if (cause := cause_beneath(error)) not in text.partition("\n")[0]:
            text = f"{cause}\n{text}"
    except Exception:
        text = "<its message cannot be shown>"
    name = type(error).__name__
    return cut_middle(f"{name}: {text}" if text else name, MAX_MESSAGE_CHARACTERS)


def format_traceback(error: BaseException) -> str:
    """Without the frames that led to the user's code."""
    start = error.__traceback__
    while start is not None and owner_of(start.tb_frame.f_code.co_filename) is Owner.MACHINERY:
        start = start.tb_next
    shown = start if start is not None or isinstance(error, SyntaxError) else error.__traceback__
    return "".join(traceback.format_exception(type(error), error, shown))
