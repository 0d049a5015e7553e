"""Tells one listener of every communication call, wait and group, whoever makes it and on whatever thread.

Calls are seen in the dispatcher at BackendSelect: below autograd, tensor subclasses and compiled code, and
above every backend. The hooks do nothing while there is no listener.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwise._torch.comm.operators import Operator, operators
from rankwise._torch.patching import never_compiled, replace, required, wrap_method

__tracebackhide__ = True

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

_STARTING_METHODS = (
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "scatter",
    "send",
)
"""The methods of a group that start work. Variants differ by version, but all begin with one of these."""

Run = Callable[[], Any]
"""Does what the program asked for, and returns its result."""


class Listener(Protocol):
    def operator(self, operator: Operator, args: tuple[Any, ...], run: Run) -> Any: ...

    def method(self, options: object, run: Run) -> Any:
        """Python calls a method of a group. It runs an operator and returns the handle of its work.

        `options` is its last positional argument, which is where torch's own functions put them.
        """

    def begin_batch(self) -> None:
        """The calls that follow share the handle that `end_batch` returns."""

    def end_batch(self, run: Run) -> Any: ...

    def wait(self, work: Any, seconds: float, run: Run) -> Any:
        """On a `Work` or a future."""

    def chained(self, future: object, later: object) -> None:
        """`later` cannot be done before `future` is."""

    def wait_tensor(self, tensor: torch.Tensor, run: Run) -> Any:
        """The wait of a functional collective."""

    def released(self, work: dist.Work, future: "torch.Future[Any] | None") -> None:
        """The program has seen the work finish, or has turned to its future."""

    def create_group(
        self, name: str, rank: int | None, size: int, members: list[int], backend: str, run: Run
    ) -> Any:
        """`members` is empty for the default group."""

    def shut_down(self, group: dist.ProcessGroup, run: Run) -> Any:
        """The group's backends finish what is queued."""

    def close_groups(self, name: str | None) -> None:
        """None stands for all."""

    def backward(self, run: Run) -> Any: ...


_listener: Listener | None = None
_libraries: list[torch.library.Library] = []


def listen(listener: Listener | None) -> None:
    global _listener
    _listener = listener


def install() -> None:
    if not _libraries:
        _hook_operators()
        _hook_wait_tensor()
    _hook_python()


def remove_idle_kernels() -> None:
    """A kernel in Python doubles the host's time for a call, even if it only passes the call on."""
    while _listener is None and _libraries:
        _libraries.pop()._destroy()


@functools.cache
def _hook_python() -> None:
    _hook_group_methods()
    _hook_work()
    _hook_group_lifetime()
    _hook_backward()
    # A data loader's worker is no rank.
    os.register_at_fork(after_in_child=lambda: listen(None))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` once all gradients are computed. DDP waits in such a callback, queued after ours."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@functools.cache
def _below(raw_keys: int) -> Any:
    """Making a set of keys takes longer than finding it."""
    return torch._C.DispatchKeySet.from_raw_repr(raw_keys) & _BELOW


def _hook_operators() -> None:
    def kernel_for(operator: Operator) -> Callable[..., Any]:
        redispatch = operator.overload._handle.redispatch_boxed

        def kernel(keys: Any, *args: Any) -> Any:
            run = functools.partial(redispatch, _below(keys.raw_repr()), *args)
            return run() if _listener is None else _listener.operator(operator, args, run)

        return never_compiled(kernel)

    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for operator in operators():
        library.impl(operator.overload, kernel_for(operator), "BackendSelect", with_keyset=True)


def _hook_wait_tensor() -> None:
    overload = required(torch.ops._c10d_functional, "wait_tensor").default

    def kernel(keys: Any, tensor: torch.Tensor) -> Any:
        run = functools.partial(overload._handle.redispatch_boxed, keys & _BELOW, tensor)
        return run() if _listener is None else _listener.wait_tensor(tensor, run)

    _libraries.append(library := torch.library.Library("_c10d_functional", "IMPL"))
    library.impl(overload, never_compiled(kernel), "BackendSelect", with_keyset=True)


def _hook_group_methods() -> None:
    def starts_work(original: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _listener is None:
                return original(self, *args, **kwargs)
            return _listener.method(
                args[-1] if args else None, functools.partial(original, self, *args, **kwargs)
            )

        return method

    def begins_batch(original: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if _listener is not None:
                _listener.begin_batch()

        return method

    def ends_batch(original: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, self, *args, **kwargs)
            return run() if _listener is None else _listener.end_batch(run)

        return method

    for name in starting_methods():
        wrap_method(dist.ProcessGroup, name, starts_work)
    wrap_method(dist.ProcessGroup, "_start_coalescing", begins_batch)
    wrap_method(dist.ProcessGroup, "_end_coalescing", ends_batch)


def starting_methods() -> list[str]:
    """Such as `allreduce`, `all_gather_single` and `_reduce_scatter_base`."""
    for name in _STARTING_METHODS:
        required(dist.ProcessGroup, name)
    return [name for name in vars(dist.ProcessGroup) if name.replace("_", "").startswith(_STARTING_METHODS)]


def _hook_work() -> None:
    def waits(original: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _listener is None:
                return original(self, *args, **kwargs)
            seconds = _seconds(*args, *kwargs.values()) if args or kwargs else math.inf
            return _listener.wait(self, seconds, functools.partial(original, self, *args, **kwargs))

        return method

    def releases(original: Any) -> Any:
        def method(self: Any) -> Any:
            result = original(self)
            if _listener is not None and result is not False:
                _listener.released(self, result if isinstance(result, torch.Future) else None)
            return result

        return method

    def chains(original: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            later = original(self, *args, **kwargs)
            if _listener is not None:
                _listener.chained(self, later)
            return later

        return method

    wrap_method(dist.Work, "wait", waits)
    wrap_method(torch.Future, "wait", waits)
    wrap_method(torch.Future, "then", chains)
    for name in ("is_completed", "get_future", "get_future_result", "block_current_stream", "synchronize"):
        wrap_method(dist.Work, name, releases)


def _seconds(timeout: object, *_: object) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if isinstance(seconds, int | float) and seconds > 0 else math.inf


def _hook_group_lifetime() -> None:
    create = required(c10d, "_new_process_group_helper")
    close_one = required(c10d, "_unregister_process_group")
    close_all = required(c10d, "_unregister_all_process_groups")
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_group(*args: Any, **kwargs: Any) -> Any:
        run = functools.partial(create, *args, **kwargs)
        if _listener is None:
            return run()
        given = signature.bind(*args, **kwargs).arguments
        place = given["group_rank"], given["group_size"], list(given["global_ranks_in_group"])
        return _listener.create_group(str(given["group_name"]), *place, str(given["backend"]), run)

    def close_group(name: Any) -> None:
        if _listener is not None:
            _listener.close_groups(name)
        close_one(name)

    def close_groups() -> None:
        if _listener is not None:
            _listener.close_groups(None)
        close_all()

    def shuts_down(original: Any) -> Any:
        def method(self: Any) -> Any:
            run = functools.partial(original, self)
            return run() if _listener is None else _listener.shut_down(self, run)

        return method

    wrap_method(dist.ProcessGroup, "shutdown", shuts_down)
    vars(c10d).update(
        _new_process_group_helper=create_group,
        _unregister_process_group=close_group,
        _unregister_all_process_groups=close_groups,
    )


def _hook_backward() -> None:
    def runs_engine(original: Any) -> Any:
        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, *args, **kwargs)
            return run() if _listener is None else _listener.backward(run)

        return backward

    replace(torch.autograd, "_engine_run_backward", runs_engine)
