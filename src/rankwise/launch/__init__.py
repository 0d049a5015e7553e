"""Starts, watches and ends rank processes. Knows nothing of tests, devices or instruments."""

WATCH_VARIABLE = "RANKWISE_WATCH"
"""Names the folder of the overseer that watches a process. Empty for one that is not to be watched."""
