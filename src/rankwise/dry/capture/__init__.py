"""Runs in each rank of a dry run: follows its steps and modules, and guards the user's files."""
