"""A seeded part of operator_sweep.py."""

import random

import pytest
import torch

from tests.virtual.helpers import on_virtual

# Listed, with their causes, in docs/virtual-device.md.
EXCEPTIONS = ("linalg.lstsq", "nn.functional.linear_cross_entropy", "sparse.mm")
ALWAYS = (
    "nn.functional.conv2d",
    "nn.functional.scaled_dot_product_attention",
    "sgn",
    "to_sparse",
)


@pytest.mark.slow
def test_operators_equal_the_cpu_bit_for_bit():
    def compare():
        from tests.virtual.operator_sweep import operators, sweep

        known = [op for op in operators() if op.name not in EXCEPTIONS]
        if torch.__version__ >= "2.14":  # The CPU fuses three dimensions there, and so rounds otherwise.
            known = [op for op in known if op.name != "nn.functional.scaled_dot_product_attention"]
        return sweep(
            random.Random(0).sample(known, 120) + [op for op in known if op.name in ALWAYS], samples=3
        )

    ran = on_virtual(compare, ranks=1)
    assert not ran.findings, ran
    for title, verdicts in ran.values[0].items():
        assert len(verdicts) > 60, title
        assert {name: found for name, found in verdicts.items() if found != "equal"} == {}, title
