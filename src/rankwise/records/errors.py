"""The errors that Rankwise raises on purpose."""

from rankwise.records.finding import Finding


class UsageError(ValueError):
    """Wrong usage or unreadable input. Commands show its one line and exit with status 2."""


class FindingError(RuntimeError):
    """Stops the user's code at a fault. The finding is reported in place of a traceback."""

    def __init__(self, finding: Finding, *others: Finding) -> None:
        super().__init__(finding, *others)
        self.finding = finding

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))
