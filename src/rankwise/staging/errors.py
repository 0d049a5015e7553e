"""The error that staging raises on purpose."""


class StagingError(RuntimeError):
    """A state could not be staged. The state and earlier copies are untouched, and the stager still works."""
