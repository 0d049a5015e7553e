"""Counts a program's steps, and says when it has made enough."""

import sys
import weakref
from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise._torch.dry.training import before_backward
from rankwise._torch.patching import never_compiled
from rankwise._torch.tensors.storages import live_objects


class Steps:
    """A step ends where the first optimizer next steps, so all that follows an update belongs to it.

    Every rank comes to that point after the same calls. A program with no optimizer has its backward passes
    counted instead.
    """

    def __init__(
        self,
        limit: int | None,
        *,
        begin: Callable[[], None],
        look: Callable[[], None],
        stop: Callable[[], None],
    ) -> None:
        """`begin` is called as each step begins, and `look` before and after every optimizer's update."""
        self.count = 0
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._limit, self._begin, self._look, self._stop = limit, begin, look, stop
        self._first: weakref.ref[torch.optim.Optimizer] | None = None
        self._is_stepping = False
        self._counts_backward: bool | None = None

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        before_backward(self._before_backward)

    @never_compiled
    def _before_update(self, optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        self._counts_backward = False
        self.optimizers.add(optimizer)
        if self._first is None or self._first() is None:
            self._first = weakref.ref(optimizer)
        # A subclass that calls its base's `step` comes here twice.
        if self._first() is optimizer and not self._is_stepping:
            self._is_stepping = True
            self._next()

    @never_compiled
    def _after_update(self, optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        if self._first is not None and self._first() is optimizer:
            self._is_stepping = False
            self._look()

    def _before_backward(self) -> None:
        self._is_stepping = False
        if self._counts_backward is None:
            # The stages of a pipeline come to their backward passes at different times.
            self._counts_backward = (
                "torch.distributed.pipelining" not in sys.modules and not live_objects()[1]
            )
        if self._counts_backward:
            self._next()

    def _next(self) -> None:
        self._look()
        self._begin()
        if self.count == self._limit:
            self._stop()
        self.count += 1
