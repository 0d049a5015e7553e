"""Event logs that are stored on each machine and matched afterwards."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.devices.device import Device
from rankwise.instruments.scope import Scope
from rankwise.investigate.event_logs import read_event_logs
from rankwise.records import comm
from rankwise.session import event_log
from rankwise.session.supervisor.overseer.archive import Archive, StoredLog
from rankwise.support.errors import UsageError
from tests.children.programs import program
from tests.support import outside_environment, run_command, wait_until

SCOPE = Scope(Device("cpu", "cpu", "gloo", 2), 1)


def call(number, op, length, peer=comm.NO_RANK):
    tensors = (comm.TensorInfo("float32", (length,)),)
    sides = {"inputs": () if op == "recv" else tensors, "outputs": () if op == "send" else tensors}
    return comm.CommEvent(id=number, time=0.0, group="1/0", backend="gloo", op=op, peer=peer, **sides)


def store(folder, rank, events, *, limit=2**20, has_ended=True):
    archive = Archive(
        folder, SCOPE, event_log.Hello(pid=rank + 1, machine="a", program="it.py", rank=rank), limit
    )
    archive.add([event_log.encode(event_log.Joined("w", rank, 2))])
    for event in [comm.GroupUsed("1/0", "the default group"), *events]:
        archive.add([b"\0" + comm.encode(event)])
    if has_ended:
        archive.add([event_log.encode(event_log.Left())])


def errors(folder):
    (outcome,) = read_event_logs(folder).outcomes
    return [finding.code for finding in outcome.findings if finding.severity == "error"]


@pytest.mark.parametrize(("calls", "codes"), [(0, ["nothing-checked"]), (1, [])])
def test_a_world_that_never_communicated_is_no_evidence(tmp_path, calls, codes):
    for rank in range(2):
        store(tmp_path, rank, [call(0, "all_reduce", 1)] * calls)
    for flags, status in (([], 0), (["--strict"], len(codes))):
        done = run_command("triage", "--json=-", *flags, tmp_path)
        assert [finding["code"] for finding in json.loads(done.stdout)["findings"]] == codes
        assert done.returncode == status


@settings(max_examples=15)
@given(
    steps=st.lists(st.sampled_from(["all_reduce", 0, 1]), min_size=40, max_size=80),
    limits=st.tuples(st.integers(800, 4000), st.integers(800, 4000)),
    is_faulty=st.booleans(),
)
def test_logs_that_have_dropped_different_calls_are_still_matched(tmp_path_factory, steps, limits, is_faulty):
    """Every call has a length of its own, so any two that are wrongly paired are a mismatch."""
    folder = tmp_path_factory.mktemp("events")
    for rank, limit in enumerate(limits):
        events = []
        for number, step in enumerate(steps):
            if step == "all_reduce":
                events.append(call(number, step, number + 1))
            else:
                events.append(call(number, "send" if step == rank else "recv", number + 1, 1 - rank))
        events.append(call(len(steps), "all_reduce", 1 + rank * is_faulty))
        store(folder, rank, events, limit=limit)
    assert errors(folder) == ["shape-mismatch"] * is_faulty
    sizes = [path.stat().st_size for path in sorted(folder.iterdir())]
    assert all(size < limit + 600 for size, limit in zip(sizes, limits, strict=True))


def test_a_killed_job_names_the_rank_that_was_waited_for(tmp_path):
    store(tmp_path, 0, [call(0, "all_reduce", 1), comm.Stalled((comm.Wait((0,)),))], has_ended=False)
    store(tmp_path, 1, [], has_ended=False)
    (finding,) = read_event_logs(tmp_path).outcomes[0].findings
    assert (finding.message, finding.ranks) == ("the job was killed while rank 0 waited for rank 1", (1,))


def test_a_missing_log_or_a_cut_off_one_is_not_a_pass(tmp_path):
    store(tmp_path, 0, [call(0, "all_reduce", 1)])
    assert errors(tmp_path) == ["incomplete-run"]
    store(tmp_path, 1, [call(0, "all_reduce", 1)])
    assert errors(tmp_path) == []
    path = max(tmp_path.iterdir())
    path.write_bytes(path.read_bytes()[:-3])
    assert errors(tmp_path) == ["timeout"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"something else", "is not an event log"),
        (lambda data: data.replace(b'"format":1', b'"format":9'), "format 9; upgrade"),
        (lambda data: data[:30], "damaged"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, change, cause):
    store(tmp_path, 0, [])
    (path,) = tmp_path.iterdir()
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UsageError, match=cause):
        read_event_logs(tmp_path)


@pytest.mark.slow
def test_a_command_that_fails_after_its_worlds_is_not_a_pass(tmp_path):
    (tmp_path / "train.py").write_text(program("join(start_world(agree)); raise SystemExit(3)"))
    run_command("exec", "--device=cpu", "--events=events", "--", sys.executable, "train.py", cwd=tmp_path)
    outcomes = read_event_logs(tmp_path / "events").outcomes
    assert [[finding.code for finding in one.findings] for one in outcomes] == [[], ["command-failed"]]


def is_waiting(path):
    frames = [frame for batch in StoredLog(path).batches() for frame in batch]
    events = [comm.decode(frame[1:]) for frame in frames if frame[0] == 0]
    receives = {event.id for event in events if isinstance(event, comm.CommEvent) and event.op == "recv"}
    waits = [wait for event in events if isinstance(event, comm.Stalled) for wait in event.waits]
    return any(receives.intersection(wait.calls) for wait in waits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "ending", "codes"),
    [
        ("agree", None, []),
        ("mix_dtypes", None, ["dtype-mismatch"]),
        ("both_receive", signal.SIGKILL, ["deadlock"]),
    ],
)
def test_two_machines(tmp_path, work, ending, codes):
    (tmp_path / "train.py").write_text(program(f"as_rank({work}, int(sys.argv[1]), 2, '{tmp_path}/store')"))
    command = [sys.executable, "-m", "rankwise", "exec", "--device=cpu", "--strict", "--events=events", "--"]
    with contextlib.ExitStack() as running:
        machines = []
        for rank in "01":
            arguments = [*command, sys.executable, "train.py", rank]
            machine = subprocess.Popen(
                arguments, cwd=tmp_path, env=outside_environment(), start_new_session=True
            )
            machines.append(running.enter_context(machine))
        if ending:
            wait_until(lambda: sum(map(is_waiting, tmp_path.glob("events/*.events"))) == 2)
            os.killpg(machines[0].pid, ending)  # The other rank then fails, of its lost peer.
    assert ending or [machine.returncode for machine in machines] == [0, 0]
    done = run_command("triage", "--json=-", "events", cwd=tmp_path)
    assert done.returncode == bool(codes), done.stderr
    causes = [group["cause"] for group in json.loads(done.stdout)["groups"]]
    assert len(causes) == len(codes)
    assert all(code in cause for code, cause in zip(codes, causes, strict=True))
