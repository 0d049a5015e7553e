import ctypes
import multiprocessing
import os
import sys
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import (
    TEST_SKIPS,
    MultiProcContinuousTest,
    MultiProcessTestCase,
    skip_if_lt_x_gpu,
)

import rankwise


def note(name, text):
    with open(f"{name}.txt", "a") as file:
        print(text, file=file)


class Base(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        os.environ["FROM_SET_UP"] = self.id()
        self._spawn_processes()

    def join(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)


class Isolated(Base):
    def test_passes(self):
        self.join()
        total = torch.ones(1)
        dist.all_reduce(total)
        self.assertEqual(total.item(), 2)
        self.assertEqual(os.environ["FROM_SET_UP"], self.id())
        self.assertNotIn("RANK", os.environ)

    def test_fails_while_the_peer_waits(self):
        self.join()
        print("about to check")
        self.assertEqual(self.rank, 0)
        dist.barrier()

    def test_fails_after_the_last_collective(self):
        if self.rank == 1:
            pytest.fail("late")

    def test_segfault(self):
        if self.rank == 1:
            ctypes.string_at(0)

    def test_leaves_quietly(self):
        if self.rank == 1:
            os._exit(0)

    def test_exits_with_success(self):
        if self.rank == 1:
            sys.exit(0)

    def test_mismatch(self):
        self.join()
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if self.rank else dist.ReduceOp.SUM)

    @rankwise.ignore("argument-mismatch")
    def test_mismatch_on_purpose(self):
        self.test_mismatch()

    @pytest.mark.timeout(3)
    def test_hangs(self):
        while self.rank == 1:
            os.read(os.pipe()[0], 1)

    @pytest.mark.memory_budget("1MiB")
    def test_over_budget(self):
        torch.ones(self.rank * 2**20)

    @pytest.mark.known_failure(issue="https://example.com/1", match="KeyError")
    def test_known_failure(self):
        raise KeyError("known")

    async def test_coroutine(self):
        pass

    @skip_if_lt_x_gpu(2)
    def test_needs_gpus(self):
        raise AssertionError

    def test_one_rank_skips(self):
        if self.rank == 1:
            self.skipTest("only here")

    def test_skip_hides_no_failure(self):
        if self.rank == 0:
            sys.exit(TEST_SKIPS["generic"].exit_code)
        raise KeyError("lost")

    def test_warns(self):
        warnings.warn("an error in pytest's process", stacklevel=1)

    def test_forks(self):
        if (child := os.fork()) == 0:
            sys.exit(77)
        self.assertEqual(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 77)

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.assertEqual(self.rank, 0)


class Counted(Base):
    @classmethod
    def setUpClass(cls):
        note("order", "class")

    def setUp(self):
        self.world_size = 3
        note("order", "setUp")
        super().setUp()

    def tearDown(self):
        note("order", "tearDown")
        super().tearDown()

    def test_it(self):
        note("order", "body")


class NeverSpawns(MultiProcessTestCase):
    def test_it(self):
        pass


class NeverRuns(Base):
    @classmethod
    def _run(cls, rank, *arguments, **keywords):
        if rank == 0:
            super()._run(rank, *arguments, **keywords)

    def test_it(self):
        pass


class Swallows(Base):
    def run_test(self, name, pipe):
        with self.assertRaises(KeyError):
            getattr(self, name)()

    def test_it(self):
        raise KeyError("swallowed")


class SkipsOnAnError(Base):
    def run_test(self, name, pipe):
        try:
            getattr(self, name)()
        except NotImplementedError:
            sys.exit(TEST_SKIPS["backend_unavailable"].exit_code)

    def test_it(self):
        raise NotImplementedError


class Forked(Base):
    cases = ()

    def _spawn_processes(self):
        Forked.cases = ["from setUp"]
        self._start_processes(multiprocessing.get_context("fork").Process)

    def test_it(self):
        for case in self.cases:
            raise KeyError(case)


class TestOfAnotherHarness:
    is_dist_test = True

    def test_it(self):
        sys.exit(TEST_SKIPS["generic"].exit_code)


class Exits(Base):
    def setUp(self):
        super().setUp()
        method = getattr(self, self._testMethodName).__wrapped__
        if self._testMethodName in ("test_right", "test_wrong"):
            self.special_return_code_checks = {method: 3}
        else:
            self.skip_return_code_checks = [method]

    def test_right(self):
        sys.exit(3)

    def test_wrong(self):
        pass

    def test_any(self):
        os._exit(5)

    def test_still_fails(self):
        self.assertEqual(self.rank, 0)


class Continuous(MultiProcContinuousTest):
    world_size = 2

    def meet(self):
        note(f"pids{self.rank}", os.getpid())
        dist.barrier(self.pg)

    def test_1(self):
        self.meet()

    def test_2(self):
        self.meet()

    def test_3_fails(self):
        self.assertEqual(self.rank, 0)
        self.meet()

    def test_4(self):
        self.meet()


class SkippedContinuous(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def _init_pg(cls, rank, world_size, rdvz_file):
        sys.exit(TEST_SKIPS["nccl"].exit_code)

    def test_it(self):
        raise AssertionError
