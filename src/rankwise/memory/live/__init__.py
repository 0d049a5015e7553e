"""Runs beside the user's code: tracks its allocations, and explains its out-of-memory errors."""
