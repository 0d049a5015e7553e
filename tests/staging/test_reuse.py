"""When memory is reused, how much of it there is, and what happens when there is none."""

import errno
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import AsyncStager

import rankwise.staging
from rankwise.staging import Stager, StagingError
from rankwise.support.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def state_of(value, size=1024):
    return {"weight": torch.full((size,), float(value))}


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("share_memory", [False, True])
@pytest.mark.parametrize(
    "keep",
    [
        lambda tensor: tensor,
        lambda tensor: tensor.detach()[5:],
        lambda tensor: tensor.numpy(),
        lambda tensor: tensor.untyped_storage(),
        lambda tensor: tensor.untyped_storage()[:8],
        lambda tensor: ForkingPickler.loads(ForkingPickler.dumps(tensor)),
    ],
    ids=["tensor", "view", "array", "storage", "storage-slice", "sent"],
)
def test_whatever_refers_to_a_copy_keeps_it(keep, share_memory):
    stager = Stager(False, share_memory)
    kept = keep(stager.stage(state_of(1))["weight"])
    before = kept.tolist()
    for value in (2, 3):
        assert stager.stage(state_of(value))["weight"][0] == value
    stager.close()
    assert kept.tolist() == before


def test_one_save_after_another_uses_one_buffer(tmp_path, no_collector):
    stager = Stager(pin_memory=False)
    address = stager.stage(state_of(0))["weight"].data_ptr()
    for step in range(3):
        dcp.async_save(state_of(step), checkpoint_id=tmp_path / str(step), async_stager=stager).result()
        for thread in threading.enumerate():
            if thread.name.startswith("AsyncCheckpointExecutor"):
                thread.join()
        assert stager.stage(state_of(0))["weight"].data_ptr() == address


def test_the_bound_waits_for_a_copy_to_be_let_go():
    stager = Stager(pin_memory=False, max_in_flight=1)
    held = [stager.stage(state_of(1))]
    address = held[0]["weight"].data_ptr()
    threading.Timer(0.1, held.clear).start()
    assert stager.stage(state_of(2))["weight"].data_ptr() == address
    assert not held


def test_the_bound_gives_up_in_the_end_and_leaves_the_stager_usable():
    stager = Stager(pin_memory=False, timeout=0.01)
    held = [stager.stage(state_of(value)) for value in (1, 2)]
    with pytest.raises(StagingError, match="max_in_flight=2"):
        stager.stage(state_of(3))
    del held[0]
    assert (stager.stage(state_of(4))["weight"][0], held[0]["weight"][0]) == (4, 2)


def test_a_kept_error_does_not_keep_a_buffer():
    class Broken:
        def __deepcopy__(self, memo):
            raise KeyError("broken")

    stager = Stager(pin_memory=False, max_in_flight=1, timeout=0)
    with pytest.raises(KeyError) as kept:
        stager.stage({**state_of(1), "broken": Broken()})
    assert stager.stage(state_of(2))["weight"][0] == 2
    assert kept.value.__traceback__


def hold(connection):
    staged = connection.recv()
    connection.send("holding")
    connection.recv()
    connection.send([tensor.item() for tensor in staged])
    connection.recv()


def test_another_process_keeps_a_copy_until_it_dies():
    ours, theirs = multiprocessing.Pipe()
    reader = multiprocessing.get_context("fork").Process(target=hold, args=(theirs,), daemon=True)
    reader.start()
    stager = Stager(False, share_memory=True, max_in_flight=1, timeout=0)
    staged = stager.stage([torch.ones(1) for _ in range(2000)])
    address = staged[0].data_ptr()
    ours.send(staged)
    del staged
    assert ours.recv() == "holding"
    second = stager.stage([torch.zeros(1) for _ in range(2000)])
    ours.send("read")
    assert ours.recv() == [1] * 2000
    reader.kill()
    reader.join()
    assert stager.stage([torch.zeros(1)])[0].data_ptr() == address != second[0].data_ptr()


def test_a_forked_child_does_not_stage_into_its_parents_memory():
    stager = Stager(False, share_memory=True)
    stager.prepare(state_of(0))
    fork = multiprocessing.get_context("fork")
    staged_here = fork.Event()
    child = fork.Process(target=lambda: staged_here.wait() and stager.stage(state_of(2)), daemon=True)
    child.start()
    staged = stager.stage(state_of(1))
    staged_here.set()
    child.join()
    assert (child.exitcode, staged["weight"][0]) == (0, 1)


def test_a_forked_writer_keeps_the_copy_that_it_inherited():
    stager = Stager(False, share_memory=True, max_in_flight=1, timeout=0)
    fork = multiprocessing.get_context("fork")
    staged_again = fork.Event()
    staged = stager.stage(state_of(1))
    writer = fork.Process(target=lambda: staged_again.wait() and os._exit(int(staged["weight"][0])))
    writer.start()
    staged = None
    for value in (2, 3):
        assert stager.stage(state_of(value))["weight"][0] == value
    staged_again.set()
    writer.join()
    assert writer.exitcode == 1


def test_a_block_is_reused_once_the_child_that_inherited_it_has_ended(monkeypatch):
    stager = Stager(False, share_memory=True)
    staged = stager.stage(state_of(1))
    writer = multiprocessing.get_context("fork").Process(target=bool)
    writer.start()
    writer.join()
    del staged
    monkeypatch.delattr(os, "posix_fallocate")
    assert stager.stage(state_of(2))["weight"][0] == 2


def test_descriptors_are_few_and_go_with_the_stager(no_collector):
    before = descriptors()
    stager = Stager(False, share_memory=True)
    staged = stager.stage([torch.ones(3) for _ in range(3000)])
    assert descriptors() - before == 2
    del stager, staged
    assert descriptors() == before


def test_prepare_allocates_what_the_saves_will_need(monkeypatch):
    model = torch.nn.Linear(64, 64)
    stager = Stager(False, share_memory=True)
    stager.prepare({"model": model}, copies=2)
    monkeypatch.delattr(os, "posix_fallocate")
    copies = [stager.stage({"model": model.state_dict()}) for _ in range(2)]
    assert all(torch.equal(copy["model"]["weight"], model.weight) for copy in copies)


def test_no_room_in_shared_memory_is_an_error_and_not_the_end(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stager, before = Stager(False, share_memory=True), descriptors()
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", full)
        with pytest.raises(StagingError, match="/dev/shm: No space left on device"):
            stager.stage(state_of(1))
    assert descriptors() <= before
    assert stager.stage(state_of(2))["weight"][0] == 2


TRAINER = """
import os, signal, sys, torch
from rankwise.staging import Stager, StagingError
stager = Stager(False, share_memory=True, max_in_flight=1)
staged = stager.stage([torch.ones(9)])
try:
    stager.stage([torch.ones(9)])
except StagingError:
    print("refused at once")
print(*[line.split(maxsplit=5)[5].strip() for line in open("/proc/self/maps") if "/dev/shm" in line])
print(*sys.modules, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_trainer_loads_little_does_not_wait_for_itself_and_leaves_nothing_when_killed():
    run = subprocess.run([sys.executable, "-c", TRAINER], capture_output=True, text=True, timeout=120)
    assert run.returncode == -signal.SIGKILL, run.stderr
    refusal, mapped, modules = run.stdout.splitlines()
    assert refusal == "refused at once"
    assert mapped.endswith("(deleted)")
    unwanted = {"pytest", "_pytest", "click", "rich", "jinja2"}
    unwanted |= {f"rankwise.{part}" for part in ("cli", "plugin", "report", "session", "launch", "virtual")}
    assert not unwanted & set(modules.split())


@pytest.mark.parametrize(
    "options",
    [{"max_in_flight": 0}, {"max_in_flight": 1.5}, {"timeout": -1}, {"timeout": "1"}, {"share_memory": "no"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Stager(**options)


def test_the_public_names():
    assert rankwise.staging.__all__ == ["PinError", "Stager", "StagingError", "is_pinned", "pin", "unpin"]
    assert isinstance(Stager(), AsyncStager)
