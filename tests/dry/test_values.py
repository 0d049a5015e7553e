"""Which tensors of a dry run have values, and what is made up for the others."""

import pytest

from tests.dry.running import dry_run

GIB = 2**30


def passes(source, **options):
    ran = dry_run(source, **options)
    assert not ran.findings, ran
    assert ran.answer.is_whole
    return ran


def test_small_tensors_and_whole_numbers_are_real():
    ran = passes("""
        assert torch.arange(4.0, device=device).sum().item() == 6
        tokens = torch.arange(1_000_000).to(device)
        assert (tokens % 10 == 3).sum().item() == 100_000
        assert tokens[tokens > 999_997].tolist() == [999_998, 999_999]
    """)
    assert not ran.answer.reads


def test_large_tensors_cost_the_machine_nothing():
    ran = passes(
        """
        import resource
        model = nn.Sequential(*(nn.Linear(16384, 16384) for _ in range(40)))
        pinned = torch.ones(2**32, pin_memory=True)
        model.to(device)
        model(torch.randn(4096, 16384).to(device)).sum().backward()
        pinned[: 2**28].copy_(model[0].weight.grad.flatten(), non_blocking=True)
        torch.accelerator.synchronize()
        offloaded = [parameter.grad.cpu().mul_(2) for parameter in model.parameters()]
        row = torch.ones(2**13, device=device)
        assert torch.outer(row, row.repeat(16)).shape == (2**13, 2**17)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20
        """,
        memory=200 * GIB,
    )
    assert 80 * GIB < ran.answer.simulated[0].peak_bytes < 90 * GIB


def test_reads_of_made_up_values_are_listed_by_line():
    ran = passes("""
        large = torch.randn(2**20, device=device)
        loss = large.sum() * 3
        assert loss.item() == 3
        assert torch.isfinite(large).all() and not large.isnan().any()
        loss.cpu()
        loss.zero_()
        assert loss.item() == 0
    """)
    assert [(read.line - 7, read.what, read.count) for read in ran.answer.reads] == [
        (3, "item", 1),
        (4, "item", 2),
        (5, "copy to the host", 1),
    ]
    assert "made-up values were read at" in ran.words


def test_a_router_sends_equally_many_tokens_to_each_expert():
    passes("""
        for tokens in (16, 40_000):
            scores = torch.randn(tokens, 2048, device=device) @ torch.randn(2048, 8, device=device)
            picks = [scores.topk(2)[1], scores.argsort(-1)[:, :2], scores.argmax(-1), scores.t().max(0)[1]]
            for picked in picks:
                even = [picked.numel() // 8] * 8
                assert picked.flatten().bincount(minlength=8).tolist() == even
                assert torch.histc(picked.float(), 8, 0, 7).tolist() == even
                assert len(torch.where(picked == 5)[0]) == even[5]
            assert (picks[0][:, 0] != picks[0][:, 1]).all()
    """)


def test_sizes_that_depend_on_missing_values_are_the_largest_possible():
    ran = passes("""
        large = torch.randn(1024, 1024, device=device)
        assert large.nonzero().shape == (2**20, 2)
        assert large[large > 0].shape == large.masked_select(large > 0).shape == (2**20,)
        assert large[large[:, 0] > 0].shape == (1024, 1024)
        assert large.unique().shape == (2**20,)
        assert large[torch.arange(1024, device=device) < 10].shape == (10, 1024)
        large[large > 0] = 0
    """)
    assert {read.line - 7 for read in ran.answer.reads} == {2, 3, 4, 5}


def test_a_custom_operator_gets_its_shapes_from_its_fake_kernel():
    passes("""
        @torch.library.custom_op("mine::doubled", mutates_args=(), device_types="cpu")
        def doubled(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(x.numpy().repeat(2))

        doubled.register_fake(lambda x: x.new_empty(2 * x.numel()))
        assert doubled(torch.ones(2, device=device)).tolist() == [1] * 4
        assert doubled(torch.ones(2**33, device=device)).shape == (2**34,)
    """, memory=200 * GIB)  # fmt: skip


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("large @ large[:512]", "1024"),
        ("large + large.cpu()", "same device"),
        ("large.copy_(large[:, :3])", "cannot expand"),
    ],
)
def test_mistakes_are_still_errors(mistake, words):
    ran = dry_run(f"large = torch.ones(1024, 1024, device=device)\n{mistake}")
    assert ran.verdict.failed
    assert words in str(ran.findings[0])
    assert ran.answer.fits is None


def test_peers_are_taken_to_bring_what_this_rank_does():
    ran = passes(
        """
        for place, group in ((device, None), ("cpu", dist.new_group(backend="gloo"))):
            total, gathered = torch.full((2,), 3.0, device=place), torch.empty(size * 2, device=place)
            dist.all_gather_into_tensor(gathered, total, group=group)
            dist.all_reduce(total, group=group)
            assert gathered.tolist() == [3] * 2 * size and total.tolist() == [3 * size] * 2
            dist.reduce_scatter_tensor(total, gathered, group=group)
            assert total.tolist() == [3 * size] * 2
            counts = torch.arange(size, device=place)
            theirs = torch.empty_like(counts)
            dist.all_to_all_single(theirs, counts, group=group)
            assert theirs.tolist() == [rank] * size
            names = [None] * size
            dist.all_gather_object(names, "x" * rank, group=group)
            assert names == ["x" * rank] * size
            dist.barrier(group=group)
        """,
        size=64,
    )
    assert ran.answer.reads


def test_objects_from_one_sender_really_arrive():
    ran = passes(
        """
        for group in (None, dist.new_group(backend="gloo")):
            told = [{"from": rank}]
            dist.broadcast_object_list(told, 5, group=group)
            assert told == [{"from": 5}]
            share = [None]
            dist.scatter_object_list(share, [f"for {each}" for each in range(size)], 0, group=group)
            assert share == [f"for {rank}"]
        torch.ones(1, device=device)
        """,
        size=16,
    )
    assert ran.ranks == [0, 5, 15]
