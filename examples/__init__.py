"""Distributed tests to learn from. Run them with `pytest examples`."""
