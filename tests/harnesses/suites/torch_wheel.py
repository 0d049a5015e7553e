"""The suite that ships in torch's wheel. It reads BACKEND and WORLD_SIZE from the environment."""

from torch.testing._internal.distributed import distributed_test


class Wheel(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
