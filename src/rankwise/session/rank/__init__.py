"""Runs in each rank: sets it up, runs the job's task, and tells the supervisor how it went."""
