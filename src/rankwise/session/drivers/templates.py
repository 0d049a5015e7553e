"""Gets a template ready for a device, and finds out whether a forked one is safe to use."""

import contextlib
import functools
import importlib
import os
import signal
from collections.abc import Set

from rankwise.devices.device import Device
from rankwise.instruments.catalogue import CHECKERS
from rankwise.launch.forking import foreign_threads, fork
from rankwise.launch.template import Template
from rankwise.session.device_choice import install

MANY_JOBS = 3
"""From this many, it pays to prepare thoroughly."""

_TRIAL_SECONDS = 10


class ForkIsUnsafe(Exception):
    """This process has state that a fork of it would get wrong. The message says which."""


def fork_template(harmless_threads: Set[int]) -> Template:
    """A copy of this process, in which the user's code is already imported."""
    from rankwise._torch.forking import accelerator_has_started

    if accelerator_has_started():
        raise ForkIsUnsafe("the accelerator has been initialised")
    template = Template.fork()
    threads = foreign_threads(harmless_threads)
    if threads == 0 and not template.call(accelerator_has_started):
        return template
    template.close()
    if threads is None:
        raise ForkIsUnsafe("this system cannot list a process's threads")
    raise ForkIsUnsafe("threads have been started" if threads else "the accelerator has been initialised")


def prepare(template: Template, device: Device, *, thoroughly: bool = False) -> None:
    """`thoroughly` also imports the parts of torch that take seconds."""
    template.call(functools.partial(_prepare, device, thoroughly))


def check_autograd(template: Template, device: Device) -> None:
    """For a prepared fork: autograd makes its device threads once, and may have done so too early."""
    if not template.call(functools.partial(_backward_works, device.kind if device.is_virtual else "cpu")):
        raise ForkIsUnsafe("a backward pass has been run")


def _prepare(device: Device, thoroughly: bool) -> None:
    from rankwise._torch.forking import import_slow_modules

    importlib.import_module("rankwise.session.rank.lifecycle")
    install(device)
    if thoroughly:
        import_slow_modules()
    for checker in CHECKERS:
        # If this fails, so does the instrument's start, and that is reported.
        with contextlib.suppress(Exception):
            checker.preload(device)


def _backward_works(device: str) -> bool:
    from rankwise._torch.forking import try_backward

    if pid := fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        signal.alarm(_TRIAL_SECONDS)
        try_backward(device)
        os._exit(0)
    finally:
        os._exit(1)
