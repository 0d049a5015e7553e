"""Passes an interruption on to a program, so that it can save its work."""

import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence

_INTERRUPT_SECONDS = 30
_USUAL = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextlib.contextmanager
def forwarding_signals(
    send: Callable[[int], None], numbers: Sequence[int] = _USUAL, seconds: int | None = None
) -> Iterator[list[int]]:
    """Gives the signals received. A second one, or the end of the program's time, is sent as SIGKILL."""
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        send(signal.SIGKILL if received else number)
        received.append(number)
        signal.alarm(_INTERRUPT_SECONDS if seconds is None else max(seconds, 1))

    heard = [number for number in {*numbers, signal.SIGALRM} if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in heard}
    try:
        yield received
    finally:
        signal.alarm(0)
        for number, handler in previous.items():
            signal.signal(number, handler)
