"""Where CUDA has a behaviour, the virtual device has it too."""

import copy
import io
import os
import threading

import pytest
import torch
from torch import nn

import rankwise.virtual
from rankwise.support.errors import UsageError
from tests.support import IS_OLD_TORCH
from tests.virtual.helpers import passes_on

DEVICE = "virtual"
MIB = 2**20


def in_bytes(name):
    return torch.accelerator.memory_stats()[f"{name}_bytes.all.current"]


@passes_on(1, init=False)
def test_start_up_is_lazy_and_fixes_the_configuration():
    torch.manual_seed(7)
    rankwise.virtual.install(devices=3, memory="1 GiB")
    assert torch.accelerator.current_accelerator(check_available=True).type == DEVICE
    assert torch.accelerator.device_count() == 3
    assert not torch.virtual.is_initialized()

    assert torch.ones(1, device="virtual:2").device == torch.device(DEVICE, 2)
    assert torch.virtual.is_initialized()
    assert [generator.initial_seed() for generator in torch.virtual.default_generators] == [7] * 3
    assert torch.accelerator.get_memory_info(0) == (2**30, 2**30)
    rankwise.virtual.install(devices=3, memory=2**30)
    with pytest.raises(UsageError, match="in use already"):
        rankwise.virtual.install(devices=4)
    with pytest.raises(RuntimeError, match="invalid device ordinal 3"):
        torch.ones(1, device="virtual:3")


@pytest.mark.parametrize(
    "arguments", [{"devices": 0}, {"devices": 128}, {"devices": "2"}, {"memory": "lots"}, {"memory": 0}]
)
def test_bad_arguments_are_refused_before_anything_is_installed(arguments):
    with pytest.raises(UsageError, match=repr(*arguments.values())):
        rankwise.virtual.install(**arguments)


@passes_on(1)
def test_a_fork_of_a_process_that_used_the_device_cannot_use_it():
    values = torch.ones(2, device=DEVICE)
    if (child := os.fork()) == 0:
        try:
            values + 1
        except RuntimeError as error:
            os._exit(0 if "forked subprocess" in str(error) else 2)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@passes_on(1)
def test_each_thread_has_its_own_device_and_stream():
    seen = []
    with torch.virtual.stream(torch.virtual.Stream(1)):
        assert torch.ones(1, device=DEVICE).device.index == 1
        thread = threading.Thread(target=lambda: seen.append(torch.virtual.current_stream()))
        thread.start()
        thread.join()
    assert seen == [torch.virtual.default_stream(0)] == [torch.virtual.current_stream()]
    assert torch.virtual.current_stream(1) == torch.virtual.default_stream(1)


@passes_on(1)
def test_events_time_the_work_between_them():
    start, end = (torch.virtual.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.ones(64, device=DEVICE).sum()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0
    assert isinstance(end, torch.virtual.Event)
    side = torch.virtual.Stream()
    side.record_event(start).wait(torch.virtual.current_stream())
    side.wait_event(end)


@passes_on(1)
def test_only_scalars_and_indices_may_stay_on_the_host():
    values, host = torch.arange(3.0, device=DEVICE), torch.arange(3.0)
    assert (values * torch.tensor(2.0))[torch.tensor([2])].item() == 4
    assert (torch.tensor(1.0) + values).device == values.device
    for mix in (
        lambda: values + host,
        lambda: host + values.sum(),
        lambda: values + values.to("virtual:1"),
        lambda: torch.cat([values, host]),
        lambda: host[values.long()],
        lambda: values.index_select(0, host.long()),
        lambda: torch.tensor(1.0).add_(values.sum()),
        lambda: torch.add(values, 1, out=host),
        lambda: nn.Conv1d(1, 1, 1)(values[None]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(TypeError, match="to numpy"):
        values.numpy()


@passes_on(1)
def test_generators_belong_to_their_device():
    before = torch.get_rng_state()
    torch.virtual.manual_seed_all(1)
    state = torch.virtual.get_rng_state()
    first, second = torch.rand(8, device=DEVICE), torch.rand(8, device=DEVICE)
    assert not torch.equal(first, second)
    assert torch.equal(torch.rand(8, device="virtual:1").cpu(), first.cpu())
    assert torch.equal(torch.rand(8, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(1)), first)
    torch.virtual.set_rng_state(state)
    assert torch.equal(torch.rand(8, device=DEVICE), first)

    kept = nn.functional.dropout(torch.ones(10_000, device=DEVICE), 0.25)
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    assert kept.mean().item() == pytest.approx(1, abs=0.03)
    assert sorted(torch.randperm(5, device=DEVICE).tolist()) == [0, 1, 2, 3, 4]
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(1, device=DEVICE, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(1, generator=torch.Generator(DEVICE))


@passes_on(1)
def test_autocast_follows_cudas_lists():
    full = torch.rand(2, 2, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        half = full @ full
        assert half.dtype == half.relu().dtype == half.softmax(0, torch.bfloat16).dtype == torch.bfloat16
        assert half.softmax(0).dtype == half.sum().dtype == half.exp().dtype == torch.float32
        assert torch.dot(half[0], full[0]).dtype == half.norm().dtype == torch.float32
        assert (full.double() @ full.double()).dtype == torch.float64
        assert (full.cpu() @ full.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(full, full)


@passes_on(1)
def test_a_registered_range_is_pinned_throughout():
    shared = torch.zeros(4096, dtype=torch.uint8).share_memory_()
    start, inside = shared.data_ptr(), torch.from_numpy(shared.numpy()[1000:])
    assert not shared.is_pinned()
    torch.virtual.host_register(start, 2000)
    assert shared.is_pinned()
    assert inside.is_pinned()
    assert not torch.from_numpy(shared.numpy()[2000:]).is_pinned()
    with pytest.raises(RuntimeError, match="pinned already"):
        torch.virtual.host_register(start + 1999, 10)
    torch.virtual.host_unregister(start)
    assert not inside.is_pinned()
    with pytest.raises(RuntimeError, match="no registered range"):
        torch.virtual.host_unregister(start)
    assert shared.pin_memory().is_pinned()
    if not IS_OLD_TORCH:
        torch.accelerator.empty_host_cache()


@passes_on(1)
def test_statistics_follow_the_caching_allocator():
    small, large = torch.empty(1, device=DEVICE), torch.ones(MIB, device=DEVICE) * 2
    assert (in_bytes("requested"), in_bytes("allocated")) == (4 + 4 * MIB, 512 + 4 * MIB)
    assert torch.accelerator.max_memory_allocated() == 512 + 8 * MIB
    assert torch.accelerator.memory_allocated(1) == 0

    side = torch.Stream(DEVICE)
    large.record_stream(side)
    del small, large
    torch.accelerator.current_stream().synchronize()
    assert (in_bytes("allocated"), in_bytes("active"), in_bytes("reserved")) == (0, 4 * MIB, 10 * MIB)
    side.synchronize()
    assert (in_bytes("active"), in_bytes("reserved")) == (0, 10 * MIB)
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    assert in_bytes("reserved") == torch.accelerator.max_memory_allocated() == 0


@passes_on(1)
def test_a_kernels_temporaries_count_while_it_runs():
    values = torch.rand(MIB, device=DEVICE)
    middle = values.median()
    assert torch.accelerator.max_memory_allocated() >= 8 * MIB
    assert in_bytes("allocated") == values.nbytes + 512
    assert middle.item() == values.cpu().median().item()


@passes_on(1)
def test_held_memory_does_not_pile_up_when_the_host_never_waits():
    side = torch.Stream(DEVICE)
    for _ in range(3000):
        torch.ones(1, device=DEVICE).record_stream(side)
    assert 0 < in_bytes("active") <= 1024 * 512


@passes_on(1, init=False)
def test_capacity():
    rankwise.virtual.install(memory="8MiB")
    column = torch.ones(MIB, 1, device=DEVICE)
    for too_much in (
        lambda: torch.empty(MIB + 1, device=DEVICE),
        lambda: torch.empty(2**50, device=DEVICE),
        lambda: column @ column.t(),
        lambda: column.new_empty(0).resize_(2 * MIB),
    ):
        with pytest.raises(torch.OutOfMemoryError, match=r"total capacity of 8\.00 MiB of which 4\.00 MiB"):
            too_much()
    column.record_stream(torch.Stream(DEVICE))
    column = None
    assert torch.ones(2 * MIB, device=DEVICE).shape == (2 * MIB,)
    assert torch.accelerator.memory_stats()["num_ooms"] == 4


@passes_on(1)
def test_history_has_the_shape_of_cudas():
    memory = torch.virtual.memory
    memory._record_memory_history()
    kept, dropped = torch.empty(3, device=DEVICE), torch.empty(5, device=DEVICE)
    dropped.record_stream(torch.Stream(DEVICE))
    del dropped
    states = [block["state"] for segment in memory._snapshot()["segments"] for block in segment["blocks"]]
    assert states == ["active_allocated", "active_pending_free"]
    torch.accelerator.synchronize()
    trace = memory._snapshot()["device_traces"][0]
    expected = [("alloc", 12), ("alloc", 20), ("free_requested", 20), ("free_completed", 20)]
    assert [(entry["action"], entry["size"]) for entry in trace] == expected
    assert trace[0]["addr"] == kept.data_ptr()
    assert trace[0]["frames"][0]["name"] == "test_history_has_the_shape_of_cudas"


@passes_on(1)
def test_tensors_survive_saving_copying_and_resizing():
    values = torch.arange(6.0, device="virtual:1")
    file = io.BytesIO()
    torch.save([values, values[2:]], file)
    file.seek(0)
    for whole, part in (torch.load(file), copy.deepcopy([values, values[2:]])):
        whole.add_(1)
        assert (part.device, part.tolist()) == (values.device, [3, 4, 5, 6])
    assert values.clone().resize_(100)[:6].tolist() == values.tolist()
    assert torch.add(values, 1, out=values.new_empty(0)).sum().item() == 21
    assert values._lazy_clone().add_(1).tolist() == (values + 1).tolist()
    assert values.set_().shape == (0,)


@passes_on(1)
def test_sparse_gradients():
    weights = []
    for device in ("cpu", "virtual:1"):
        torch.manual_seed(0)
        table = nn.Embedding(10, 4, sparse=True).to(device)
        optimizer = torch.optim.SparseAdam(table.parameters())
        for rows in ([1, 2, 2], [2, 5]):
            table(torch.tensor(rows, device=device)).square().sum().backward()
            optimizer.step()
        assert table.weight.grad.is_sparse
        weights.append(table.weight.cpu())
    assert torch.equal(*weights)


@passes_on(1)
def test_a_custom_operator_runs_its_cpu_kernel():
    cached = torch.ones(2)

    @torch.library.custom_op("tests::constant", mutates_args=(), device_types="cpu")
    def constant(values: torch.Tensor) -> torch.Tensor:
        return cached

    result = constant(torch.zeros(2, device=DEVICE)).add_(1)
    assert (result.device.type, result.tolist(), cached.tolist()) == (DEVICE, [2, 2], [1, 1])


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda values: torch.quantize_per_tensor(values, 0.1, 0, torch.qint8), "quantized"),
        (lambda values: torch.cudnn_affine_grid_generator(values, 1, 1, 1, 1), "cudnn_affine_grid_generator"),
        (lambda values: torch.sparse.mm(values[0].to_sparse_csr(), values[0].t(), "amax"), "sparse.mm"),
        (lambda values: torch.virtual.graph, "torch.virtual.graph"),
        (lambda values: torch.distributed.recv(values), "any source"),
    ],
)
@passes_on(1, sanitize=False)
def test_an_unsupported_feature_names_itself(use, name):
    with pytest.raises(Exception, match=f"{name}.* is not supported on the virtual device.*--device cpu"):
        use(torch.ones(1, 2, 3, device=DEVICE))
