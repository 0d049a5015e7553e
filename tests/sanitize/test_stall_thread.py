"""The thread that notices stalls serves one test after another, and is there only while it is needed."""

import contextlib
import os
import queue
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from rankwise.sanitize.capture.stalls import StallWatch


@contextlib.contextmanager
def watching(error=None):
    """Gives a function that waits for the next look, and names the thread that took it."""
    looks = queue.SimpleQueue()

    def waits():
        looks.put(threading.get_native_id())
        if error is not None:
            raise error
        return {}

    watch = StallWatch(SimpleNamespace(guard=contextlib.nullcontext), SimpleNamespace(waits=waits))
    watch.start()
    try:
        yield lambda: looks.get(timeout=10)
    finally:
        watch.stop()


def await_end_of(thread):
    deadline = time.monotonic() + 10
    while Path(f"/proc/self/task/{thread}").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_one_thread_serves_every_watch_and_ends_after_the_last():
    with watching() as first, watching() as second:
        thread = first()
        assert second() == thread
    await_end_of(thread)
    with watching() as later:
        assert later() != thread


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_thread_that_has_died_is_replaced():
    with watching(RuntimeError("planted")) as look:
        thread = look()
        await_end_of(thread)
    with watching() as later:
        assert later() != thread


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_gets_a_thread_of_its_own():
    with watching() as look:
        thread = look()
        if (child := os.fork()) == 0:
            try:
                with watching() as own:
                    os._exit(own() == thread)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
