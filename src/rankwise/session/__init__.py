"""Puts a run together: device, ranks, instruments and record."""
