"""Our verdict on generated programs, run on real ranks, against an independent model of NCCL's queues."""

import random

import pytest

from tests.sanitize.nccl_model import Program, Step, ends_on_nccl, generate, run
from tests.support import run_on_ranks

QUICK_SEEDS = range(12)
SLOW_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120)]


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *SLOW_SEEDS])
def test_the_verdict_is_the_models(seed):
    program = generate(random.Random(seed))
    ran = run_on_ranks(run, program, ranks=len(program.ranks), device="virtual", init=False, timeout=60)
    expected = [[]] if ends_on_nccl(program) else [["deadlock"], ["missing-rank"]]
    assert ran.codes in expected, (program, ran)


def test_the_programs_are_of_both_kinds():
    endings = [ends_on_nccl(generate(random.Random(seed))) for seed in QUICK_SEEDS]
    assert 4 <= sum(endings) <= 8


@pytest.mark.parametrize("is_batch", [False, True])
def test_the_model_knows_the_textbook_deadlock(is_batch):
    def steps(peer):
        transfers = ("recv", peer), ("send", peer)
        if is_batch:
            return (Step("transfers", is_async=True, transfers=transfers, is_batch=True),)
        return tuple(Step("transfers", is_async=True, transfers=(transfer,)) for transfer in transfers)

    assert ends_on_nccl(Program(((0, 1),), (steps(1), steps(0)), is_eager=False)) == is_batch
