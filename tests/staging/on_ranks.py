"""The programs that test_on_ranks.py runs. They are a module so that a checkpoint process can import them."""

import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from rankwise.staging import Stager, is_pinned, pin, unpin
from tests.staging.states import snapshot


def flags(world):
    """What each request gives, for a tensor, a view, an empty tensor and a host tensor."""
    base = torch.arange(12.0, device=world.device)
    state = [
        torch.ones(3, device=world.device),
        base,
        base[5:],
        torch.empty(0, device=world.device),
        torch.ones(2),
    ]
    seen = {}
    for request in [(False, False), (False, True), (True, False), (True, True), (None, False)]:
        staged = Stager(*request).stage(state)
        assert snapshot(staged) == snapshot(state)
        seen[request] = {(copy.is_pinned(), copy.is_shared()) for copy in staged}
    return seen


def pin_and_unpin(world):
    tensor = pin(torch.zeros(4).share_memory_())
    seen = [tensor[2:].is_pinned(), is_pinned(tensor), tensor.is_shared()]
    unpin(tensor)
    return [*seen, tensor.is_pinned()]


def pin_a_conjugate_that_torch_pinned(world):
    view = torch.ones(4, dtype=torch.complex64, pin_memory=True).conj()
    return is_pinned(view), is_pinned(pin(view.imag))


def stage_a_state_that_is_being_offloaded(world):
    offloaded = torch.zeros(100, pin_memory=True)
    offloaded.copy_(torch.full((100,), 2.0, device=world.device), non_blocking=True)
    return Stager().stage([offloaded])[0].unique().tolist()


def stage_between_steps_on_a_stream(world):
    stager, weight = Stager(), torch.zeros(64, 300, device=world.device)
    stream = torch.Stream(world.device)
    stream.wait_stream(torch.accelerator.current_stream())
    seen = []
    with stream:
        for _ in range(4):
            weight += 1
            staged = stager.stage([weight, (weight * 2)[:, 0], (weight + 1j).conj()])
            weight += 1
            seen.append([copy.flatten()[-1].item() for copy in staged])
    return seen


class HeldWriter(dcp.FileSystemWriter):
    """Reads no tensor until it is told to."""

    def __init__(self, path):
        super().__init__(path)
        self.go = threading.Event()

    def write_data(self, plan, planner):
        assert self.go.wait(100)
        return super().write_data(plan, planner)


def sharded_model(world):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 33), torch.nn.ReLU(), torch.nn.Linear(33, 1))
    mesh = world.mesh()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def state_of(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "moments": moments["state"]}


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return (value.full_tensor() if isinstance(value, DTensor) else value).tolist()


def train_with_overlapping_saves(world, folder, steps):
    """Each save is held up until the next has been staged and training has moved on."""
    model, optimizer = sharded_model(world)
    stager, groups = Stager(share_memory=True), [dist.new_group(backend="gloo") for _ in range(2)]
    expected, saves = [], []
    for step in range(steps):
        model(torch.full((2, 8), step + world.rank + 1.0, device=world.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= 2:
            writer, saving = saves[step - 2]
            writer.go.set()
            saving.result()
        state, writer = state_of(model, optimizer), HeldWriter(folder / str(step))
        expected.append(whole(state))
        options = {"storage_writer": writer, "process_group": groups[step % 2], "async_stager": stager}
        saves.append((writer, dcp.async_save(state, **options)))
    dcp.save(state, checkpoint_id=folder / "plain")
    for writer, saving in saves:
        writer.go.set()
        saving.result()
    return expected, load_each(world, folder, steps)


def load_each(world, folder, steps):
    state, loaded = state_of(*sharded_model(world)), []
    for step in range(steps):
        dcp.load(state, checkpoint_id=folder / str(step))
        loaded.append(whole(state))
    return loaded


def save_from_a_process(world):
    def make(value):
        return {
            "sharded": distribute_tensor(torch.full((4,), value), world.mesh(), [Shard(0)]),
            "conjugate": torch.tensor([value + 2j], device=world.device).conj(),
            "float8": torch.tensor([value]).to(torch.float8_e4m3fn),
            **{f"small{index}": torch.full((2,), value + index) for index in range(100)},
        }

    stagers = [Stager(share_memory=True, max_in_flight=1)] * 3 + [Stager()]
    for step, stager in enumerate(stagers):
        folder, saved, loaded = world.tmp_path / str(step), make(step + 1.0), make(0.0)
        kind = AsyncCheckpointerType.PROCESS
        dcp.async_save(
            saved, checkpoint_id=folder, async_stager=stager, async_checkpointer_type=kind
        ).result()
        dcp.load(loaded, checkpoint_id=folder)
        assert whole(loaded) == whole(saved)
    return len(stagers)


def stage_distributed_tensors(world):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    kind = world.device.type
    places = [f"rank:{rank}/{'cpu' if kind == 'cpu' else f'{kind}:{rank}'}" for rank in range(world.size)]

    def make(value):
        return {
            "old": sharded_tensor.full(ChunkShardingSpec(0, places), (4, 2), value),
            "new": distribute_tensor(torch.full((5, 2), value), world.mesh(), [Shard(0)]),
        }

    def locals_of(state):
        return [state["old"].local_tensor(), state["new"].to_local()]

    state, loaded = make(7.0), make(0.0)
    staged = Stager(share_memory=True).stage(state)
    assert (staged["new"].placements, staged["new"].shape) == (state["new"].placements, (5, 2))
    assert staged["new"].device_mesh is state["new"].device_mesh
    assert all(local.is_cpu and local.is_shared() for local in locals_of(staged))
    for local in locals_of(state):
        local.zero_()
    dcp.save(staged, checkpoint_id=world.tmp_path)
    dcp.load(loaded, checkpoint_id=world.tmp_path)
    return [local.unique().tolist() for local in locals_of(loaded)]
