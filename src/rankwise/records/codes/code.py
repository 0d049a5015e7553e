"""The entry that `rankwise explain` and the docs show for a finding code."""

from typing import NamedTuple


class Code(NamedTuple):
    name: str
    summary: str
    """One sentence."""
    cause: str
    """A short paragraph of Markdown: how it comes about and why it matters."""
    remedy: str
