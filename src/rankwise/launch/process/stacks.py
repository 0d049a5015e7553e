"""Python stacks of ranks that are blocked or dying, by way of faulthandler."""

import faulthandler
import functools
import importlib.util
import linecache
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from rankwise.records.finding import short_path
from rankwise.support.frames import Line, Owner, owner_of, user_line

# Trainers take SIGUSR1 and SIGUSR2 for themselves.
DUMP_SIGNAL = signal.SIGRTMIN + 5 if sys.platform == "linux" else signal.SIGUSR2

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM)
_PACKAGE = os.path.join(sys.modules["rankwise"].__path__[0], "")
# Our code that stands in for a call of torch's in which a rank can wait for its peers.
_WAITING_MODULES = (
    "rankwise._torch.comm.hooks",
    "rankwise.virtual.module.device_module",
    "rankwise.virtual.module.streams",
)
_FATAL = re.compile(r"^Fatal Python error: (.*)", re.MULTILINE)
_FATAL_SIGNALS = {
    "segmentation fault": signal.SIGSEGV,
    "floating point exception": signal.SIGFPE,
    "aborted": signal.SIGABRT,
    "bus error": signal.SIGBUS,
    "illegal instruction": signal.SIGILL,
}
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\x([0-9a-f]{2})|\\u([0-9a-f]{4})|\\U([0-9a-f]{8})")
_THREAD = re.compile(r"(Current thread|Thread) 0x[0-9a-f]+")


class _Dumping(NamedTuple):
    pid: int
    descriptor: int
    before_death: Callable[[int], None]


_dumping: _Dumping | None = None


def dump_to(descriptor: int, before_death: Callable[[int], None] = lambda _status: None) -> None:
    """Write this process's stacks there when it is asked to, and when it dies.

    `before_death` is given the exit status when the process ends itself in a way that runs no handler.
    """
    global _dumping
    _dumping = _Dumping(os.getpid(), descriptor, before_death)
    faulthandler.enable(descriptor)
    for number in (DUMP_SIGNAL, *_ENDING_SIGNALS):
        _take_signal(number, descriptor)
    _wrap_os()


def fatal_signal(dump: str) -> int | None:
    """The signal that made faulthandler write this dump, if it was one that crashes a process."""
    header = _FATAL.search(dump)
    return _FATAL_SIGNALS.get(header[1].lower().replace("-", " "), signal.SIGABRT) if header else None


def _take_signal(number: int, descriptor: int) -> None:
    handler = signal.getsignal(number)
    if number == DUMP_SIGNAL:
        faulthandler.unregister(number)
        faulthandler.register(number, descriptor, chain=callable(handler))
    elif number in _ENDING_SIGNALS and handler == signal.SIG_DFL:
        faulthandler.unregister(number)
        faulthandler.register(number, descriptor, chain=True)


@functools.cache
def _wrap_os() -> None:
    os.register_at_fork(after_in_child=_stop_dumping)
    # No handler runs for these ways to die, so the stack is written beforehand.
    os._exit = _dumping_first(os._exit, lambda status=0: status)
    os.kill = _dumping_first(os.kill, lambda *target: _status_if(target == (os.getpid(), signal.SIGKILL)))
    signal.raise_signal = _dumping_first(
        signal.raise_signal, lambda number: _status_if(number == signal.SIGKILL)
    )
    signal.signal = _keeping_dumps(signal.signal)
    faulthandler.enable = _keeping_descriptor(faulthandler.enable)


def _status_if(is_killed: bool) -> int | None:
    return -signal.SIGKILL if is_killed else None


def _dumping_first(function: Callable[..., Any], status_of: Callable[..., int | None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if _dumping is not None and _dumping.pid == os.getpid():
            status = status_of(*arguments, **keywords)
            if status is not None:
                faulthandler.dump_traceback(_dumping.descriptor)
                _dumping.before_death(status)
        return function(*arguments, **keywords)

    return wrapper


def _keeping_dumps(set_handler: Callable[..., Any]) -> Callable[..., Any]:
    """Python takes faulthandler's handlers for defaults, so restoring all handlers would end them."""

    @functools.wraps(set_handler)
    def wrapper(signalnum: int, handler: Any) -> Any:
        if _dumping is None or threading.current_thread() is not threading.main_thread():
            return set_handler(signalnum, handler)
        is_fatal = signalnum in _FATAL_SIGNALS.values()
        if is_fatal:
            faulthandler.disable()
        elif signalnum in (DUMP_SIGNAL, *_ENDING_SIGNALS):
            faulthandler.unregister(signalnum)
        try:
            return set_handler(signalnum, handler)
        finally:
            if is_fatal:
                faulthandler.enable(_dumping.descriptor)
            _take_signal(signalnum, _dumping.descriptor)

    return wrapper


def _keeping_descriptor(enable: Callable[..., None]) -> Callable[..., None]:
    """torchrun's `@record` asks for crash dumps on standard error. The finding shows them in its place."""

    @functools.wraps(enable)
    def wrapper(file: Any = None, *arguments: Any, **keywords: Any) -> None:
        if _dumping is not None and (file is None or file is sys.stderr):
            file = _dumping.descriptor
        enable(file, *arguments, **keywords)

    return wrapper


def _stop_dumping() -> None:
    """In a rank's workers. Their stacks would be taken for the rank's, and block once the pipe is full."""
    global _dumping
    _dumping = None
    faulthandler.enable(2)
    for number in _ENDING_SIGNALS:
        faulthandler.unregister(number)
        if (handler := signal.getsignal(number)) is not None:
            signal.signal(number, handler)  # The program may have set it since.


class Frame(NamedTuple):
    path: str
    line: int
    function: str


class Stack(NamedTuple):
    threads: tuple[tuple[Frame, ...], ...] = ()
    """Innermost frame first. The thread that caught the signal leads, or else the main thread."""

    @classmethod
    def parse(cls, dump: str) -> "Stack":
        threads: list[list[Frame]] = []
        current = None
        for text in dump.splitlines():
            if header := _THREAD.match(text):
                threads.append([])
                current = threads[-1] if header.group(1) == "Current thread" else current
            elif threads and (frame := _FRAME.fullmatch(_unescape(text))):
                threads[-1].append(Frame(frame.group(1), int(frame.group(2)), frame.group(3)))
        threads.reverse()  # faulthandler lists the main thread last.
        ordered = sorted(threads, key=lambda thread: thread is not current)
        return cls(tuple(tuple(thread) for thread in ordered if not _is_our_own(thread)))

    @property
    def user_line(self) -> Line | None:
        return user_line((frame.path, frame.line) for thread in self.threads for frame in thread)

    @property
    def waits(self) -> set[tuple[Frame, ...]]:
        """The threads inside torch.distributed, or inside an instrument's wrapper around one of its calls."""
        return {thread for thread in self.threads if _communicates(thread)}

    @property
    def is_communicating(self) -> bool:
        return bool(self.waits)

    def __str__(self) -> str:
        return "\nanother thread:\n".join(_format(thread) for thread in self.threads)


def _is_ours(path: str) -> bool:
    return path.startswith(_PACKAGE)


@functools.cache
def waiting_files() -> frozenset[str]:
    files = set()
    for name in _WAITING_MODULES:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise ImportError(f"{name} has moved, so a rank that waits there would be blamed")
        files.add(spec.origin)
    return frozenset(files)


def _communicates(thread: tuple[Frame, ...]) -> bool:
    """Our other frames count as whatever called them."""
    for frame in thread:
        if frame.path in waiting_files() or "/torch/distributed/" in frame.path:
            return True
        if not _is_ours(frame.path):
            return False
    return False


def _is_our_own(thread: list[Frame]) -> bool:
    """A thread that an instrument runs for itself."""
    return all(_is_ours(frame.path) or frame.path == threading.__file__ for frame in thread)


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match.group()[2:], 16)), text)


def _format(thread: tuple[Frame, ...]) -> str:
    """Outermost first, from the first frame that is not the harness's."""
    frames = [frame for frame in reversed(thread) if not _is_ours(frame.path)]
    own = (index for index, frame in enumerate(frames) if owner_of(frame.path) is not Owner.MACHINERY)
    lines = []
    for frame in frames[next(own, 0) :]:
        path = short_path(frame.path).rpartition("site-packages/")[2]
        lines.append(f"  {path}:{frame.line} in {frame.function}")
        if source := linecache.getline(frame.path, frame.line).strip():
            lines.append(f"    {source}")
    return "\n".join(lines)
