"""Tracking through an accelerator's own allocator trace, and through the runner."""

import contextlib
import types

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.memory import track
from rankwise.records.run import MemoryCurve
from tests.support import run_on_ranks

MiB = 2**20


def block(mebibytes, device="virtual"):
    return torch.empty(mebibytes * MiB, dtype=torch.uint8, device=device)


def on_one_device(function, **options):
    return run_on_ranks(function, ranks=1, device="virtual", **options)


def value_of(function):
    ran = on_one_device(function)
    assert not ran.verdict.failed, ran
    return ran.values[0]


def test_figures_agree_with_the_allocators_own():
    def measure():
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).to("virtual")
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_stats()["requested_bytes.all.current"]
        with track() as tracker:
            model(torch.ones(64, 256, device="virtual")).sum().backward()
            block(1).untyped_storage().resize_(2 * MiB)
        return tracker.peak_bytes, torch.accelerator.memory_stats()["requested_bytes.all.peak"] - before

    ours, theirs = value_of(measure)
    assert ours == theirs > 3 * MiB


def test_the_device_is_the_one_that_is_used_unless_named():
    def measure():
        seen = []
        for named, used in [(None, "virtual:0"), (None, "cpu"), ("virtual", "cpu"), ("cpu", "virtual:0")]:
            with track(device=named) as tracker:
                block(2, used)
            seen.append((tracker.usage.device, tracker.peak_bytes // MiB))
        return seen

    assert value_of(measure) == [("virtual:0", 2), ("cpu", 2), ("virtual:0", 0), ("cpu", 0)]


def test_phases_and_nesting_split_the_trace_at_the_right_event():
    def measure():
        with track() as outer:
            for size in range(1, 30):
                with outer.phase(str(size)):
                    block(size)
            with track() as inner:
                block(2)
        return [usage.peak_bytes // MiB for usage in outer.phases.values()], inner.peak_bytes

    assert value_of(measure) == (list(range(1, 30)), 2 * MiB)


def test_a_temporary_inside_a_kernel_is_seen():
    def measure():
        values = torch.zeros(MiB, device="virtual")
        with track() as tracker:
            values.median()
        return tracker.usage.kinds["temporaries"]

    assert value_of(measure) >= 4 * MiB


def test_a_stream_keeps_freed_memory_active():
    def measure():
        with track() as tracker:
            block(4).record_stream(torch.Stream("virtual"))
            block(5)
        return tracker.peak_bytes, tracker.peak_active_bytes, tracker.usage.kinds

    allocated, active, kinds = value_of(measure)
    assert (allocated, active, kinds["freed but still held by a stream"]) == (5 * MiB, 9 * MiB, 4 * MiB)


def test_a_history_that_is_switched_off_never_passes():
    def measure():
        with track("1MiB"):
            block(8)
            torch.virtual.memory._record_memory_history(None)

    ran = on_one_device(measure)
    assert "cannot be measured: its allocation history was stopped" in ran.findings[0].message


def test_the_users_own_history_goes_on_and_can_be_analysed(memory_command, tmp_path):
    path = tmp_path / "snapshot.pickle"

    def measure():
        torch.virtual.memory._record_memory_history()
        block(9)
        with track() as tracker:
            block(2)
        torch.virtual.memory._dump_snapshot(path)
        return tracker.peak_bytes

    assert value_of(measure) == 2 * MiB
    (device,) = memory_command(path).document["devices"]
    assert (device["peak_bytes"], device["peak"]["holdings"][0]["path"]) == (9 * MiB, __file__)


def test_a_budget_past_the_devices_capacity_is_slack():
    def measure():
        rankwise.virtual.install(memory="8MiB")
        with track("9MiB"):
            block(4)

    (finding,) = on_one_device(measure, init=False).findings
    assert (finding.code, finding.severity) == ("slack-budget", "warning")
    assert "the device has only 8.0 MiB" in finding.message


@pytest.mark.parametrize("device", ["cpu", "virtual"])
def test_each_rank_has_its_own_budget_and_curve(device):
    def measure():
        with track("3MiB"):
            kept = block(2 + 2 * dist.get_rank(), device)
            dist.barrier()
        return kept.numel()

    ran = run_on_ranks(measure, device=device)
    assert [(finding.code, finding.ranks) for finding in ran.findings] == [("over-budget", (1,))]
    curves = {curve.rank: curve for curve in ran.result.attachments if isinstance(curve, MemoryCurve)}
    assert (curves[1].peak_bytes // MiB, curves[1].budget_bytes) == (4, 3 * MiB)
    assert max(active for _, _, active in curves[1].points) == curves[1].peak_bytes


def test_an_untracked_failure_in_backward_is_explained_as_it_stood():
    def run_out():
        rankwise.virtual.install(memory="40MiB")
        weight = torch.nn.Parameter(torch.zeros(4, MiB, device="virtual"))
        sum(weight[row].sum() for row in range(4)).backward()

    (finding,) = on_one_device(run_out, init=False).findings
    assert (finding.code, finding.ranks) == ("out-of-memory", (0,))
    assert "cannot allocate 16.0 MiB on virtual:0, with 32.0 MiB of 40.0 MiB in use" in finding.message
    assert "summing gradients in backward" in finding.hint
    assert any(at.source.startswith("weight = ") and "parameters" in at.note for at in finding.locations)


def test_an_untracked_failure_on_the_host_names_the_variables():
    def run_out():
        batches = [torch.ones(MiB), torch.ones(MiB)]
        return batches, block(2**40, "cpu")

    (finding,) = run_on_ranks(run_out, ranks=1).findings
    assert finding.code == "out-of-memory"
    assert finding.locations[1].source.startswith("batches = ")
    assert finding.locations[1].note == "8.0 MiB other tensors in 2 blocks (held by `batches`)"


def test_a_fork_starts_afresh_and_leaves_its_parent_alone():
    def in_worker(_batch):
        with track() as tracker:
            block(8, "cpu")
        return tracker.peak_bytes

    def measure():
        with track() as tracker:
            peaks = list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_worker))
            block(1, "cpu")
        return [*peaks, tracker.peak_bytes]

    assert run_on_ranks(measure, ranks=1).values == [[8 * MiB, MiB]]


def test_frees_on_gloos_threads_are_seen():
    def measure():
        with track() as tracker:
            for _ in range(50):
                dist.all_gather_into_tensor(torch.empty(2 * 4096), torch.ones(4096))
                dist.all_reduce(torch.ones(4096), async_op=True).wait()
                tracker.step()
            dist.barrier()
        return tracker.usage.final_bytes

    ran = run_on_ranks(measure, sanitize=False)
    assert not ran.verdict.failed, ran
    assert max(ran.values) < 8 * 4 * 4096


def keep_every_microbatch(world, is_tracked):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def loss(output, _target):
        if len(stage.output_chunks) == 4:
            block(2**20)
        return output.sum()

    stage = PipelineStage(torch.nn.Linear(2, 2**16, device=world.device), 0, 1, world.device)
    schedule = ScheduleGPipe(stage, 4, loss_fn=loss)
    batch = torch.ones(16, 2, device=world.device)
    with track() if is_tracked else contextlib.nullcontext():
        schedule.step(batch, target=batch)


@pytest.mark.slow
@pytest.mark.parametrize("is_tracked", [False, True])
def test_the_outputs_of_a_last_pipeline_stage_are_named(is_tracked):
    (finding,) = run_on_ranks(keep_every_microbatch, is_tracked, ranks=1, device="virtual").findings
    assert finding.locations[1].source.startswith("schedule.step(")
    assert finding.locations[1].note == (
        "3.0 MiB activations in 3 blocks (the last pipeline stage's outputs, held by `stage.output_chunks`)"
    )


def test_a_holder_is_found_inside_objects_and_behind_another_error():
    def run_out():
        trainer = types.SimpleNamespace(metrics={"auc": types.SimpleNamespace(seen=[(torch.ones(MiB),)])})
        try:
            block(2**40, "cpu")
        except RuntimeError as error:
            raise ValueError(len(trainer.metrics)) from error

    (finding,) = run_on_ranks(run_out, ranks=1).findings
    assert finding.locations[1].note == "4.0 MiB other tensors (held by `trainer.metrics.seen`)"
