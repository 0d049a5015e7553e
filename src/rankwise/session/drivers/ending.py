"""How a command that ran a program has ended."""

from typing import NamedTuple

from rankwise.records.checked import Checked
from rankwise.records.run import Outcome

SIGNAL_STATUS = 128
"""A run that a signal ended exits with this, plus the signal's number."""


class Ending(NamedTuple):
    outcome: Outcome | None
    exit_status: int
    reported_on: str = ""
    """The machine that shows the report, if it is not this one."""
    checked: Checked | None = None
