"""A template is a process that has done the slow imports, and forks ranks on request."""

import os
import pickle
import select
import socket
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rankwise.launch import WATCH_VARIABLE, template_server
from rankwise.launch.forking import fork
from rankwise.launch.process.uplink import Entry
from rankwise.launch.template_server import Answer, Ended, Evaluate, Start
from rankwise.launch.wire import FrameWriter, read_frame

Value = TypeVar("Value")

_ANSWER_SECONDS = 600
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; __import__(sys.argv[2]); "
    "from rankwise.launch.template_server import serve; serve(int(sys.argv[1]))"
)

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class TemplateError(RuntimeError):
    """The template died, hung, or could not do what it was asked."""


class Template:
    """When this process ends, however it ends, the template ends its ranks and removes its files."""

    def __init__(self, link: socket.socket, wait: Callable[[], object]) -> None:
        self._link = link
        self._wait = wait
        self._owner = os.getpid()
        self._writer = FrameWriter(link.fileno())
        self._statuses: dict[int, int] = {}
        self._scratch: Path | None = None
        self.alive = True
        _open_sockets.add(link)

    @classmethod
    def fork(cls) -> "Template":
        """A copy of this process as it is now."""
        ours, theirs = socket.socketpair()
        if pid := fork():
            theirs.close()
            return cls(ours, lambda: os.waitpid(pid, 0))
        try:
            for link in (ours, *_open_sockets):
                link.close()
            os.setsid()
            template_server.serve(theirs.detach())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    @classmethod
    def start(cls, first_import: str = "rankwise") -> "Template":
        """A new interpreter, which has none of this process's state."""
        ours, theirs = socket.socketpair()
        with theirs:
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            process = subprocess.Popen(
                [
                    sys.executable,
                    *flags,
                    "-c",
                    _BOOT,
                    str(theirs.fileno()),
                    first_import,
                    *map(str, sys.path),
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                env={**os.environ, WATCH_VARIABLE: ""} if WATCH_VARIABLE in os.environ else None,
            )
        return cls(ours, process.wait)

    def fileno(self) -> int:
        """Readable when a rank has ended."""
        return self._link.fileno()

    @property
    def scratch(self) -> Path:
        """A folder that lasts as long as the template."""
        if self._scratch is None:
            self._scratch = self.call(template_server.scratch_folder)
        return self._scratch

    def call(self, function: Callable[[], Value]) -> Value:
        value: Value = self._ask(Evaluate(function))
        return value

    def start_rank(self, entry: Entry, descriptors: Sequence[int]) -> int:
        pid: int = self._ask(Start(entry), descriptors)
        return pid

    def exit_status(self, pid: int) -> int | None:
        """Negative for a signal. Given once."""
        return self._statuses.pop(pid, None) if self.alive else self._statuses.pop(pid, -9)

    def collect_exits(self, timeout: float = 0) -> None:
        while self.alive and self._readable(timeout):
            self._receive()
            timeout = 0

    def close(self) -> None:
        if self._link.fileno() < 0 or os.getpid() != self._owner:  # A fork inherits exit handlers.
            return
        self.alive = False
        with self._link:
            # Unlike close(), this reaches the template even if a fork of ours still holds the socket.
            self._link.shutdown(socket.SHUT_WR)
        try:
            self._wait()
        except ChildProcessError:
            return  # The user's code has reaped it.

    def _ask(self, request: Evaluate | Start, descriptors: Sequence[int] = ()) -> Any:
        payload = pickle.dumps(request)
        answer = None
        try:
            socket.send_fds(self._link, [b"."], descriptors)
            self._writer.write(payload)
            while answer is None and self.alive and self._readable(_ANSWER_SECONDS):
                answer = self._receive()
        except OSError as error:
            raise TemplateError(f"the process that forks the ranks is gone: {error}") from error
        finally:
            # A late answer would be taken for the next request's.
            self.alive = answer is not None
        if answer is None:
            raise TemplateError("the process that forks the ranks has died or does not answer")
        if answer.error:
            raise TemplateError(answer.error)
        return answer.value

    def _readable(self, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self._link, select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def _receive(self) -> Answer | None:
        frame = read_frame(self._link.fileno())
        if frame is None:
            self.alive = False
            return None
        message: Answer | Ended = pickle.loads(frame)
        if isinstance(message, Ended):
            self._statuses[message.pid] = message.status
            return None
        return message
