"""What a tracked block or one of its phases used."""

from dataclasses import dataclass

from rankwise.memory.analysis.holdings import bytes_by_kind, holding_rows, kinds_line
from rankwise.records.memory import Holding
from rankwise.support.units import format_size

_LINES_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Usage:
    """In bytes over what was there when tracking began."""

    device: str
    peak_bytes: int
    """The most that was allocated at once."""
    peak_active_bytes: int
    """The same, with what was freed but still held by a stream. Budgets bound this."""
    final_bytes: int
    final_active_bytes: int
    holdings: tuple[Holding, ...]
    """What was alive at the active peak, by line and kind, largest first."""

    @property
    def kinds(self) -> dict[str, int]:
        return bytes_by_kind(self.holdings)

    def __repr__(self) -> str:
        return f"<Usage on {self.device}: peak {self.peak_bytes:,}, active {self.peak_active_bytes:,}>"

    def __str__(self) -> str:
        headline = (
            f"{self.device}: peak {format_size(self.peak_bytes)} allocated, "
            f"{format_size(self.peak_active_bytes)} active"
        )
        rows = holding_rows(self.holdings, _LINES_SHOWN)
        return "\n  ".join([headline, kinds_line(self.kinds), *rows] if rows else [headline])
