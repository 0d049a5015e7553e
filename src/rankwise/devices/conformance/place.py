"""What a probe is given, and how it says what it saw."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist


class WrongResult(Exception):
    """The call raised nothing and did something else than it should."""


class Unsupported(Exception):
    """The device plainly lacks the feature, and nothing was tried."""


class Untested(Exception):
    """These ranks cannot show whether the feature works."""


class Place(NamedTuple):
    rank: int
    size: int
    device: torch.device
    store: dist.Store
    """For this probe alone, and independent of the backend."""

    @property
    def last(self) -> int:
        """The root of rooted collectives, since rank 0 would hide a root that is ignored."""
        return self.size - 1

    def values(self, rank: int | None = None, count: int = 4) -> torch.Tensor:
        """Numbers that differ by rank and by position, on the device; this rank's unless another is named."""
        first = 10 * (self.rank if rank is None else rank) + 1
        return torch.arange(first, first + count, dtype=torch.float32).to(self.device)

    def everyone(self, count: int = 4) -> torch.Tensor:
        """A row of values for each rank."""
        return torch.stack([self.values(rank, count) for rank in range(self.size)])

    def blank(self, *shape: int) -> torch.Tensor:
        return torch.full(shape, -1.0, device=self.device)

    def need_peer(self) -> None:
        if self.size < 2:
            raise Untested("it needs two ranks")

    def need_accelerator(self) -> None:
        if self.device.type == "cpu":
            raise Unsupported("the CPU is not an accelerator")


Probe = Callable[[Place], None]


def by_name(*probes: Probe) -> dict[str, Probe]:
    return {probe.__name__: probe for probe in probes}


def expect(actual: torch.Tensor | Iterable[torch.Tensor], expected: torch.Tensor) -> None:
    """Several tensors are compared end to end."""
    parts = [actual] if isinstance(actual, torch.Tensor) else actual
    got = [value for part in parts for value in part.cpu().flatten().tolist()]
    wanted = expected.cpu().flatten().tolist()
    require(got == wanted, f"got {_show(got)} for {_show(wanted)}")


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise WrongResult(otherwise)


def _show(numbers: list[complex]) -> str:
    return f"[{', '.join(f'{number:g}' for number in numbers[:8])}{', ...' * (len(numbers) > 8)}]"
