"""Runs a command so that none of its descendants outlives this process, however this process ends.

A guardian stands between the two. It adopts the command's orphans, and ends them all when its pipe closes.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import threading
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from rankwise.launch import family
from rankwise.launch.forking import fork
from rankwise.launch.wire import FrameWriter, read_frame
from rankwise.support.errors import UsageError


class GuardedCommand:
    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], *, stdout: int, scratch: Path
    ) -> None:
        """`scratch` is a folder that the guardian removes at the end."""
        lifeline, self._lifeline = os.pipe()
        self._news, news = os.pipe()
        self.guardian = fork()
        if self.guardian == 0:
            os.close(self._lifeline)
            _guard(arguments, environment, stdout, scratch, lifeline, FrameWriter(news))
        os.close(lifeline)
        os.close(news)
        self.status: int | None = None
        """Negative for a signal."""
        started = self._receive()
        if isinstance(started, str):
            self.close()
            raise UsageError(f"cannot run {arguments[0]}: {started}")
        self.pid = started

    def wait(self, timeout: float) -> int | None:
        if self.status is None and select.select([self._news], [], [], timeout)[0]:
            self.status = int(self._receive())
        return self.status

    def signal(self, number: int) -> None:
        if self.status is None:
            family.send_signal(self.pid, number)

    def close(self) -> None:
        """Returns when every descendant has ended."""
        if self._lifeline >= 0:
            os.close(self._lifeline)
            self._lifeline = -1
            os.waitpid(self.guardian, 0)
            os.close(self._news)

    def _receive(self) -> int | str:
        frame = read_frame(self._news)
        return -signal.SIGKILL if frame is None else msgspec.json.decode(frame, type=int | str)


def _guard(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    stdout: int,
    scratch: Path,
    lifeline: int,
    news: FrameWriter,
) -> NoReturn:
    try:
        family.adopt_orphans()
        try:
            command = subprocess.Popen(arguments, env=environment, stdout=stdout, close_fds=False)
        except OSError as error:
            news.write(msgspec.json.encode(error.strerror))
        else:
            # The command stays with the terminal. A signal for its whole group must miss this process.
            os.setsid()
            news.write(msgspec.json.encode(command.pid))
            threading.Thread(target=_reap, args=(command.pid, news), daemon=True).start()
        os.read(lifeline, 1)
    except BaseException:
        traceback.print_exc()
    finally:
        family.end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _reap(command: int, news: FrameWriter) -> None:
    with contextlib.suppress(ChildProcessError, BrokenPipeError):
        while True:
            pid, status = os.wait()
            if pid == command:
                news.write(msgspec.json.encode(os.waitstatus_to_exitcode(status)))
