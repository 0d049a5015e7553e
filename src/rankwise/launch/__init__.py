"""Starts, watches and ends rank processes. Knows nothing of tests, devices or instruments."""
