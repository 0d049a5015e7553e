"""Runs in the supervising process: gets ranks for a series of jobs, for a script or for a function."""
