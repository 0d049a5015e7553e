"""What the checkers are asked to look at."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from rankwise.devices.device import Device
from rankwise.records.codes import communication
from rankwise.records.ignoring import under_settings


@dataclass(frozen=True)
class Scope:
    device: Device
    size: int
    """The number of ranks."""
    ignored: frozenset[str] = frozenset()
    must_see_leaks: bool = False
    """The ranks will be used again, so work that is left in flight matters even if every code is off."""
    packages: frozenset[str] = frozenset()
    """Installed packages that count as the user's own code."""
    tracks_memory: bool = False
    """Every allocation of the program is recorded, so that a leak shows."""
    present: frozenset[int] | None = None
    """For the watchers of a dry run: the ranks that ran, each alone."""

    def in_force(self) -> AbstractContextManager[None]:
        """Put this process under `ignored` and `packages`."""
        return under_settings(self.packages, self.ignored)


def codes_off(ignore: frozenset[str], *, sanitize: bool) -> frozenset[str]:
    """Switching the sanitizer off is ignoring all its codes."""
    return ignore if sanitize else ignore | {code.name for code in communication.CODES}
