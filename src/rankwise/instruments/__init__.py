"""Runs the checkers: their instruments in any process that has torch, their watchers in any other.

Nothing here knows who started the process or who is listening. A `Host` writes to a `Sink`, and `Watchers`
are fed whatever a sink was given, at once or from a file.
"""
