"""Tells whether a forked child, which inherited a staged copy, may still be reading it."""

import os
import select
import weakref


class Heirs:
    """The child of one fork, and the children that it forks in turn. Made just before the fork.

    They hold the writing end of a pipe, which closes when the last of them exits, is killed or calls `exec`.
    """

    def __init__(self) -> None:
        self._watched_end, self._held_end = os.pipe()
        weakref.finalize(self, os.close, self._watched_end).atexit = False

    def leave_to_the_child(self) -> None:
        """For the parent, after the fork."""
        os.close(self._held_end)

    def are_alive(self) -> bool:
        watch = select.poll()
        watch.register(self._watched_end, select.POLLIN)
        return not watch.poll(0)
