"""Learns how a watched program ends. No code of ours called it, so there is no `try` around it."""

import atexit
import functools
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from rankwise._torch.comm.groups import let_workers_finish
from rankwise.records.finding import locate
from rankwise.session.failures import describe
from rankwise.session.messages import Failure
from rankwise.session.watched.presence import Presence
from rankwise.support.frames import calling_line


class _ExitRequest(NamedTuple):
    failure: Failure
    outermost: FrameType
    instruction: int

    @property
    def was_obeyed(self) -> bool:
        """Had the `SystemExit` been caught, the program's outermost frame would have gone on."""
        return self.outermost.f_lasti == self.instruction


_presence: Presence | None = None
_exit_request: _ExitRequest | None = None


def follow(presence: Presence | None) -> None:
    """None is for a rank of ours. It may be a fork of a watched process, whose instruments then go."""
    global _presence
    if _presence is not None and _presence is not presence:
        _presence.host.end(finished=False)
    _presence = presence
    _install()


@functools.cache
def _install() -> None:
    # This runs before threads are joined and before exit handlers, in either of which a failed rank can hang.
    threading._register_atexit(_note_failure)  # type: ignore[attr-defined]
    atexit.register(let_workers_finish)
    atexit.register(_leave)
    sys.exit = _noting_requests(sys.exit)  # type: ignore[assignment]
    workers: Any = BaseProcess
    workers._bootstrap = _around_target(workers._bootstrap)


def _leave() -> None:
    if _presence is not None:
        _presence.leave()


def _fail(error: BaseException) -> None:
    if _presence is not None and not _presence.is_inherited:
        _presence.fail(describe(error, _presence.host))


def _note_failure() -> None:
    """`sys.last_value` is set whatever `sys.excepthook` is, but pytest sets it for errors that it caught."""
    error = getattr(sys, "last_value", None)
    if error is not None and error.__traceback__ is not None and error.__traceback__.tb_frame.f_back is None:
        _fail(error)
    elif _exit_request is not None and _exit_request.was_obeyed and _presence and not _presence.is_inherited:
        _presence.fail(_exit_request.failure)


def _noting_requests(exit: Callable[[Any], NoReturn]) -> Callable[[Any], NoReturn]:
    @functools.wraps(exit)
    def noting_exit(status: Any = None, /) -> NoReturn:
        global _exit_request
        if threading.current_thread() is threading.main_thread():
            _exit_request = None if status in (0, None) else _request(status)
        exit(status)

    return noting_exit


def _request(status: object) -> _ExitRequest:
    rank = _presence.host.seat.rank if _presence else None
    failure = Failure(
        message=f"sys.exit({status!r})", location=next(iter(locate(calling_line(), rank)), None)
    )
    outermost = sys._getframe()
    while outermost.f_back is not None:
        outermost = outermost.f_back
    return _ExitRequest(failure, outermost, outermost.f_lasti)


def _around_target(bootstrap: Callable[..., int]) -> Callable[..., int]:
    """A child of `multiprocessing` catches every error, and a forked one runs no exit handler."""

    @functools.wraps(bootstrap)
    def bootstrap_watched(process: Any, *arguments: Any, **keywords: Any) -> int:
        process.run = functools.partial(_run_target, process.run)
        try:
            return bootstrap(process, *arguments, **keywords)
        finally:
            _leave()

    return bootstrap_watched


def _run_target(run: Callable[[], None]) -> None:
    try:
        run()
    except SystemExit as request:
        if request.code not in (0, None):
            # torch's `spawn` catches the error, passes it to the parent, and exits from the handler.
            _fail(request.__context__ or request)
        raise
    except BaseException as error:
        _fail(error)
        raise
