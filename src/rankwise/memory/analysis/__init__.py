"""Explains a trace of allocations, whether it was tracked live or read from a snapshot. No torch."""
