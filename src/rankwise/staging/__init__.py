"""Checkpoint staging."""
