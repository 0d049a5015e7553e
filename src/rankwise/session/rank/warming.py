"""Does once in a template what each of its ranks would repeat.

A rank pays for every page that it writes to, and Python writes to whatever it touches. So even a cheap cache
is better filled before the fork. Nothing here may start a thread or a device, or change what a test sees.
"""

import contextlib
import sys

from rankwise._torch.comm import worlds
from rankwise._torch.forking import clear_trace_rules, read_sources_for_dtensor
from rankwise.launch.pages import use_huge_pages
from rankwise.launch.process.shutdown import forget_inherited_exit_handlers
from rankwise.sanitize.guesses.source import find_call
from rankwise.support.frames import owner_of


def warm_up() -> None:
    # If this fails, it fails again in the rank, where that is reported.
    with contextlib.suppress(Exception):
        worlds.listen(lambda _world: None)
        worlds.listen(None)
        _look_at_own_call()
    read_sources_for_dtensor()
    clear_trace_rules()
    forget_inherited_exit_handlers()  # A template never runs them.
    use_huge_pages()


def _look_at_own_call() -> None:
    """As the sanitizer looks at the user's."""
    owner_of("test.py")
    find_call(sys._getframe())
