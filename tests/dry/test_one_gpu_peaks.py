"""Bytes that plain training scripts took on a real H100. docs/measurements.md has these and more."""

from pathlib import Path

import pytest

from tests.dry.running import dry_run_file
from tests.virtual.test_as_cuda import needs_cpu_or_cuda_wheel

SCRIPT = Path(__file__).parents[2] / "benchmarks/dry_run/one_gpu.py"

pytestmark = [pytest.mark.slow, needs_cpu_or_cuda_wheel]


@pytest.mark.parametrize(
    ("model", "allocated", "reserved"),
    [("gpt", 7_460_258_304, 8_808_038_400), ("gpt-float32", 9_612_976_128, 10_399_776_768)],
)
def test_the_peaks_are_within_two_percent(model, allocated, reserved):
    ran = dry_run_file(SCRIPT, model, size=1, device="virtual-cuda", steps=3)
    assert not ran.findings, ran
    assert not ran.answer.notes
    (figures,) = ran.answer.simulated
    assert (figures.peak_bytes, figures.peak_reserved_bytes) == pytest.approx((allocated, reserved), rel=0.02)


def test_the_answer_says_that_convolutions_need_more():
    ran = dry_run_file(SCRIPT, "convolutions", size=1, device="virtual-cuda", steps=3)
    assert "note: the scratch memory of convolutions is not counted" in ran.words
