"""torch's own test harness, all of which is private."""
