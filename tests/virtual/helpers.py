"""The device can be installed only once in a process, so these tests use it in ranks of their own."""

import functools
import inspect

from tests.support import run_on_ranks


def on_virtual(function, *arguments, ranks=2, **options):
    return run_on_ranks(function, *arguments, ranks=ranks, device="virtual", **options)


def passes_on(ranks, **options):
    """Makes a test that runs its body on that many virtual ranks, and fails on any finding."""

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            ran = on_virtual(_calling(body, parameters), ranks=ranks, **options)
            assert not ran.findings, ran
            assert ran.values == ["ended"] * ranks

        test.__signature__ = inspect.signature(body)
        return test

    return decorate


def _calling(body, parameters):
    def call(*world):
        body(**parameters)
        return "ended"

    return call
