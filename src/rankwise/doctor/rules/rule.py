"""A rule: what a small program does on CUDA and NCCL, and where their sources say so."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from rankwise.devices.conformance import Place, Probe, Untested, WrongResult
from rankwise.records.capabilities import Support
from rankwise.virtual.availability import is_installed

_BUSY_SECONDS = 0.3
_MOST_QUEUED_KERNELS = 300
"""A launch blocks the host once the driver's queue is full, which would itself be a wait."""


@dataclass(frozen=True)
class Rule:
    probe: Probe
    statement: str
    source: str
    ranks: int
    outcome: Support
    error: str
    """If it raises, a pattern for torch's message, so that another failure does not count."""

    @property
    def name(self) -> str:
        return self.probe.__name__

    def __call__(self, place: Place) -> None:
        if self.ranks == 1:
            need_accelerator(place)
            # A GPU may synchronize to load a kernel at its first launch, which would hide a race.
            with contextlib.suppress(WrongResult):
                self.probe(place)
            torch.accelerator.synchronize()
        self.probe(place)


@dataclass
class Topic:
    title: str
    ranks: int = 1
    rules: list[Rule] = field(default_factory=list)

    def rule(
        self, statement: str, source: str, outcome: Support = "works", *, error: str = "", ranks: int = 0
    ) -> Callable[[Probe], Probe]:
        """Adds the function below as a rule. With an `error`, the outcome is that it raises."""

        def add(probe: Probe) -> Probe:
            expected = "unsupported" if error else outcome
            self.rules.append(Rule(probe, statement, source, ranks or self.ranks, expected, error))
            return probe

        return add


def need_accelerator(place: Place) -> None:
    if place.device.type == "cpu":
        raise Untested("it needs an accelerator")


def keep_busy(place: Place) -> None:
    """Queues work on the current stream, so that on a real device a missing wait gives a wrong value."""
    if is_installed():  # It goes by order, and not by time.
        return
    stream = torch.accelerator.current_stream()
    matrix = torch.zeros(4096, 4096, device=place.device)
    product = matrix @ matrix
    stream.synchronize()
    began = time.perf_counter()
    torch.mm(matrix, matrix, out=product)
    stream.synchronize()
    kernels = _BUSY_SECONDS / (time.perf_counter() - began)
    for _ in range(min(int(kernels) + 1, _MOST_QUEUED_KERNELS)):
        torch.mm(matrix, matrix, out=product)
