"""Runs tests that were written for another harness on our ranks.

Those harnesses do their set-up once, in pytest's process, and then start processes for the test's body.
Only that last step is replaced, so such a test stays an ordinary item that asks for ranks while it runs.

`torch` and `deepspeed` each adapt one harness. Both hand a `task.Body` to the `launcher`.
"""
