"""The matcher on events written out by hand, for orders of arrival that ranks do not give on demand."""

import gc
import itertools

import pytest

from rankwise.records import comm
from rankwise.sanitize.matching import Matcher
from rankwise.sanitize.matching.calls import Posted


def call(number, op="all_reduce", size=2, group="0", **fields):
    tensors = {"outputs" if op == "recv" else "inputs": (comm.TensorInfo("float32", (size,)),)}
    return comm.CommEvent(number, 0.0, group, "gloo", op, **{**tensors, **fields})


def stalled(*numbers):
    return comm.Stalled(tuple(comm.Wait((number,)) for number in numbers))


def matcher_with(*ranks):
    matcher = Matcher(len(ranks))
    groups = [comm.GroupUsed(name, f"group {name}") for name in "01"]
    for rank, events in enumerate(ranks):
        matcher.receive(rank, [comm.encode(event) for event in (*groups, *events)])
    return matcher


def findings(matcher, start=0):
    return [*matcher.poll(start), *matcher.poll(start + 1)]


def test_calls_in_a_cycle_prove_nothing_until_the_ranks_are_seen_to_stall():
    matcher = matcher_with([call(0, "send", peer=1)], [call(0, "send", peer=0), stalled(0)])
    assert findings(matcher) == []
    matcher.receive(0, [comm.encode(stalled(0))])
    assert [finding.code for finding in findings(matcher, 2)] == ["deadlock"]
    assert findings(matcher, 4) == []


def test_first_receives_that_hold_both_hosts_are_a_deadlock():
    """As NCCL does it: the pair's communicator is made, and then each host stays in its irecv."""

    def held(peer):
        first = call(0, "recv", peer=peer, communicator="pair", connects=True)
        return [first, comm.Stalled((comm.Wait((0,), connecting=True),))]

    assert [finding.code for finding in findings(matcher_with(held(1), held(0)))] == ["deadlock"]


def test_a_rank_goes_on_if_any_of_its_threads_can():
    both = [call(0, "recv", peer=1), call(1, "recv", peer=2), stalled(0, 1)]
    assert findings(matcher_with(both, [call(0, "recv", peer=0), stalled(0)], [])) == []


def test_the_waiters_of_a_failed_rank_are_stranded_and_not_blamed():
    matcher = matcher_with(
        [], [call(0, "recv", peer=0), stalled(0)], [call(0, "recv", peer=1), stalled(0)], []
    )
    matcher.rank_ended(0, cleanly=False)
    assert findings(matcher) == []
    assert matcher.stranded() == {1, 2}
    assert matcher.leaked()


def test_a_mismatch_survives_the_death_of_its_rank():
    matcher = matcher_with([call(0)], [])
    matcher.rank_ended(0, cleanly=False)
    assert findings(matcher) == []
    matcher.receive(1, [comm.encode(call(0, size=3))])
    assert [finding.code for finding in matcher.poll(2)] == ["shape-mismatch"]


def test_a_receive_after_one_from_any_source_is_paired_only_when_that_one_is():
    receives = [call(0, "recv"), call(1, "recv", size=5, peer=1)]
    matcher = matcher_with(receives, [call(0, "send", peer=0), call(1, "send", size=5, peer=0)])
    assert findings(matcher) == []
    matcher.receive(0, [comm.encode(comm.SourceKnown(0, 1))])
    assert (findings(matcher, 2), matcher.leaked()) == ([], False)


def test_a_thousand_ranks_fold_into_a_short_finding():
    origin = comm.Origin((("train.py", 7),))
    matcher = matcher_with(*([call(0, size=2 + (rank == 600), origin=origin)] for rank in range(1024)))
    (finding,) = findings(matcher)
    assert str(finding).splitlines()[1:3] == [
        "  ranks 0-599, 601-1023  train.py:7  float32[2]",
        "  rank 600               train.py:7  float32[3]",
    ]


def test_matched_calls_are_forgotten():
    def alive():
        gc.collect()
        return sum(type(item) is Posted for item in gc.get_objects())

    before = alive()
    sends = [call(n, "send", peer=1, tag=n) if n % 2 else call(n) for n in range(2000)]
    receives = [call(n, "recv", peer=0, tag=n) if n % 2 else call(n) for n in range(2000)]
    matcher = matcher_with(sends, receives)
    assert alive() - before == len(matcher.attachments()[0].calls) <= 64


def test_on_nccl_a_cycle_of_queued_collectives_is_a_deadlock_though_no_host_waits():
    def queued(number, group, *after):
        return call(number, group=group, after=after, communicator="group")

    in_order = [queued(0, "0"), queued(1, "1", 0), queued(2, "0", 1)]
    assert findings(matcher_with(in_order, in_order)) == []
    swapped = [queued(0, "1"), queued(1, "0", 0), queued(2, "0", 1)]
    assert [finding.code for finding in findings(matcher_with(in_order, swapped))] == ["deadlock"]
    on_two_streams = [queued(0, "1"), queued(1, "0"), queued(2, "0", 1)]
    assert findings(matcher_with(in_order, on_two_streams)) == []


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_mistake_of_every_rank_is_shown_on_the_lowest_whichever_is_heard_first(order):
    matcher = matcher_with([], [], [])
    for rank in order:
        events = [call(0, "send", peer=(rank + 1) % 3), call(1, "recv", size=3, peer=(rank - 1) % 3)]
        matcher.receive(rank, [comm.encode(event) for event in events])
    assert [(finding.code, finding.ranks) for finding in findings(matcher)] == [("shape-mismatch", (0, 1))]
