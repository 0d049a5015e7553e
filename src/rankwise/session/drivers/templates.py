"""Keeps a template ready for each device, and finds out whether a forked one is safe to use."""

import contextlib
import functools
import importlib
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterable, Set

from rankwise.devices.device import Device
from rankwise.instruments.catalogue import CHECKERS
from rankwise.launch.forking import foreign_threads, fork
from rankwise.launch.template import Template
from rankwise.session.device_choice import install

_RANK_MODULE = "rankwise.session.rank.lifecycle"
_MANY_JOBS = 3
"""From this many, it pays to import the slow parts of torch in the template."""
_TRIAL_SECONDS = 10


class _ForkIsUnsafe(Exception):
    """This process has state that a fork of it would get wrong. The message says which."""


class Templates:
    """A template is a fork of this process, if one was asked for and is safe, or else a new interpreter."""

    def __init__(self, *, expected_jobs: int = 0, preload: Callable[[], object] = bool) -> None:
        """`preload` is called in a template that is a new interpreter."""
        self.why_not_forked = ""
        self._expected_jobs = expected_jobs
        self._preload = preload
        self._forked: dict[Device, Template] = {}
        self._ready: dict[Device, Template] = {}
        self._extra: list[Template] = []
        self._uses: Counter[Device] = Counter()
        self._has_run_user_code = True

    def start_extra(self) -> None:
        """One more interpreter, which imports torch meanwhile. It serves the one device that is asked for."""
        self._extra.append(Template.start(_RANK_MODULE))

    def fork(
        self,
        devices: Iterable[Device],
        harmless_threads: Set[int],
        *,
        has_run_user_code: bool = True,
        in_copy: Callable[[], object] = bool,
    ) -> None:
        """Copy this process now, with all that it has imported. `in_copy` is called in each copy."""
        self._has_run_user_code = has_run_user_code
        try:
            for device in devices:
                self._forked[device] = _fork_template(harmless_threads)
                self._forked[device].call(in_copy)
        except _ForkIsUnsafe as reason:
            self.why_not_forked = str(reason)

    def for_job(self, device: Device) -> list[Template]:
        """The templates that take turns to fork the job's ranks."""
        self._uses[device] += 1
        if not self._is_ready(device):
            self._make_ready(device)
        elif self._uses[device] == _MANY_JOBS and self._expected_jobs < _MANY_JOBS:
            self._prepare(self._ready[device], device)
        return [self._ready[device], *self._extra]

    def close(self) -> None:
        for template in [*self._forked.values(), *self._ready.values(), *self._extra]:
            template.close()

    def _is_ready(self, device: Device) -> bool:
        template = self._ready.get(device)
        if template is None:
            return False
        template.collect_exits()
        if not template.alive:
            template.close()
        return template.alive

    def _make_ready(self, device: Device) -> None:
        if not self._adopt_fork(device):
            template = self._ready[device] = Template.start()
            self._prepare(template, device)
            template.call(self._preload)
        for template in self._extra:
            self._prepare(template, device)

    def _adopt_fork(self, device: Device) -> bool:
        if device not in self._forked:
            return False
        template = self._ready[device] = self._forked.pop(device)
        self._prepare(template, device)
        # Autograd makes its device threads once, and the user's imports may have made it do so too early.
        kind = device.kind if device.is_virtual else "cpu"
        if self._has_run_user_code and not template.call(functools.partial(_backward_works, kind)):
            self.why_not_forked = "a backward pass has been run"
            template.close()
            return False
        return True

    def _prepare(self, template: Template, device: Device) -> None:
        has_many_jobs = max(self._expected_jobs, self._uses[device]) >= _MANY_JOBS
        template.call(functools.partial(_get_ready, device, has_many_jobs))


def _fork_template(harmless_threads: Set[int]) -> Template:
    from rankwise._torch.forking import accelerator_has_started

    if accelerator_has_started():
        raise _ForkIsUnsafe("the accelerator has been initialised")
    template = Template.fork()
    threads = foreign_threads(harmless_threads)
    if threads is None:
        reason = "this system cannot list a process's threads"
    elif threads:
        reason = f"threads have been started ({', '.join(sorted(set(threads)))})"
    elif template.call(accelerator_has_started):
        reason = "the accelerator has been initialised"
    else:
        return template
    template.close()
    raise _ForkIsUnsafe(reason)


def _get_ready(device: Device, has_many_jobs: bool) -> None:
    """Runs in the template."""
    from rankwise._torch.forking import import_slow_modules
    from rankwise.session.rank.warming import warm_up

    importlib.import_module(_RANK_MODULE)
    install(device)
    if has_many_jobs:
        import_slow_modules()
    for checker in CHECKERS:
        # If this fails, so does the instrument's start, and that is reported.
        with contextlib.suppress(Exception):
            checker.preload(device)
    if has_many_jobs:
        warm_up()


def _backward_works(device: str) -> bool:
    """Runs in the template."""
    from rankwise._torch.forking import try_backward

    if pid := fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        signal.alarm(_TRIAL_SECONDS)
        try_backward(device)
        os._exit(0)
    finally:
        os._exit(1)
