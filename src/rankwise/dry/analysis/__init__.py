"""Turns what the ranks of a dry run did into its answer. No torch."""
