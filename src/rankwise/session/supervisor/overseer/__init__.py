"""Follows the processes that someone else starts, sorts them into worlds, and judges each world.

It runs in the supervising process: `rankwise exec`, or the supervisor of the test that started them.
"""
