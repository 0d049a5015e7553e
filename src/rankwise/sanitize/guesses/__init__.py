"""Runs in a rank: reads the program's stack, source and variables to tell what a call is about."""
