"""Follows each call from the dispatcher to its handle and its wait."""

import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.comm.hooks import Run, after_backward, in_backward
from rankwise._torch.comm.operators import Operator
from rankwise._torch.comm.registry import source_of
from rankwise._torch.tensors.access import storage_of
from rankwise.records import comm
from rankwise.sanitize.capture.calls import Call, Queuing
from rankwise.sanitize.capture.forms import LONGEST_OWN_TIMEOUT_SECONDS
from rankwise.sanitize.capture.recorder import Recorder
from rankwise.sanitize.capture.threads import Instruction, Started, ThreadState

__tracebackhide__ = True

_MOST_UNCLAIMED = 256
_WAITING_IN_CPP = ("parallel/distributed.py", "distributed/utils.py")
"""Files whose C++ helpers, such as DDP's buffer broadcast, wait for their collectives before they return."""


class _Handle(weakref.ref[Any]):
    """A `Work`, or one of its futures."""

    __slots__ = ("calls", "key")
    calls: Sequence[Call]
    key: int


class CallListener:
    """Implements `hooks.Listener`. A fault of ours is reported, and the program's call still runs."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._outlet = recorder.outlet
        self._pending = recorder.pending
        self._streams = recorder.streams
        self._thread = recorder.threads.current
        self._handles: dict[int, _Handle] = {}
        self._unclaimed: dict[int, Call] = {}
        self._in_this_backward: list[Call] = []

    def operator(self, operator: Operator, args: tuple[Any, ...], run: Run) -> Any:
        thread, started = self._thread(), None
        options, thread.options = thread.options, None
        try:
            # Frames that are never looked at cost nothing, so ours are stepped over.
            caller = sys._getframe(3 if thread.in_method else 1).f_back
            if options is not None and sys._getframe(2).f_code is not _IN_METHOD:
                options = None  # Python in between, such as a dispatch mode, may have changed the call.
            started = self._recorder.record(operator, args, options, thread, caller)
            if started is not None and not thread.in_method:
                self._follow_without_handle(started, thread, caller)
        except Exception as error:
            self._outlet.crashed(error)
        if started is None:
            return run()
        if thread.in_method:
            thread.started = started
        call = started[0]
        if call.queuing is not None:
            return self._queue(call, call.queuing, thread, run)
        return self._blocked_on((call,), thread, run, starting=operator.name != "monitored_barrier")

    def method(self, options: object, run: Run) -> Any:
        thread = self._thread()
        outer, thread.in_method, thread.options = thread.in_method, True, options
        try:
            work = run()
        finally:
            started, thread.started = thread.started, None
            thread.in_method, thread.options = outer, None
        if started is not None and thread.batch is not None:
            thread.batch.append(started)
        elif started is not None and started[0].blocking:
            # torch waits for it at once, so its handle need not be followed.
            thread.about_to_wait = id(work), (started[0],)
        elif started is not None:
            self._hand_out(work, (started,))
        return work

    def begin_batch(self) -> None:
        self._thread().batch = []

    def end_batch(self, run: Run) -> Any:
        thread = self._thread()
        batch, thread.batch = thread.batch or [], None
        calls = [call for call, _, _ in batch]
        thread.queuing = queued = [call for call in calls if call.queuing]
        try:
            work = self._blocked_on(calls, thread, run, starting=True)
        finally:
            thread.queuing = ()
        if queued:
            self._queued(queued)
        self._hand_out(work, batch)
        return work

    def wait(self, work: Any, seconds: float, run: Run) -> Any:
        thread = self._thread()
        (key, calls), thread.about_to_wait = thread.about_to_wait, (0, ())
        if handle := self._handles.get(id(work)):
            calls = handle.calls
        elif key != id(work):
            return run()
        if self._pending.calls or self._pending.watch.is_on or seconds <= LONGEST_OWN_TIMEOUT_SECONDS:
            self._before_wait(calls, seconds)
        result = self._blocked_on(calls, thread, run)
        if calls and calls[0].queuing is not None:
            self._streams.waited(calls)
        if calls and calls[0].op in ("send", "recv", "barrier"):
            self._after_wait(work, calls[0])
        return result

    def chained(self, future: object, later: object) -> None:
        if handle := self._handles.get(id(future)):
            self._remember(later, handle.calls)

    def wait_tensor(self, tensor: torch.Tensor, run: Run) -> Any:
        key = id(storage_of(tensor))
        call = self._unclaimed.pop(key, None)
        if self._pending.calls:
            with self._outlet.guard():
                self._pending.reached(self._pending.writers_of(key))
        if call is None:
            return run()
        self._streams.waited((call,))
        return self._blocked_on((call,), self._thread(), run)

    def released(self, work: dist.Work, future: "torch.Future[Any] | None") -> None:
        if handle := self._handles.get(id(work)):
            with self._outlet.guard():
                if future is None or future.done():
                    self._pending.reached(handle.calls)
                else:
                    self._pending.follow(handle.calls, future)
                    self._remember(future, handle.calls)

    def create_group(
        self, name: str, rank: int | None, size: int, members: list[int], backend: str, run: Run
    ) -> Any:
        thread, calls = self._thread(), []
        with self._outlet.guard():
            if key := self._recorder.groups.creating(name, rank, size, members, backend):
                calls.append(self._recorder.record_creation(key, members, backend, thread))
        return self._blocked_on(calls, thread, run)

    def shut_down(self, group: dist.ProcessGroup, run: Run) -> Any:
        calls = []
        with self._outlet.guard():
            if self._streams.latest_calls() and (known := self._recorder.groups.find(group)):
                calls = self._streams.latest_calls(known)
        return self._blocked_on(calls, self._thread(), run)

    def close_groups(self, name: str | None) -> None:
        with self._outlet.guard():
            closed = self._recorder.groups.closing(name)
            # A rank that cleans up after an error has not chosen to leave.
            if closed and sys.exc_info()[1] is None:
                self._outlet.publish(comm.GroupClosed(closed))

    def backward(self, run: Run) -> Any:
        thread = self._thread()
        outer, thread.in_backward = thread.in_backward, True
        try:
            result = run()
        finally:
            thread.in_backward = outer
            if not outer and self._in_this_backward:
                self._end_reductions()
            # A thread that runs no Python cannot be seen to leave a wait.
            for other in list(self._recorder.threads.states.values()):
                if other.native:
                    other.waiting_in = None
        if self._pending.calls or self._pending.watch.is_on or self._recorder.gradients.suspects:
            with self._outlet.guard():
                self._pending.settle_futures()
                self._pending.update_watch()
                self._recorder.gradients.backward_ran()
        return result

    def _queue(self, call: Call, queuing: Queuing, thread: ThreadState, run: Run) -> Any:
        """The host blocks here only to make a communicator or a link, or for the whole of a barrier."""
        is_barrier = call.op == "barrier" and queuing.on_stream
        blocks = (
            is_barrier or queuing.is_connecting or (queuing.new_link is not None and thread.batch is None)
        )
        if is_barrier:
            queuing.is_connecting = False
        before, thread.queuing = thread.waiting, (call,)
        thread.waiting = (call,) if blocks else ()
        try:
            result = run()
        except Exception:
            self._outlet.publish(comm.CallFailed(call.id, rejected=True))
            raise
        finally:
            thread.waiting, thread.queuing, queuing.is_connecting = before, (), False
        if queuing.new_link is not None:
            self._streams.connected(queuing.new_link)
        if thread.batch is None:
            self._queued((call,))
        return result

    def _queued(self, calls: Sequence[Call]) -> None:
        self._streams.queued(calls)
        if self._pending.calls and calls[-1].queuing and calls[-1].queuing.on_stream:
            with self._outlet.guard():
                self._pending.reached(calls)

    def _blocked_on(
        self, calls: Sequence[Call], thread: ThreadState, run: Run, *, starting: bool = False
    ) -> Any:
        before, thread.waiting = thread.waiting, calls
        try:
            return run()
        except Exception:
            for call in calls:
                self._outlet.publish(comm.CallFailed(call.id, rejected=starting))
            raise
        finally:
            thread.waiting = before

    def _hand_out(self, work: dist.Work | None, started: Sequence[Started]) -> None:
        try:
            # The waits of a subclass that has its own `wait` cannot be seen.
            if work is None or type(work).wait is not dist.Work.wait:
                return
            self._remember(work, [call for call, _, _ in started])
            for call, reads, writes in started:
                if call.site.direct and not call.blocking:
                    if len(started) > 1:  # The calls of a batch run side by side.
                        self._pending.check_call(call, reads, writes)
                    self._pending.add(call, reads, writes)
        except Exception as error:
            self._outlet.crashed(error)

    def _remember(self, work: object, calls: Sequence[Call]) -> None:
        handle = self._handles[id(work)] = _Handle(work, self._dropped)
        handle.key, handle.calls = id(work), calls

    def _dropped(self, handle: Any) -> None:
        self._handles.pop(handle.key, None)
        self._pending.note_drop(handle.calls)

    def _before_wait(self, calls: Sequence[Call], seconds: float) -> None:
        with self._outlet.guard():
            self._pending.reached(calls)
            self._pending.check_dropped()
            if seconds <= LONGEST_OWN_TIMEOUT_SECONDS:
                for call in calls:
                    self._outlet.publish(comm.TimeLimited(call.id))

    def _after_wait(self, work: dist.Work, call: Call) -> None:
        if call.waited:
            return
        call.waited = True
        try:
            if call.op == "barrier" and self._pending.calls:
                self._pending.barrier_passed(call)
            elif call.op == "recv" and call.peer == comm.NO_RANK and call.group and call.group.shared:
                self._outlet.publish(comm.SourceKnown(call.id, call.group.members[source_of(work)]))
        except Exception as error:
            self._outlet.crashed(error)

    def _follow_without_handle(self, started: Started, thread: ThreadState, caller: FrameType | None) -> None:
        """C++ made the call and keeps its handle: a functional collective, or DDP."""
        call, reads, writes = started
        if call.queuing is None:
            self._note_wait_in_cpp(call, thread, caller)
        for tensor in writes or reads:
            self._unclaimed[id(storage_of(tensor))] = call
        while len(self._unclaimed) > _MOST_UNCLAIMED:
            self._unclaimed.pop(next(iter(self._unclaimed)), None)

    def _note_wait_in_cpp(self, call: Call, thread: ThreadState, caller: FrameType | None) -> None:
        if caller is not None and caller.f_code.co_filename.endswith(_WAITING_IN_CPP):
            thread.waiting_in = Instruction.of(caller), (call,)
        elif (caller is None or caller.f_code.co_name == "_engine_run_backward") and in_backward():
            if not self._in_this_backward:
                after_backward(self._await_reductions)
            self._in_this_backward.append(call)

    def _await_reductions(self) -> None:
        """All gradients are computed, and backward will not return before DDP's all-reduces end."""
        self._thread().waiting = self._in_this_backward
        after_backward(self._end_reductions)

    def _end_reductions(self) -> None:
        reductions, self._in_this_backward = self._in_this_backward, []
        for thread in list(self._recorder.threads.states.values()):
            if thread.waiting is reductions:
                thread.waiting = ()


_IN_METHOD = CallListener.method.__code__
