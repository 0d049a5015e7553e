"""The command's answer, its JSON and its page, and the marker's argument."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from rankwise.cli import rankwise
from rankwise.support.errors import UsageError
from tests.dry.running import PREAMBLE, dry_run
from tests.support import outside_environment, run_command

GIB = 2**30
TRAINING = """
from torch.distributed.fsdp import fully_shard
with torch.device("meta"):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8192, 8192, bias=False), nn.ReLU()) for _ in range(4)))
for module in (*model, model):
    fully_shard(module)
model.to_empty(device=device)
optimizer = torch.optim.Adam(model.parameters())
for step in range(1000):
    model(torch.ones(2**16, 8192, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_what_is_computed_from_a_collective_is_no_communication_buffer():
    source = """
    from torch.distributed._functional_collectives import all_reduce
    weight = nn.Parameter(torch.ones(2**20, device=device))
    summed = all_reduce(weight.detach(), "sum", dist.group.WORLD)
    loss = (summed * weight[:256, None]).square_().sum()
    """
    (kind,) = dry_run(source, size=2).answer.kinds
    assert kind.account.timeline.device.peak.kinds["communication buffers"] == 2**22


def test_the_answer_says_what_the_peak_is_made_of():
    ran = dry_run(TRAINING, size=4)
    assert not ran.findings, ran
    (kind,) = ran.answer.kinds
    account, figures = kind.account, kind.account.figures
    assert kind.ranks == (0, 3)
    assert figures.spare_bytes == 80 * GIB - figures.peak_reserved_bytes - sum(account.allowance.values())
    assert "1 communicator" in account.allowance
    assert list(account.phases) == ["set-up", "forward", "backward", "optimizer"]
    assert account.phases["set-up"] == GIB // 4 + 2 * GIB  # The shards, and the first batch.
    assert max(account.phases, key=account.phases.get) == "backward"
    kinds = account.timeline.device.peak.kinds
    assert kinds["optimizer state"] == GIB // 2
    # Three layers' outputs, the shards with their state, and the last layer's gradient.
    assert account.modules["Sequential.*"] == 6 * GIB + 3 * GIB // 4 + GIB // 16
    assert account.savings[0].advice.startswith("activations")
    assert {(entry.op, entry.calls, entry.bytes) for entry in kind.traffic} == {
        ("all_gather_into_tensor", 8, 2 * GIB),
        ("reduce_scatter_tensor", 4, GIB),
    }
    assert ran.words.startswith("fits: rank 0 needs")


SMALL = """
model = nn.Linear(8, 8, device=device)
def backward():
    model(torch.ones(8, device=device)).sum().backward()
def train(batches, accumulated=1):
    optimizer = torch.optim.Adam(model.parameters())
    for batch in range(1, batches + 1):
        backward()
        if batch % accumulated == 0:
            optimizer.step()
"""


@pytest.mark.parametrize("ending", ["train(0)", "train(3, accumulated=4); sys.exit(0)"])
def test_training_that_never_steps_has_no_answer(ending):
    ran = dry_run(SMALL + ending, size=2)
    assert {finding.code for finding in ran.findings} == {"nothing-checked"}
    assert ran.answer.fits is None
    assert ran.words.startswith("no answer")


@pytest.mark.parametrize(
    ("ending", "steps", "last_words"),
    [
        ("", 0, "but no training step was seen"),
        ("train(1)", 1, "but the program ended after 1 step of 2"),
        ("backward(); backward(); train(1)", 1, "but the program ended after 1 step of 2"),
        ("backward(); backward(); train(9)", 2, "to spare"),
    ],
)
def test_the_headline_says_if_the_program_ended_early(ending, steps, last_words):
    ran = dry_run(SMALL + ending)
    assert not ran.findings, ran
    assert ran.answer.simulated[0].steps == steps
    assert ran.words.splitlines()[0].endswith(last_words)


def test_the_program_can_choose_the_allocator():
    growing = "for count in range(1, 9): torch.empty(count * 2**28, device=device)"
    choosing = "os.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments:True'\n"
    reserved = [
        dry_run(source, **options).answer.simulated[0].peak_reserved_bytes // GIB
        for source, options in [
            (growing, {}),
            (choosing + growing, {}),
            (choosing + growing, {"allocator": "classic"}),
            (growing + "; torch.accelerator.empty_cache()", {}),
            (growing, {"memory": 10 * GIB}),
        ]
    ]
    assert reserved == [36, 8, 36, 8, 9]


def test_a_job_that_does_not_fit_fails_the_command(tmp_path):
    (tmp_path / "train.py").write_text(PREAMBLE + TRAINING)
    options = ["-n", 512, "--memory", "8GiB", "--ranks", "0,7", "--json", "-", "--html", "page.html"]
    ran = run_command("dry-run", *options, "train.py", cwd=tmp_path)
    assert ran.returncode == 1, ran.stderr
    told = json.loads(ran.stdout)
    assert told["fits"] is False
    assert [figures["rank"] for figures in told["simulated"]] == [0, 7]
    assert all(8 * GIB < each["peak_bytes"] <= each["peak_reserved_bytes"] for each in told["simulated"])
    (finding,) = told["findings"]
    assert (finding["code"], finding["ranks"]) == ("out-of-memory", [0, 7])
    assert finding["locations"][0]["source"].startswith("model(torch.ones")
    assert "does not fit: rank 0 needs" in ran.stderr
    assert "does not fit" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-n 16385", "limit of 16384"),
        ("-n 0", "from 1 up"),
        ("-n 8 --ranks 8", "no rank 8"),
        ("-n 8 --ranks 3-1", "numbers such as"),
        ("-n 8 --memory lots", "not a size"),
        ("-n 8 --memory 0", "more than 0"),
        ("-n 1 --device cpu", "needs a virtual device"),
    ],
)
def test_wrong_usage_names_the_cause(options, words):
    result = CliRunner().invoke(rankwise, ["dry-run", *options.split(), __file__])
    assert isinstance(result.exception, UsageError)
    assert words in str(result.exception)


TESTS = """
import pytest, torch, torch.distributed as dist
from torch._subclasses import FakeTensorMode

def work(world):
    weight = torch.ones(2**33, device=world.device, requires_grad=True)
    weight.exp().sum().backward()
    dist.all_reduce(weight.grad)
    assert dist.get_world_size() == world.size == 1024

@pytest.mark.ranks(1024, dry_run={"memory": "141GiB"})
@pytest.mark.memory_budget("100GiB")
def test_within(world):
    work(world)

@pytest.mark.ranks(1024, dry_run={"memory": "141GiB", "ranks": [5]})
@pytest.mark.memory_budget("90GiB")
def test_over(world):
    work(world)

@pytest.mark.ranks(1024, dry_run=True)
def test_too_large(world):
    work(world)

@pytest.mark.ranks(1024, dry_run={"ranks": [5]})
def test_raising(world):
    raise ValueError("on a late rank")

@pytest.mark.ranks(2, dry_run={"memroy": "1GiB"})
def test_mistyped(world):
    pass

@pytest.mark.memory_budget("1KiB")
def test_fake():
    with FakeTensorMode():
        torch.ones(2**33).exp()
"""


@pytest.mark.slow
def test_a_budget_guards_a_full_size_model(tmp_path):
    (tmp_path / "test_sizes.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-v"]
    ran = subprocess.run(command, cwd=tmp_path, env=outside_environment(), capture_output=True, text=True)
    assert "4 failed, 1 passed, 1 error" in ran.stdout, ran.stdout
    pytest.LineMatcher(ran.stdout.splitlines()).fnmatch_lines_random(
        [
            "*test_within PASSED*",
            "*error[[]over-budget]*is 90.0 GiB and the peak is 96.0 GiB*",
            "*backward of exp*",
            "*error[[]out-of-memory]*",
            "*rank 5 failed: ValueError: on a late rank*",
            "*memroy*memory*",
            "*fake tensors have no memory*rankwise dry-run*",
            "*test_within: fits: rank 0 needs*",
        ]
    )
