"""What a time-out says about the ranks that were late."""

import time

import torch.distributed as dist

from tests.support import run_on_ranks


def poll_while_the_peer_waits(world):
    def pause():
        time.sleep(100)

    while world.rank == 1 and not (world.tmp_path / "ready").exists():
        pause()
    dist.barrier()


def test_a_rank_that_polls_while_another_waits_for_it():
    (finding,) = run_on_ranks(poll_while_the_peer_waits, timeout=3).findings
    assert "; rank 0 waited in barrier for rank 1, still in the loop at " in finding.message
    assert [(at.rank, at.source.split()[0], at.note) for at in finding.locations] == [
        (1, "time.sleep(100)", ""),
        (1, "while", "loops here"),
        (0, "dist.barrier()", "waits here"),
    ]
    assert "time-out" not in finding.hint
