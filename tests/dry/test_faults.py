"""The sanitizer and the race checker in a dry run, and the choice of the ranks that run."""

import pytest

from tests.dry.running import dry_run

TRAINING = """
weight = nn.Parameter(torch.ones(2**28, device=device))
optimizer = torch.optim.SGD([weight], 0.1)
while True:
    weight.sum().backward()
    dist.all_reduce(weight.grad)
    optimizer.step()
    optimizer.zero_grad()
    {}
"""

STAGES = """
from torch.distributed.device_mesh import init_device_mesh
mesh = init_device_mesh(device.type, (4, size // 4), mesh_dim_names=("pp", "dp"))
stage, apart = mesh["pp"].get_local_rank(), size // 4
ahead, behind = (rank + apart) % size, (rank - apart) % size
sent, received = torch.ones(2, 2**24, dtype=getattr(torch, sys.argv[1]), device=device)[:, : int(sys.argv[2])]
"""
PAYLOADS = pytest.mark.parametrize("payload", [("float32", 2**24), ("int64", 4)], ids=["hollow", "real"])


def test_an_endless_loop_is_stopped_and_is_no_fault():
    ran = dry_run(TRAINING.format("print('stepped')"), size=16_384, steps=3)
    assert not ran.findings, ran
    assert ran.ranks == [0, 16_383]
    assert ran.stdout.count("[rank 0] stepped") == 3
    assert "16,382 other ranks (not run)" in ran.verdict.checked.not_checked
    assert "--ranks all" in ran.words


def test_a_loop_without_an_optimizer_is_stopped_too():
    source = """
    weight = torch.ones(2**20, device=device, requires_grad=True)
    while True:
        weight.sum().backward()
        print("stepped")
    """
    ran = dry_run(source)
    assert ran.answer.fits
    assert ran.stdout.count("stepped") == 2


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("dist.all_reduce(torch.ones(2**20 + (rank > 0), device=device))", "shape-mismatch"),
        ("rank == 0 and dist.broadcast(weight.data, 0)", "op-mismatch"),
        ("dist.all_reduce(weight.data.view(2**14, -1)[:, :9])", "non-dense"),
        ("with torch.Stream(device): weight.data.mul_(2)", "stream-race"),
    ],
)
def test_a_planted_fault_is_found(line, code):
    ran = dry_run(TRAINING.format(line), size=512)
    assert ran.codes[0] == code, ran
    assert line in ran.sources


def test_a_rank_that_leaves_early_is_missed():
    ran = dry_run("x = torch.ones(2**20, device=device)\nrank == 0 or dist.all_reduce(x)", size=512)
    assert ran.codes == ["missing-rank"]
    assert ran.findings[0].ranks == (0, 511)


def stray_call(size, stray):
    source = TRAINING.format(f"rank == {stray} and dist.all_reduce(torch.ones(3, device=device))")
    assert not dry_run(source, size=size).findings
    ran = dry_run(source, size=size, ranks="all", timeout=900)
    assert ran.ranks == list(range(size))
    assert ran.codes == ["shape-mismatch"]
    assert f"on rank {stray}" in ran.findings[0].message


def test_only_all_ranks_show_a_stray_call():
    stray_call(6, 3)


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_a_stray_call_on_one_rank_of_256_is_found():
    stray_call(256, 173)


@PAYLOADS
def test_each_stage_of_a_pipeline_has_a_representative(payload):
    source = """
stage > 0 and dist.recv(received, behind)
stage < 3 and dist.send(sent, ahead)
dist.all_reduce(sent, group=mesh["dp"].get_group())
kept = torch.ones(2**28 * (4 - stage), device=device)
"""
    ran = dry_run(STAGES + source, *payload, size=64)
    assert not ran.findings, ran
    assert ran.ranks == [0, 15, 16, 31, 32, 47, 48, 63]
    assert [kind.ranks for kind in ran.answer.kinds] == [(0, 15), (16, 31), (32, 47), (48, 63)]


@PAYLOADS
@pytest.mark.parametrize(
    "calls",
    [
        "dist.recv(received, behind); dist.send(sent, ahead)",
        "dist.send(sent, ahead); dist.recv(received, behind)",
    ],
    ids=["receive-first", "send-first"],
)
def test_a_ring_of_stages_deadlocks(calls, payload):
    ran = dry_run(f"{STAGES}{calls}\nreceived.sum().item()", *payload, size=4)
    assert ran.codes == ["deadlock"], ran
    assert ran.findings[0].ranks == (0, 1, 2, 3)


def test_a_ring_of_which_only_a_part_runs_is_no_fault():
    source = """
calls = [dist.P2POp(dist.isend, sent, ahead), dist.P2POp(dist.irecv, received, behind)]
for work in dist.batch_isend_irecv(calls):
    work.wait()
"""
    ran = dry_run(STAGES + source, "float32", 2**24, size=4, ranks=(0, 1))
    assert not ran.findings, ran
    assert ran.ranks == [0, 1]


def test_blocking_calls_on_the_host_in_two_orders_deadlock():
    source = """
    groups = [dist.new_group(backend="gloo") for _ in range(2)]
    for group in groups[:: 1 if rank else -1]:
        dist.all_reduce(torch.ones(1), group=group, async_op=sys.argv[1] == "async")
    torch.ones(1, device=device)
    """
    assert dry_run(source, "blocking", size=32).codes == ["deadlock"]
    assert "deadlock" not in dry_run(source, "async", size=32).codes


def test_padding_to_an_exchanged_size_is_no_mismatch():
    source = """
    longest = torch.tensor([10 + rank], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    padded = torch.ones(longest.item(), device=device)
    dist.all_gather_into_tensor(padded.repeat(size), padded)
    """
    ran = dry_run(source, size=8)
    assert not ran.verdict.failed, ran


def test_a_rank_that_never_ends_times_out():
    ran = dry_run("import time; time.sleep(600)", timeout=1)
    assert ran.codes == ["timeout"]
    assert ran.answer.fits is None


def test_a_program_that_never_uses_the_device_does_not_fit_by_default():
    ran = dry_run("torch.ones(2**30)", size=8)
    assert ran.codes == ["nothing-checked"]
    assert ran.verdict.failed
    assert ran.answer.fits is None
