import json
import subprocess
import sys

import pytest

from rankwise.records.record_file import read_record
from tests.support import outside_environment, run_command, run_script

SURROUNDINGS = """\
import atexit, json, os, sys, threading, time
import neighbour

rank = os.environ["RANK"]
names = "LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK ROLE_RANK ROLE_NAME OMP_NUM_THREADS"
seen = {name: os.environ[name] for name in names.split()}
seen.update(name=__name__, file=__file__, argv=sys.argv, path=sys.path[0], spec=__spec__ and __spec__.name)
seen.update(is_main=sys.modules["__main__"].__dict__ is globals())
never_closed = open(f"{os.environ['LAUNCHER']}-{rank}.txt", "w")
print(json.dumps(seen), file=never_closed)

class Resource:
    def __del__(self):
        os.mkdir(f"{os.environ['LAUNCHER']}-{rank}.freed")

resource = Resource()
atexit.register(print, "exit handler", file=never_closed)
threading.Thread(target=lambda: (time.sleep(0.2), print("thread", file=never_closed))).start()
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", [["app/main.py"], ["-m", "app.main"]], ids=["script", "module"])
def test_a_program_sees_what_it_would_under_torchrun(tmp_path, target):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/main.py").write_text(SURROUNDINGS)
    (tmp_path / ("neighbour.py" if "-m" in target else "app/neighbour.py")).touch()
    arguments = ["--nproc-per-node", "2", *target, "--json", "its own"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**outside_environment(), "LAUNCHER": "torchrun"}
    subprocess.run([*torchrun, *arguments], cwd=tmp_path, env=environment, check=True)
    ours = run_command(
        "run", "--device=cpu", *arguments, cwd=tmp_path, env={**environment, "LAUNCHER": "ours"}
    )
    assert ours.returncode == 0, ours.stderr
    for rank in (0, 1):
        assert (tmp_path / f"ours-{rank}.txt").read_text() == (tmp_path / f"torchrun-{rank}.txt").read_text()
        assert (tmp_path / f"ours-{rank}.freed").exists()


def test_a_failure_gives_labelled_output_json_and_a_record(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "print('unended', dist.get_rank(), end='')\n"
        "assert dist.get_rank() == 0, 'not zero'\n"
        "dist.barrier()\n"
    )
    done = run_command("run", "--json", "-", "--record", "record.jsonl", "train.py", cwd=tmp_path)
    [finding] = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert (finding["code"], finding["ranks"]) == ("rank-failed", [1])
    assert [(at["path"], at["line"]) for at in finding["locations"]] == [(str(tmp_path / "train.py"), 4)]
    assert "[rank 1] unended 1\n" in done.stderr
    assert "rankwise: using " in done.stderr
    record = read_record(tmp_path / "record.jsonl")
    assert (record.exit_status, record.outcomes[0].message) == (1, "AssertionError: not zero")


@pytest.mark.parametrize(
    ("line", "codes"),
    [
        ("sys.exit()", []),
        ("os._exit(0)", []),
        ("sys.exit(3)", ["rank-failed"]),
        ("sys.exit('bad data')", ["rank-failed"]),
        ("os._exit(3)", ["rank-crashed"]),
        ("atexit.register(os.abort)", ["rank-crashed"]),
        ("def", ["rank-failed"]),
    ],
)
def test_how_a_script_ends(line, codes):
    assert run_script(f"import atexit, os, sys\n{line}").codes == codes


def test_a_rank_that_leaves_early_is_blamed_and_not_its_peer():
    ran = run_script(
        """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            os._exit(0)
        dist.barrier()
        """,
        sanitize=False,
    )
    assert [(finding.code, finding.ranks) for finding in ran.findings] == [("missing-rank", (1,))]


def test_a_script_may_pick_its_own_port():
    ran = run_script(
        """
        import socket, torch.distributed as dist
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=0, world_size=1)
        """,
        ranks=1,
    )
    assert ran.codes == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "absent.py"], "no script absent.py"),
        (["run", "-m", "absent.main"], "no module absent.main"),
        (["run", "."], "no __main__.py"),
        (["run", "-n", "0", "it.py"], "from 1 up"),
        (["run", "-n", "two", "it.py"], "from 1 up"),
        (["run", "-n", "1000000", "it.py"], "past the limit of 256"),
        (["run", "--device", "cpu,virtual", "it.py"], "name one device"),
        (["run", "--ignore", "dedlock", "it.py"], "did you mean 'deadlock'"),
        (["run", "--json", "it.py/out.json", "it.py"], "cannot write"),
        (["run", "--frobnicate", "it.py"], "--frobnicate"),
        (["explain", "timeuot"], "did you mean 'timeout'"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_wrong_usage_is_one_line_and_status_2(tmp_path, arguments, cause):
    (tmp_path / "it.py").touch()
    done = run_command(*arguments, cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2
    assert cause in line


def test_a_forked_child_ends_as_it_would_under_python():
    ran = run_script(
        """
        import os, sys
        for ending in ("sys.exit(3)", "sys.exit('why')", "1 / 0", "pass"):
            if (child := os.fork()) == 0:
                exec(ending)
                break
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """,
        ranks=1,
    )
    assert not ran.findings
    assert ran.stdout.split()[2::3] == ["3", "1", "1", "0"]


def test_ranks_do_not_all_hash_strings_alike(tmp_path):
    (tmp_path / "it.py").write_text("print(hash('loss'))")
    environment = {**outside_environment(), "PYTHONHASHSEED": "random"}
    printed = run_command("run", "--device=cpu", "it.py", cwd=tmp_path, env=environment).stdout
    assert len({line.split()[-1] for line in printed.splitlines()}) == 2
