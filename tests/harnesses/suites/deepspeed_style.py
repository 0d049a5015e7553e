import os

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


class DistributedFixture(Harness):
    is_dist_fixture = True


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

    @pytest.mark.ranks(2)
    def test_marked_too(self):
        pass


class TestOwnGroup(DistributedTest):
    init_distributed = False

    def test_it(self):
        dist.init_process_group("gloo")
        assert dist.get_world_size() == 2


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
