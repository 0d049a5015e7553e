"""Generated layouts on four ranks: a correct one never gives a finding, and one planted fault always does."""

import dataclasses
import itertools

import pytest

from tests.compare.generated import FAULTS, LAYOUTS, Program
from tests.compare.recording_on_ranks import compare_all, references_for


def check(programs, device):
    faults = itertools.islice(itertools.cycle(FAULTS), programs[0].seed, None)
    faulty = [dataclasses.replace(program, fault=next(faults)) for program in programs]
    references = references_for(programs, device=device)
    comparisons = compare_all(programs + faulty, references * 2, ranks=4, device=device)
    for program, comparison in zip(programs + faulty, comparisons, strict=True):
        if program.fault:
            assert [finding.code for finding in comparison.findings] == ["diverges"], program
            assert comparison.first.phase == FAULTS[program.fault], program
        else:
            assert comparison.findings == [], program
            assert set(comparison.not_compared.values()) <= {"too noisy to tell"}, program


def test_a_few_layouts():
    check([Program.draw(2, "fsdp2-tensor", "bfloat16"), Program.draw(2, "pipeline", "float32")], "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "dtype", "device"), [(0, "float32", "virtual"), (1, "bfloat16", "cpu")])
def test_every_layout(seed, dtype, device):
    check([Program.draw(seed, layout, dtype) for layout in LAYOUTS], device)
