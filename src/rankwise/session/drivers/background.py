"""An overseer for the children of this very process, which is busy with other things."""

import _thread
import os
import threading

from rankwise.instruments.host import crash_finding
from rankwise.instruments.scope import Scope
from rankwise.launch import WATCH_VARIABLE
from rankwise.launch.scratch import ScratchFolder
from rankwise.session.supervisor.overseer.live import Overseer
from rankwise.session.supervisor.overseer.worlds import Tidings
from rankwise.session.terms import Terms
from rankwise.session.watched import boot
from rankwise.support.importing import when_imported

_TICK_SECONDS = 0.05


class BackgroundOverseer:
    def __init__(self, scope: Scope) -> None:
        """Children are watched from now on, but their logs are read only after `start`."""
        self._scratch = ScratchFolder()
        self._overseer = Overseer(self._scratch.path)
        self._overseer.begin(Terms(scope))
        self._tidings = Tidings()
        self._lock = threading.Lock()
        self._has_started = False
        self._is_over = False
        self._variable_before = os.environ.get(WATCH_VARIABLE)
        os.environ.update(self._overseer.environment)
        boot.reach_descendants()
        self._torch_watch = when_imported("torch", lambda _: self._watch_forks(scope))

    def start(self) -> None:
        """Apart from the above, since a process with a thread cannot be forked for a template."""
        if not self._has_started:
            self._has_started = True
            # Unknown to `threading`, so that tests that count or join their threads do not meet it.
            _thread.start_new_thread(self._run, ())

    def take(self, *, is_last: bool = False) -> Tidings:
        """All that has become known since the last call."""
        with self._lock:
            self._look(is_last=is_last)
            tidings, self._tidings = self._tidings, Tidings()
        return tidings

    def close(self) -> None:
        self._torch_watch.stop()
        with self._lock:
            self._is_over = True
            self._overseer.close()
        self._scratch.remove()
        os.environ.pop(WATCH_VARIABLE, None)
        if self._variable_before is not None:
            os.environ[WATCH_VARIABLE] = self._variable_before

    def _watch_forks(self, scope: Scope) -> None:
        from rankwise.session.watched import attaching

        attaching.watch_forks(self._scratch.path, scope)

    def _run(self) -> None:
        pause = threading.Event()  # Never set. Tests patch `time.sleep`.
        while not self._is_over:
            pause.wait(_TICK_SECONDS)
            with self._lock:
                self._look()

    def _look(self, *, is_last: bool = False) -> None:
        if self._is_over:
            return
        try:
            self._tidings.add(self._overseer.poll([os.getpid()], is_last=is_last))
        except Exception as error:
            self._is_over = True
            self._overseer.close()  # Its processes would block on their full pipes.
            self._tidings.findings.append(crash_finding("child process", error))
