"""The error for what the user must put right before anything can run."""


class UsageError(ValueError):
    """Wrong usage or unreadable input. Commands show its one line and exit with status 2."""
