"""Runs in a launched process: how it starts, runs a program, shows its stack and ends."""
