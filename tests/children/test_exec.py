"""`rankwise exec`, as a user starts it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.children.programs import program
from tests.runner.suite import write_suite
from tests.support import is_running, outside_environment, run_command, run_script, wait_until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]


def execute(folder, *command, options=(), device="cpu"):
    done = run_command("exec", "--device", device, "--json", "-", *options, "--", *command, cwd=folder)
    done.findings = json.loads(done.stdout)["findings"] if done.stdout else []
    done.errors = [finding["code"] for finding in done.findings if finding["severity"] == "error"]
    done.codes = [finding["code"] for finding in done.findings]
    return done


def write(folder, source):
    (folder / "train.py").write_text(program(source))
    return "train.py"


def test_a_finding_fails_a_command_that_exits_with_0(tmp_path):
    script = write(tmp_path, "join(start_world(agree)); join(start_world(both_receive))")
    done = execute(tmp_path, "sh", "-c", f"{sys.executable} {script}; echo over")
    assert (done.returncode, done.codes) == (1, ["deadlock"])
    assert "over" in done.stderr


def test_a_command_that_fails_by_itself(tmp_path):
    done = execute(tmp_path, "sh", "-c", "exit 7")
    assert (done.returncode, done.errors) == (1, ["command-failed"])
    assert "sh exited with status 7" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "no-such-program"], "cannot run no-such-program"),
        ([], "COMMAND"),
        (["--ignore=x", "true"], "'x'"),
    ],
)
def test_wrong_usage(arguments, cause):
    done = run_command("exec", "--device=cpu", *arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr


def test_a_child_that_never_imports_torch_loads_next_to_nothing(tmp_path):
    listing = (
        "import sys; print(*(name for name in sys.modules if name.startswith('rankwise')), file=sys.stderr)"
    )
    loaded = execute(tmp_path, sys.executable, "-c", listing).stderr.splitlines()[0].split()
    assert "rankwise.session.watched.boot" in loaded
    assert len(loaded) <= 7


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_no_process_or_file_outlives_the_run(tmp_path, ending):
    scratch, pid = tmp_path / "scratch", tmp_path / "pid"
    scratch.mkdir()
    line = f"(setsid sleep 600 & echo $! > draft; mv draft {pid}); {'sleep 600' if ending else ''}"
    command = [sys.executable, "-m", "rankwise", "exec", "--device=cpu", "--", "sh", "-c", line]
    environment = {**outside_environment(), "TMPDIR": str(scratch)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as process:
        wait_until(pid.exists)
        if ending:
            os.killpg(process.pid, ending)
    wait_until(lambda: not is_running(int(pid.read_text())) and not os.listdir(scratch))
    assert (process.returncode == 0) == (ending is None)


@pytest.mark.slow
def test_the_rank_that_failed_under_torchrun_is_the_one_named(tmp_path):
    source = """
        device = torch.device("virtual", int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
        dist.init_process_group("vccl")
        total = torch.ones(2, device=device)
        if dist.get_rank() == 1:
            total += torch.ones(2)  # fault
        dist.all_reduce(total)
        total.tolist()
    """
    done = execute(tmp_path, *TORCHRUN, write(tmp_path, source), device="virtual")
    assert (done.returncode, done.codes) == (1, ["device-mismatch"])
    assert [(at["rank"], at["source"][-7:]) for at in done.findings[0]["locations"]] == [(1, "# fault")]


@pytest.mark.slow
def test_a_time_out_shows_where_each_rank_stands(tmp_path):
    source = """
        def dawdle(rank):
            time.sleep(600 * rank)  # slow
            dist.barrier()
        join(start_world(dawdle))
    """
    done = execute(tmp_path, sys.executable, write(tmp_path, source), options=["--timeout=15"])
    assert (done.returncode, done.codes) == (1, ["timeout"])
    assert done.findings[0]["ranks"] == [1]
    assert done.findings[0]["locations"][0]["source"].endswith("# slow")


@pytest.mark.slow
def test_a_failure_that_the_command_hides_is_a_warning(tmp_path):
    script = write(tmp_path, "sys.exit(4)")
    done = execute(tmp_path, "sh", "-c", f"{sys.executable} {script}; true")
    assert (done.returncode, done.errors) == (0, [])
    assert "rank 0 failed: sys.exit(4)" in done.stderr


@pytest.mark.slow
def test_pytest_beneath_it_keeps_the_device_and_its_warm_start(tmp_path):
    source = """
        @pytest.mark.ranks(2)
        def test_on_ranks(world):
            assert world.device.type == "cuda"
            dist.all_reduce(torch.ones(1, device=world.device))
    """
    write_suite(tmp_path, source)
    done = execute(tmp_path, sys.executable, "-m", "pytest", device="virtual-cuda")
    assert (done.returncode, done.codes) == (0, []), done.stderr
    assert json.loads(done.stdout)["checked"]["ranks"] == 2
    assert "1 passed" in done.stderr
    assert "imports the tests itself" not in done.stderr


def test_a_group_that_is_destroyed_is_freed_at_once():
    """Otherwise its threads would live on into the interpreter's end, where they can abort the process."""
    source = """
        import gc, weakref, torch.distributed as dist
        gc.disable()
        dist.init_process_group("gloo")
        group = weakref.ref(dist.group.WORLD)
        dist.barrier()
        dist.destroy_process_group()
        assert group() is None
    """
    assert run_script(source).codes == []


def test_pytest_has_no_complaint_that_we_were_loaded_first(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    done = execute(tmp_path, sys.executable, "-m", "pytest", "-Werror::pytest.PytestAssertRewriteWarning")
    assert done.errors == [], done.stderr


@pytest.mark.slow
def test_gloos_threads_that_lag_behind_do_not_abort_a_rank_as_it_exits(tmp_path):
    """They are held back as on a busy machine. Without Rankwise, about one such process in three aborts."""
    source = """
        from pathlib import Path
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        time.sleep(0.5)  # The threads name themselves.
        threads = Path("/proc/self/task").iterdir()
        workers = [int(one.name) for one in threads if "pt_gloo_runloop" in (one / "comm").read_text()]
        assert workers
        for worker in workers:
            os.sched_setscheduler(worker, os.SCHED_IDLE, os.sched_param(0))
        sys.setswitchinterval(60)
        for _ in range(2):
            dist.all_reduce(torch.ones(2))
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            pass
    """
    line = " && ".join([f"{sys.executable} {write(tmp_path, source)}"] * 3)
    done = execute(tmp_path, "sh", "-c", line)
    assert (done.returncode, done.codes) == (0, []), done.stderr
