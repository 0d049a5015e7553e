"""Runs in the supervising process: follows a job's ranks, and judges what they did."""
