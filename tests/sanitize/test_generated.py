"""Generated programs: a correct one never gives a finding, and one planted fault always gives one."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rankwise.sanitize.matching import Matcher
from tests.sanitize.generated import FAULTS, faulty_programs, programs, replay, run
from tests.support import run_on_ranks

ON_RANKS = settings(phases=[Phase.generate])


def explanations(code):
    """A send that nobody receives is a cycle or a missing rank, depending on what its peer does next."""
    return [["deadlock"], ["missing-rank"]] if code == "deadlock" else [[code]]


def match(program, random):
    """Delivers events in any order between ranks, with a long pause and a stall report after every call."""
    streams, finishes = replay(program)
    matcher, findings, now = Matcher(len(streams)), [], 0
    left = dict(enumerate(streams))
    while left:
        rank = random.choice(list(left))
        count = random.randint(1, 4)
        matcher.receive(rank, left[rank][:count])
        left[rank] = left[rank][count:]
        if not left[rank]:
            del left[rank]
            if finishes[rank]:
                matcher.rank_ended(rank, cleanly=True)
        findings += [*matcher.poll(now + 1), *matcher.poll(now + 2)]
        now += 2
    return matcher, [finding.code for finding in findings]


@settings(max_examples=150)
@given(programs(most_ranks=6, most_steps=20), st.randoms(use_true_random=True))
def test_replayed_correct_programs_give_no_finding(program, random):
    matcher, codes = match(program, random)
    assert codes == []
    assert not matcher.leaked()


@pytest.mark.parametrize("code", FAULTS)
@settings(max_examples=40)
@given(st.data(), st.randoms(use_true_random=True))
def test_a_replayed_fault_is_always_found(code, data, random):
    _, codes = match(data.draw(faulty_programs(code, most_ranks=6)), random)
    assert codes in explanations(code)


@settings(ON_RANKS, max_examples=12)
@given(programs(), st.sampled_from(["cpu", "virtual"]))
def test_correct_programs_give_no_finding_on_ranks(program, device):
    ran = run_on_ranks(run, program, ranks=len(program.ranks), device=device)
    assert ran.codes == [], ran


@pytest.mark.parametrize("code", FAULTS)
@settings(ON_RANKS, max_examples=3)
@given(st.data())
def test_a_planted_fault_is_found_on_ranks(code, data):
    program = data.draw(faulty_programs(code, most_ranks=3))
    ran = run_on_ranks(run, program, ranks=len(program.ranks), timeout=60)
    assert ran.codes in explanations(code), ran
