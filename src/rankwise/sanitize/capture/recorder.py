"""Turns each call of the dispatcher into an event, after the checks that can stop it."""

import functools
import sys
import time
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from rankwise._torch.comm.operators import Operator
from rankwise.records import comm
from rankwise.records.ignoring import ignored_codes
from rankwise.sanitize.capture.calls import Call, Infos, Queuing, accesses, describe
from rankwise.sanitize.capture.checks.buffers import check_buffers
from rankwise.sanitize.capture.checks.digests import Digests
from rankwise.sanitize.capture.checks.lost_gradient import LostGradients
from rankwise.sanitize.capture.checks.lost_result import LostResults
from rankwise.sanitize.capture.checks.pending import PendingWork
from rankwise.sanitize.capture.checks.replicas import ReplicaDigests
from rankwise.sanitize.capture.groups import Groups
from rankwise.sanitize.capture.origins import Origins
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.capture.parameter_names import ParameterNames
from rankwise.sanitize.capture.streams import StreamOrder
from rankwise.sanitize.capture.threads import Started, Threads, ThreadState
from rankwise.sanitize.collectives import BLOCKING_TRANSFER_FUNCTIONS, PICKLING_FUNCTIONS, collective_named
from rankwise.sanitize.guesses.call_sites import CallSite, CallSites

__tracebackhide__ = True

LONGEST_OWN_TIMEOUT_SECONDS = 15
"""A time-out up to this long on one call is the program's way to deal with a missing peer."""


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

    def record(
        self, operator: Operator, args: Sequence[Any], thread: ThreadState, caller: FrameType | None
    ) -> Started | None:
        """None for a call that is not watched, or that torch is about to refuse."""
        handle = operator.group(args)
        inputs, outputs = operator.tensors(args)
        group = self.groups.find(handle)
        if group is None or not (inputs or outputs):
            return None
        first = (outputs or inputs)[0]
        profile = self.groups.profile(group, handle, first.device)
        place = comm.NO_RANK if operator.peer_at is None else args[operator.peer_at]
        if profile is None or (operator.peer_at is not None and not 0 <= place < len(group.members)):
            return None
        op = operator.name
        if not inputs and collective_named(op).gathers:
            return None
        peer = place if operator.peer_at is None else group.members[place]
        site, frames = self._sites.find(caller)
        origin = self.origins.origin(op, site, frames, thread)
        blocking = (
            operator.is_blocking(args)
            or site.entry in BLOCKING_TRANSFER_FUNCTIONS
            or op == "monitored_barrier"
        )
        call = Call(self.outlet.next_id(), op, group, profile.backend, site, origin, blocking, peer)
        if profile.queues_on_streams and not (first.is_cpu or first.is_meta):
            on_stream = operator.is_blocking(args)
            call.queuing = self.streams.plan(call, first.device, profile, thread, on_stream=on_stream)
        reads, writes = accesses(call.collective, inputs, outputs, place == group.place)
        self._check(call, reads, writes, thread, frames)
        if group.shared:
            splits = () if operator.splits_at is None else args[operator.splits_at : operator.splits_at + 2]
            sent, received = describe(call.collective, inputs, outputs, len(group.members), splits)
            tag = args[operator.tag_at] if operator.tag_at is not None and profile.has_tags else 0
            self._publish(call, group.key, sent, received, tag, operator.reduction(args))
            if operator.timeout_seconds(args) <= LONGEST_OWN_TIMEOUT_SECONDS:
                self.outlet.publish(comm.TimeLimited(call.id))
        return call, reads, writes

    def record_creation(self, key: str, members: list[int], backend: str, thread: ThreadState) -> Call:
        # Not from this frame: it would hold itself, and with it the callers' frames and the new group.
        site, frames = self._sites.find(sys._getframe(1))
        origin = self.origins.origin("new_group", site, frames, thread)
        call = Call(self.outlet.next_id(), "new_group", None, backend, site, origin)
        self._publish(call, key, members=self.groups.listed(members))
        return call

    def _publish(
        self,
        call: Call,
        group: str,
        inputs: Infos = (),
        outputs: Infos = (),
        tag: int = 0,
        reduce_op: str = "",
        members: tuple[int, ...] = (),
    ) -> None:
        queuing = call.queuing
        event = comm.CommEvent(
            id=call.id,
            time=time.monotonic() - self.outlet.started,
            group=group,
            backend=call.backend,
            op=call.op,
            inputs=inputs,
            outputs=outputs,
            peer=call.peer,
            tag=tag,
            reduce_op=reduce_op,
            origin=call.origin,
            ignored=tuple(ignored_codes()),
            after=queuing.after if queuing else (),
            members=members,
            pickled=_moves_objects(call.site),
            communicator=_communicator_kind(queuing),
            connects=queuing is not None and queuing.is_connecting,
            batch=queuing.batch if queuing else None,
            blocks_host=call.blocking and (queuing is None or call.op == "barrier"),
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
        check_buffers(self.outlet, call, reads, writes)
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


def _communicator_kind(queuing: Queuing | None) -> comm.CommunicatorKind:
    if queuing is None:
        return ""
    return "group" if queuing.communicator.peer == comm.NO_RANK else "pair"


@functools.lru_cache(maxsize=1024)
def _moves_objects(site: CallSite) -> bool:
    return any(code.co_name in PICKLING_FUNCTIONS for code in site.codes)
