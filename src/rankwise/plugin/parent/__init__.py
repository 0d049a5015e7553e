"""Runs in pytest's own process: plans each test, sends it to the ranks, and reports one result."""
