"""Fresh ranks share nothing, reused ranks are replaced in time, and unsafe forks are noticed."""

import pytest

from tests.runner.suite import run_suite

REUSE = """
pytestmark = pytest.mark.ranks(2, reuse=True)

@pytest.fixture(scope="module")
def uses():
    return []

@pytest.fixture(autouse=True)
def say(world, uses):
    uses.append(1)
    if world.rank == 0:
        print(os.getpid(), len(uses))

def test_first(): meet()
def test_second(): meet()
def test_failing(world): assert world.rank == 0
def test_after_failure(): meet()

@pytest.mark.ranks(sanitize=False)
def test_leaking(world):
    global leaked
    if world.rank == 0:
        leaked = dist.isend(torch.zeros(1), 1)

def test_after_leak(world):
    value = torch.ones(1) * (1 - world.rank)
    dist.send(value, 1) if world.rank == 0 else dist.recv(value, 0)
    assert value.item() == 1

def test_destroying(): dist.destroy_process_group()
def test_after_destroying(): meet()

@pytest.mark.parametrize("turn", range(2))
def test_dtensor_gets_this_tests_mesh(world, turn):
    from torch.distributed.tensor import Shard, distribute_tensor
    mesh = world.mesh()
    assert (distribute_tensor(torch.ones(4), mesh, [Shard(0)]) * 2).device_mesh is mesh
"""

RANDOM = """
import random, numpy, numpy.random
{seeding}

@pytest.mark.ranks(2)
def test_draws():
    draws = [None, None]
    dist.all_gather_object(draws, [torch.rand(4).tolist(), numpy.random.rand(), random.random()])
    assert [mine == theirs for mine, theirs in zip(*draws)] == [{equal}] * 3
"""

UNSAFE = """
import concurrent.futures
pool = concurrent.futures.ThreadPoolExecutor(1)
{on_import}

@pytest.mark.ranks(2, timeout=60)
def test_works(world):
    torch.set_num_threads(2)
    weight = torch.ones(600, 600, device=world.device, requires_grad=True)
    (weight @ weight).exp().sum().backward()
    assert pool.submit(int).result() == 0
"""


def test_reused_ranks_last_until_something_goes_wrong(tmp_path):
    run = run_suite(tmp_path, REUSE)
    assert [name for name, status in run.statuses.items() if status != "passed"] == ["test_failing"]
    said = {name.removeprefix("test_"): outcome.output.split()[2:4] for name, outcome in run.outcomes.items()}
    pid = {name: words[0] for name, words in said.items()}
    assert pid["first"] == pid["second"] == pid["failing"]
    assert said["failing"][1] == "3"
    assert pid["after_failure"] != pid["failing"]
    assert pid["after_leak"] != pid["leaking"]
    assert pid["after_destroying"] != pid["destroying"]


def test_each_test_on_reused_ranks_has_a_new_folder_and_run_id(tmp_path):
    source = """
        earlier, run_ids = [], set()

        @pytest.mark.ranks(2, reuse=True)
        @pytest.mark.parametrize("deed", ["nothing", "write", "remove", "write", "nothing"])
        def test_it(world, deed):
            assert not list(world.tmp_path.iterdir())
            assert not any(folder.exists() for folder in earlier)
            earlier.append(world.tmp_path)
            run_ids.add(os.environ["TORCHELASTIC_RUN_ID"])
            meet()
            if deed == "write":
                (world.tmp_path / str(world.rank)).touch()
            if deed == "remove" and world.rank == 0:
                world.tmp_path.rmdir()

        @pytest.mark.ranks(2, reuse=True)
        def test_the_ranks_were_kept():
            assert len(earlier) == len(run_ids) == 5
            meet()
    """
    run = run_suite(tmp_path, source)
    assert list(run.statuses.values()) == ["passed"] * 6


def test_a_reused_rank_that_stayed_in_its_folder_finds_none_of_its_files(tmp_path):
    source = """
        pytestmark = pytest.mark.ranks(1, reuse=True)

        def test_writing(world):
            os.chdir(world.tmp_path)
            for number in range(2000):
                open(str(number), "w").close()
            meet()

        def test_after():
            assert not os.listdir()
            meet()
    """
    assert list(run_suite(tmp_path, source).statuses.values()) == ["passed"] * 2


def test_a_deadlock_on_reused_ranks_is_blamed_on_its_own_test(tmp_path):
    source = """
        pytestmark = pytest.mark.ranks(2, reuse=True, timeout=30)

        @pytest.mark.parametrize("turn", range(30))
        def test_quick(turn): meet()
        def test_deadlock(world): dist.recv(torch.ones(1), 1 - world.rank)
        def test_after(): meet()
    """
    run = run_suite(tmp_path, source)
    assert [name for name, status in run.statuses.items() if status != "passed"] == ["test_deadlock"]
    assert run["test_deadlock"].findings[0].code == "deadlock"


def test_a_reused_rank_that_crashes_as_it_exits_fails_the_run(tmp_path):
    source = """
        @pytest.mark.ranks(1, reuse=True)
        def test_it():
            import atexit
            atexit.register(os.abort)
    """
    run = run_suite(tmp_path, source)
    assert run.status == 1
    assert "reused rank 0" in run.output


@pytest.mark.parametrize(
    ("seeding", "equal"),
    [("random.random()", False), ("random.seed(1); numpy.random.seed(1); torch.manual_seed(1)", True)],
)
def test_ranks_draw_the_numbers_that_new_processes_would(tmp_path, seeding, equal):
    run = run_suite(tmp_path, RANDOM.format(seeding=seeding, equal=equal))
    assert run.statuses == {"test_draws": "passed"}
    assert "imports the tests itself" not in run.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("on_import", "device"),
    [
        ("torch.set_num_threads(2); torch.ones(2000, 2000).exp()", "cpu"),
        ("pool.submit(int).result()", "cpu"),
        ("torch.ones(1, requires_grad=True).sum().backward()", "cpu,virtual"),
        ("torch.ones(1, device='virtual')", "virtual"),
    ],
    ids=["openmp", "thread", "backward", "device"],
)
def test_an_import_that_makes_forking_unsafe_is_noticed(tmp_path, on_import, device):
    run = run_suite(tmp_path, UNSAFE.format(on_import=on_import), device=device)
    assert set(run.statuses.values()) == {"passed"}
    assert "imports the tests itself" in run.output


def test_sixteen_ranks(tmp_path):
    source = """
        @pytest.mark.ranks(16)
        def test_sum():
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total.item() == 16
    """
    assert run_suite(tmp_path, source).statuses == {"test_sum": "passed"}
