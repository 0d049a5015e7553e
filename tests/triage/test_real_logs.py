"""Logs made here and now by real pytest, unittest, torchrun and MultiProcessTestCase."""

import gzip
import socket
from pathlib import Path

import pytest

from tests.triage.support import python, rankwise, triage_log, write

SUITE = """
    import unittest
    import pytest

    def load(): raise KeyError("weights")

    @pytest.fixture
    def broken(): raise OSError("no fixture")

    def test_passes(): pass
    def test_first(): assert 1 == 2
    def test_second(): assert 3 == 4
    def test_setup(broken): pass

    def test_wrapped():
        try:
            load()
        except KeyError as error:
            raise RuntimeError("loading failed") from error

    @pytest.mark.parametrize("name", ["a - b", "c::d.e"])
    def test_named(name): raise ValueError("no such layer")

    class TestOld(unittest.TestCase):
        def test_load(self):
            "Has a docstring."
            load()

        def test_sizes(self):
            for size in range(3):
                with self.subTest(size=size):
                    self.assertEqual(size, 0)

        def test_passes(self): pass
"""
GROUPS = [
    ["TestOld::test_load", "test_wrapped"],
    ["TestOld::test_sizes"],
    ["test_first"],
    ["test_named[a - b]", "test_named[c::d.e]"],
    ["test_second"],
    ["test_setup"],
]


def names_by_group(said):
    """Without subtests, which pytest leaves out of JUnit XML."""
    groups = (
        {test.removeprefix("test_a.py::").partition(" (")[0] for test in g["tests"]} for g in said["groups"]
    )
    return sorted(map(sorted, groups))


@pytest.mark.parametrize(
    "options", [["--color=yes"], ["-q", "--tb=short"], ["-v", "-rA", "--tb=native"]], ids=str
)
def test_every_format_of_one_run_gives_the_same_groups(options):
    write("test_a.py", SUITE)
    log = python("-m", "pytest", "--junitxml=run.xml", "--rankwise-record=run.jsonl", *options).stdout
    stamped = "".join(f"2026-07-30T10:55:18.2467887Z {line}\r\n" for line in log.splitlines())
    Path("run.log").write_text(log)
    Path("run.log.gz").write_bytes(gzip.compress(stamped.encode()))
    Path("windows.log").write_text(stamped, encoding="utf-16", newline="")
    Path("run.xml.gz").write_bytes(gzip.compress(Path("run.xml").read_bytes()))
    for results in ("run.log", "run.log.gz", "windows.log", "run.xml", "run.xml.gz", "run.jsonl"):
        said = rankwise("triage", results)
        assert (said.status, set(said.codes)) == (1, {"new-failure"}), results
        assert names_by_group(said) == GROUPS, results
        assert set(rankwise("triage", results, "--base", "run.log").statuses) == {"on-base"}, results


def test_unittest():
    write("test_a.py", SUITE)
    for options in ([], ["-v"]):
        said = triage_log(python("-m", "unittest", *options, "test_a").stdout)
        assert [(group["cause"], group["tests"]) for group in said["groups"]] == [
            ("AssertionError: 1 != 0", [f"test_a.py::TestOld::test_sizes (size={size})" for size in (1, 2)]),
            ("KeyError: 'weights'", ["test_a.py::TestOld::test_load"]),
        ]


def test_a_crash_of_pytest_names_the_test_that_was_running():
    write("test_a.py", "import ctypes\ndef test_passes(): pass\ndef test_crash(): ctypes.string_at(0)\n")
    said = triage_log(python("-m", "pytest", "-v", "--rankwise-record=run.jsonl").stdout)
    assert "Segmentation fault" in said.group["cause"]
    assert (said.group["tests"], said.group["location"]["line"]) == (["test_a.py::test_crash"], 3)
    said = rankwise("triage", "run.jsonl")
    assert (said.status, said.codes, said["counts"]) == (1, ["incomplete-run"], {"passed": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("{}['shard']", "KeyError: 'shard'"), ("ctypes.string_at(0)", "killed by SIGSEGV")]
)
def test_torchrun(fault, cause):
    write(
        "train.py",
        f"""
        import ctypes, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            {fault}
        dist.barrier()
        """,
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--monitor-interval=2",
    ]
    said = triage_log(python("-m", "torch.distributed.run", *options, "--tee=3", "train.py").stdout)
    assert cause in said.group["cause"]
    assert (said.status, said.group["ranks"]) == (1, [1])


@pytest.mark.slow
def test_multi_process_test_case():
    write(
        "test_comm.py",
        """
        import ctypes, torch, torch.distributed as dist
        from torch.testing._internal.common_distributed import MultiProcessTestCase

        class TestComm(MultiProcessTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def join(self):
                store = dist.FileStore(self.file_name, 2)
                dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
                dist.barrier()

            def test_values(self):
                self.join()
                self.assertEqual(torch.ones(3) * self.rank, torch.zeros(3))
                dist.barrier()

            def test_crash(self):
                self.join()
                if self.rank == 1:
                    ctypes.string_at(0)
                dist.barrier()
        """,
    )
    said = triage_log(python("-m", "pytest").stdout)
    groups = sorted(said["groups"], key=lambda group: group["cause"])
    assert [(group["cause"], group["ranks"], group["tests"]) for group in groups] == [
        ("AssertionError: Tensor-likes are not close!", [1], ["test_comm.py::TestComm::test_values"]),
        ("a process was killed by SIGSEGV (segmentation fault)", [1], ["test_comm.py::TestComm::test_crash"]),
    ]
    assert groups[0]["location"]["source"].startswith("self.assertEqual(torch.ones(3)")
