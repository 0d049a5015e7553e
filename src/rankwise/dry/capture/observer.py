"""Watches one rank of a dry run from its first line to its last step."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from rankwise._torch.dry.training import watch_allocator_settings
from rankwise._torch.memory import allocator_history
from rankwise._torch.training.calls import watch_module_calls
from rankwise.dry.allocator.settings import AllocatorSettings, parse_settings, settings_in
from rankwise.dry.analysis.account import Observed, account_for
from rankwise.dry.capture.checkpoints import Checkpoints
from rankwise.dry.capture.files import FileGuard
from rankwise.dry.capture.modules import ModuleLog
from rankwise.dry.capture.steps import Steps
from rankwise.dry.made_files import MadeFiles
from rankwise.dry.plan import DryRun
from rankwise.memory.live import census
from rankwise.memory.live.recording import Mark, Recorded, Recording
from rankwise.records.dry import RankAccount
from rankwise.records.finding import short_path
from rankwise.virtual import dry

_MOST_LOOKS = 8
_FILES_NAMED = 3


class DryObserver:
    def __init__(
        self,
        plan: DryRun,
        rank: int,
        kind: str,
        folder: Path,
        *,
        begin_step: Callable[[], None],
        stop: Callable[[], None],
    ) -> None:
        """It lasts as long as the process. `stop` must not return."""
        self._plan, self._rank, self._kind = plan, rank, kind
        self._running = contextlib.ExitStack()
        self._recording = Recording(torch.device(kind), None, self._running)
        self._guard = FileGuard(MadeFiles(folder))
        self._checkpoints = Checkpoints(self._guard)
        self._modules = ModuleLog(self._recording.mark)
        self._steps = Steps(plan.steps, begin=begin_step, look=self._look, stop=stop)
        self._looks: list[tuple[Mark, census.Labels, dict[int, str]]] = []
        self._settings: AllocatorSettings | None = None
        self._guard.install()
        self._checkpoints.install()
        self._steps.install()
        watch_module_calls(self._modules.enter, self._modules.leave)
        watch_allocator_settings(self._set_allocator)

    def account(self) -> RankAccount:
        recorded = max(self._recording.read(), key=lambda device: int(device.trace.active.max()))
        trace, at = recorded.trace, recorded.position_of
        census.apply_labels(
            trace, [(at(mark), kinds.get(recorded.device, {})) for mark, kinds, _ in self._looks]
        )
        observed = Observed(
            rank=self._rank,
            device=recorded.device,
            trace=trace,
            events=allocator_history.snapshot(self._kind)["device_traces"][
                torch.device(recorded.device).index
            ],
            stream_lines=recorded.stream_lines,
            settings=self._allocator_settings(recorded),
            steps=self._steps.count,
            has_idle_optimizer=self._steps.has_idle_optimizer,
            communicators=dry.communicator_count(),
            forward_starts=[at(mark) for mark in self._modules.forward_starts],
            module_changes=[(at(mark), name) for mark, name in self._modules.changes],
            owners=census.rows_named(trace, [(at(mark), owners) for mark, _, owners in self._looks]),
            reads=dry.made_up_reads(),
            notes=self._notes(),
        )
        return account_for(observed, self._plan)

    def _look(self) -> None:
        if len(self._looks) < _MOST_LOOKS:
            optimizers = list(self._steps.optimizers)
            kinds = census.label(self._modules.parameters(), optimizers)
            self._looks.append((self._recording.mark(), kinds, self._modules.owners(optimizers)))

    def _set_allocator(self, text: str) -> None:
        self._settings = parse_settings(text)

    def _allocator_settings(self, recorded: Recorded) -> AllocatorSettings:
        """The program may have set the variable itself."""
        settings = self._settings or settings_in(os.environ)
        if self._plan.allocator is not None:
            settings = replace(settings, is_expandable=self._plan.allocator == "expandable")
        ask = getattr(torch.get_device_module(self._kind), "get_per_process_memory_fraction", None)
        if ask is not None:
            settings = replace(settings, fraction=min(settings.fraction, ask(recorded.device)))
        return settings

    def _notes(self) -> list[str]:
        notes = [f"{call} was skipped" for call in self._checkpoints.left_out]
        if self._steps.counts_backward and self._steps.count:
            notes.append("no optimizer was seen, so each backward pass counted as a step")
        if kept := [short_path(path) for path in self._guard.kept]:
            more = f" and {len(kept) - _FILES_NAMED} more" if len(kept) > _FILES_NAMED else ""
            notes.append(
                f"the program would change {', '.join(kept[:_FILES_NAMED])}{more}; that was left undone"
            )
        return notes
