import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_distributed import (
    DistributedTestBase,
    MultiProcContinuousTest,
    requires_accelerator_dist_backend,
    requires_nccl,
    skip_if_lt_x_gpu,
    skip_if_no_gpu,
)
from torch.testing._internal.common_fsdp import FSDPTest, get_devtype
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms


class Sharded(FSDPTest):
    @skip_if_lt_x_gpu(2)
    @requires_accelerator_dist_backend(["nccl", "xccl"])
    def test_trains(self):
        model = fully_shard(torch.nn.Linear(4, 4))
        model(torch.ones(2, 4, device=get_devtype())).sum().backward()
        self.assertEqual(model.weight.grad.to_local().device, torch.device("virtual", self.rank))
        self.assertEqual(model.weight.grad.full_tensor().tolist(), [[2.0] * 4] * 4)

    @skip_if_lt_x_gpu(3)
    def test_needs_three(self):
        raise AssertionError

    @requires_nccl()
    def test_needs_nccl(self):
        raise AssertionError

    def test_forgets_to_move(self):
        torch.ones(2, device=get_devtype()) + torch.ones(2)


class Tensors(DTensorTestBase):
    def check(self):
        shards = distribute_tensor(torch.arange(8.0), self.build_device_mesh(), [Shard(0)])
        self.assertEqual(shards.to_local().device, torch.device("virtual", self.rank))
        self.assertEqual(shards.sum().full_tensor().item(), 28)

    @with_comms
    def test_lazy(self):
        self.check()

    @with_comms(eager_init=True)
    def test_eager(self):
        self.check()


class FourRanks(DTensorTestBase):
    world_size = 4

    @skip_if_lt_x_gpu(4)
    @with_comms
    def test_it(self):
        Tensors.check(self)


class MoreRanksThanDevices(DTensorTestBase):
    @property
    def world_size(self):
        return torch.accelerator.device_count() + 1

    @with_comms(backend="fake")
    def test_it(self):
        self.assertEqual(dist.get_world_size(), 3)
        dist.all_reduce(torch.ones(1, device=self.device_type))


class Generic(DistributedTestBase):
    world_size = 2

    @skip_if_no_gpu
    def test_sum(self, device):
        self.create_pg(device)
        total = torch.ones(1)
        dist.all_reduce(total)
        self.assertEqual((total.device, total.item()), (torch.device("virtual", self.rank), 2))


class Continuous(MultiProcContinuousTest):
    def test_sum(self):
        torch.accelerator.set_device_index(self.rank)
        total = torch.ones(1, device=self.device_type())
        dist.all_reduce(total)
        self.assertEqual((total.device.type, total.item()), ("virtual", 2))


class OnlyCuda(DistributedTestBase):
    def test_it(self, device):
        raise AssertionError


instantiate_device_type_tests(Generic, globals(), only_for=("cuda", "xpu"))
instantiate_device_type_tests(OnlyCuda, globals(), only_for=("cuda",))
