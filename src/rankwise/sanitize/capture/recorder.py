"""Turns each call of the dispatcher into an event, after the checks that can stop it."""

import sys
import time
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace

from rankwise._torch.comm.operators import Operator
from rankwise.records import comm
from rankwise.records.ignoring import ignored_codes
from rankwise.sanitize.capture.calls import Call
from rankwise.sanitize.capture.checks.buffers import check_buffers
from rankwise.sanitize.capture.checks.digests import Digests
from rankwise.sanitize.capture.checks.lost_gradient import LostGradients
from rankwise.sanitize.capture.checks.lost_result import LostResults
from rankwise.sanitize.capture.checks.pending import PendingWork
from rankwise.sanitize.capture.checks.replicas import ReplicaDigests
from rankwise.sanitize.capture.forms import Forms
from rankwise.sanitize.capture.groups import Groups
from rankwise.sanitize.capture.origins import Origins
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.capture.parameter_names import ParameterNames
from rankwise.sanitize.capture.streams import StreamOrder
from rankwise.sanitize.capture.threads import Started, Threads, ThreadState
from rankwise.sanitize.collectives import BLOCKING_TRANSFER_FUNCTIONS
from rankwise.sanitize.guesses.call_sites import CallSites

__tracebackhide__ = True


class Recorder:
    def __init__(self, outlet: Outlet) -> None:
        self.outlet = outlet
        self.groups = Groups(outlet)
        self.threads = Threads()
        self.parameter_names = ParameterNames()
        self.origins = Origins(self.threads, self.parameter_names)
        self.pending = PendingWork(outlet)
        self.digests = Digests(outlet)
        self.gradients = LostGradients(outlet, self.digests)
        self.replicas = ReplicaDigests(outlet, self.digests, self.groups, self.threads, self.parameter_names)
        self.streams = StreamOrder(self.threads)
        self._results = LostResults(outlet)
        self._sites = CallSites()
        self._forms = Forms(self.groups)

    def record(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        options: object,
        thread: ThreadState,
        caller: FrameType | None,
    ) -> Started | None:
        """None for a call that is not watched, or that torch is about to refuse."""
        inputs, outputs = operator.tensors(args)
        form = self._forms.find(operator, args, options, inputs, outputs)
        if form is None:
            return None
        event, group = form.event, form.group
        site, frames = self._sites.find(caller)
        origin = self.origins.origin(event.op, site, frames, thread)
        blocking = form.is_blocking or site.entry in BLOCKING_TRANSFER_FUNCTIONS
        call = Call(self.outlet.next_id(), event.op, group, event.backend, site, origin, blocking, event.peer)
        if form.lane is not None:
            call.queuing = self.streams.plan(call, form.lane, thread, form.is_blocking)
        reads, writes = inputs if form.reads else (), outputs if form.writes else ()
        if not form.is_one_block:
            check_buffers(self.outlet, call, reads, writes)
        self._check(call, reads, writes, thread, frames)
        if group.shared:
            self._publish(call, event)
            if form.is_time_limited:
                self.outlet.publish(comm.TimeLimited(call.id))
        return call, reads, writes

    def record_creation(self, key: str, members: list[int], backend: str, thread: ThreadState) -> Call:
        # Not from this frame: it would hold itself, and with it the callers' frames and the new group.
        site, frames = self._sites.find(sys._getframe(1))
        origin = self.origins.origin("new_group", site, frames, thread)
        call = Call(self.outlet.next_id(), "new_group", None, backend, site, origin)
        listed = self.groups.listed(members)
        self._publish(call, comm.CommEvent(0, 0, key, backend, call.op, members=listed))
        return call

    def _publish(self, call: Call, fixed: comm.CommEvent) -> None:
        event = replace(
            fixed,
            id=call.id,
            time=time.monotonic() - self.outlet.started,
            origin=call.origin,
            ignored=tuple(ignored_codes()),
            pickled=call.site.moves_objects,
            blocks_host=call.blocking,
        )
        if (queuing := call.queuing) is not None:
            event = replace(
                event,
                after=queuing.after,
                communicator="group" if queuing.communicator.peer == comm.NO_RANK else "pair",
                connects=queuing.is_connecting,
                batch=queuing.batch,
                blocks_host=call.blocking and call.op == "barrier",
            )
        self.outlet.publish(event)

    def _check(
        self,
        call: Call,
        reads: Sequence[torch.Tensor],
        writes: Sequence[torch.Tensor],
        thread: ThreadState,
        frames: Sequence[FrameType],
    ) -> None:
        site = call.site
        if self.pending.calls:
            self.pending.settle_futures()
            self.pending.check_dropped()
            self.pending.check_call(call, reads, writes)
        if len(self.threads.states) > 1 and not thread.native:
            self._check_other_threads(call, thread)
        if "lost-result" not in site.done:
            self._results.check(call, frames, writes)
        if "lost-gradient" not in site.done:
            self.gradients.check(call, reads)
        if "averaging" not in site.done:
            site.done.add("averaging")
            self.replicas.check_for_averaging(call, writes)
        if site.subject.gradient_of and call.op == "all_reduce":
            self.replicas.gradient_reduced(call, self.origins.parameter(site, frames))

    def _check_other_threads(self, call: Call, thread: ThreadState) -> None:
        """Nothing can have told this thread that another is already inside its blocking call."""
        others = [other for other in list(self.threads.states.values()) if other is not thread]
        rivals = (rival for other in others if not other.native for rival in other.waiting if rival.blocking)
        rival = next((rival for rival in rivals if rival.shares_order_with(call)), None)
        if rival is None or call.group is None or len(call.group.members) == 1:
            return
        places = [(c.line, f"{c.name} in thread {c.origin.thread or 'main'}") for c in (rival, call)]
        message = f"two threads make collectives on {call.group.label} at the same time"
        hint = "threads run in another order on each rank. Give each its own group from dist.new_group()."
        self.outlet.stop_at(self.outlet.finding("thread-race", message, hint, sorted(places, key=str)))
