"""The template's own side: fork ranks, tell how they end, and clean up after the supervisor."""

import contextlib
import functools
import gc
import os
import pickle
import selectors
import shutil
import signal
import socket
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from rankwise.launch import family
from rankwise.launch.forking import fork
from rankwise.launch.process.uplink import Descriptors, Entry, become_rank
from rankwise.launch.wire import FrameWriter, read_frame

_PARENT_CHECK_SECONDS = 0.2


class Evaluate(NamedTuple):
    function: Callable[[], object]


class Start(NamedTuple):
    entry: Entry


class Answer(NamedTuple):
    value: object = None
    error: str = ""


class Ended(NamedTuple):
    pid: int
    status: int


@functools.cache
def scratch_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="rankwise-"))


def kill_group(pid: int, number: int = signal.SIGKILL) -> None:
    """A rank leads a process group, so this reaches the workers that it started too."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def serve(descriptor: int) -> NoReturn:
    scratch_folder.cache_clear()
    server = _Server(socket.socket(fileno=descriptor))
    try:
        with contextlib.suppress(ConnectionError):
            server.run()
    finally:
        server.clean_up()
    os._exit(0)


class _Server:
    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._writer = FrameWriter(link.fileno())
        self._supervisor = os.getppid()
        self._ranks: set[int] = set()
        self._own_children: set[int] = set()
        """Those that an import started here. Any other child is a rank, or a rank's orphan."""
        family.adopt_orphans()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        signal.set_wakeup_fd(self._wake_writer.fileno(), warn_on_full_buffer=False)
        self._ending = False
        self._inherited_handlers = {
            signal.SIGCHLD: signal.signal(signal.SIGCHLD, lambda *_: None),
            signal.SIGTERM: signal.signal(signal.SIGTERM, self._end),
        }

    def run(self) -> None:
        selector = selectors.PollSelector()
        selector.register(self._link, selectors.EVENT_READ)
        selector.register(self._wake_reader, selectors.EVENT_READ)
        while not self._ending and os.getppid() == self._supervisor:
            for key, _ in selector.select(_PARENT_CHECK_SECONDS):
                if key.fileobj is self._link:
                    self._answer()
                else:
                    self._wake_reader.recv(4096)
            self._reap()

    def clean_up(self) -> None:
        for pid in self._ranks:
            kill_group(pid)
        for pid in self._ranks:
            os.waitpid(pid, 0)
        self._end_orphans()
        if scratch_folder.cache_info().currsize:
            shutil.rmtree(scratch_folder(), ignore_errors=True)

    def _end(self, *_: object) -> None:
        self._ending = True

    def _answer(self) -> None:
        marker, descriptors, _, _ = socket.recv_fds(self._link, 1, len(Descriptors._fields))
        frame = read_frame(self._link.fileno()) if marker else None
        if frame is None:
            self._end()
            return
        try:
            request: Evaluate | Start = pickle.loads(frame)
            value = request.function() if isinstance(request, Evaluate) else self._fork(request, descriptors)
            answer = Answer(value)
            if isinstance(request, Evaluate) and not self._ranks and _has_children():
                self._own_children.update(family.descendants([os.getpid()]))
        except Exception:
            answer = Answer(error=traceback.format_exc())
        for descriptor in descriptors:
            os.close(descriptor)
        self._writer.write(pickle.dumps(answer))

    def _fork(self, request: Start, received: list[int]) -> int:
        descriptors = Descriptors(*received)
        gc.freeze()  # A collection in the rank would otherwise copy every page that holds an object.
        template = os.getpid()
        if pid := fork():
            # Both sides set the group, so that it exists whichever runs first.
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            self._ranks.add(pid)
            return pid
        try:
            signal.set_wakeup_fd(-1)
            for number, handler in self._inherited_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
            for link in (self._link, self._wake_reader, self._wake_writer):
                link.close()
            become_rank(request.entry, descriptors, template)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        while ended := _ended_child():
            pid, status = ended
            if pid in self._ranks:
                self._ranks.remove(pid)
                kill_group(pid)
                if not self._ranks:
                    self._end_orphans()
                self._writer.write(pickle.dumps(Ended(pid, os.waitstatus_to_exitcode(status))))

    def _end_orphans(self) -> None:
        """Those that left their rank's process group, as torchrun's workers do."""
        if _has_children():
            family.end_descendants(sparing=self._own_children)


def _ended_child() -> tuple[int, int] | None:
    try:
        pid, status = os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return None
    return (pid, status) if pid else None


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
