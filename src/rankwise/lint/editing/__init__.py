"""Turns what the rules want into edits of a file's text."""
