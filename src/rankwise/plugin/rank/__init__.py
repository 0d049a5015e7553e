"""Runs in each rank: finds the test's item, runs it, and sends its reports to the parent."""
