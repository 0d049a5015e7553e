"""Runs a whole suite on several devices, with one pytest process, a leg, for each.

A process has room for one accelerator, and tests look for it as soon as they are imported. So the pytest that
the user started collects nothing. It starts the legs in turn, and passes their reports off as its own.
"""
