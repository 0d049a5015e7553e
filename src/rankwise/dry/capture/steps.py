"""Counts a program's steps, and says when it has made enough."""

import sys
import weakref
from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise._torch.dry.training import before_backward, on_new_optimizer
from rankwise._torch.patching import never_compiled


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
        self._has_optimizer = False

    @property
    def has_idle_optimizer(self) -> bool:
        """The program set out to train, and never made an update."""
        return self._has_optimizer and self._first is None

    @property
    def counts_backward(self) -> bool:
        # The stages of a pipeline come to their backward passes at different times.
        return not self._has_optimizer and "torch.distributed.pipelining" not in sys.modules

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        before_backward(self._before_backward)
        on_new_optimizer(self._note_optimizer)

    def _note_optimizer(self) -> None:
        if not self._has_optimizer:
            # The backward passes so far only warmed up.
            self._has_optimizer, self.count = True, 0

    @never_compiled
    def _before_update(self, optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        self._note_optimizer()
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
        if self.counts_backward:
            self._next()

    def _next(self) -> None:
        self._look()
        self._begin()
        if self.count == self._limit:
            self._stop()
        self.count += 1
