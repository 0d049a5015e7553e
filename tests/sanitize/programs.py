"""Turns small distributed programs into tests that run them on real ranks."""

import pytest

from tests.support import run_on_ranks

CPU = ("cpu",)
BOTH = ("cpu", "virtual")
LIMIT_SECONDS = 120


def faulty(code, *, ranks=2, devices=CPU, says="", severity="error"):
    """The program gives one finding at its `# fault` lines, and none when it is told to be `fixed`."""

    def make_test(program):
        @pytest.mark.parametrize("device", devices)
        def test(device):
            ran = run_on_ranks(program, False, ranks=ranks, device=device, timeout=LIMIT_SECONDS)
            assert ran.codes == [code], ran
            (finding,) = ran.findings
            assert finding.severity == severity
            assert says in str(finding), ran
            assert any(source.endswith("# fault") for source in ran.sources), ran
            fixed = run_on_ranks(program, True, ranks=ranks, device=device, timeout=LIMIT_SECONDS)
            assert fixed.codes == [], fixed

        return test

    return make_test


def correct(*, ranks=2, devices=CPU):
    def make_test(program):
        @pytest.mark.parametrize("device", devices)
        def test(device):
            ran = run_on_ranks(program, ranks=ranks, device=device, timeout=LIMIT_SECONDS)
            assert ran.codes == [], ran

        return test

    return make_test
