"""Reserved GiB that torchtitan published for Llama 3 8B on H100s. docs/measurements.md has the sources."""

from pathlib import Path

import pytest

from tests.dry.running import dry_run_file

LLAMA = Path(__file__).parents[2] / "benchmarks/dry_run/llama.py"
GIB = 2**30

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("size", "arguments", "allocator", "published"),
    [
        (8, "", "expandable", 49.59),
        (8, "--reshard always", "expandable", 49.41),
        (8, "--reshard never", "expandable", 62.18),
        (8, "--batch 2", "classic", 82.4),
        (8, "--batch 2 --compile", "classic", 77.0),
        (128, "--batch 2", "classic", 67.0),
        (128, "--batch 2 --compile", "classic", 62.0),
    ],
)
def test_the_reserved_peak_is_within_two_percent(size, arguments, allocator, published, record_property):
    ran = dry_run_file(LLAMA, *arguments.split(), size=size, ranks=(0,), allocator=allocator, memory=95 * GIB)
    assert not ran.findings, ran
    reserved = ran.answer.simulated[0].peak_reserved_bytes / GIB
    record_property("reserved", reserved)
    assert reserved == pytest.approx(published, rel=0.02)
