"""Reads and explains the allocator's snapshot files. No torch."""
