"""A dry run's peaks against those of the same job with all its data and peers."""

import re
from pathlib import Path

import pytest

from tests.dry.running import dry_run_file
from tests.support import run_script

JOB = Path(__file__).with_name("parallel_job.py")
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "way",
    ["fsdp", "pipeline", *(pytest.param(way, marks=SLOW) for way in ("ddp", "tensor", "offload", "experts"))],
)
def test_each_rank_peaks_as_in_a_real_run(way):
    real = run_script(JOB.read_text(), way, device="virtual")
    assert not real.verdict.failed, real
    peaks = [int(peak) for peak in re.findall(r"peak (\d+)", real.stdout)]
    dry = dry_run_file(JOB, way, size=2, ranks="all")
    assert not dry.verdict.failed, dry
    assert [figures.peak_bytes for figures in dry.answer.simulated] == pytest.approx(peaks, rel=0.02)
