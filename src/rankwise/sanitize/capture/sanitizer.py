"""The sanitizer's instrument: attaches its checks to one rank for one test or script."""

import contextlib

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankwise._torch.comm import device_trace, replica_hooks
from rankwise._torch.comm import hooks as comm_hooks
from rankwise._torch.comm.decorators import require_decorators_at_home
from rankwise._torch.comm.registry import require_collectives_in_c10d
from rankwise.records.finding import Finding
from rankwise.records.instrument import Reporter
from rankwise.sanitize.capture.listener import CallListener
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.capture.recorder import Recorder
from rankwise.sanitize.capture.stalls import StallWatch
from rankwise.sanitize.capture.threads import note_thread_starts
from rankwise.support.frames import raising_route

_DDP_COMPLAINTS = {
    "appears not to match sizes of the same param": "shape-mismatch",
    "appears not to match strides of the same param": "layout-mismatch",
    "DDP expects same model across all ranks": "shape-mismatch",
}


def preload() -> None:
    """The work that a process needs only once. Its hooks do nothing until a sanitizer starts."""
    require_collectives_in_c10d()
    require_decorators_at_home()
    comm_hooks.install()
    replica_hooks.install()
    note_thread_starts()


def unload() -> None:
    """For a process that inherited the hooks and starts no sanitizer."""
    comm_hooks.remove_idle_kernels()


class Sanitizer:
    """Implements `Instrument`."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._undo = contextlib.ExitStack()

    def start(self, reporter: Reporter) -> None:
        preload()
        recorder = self._recorder = Recorder(Outlet(reporter))
        stalls = StallWatch(recorder.outlet, recorder.threads)
        stalls.start()
        for close in (stalls.stop, recorder.pending.close, recorder.gradients.close, recorder.replicas.close):
            self._undo.callback(close)
        for register in (
            register_module_parameter_registration_hook,
            register_module_module_registration_hook,
        ):
            self._undo.enter_context(register(recorder.parameter_names.registered))
        self._undo.enter_context(register_optimizer_step_post_hook(self._stepped))
        self._undo.callback(comm_hooks.listen, None)
        self._undo.callback(replica_hooks.listen, None)
        self._undo.callback(device_trace.listen, None)
        device_trace.listen(recorder.streams)
        comm_hooks.listen(CallListener(recorder))
        replica_hooks.listen(recorder.replicas)

    def explain(self, error: BaseException) -> Finding | None:
        if self._recorder is None:
            return None
        self._recorder.digests.publish_ready()
        cause = _explain_ddp(self._recorder.outlet, error) or self._recorder.gradients.explain(error)
        if cause is None:
            # A missing gradient is often why an assertion failed.
            self._recorder.gradients.finish()
        return cause

    def finish(self) -> None:
        if self._recorder is not None:
            self._recorder.pending.finish()
            self._recorder.gradients.finish()
            self._recorder.replicas.finish()
            self._recorder.digests.publish_ready(wait=True)

    def stop(self) -> None:
        self._undo.close()

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._recorder is not None:
            with self._recorder.outlet.guard():
                self._recorder.gradients.stepped(optimizer)
                self._recorder.replicas.stepped(optimizer)


def _explain_ddp(outlet: Outlet, error: BaseException) -> Finding | None:
    """DDP compares its model between ranks by itself, with calls that fit each other."""
    text = str(error).partition("\n")[0] if isinstance(error, RuntimeError) else ""
    code = next((code for phrase, code in _DDP_COMPLAINTS.items() if phrase in text), None)
    if code is None:
        return None
    message, hint = "the ranks give DDP different models", "build the same model on every rank."
    return outlet.finding(code, message, hint, [(raising_route(error), text)])
