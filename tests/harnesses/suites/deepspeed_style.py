import os
import time

import pytest
import torch
import torch.distributed as dist


class Harness:
    world_size = 2
    backend = "nccl"

    def __call__(self, request):
        pytest.skip("the harness's own launcher")


class DistributedTest(Harness):
    is_dist_test = True

    def run(self, **arguments):
        self._current_test(**arguments)


class DistributedFixture(Harness):
    is_dist_fixture = True
    if pytest.version_tuple < (8, 4):  # Until then this makes pytest take the class for a fixture.
        _pytestfixturefunction = pytest.fixture()


def note(name, text):
    with open(f"{name}.txt", "a") as file:
        print(text, file=file)


@pytest.fixture(params=[10, 20])
def value(request):
    note("fixture", request.param)
    return request.param


class checkpoint(DistributedFixture):
    world_size = 3

    def run(self, tmp_path, value):
        (tmp_path / str(dist.get_rank())).write_text(str(value))


@pytest.fixture
def chosen():
    return "the fixture's"


class large(DistributedFixture):
    def run(self, chosen=None):
        assert chosen == "the fixture's"
        torch.ones(2**21)


@pytest.mark.timeout(3)
def test_hangs_after_the_ranks(large):
    time.sleep(60)


class TestBasics(DistributedTest):
    def test_device(self):
        total = torch.ones(1, device=torch.accelerator.current_accelerator())
        dist.all_reduce(total)
        assert (total.device, total.item()) == (torch.device("virtual", int(os.environ["LOCAL_RANK"])), 2)

    def test_fixtures(self, checkpoint, tmp_path):
        assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]

    @pytest.mark.world_size([1, 3])
    def test_marker(self):
        note("sizes", f"{dist.get_rank()}/{dist.get_world_size()}")

    @pytest.mark.parametrize("world_size", [3])
    def test_parameter(self, world_size):
        assert dist.get_world_size() == 3

    @pytest.mark.world_size([1, 2])
    def test_fails(self):
        assert dist.get_rank() == 0
        dist.barrier()

    def test_deadlock(self):
        dist.recv(torch.ones(1), 1 - dist.get_rank())

    def test_skips(self):
        pytest.skip("not today")

    def test_expects_failure(self):
        pytest.xfail("known")

    @pytest.mark.world_size([])
    def test_no_sizes(self):
        pass

    @pytest.mark.world_size(2, 3)
    def test_sizes_not_in_a_list(self):
        pass

    def test_defaults(self, chosen=None, other=5):
        assert (chosen, other) == ("the fixture's", 5)

    @pytest.mark.memory_budget("1MiB")
    def test_budget_leaves_out_fixtures(self, large):
        pass

    @pytest.mark.ranks(2)
    def test_marked_too(self):
        pass


class TestProperty(DistributedTest):
    world_size = property(lambda self: 1)

    def test_it(self):
        assert dist.get_world_size() == 1


class TestOwnRun(DistributedTest):
    def run(self, **arguments):
        super().run(**arguments)
        assert self.is_tidy

    def test_it(self):
        self.is_tidy = dist.get_rank() == 0


class TestOwnGroup(DistributedTest):
    init_distributed = False

    def test_it(self):
        dist.init_process_group("gloo")
        assert dist.get_world_size() == 2
        assert torch.accelerator.current_device_index() == dist.get_rank()


class TestNoVariables(DistributedTest):
    init_distributed = set_dist_env = False

    def test_it(self):
        assert not {"RANK", "MASTER_PORT", "WORLD_SIZE"} & os.environ.keys()


class TestNamedBackend(DistributedTest):
    backend = "gloo"

    def test_it(self):
        assert dist.get_backend() == "gloo"


class TestReuse(DistributedTest):
    reuse_dist_env = True

    @pytest.mark.parametrize("turn", range(2))
    def test_it(self, turn):
        note("pids", os.getpid())
