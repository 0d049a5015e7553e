"""`virtual-xpu` answers as an Intel GPU, and differs from `virtual-cuda` where XPU differs from CUDA."""

import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rankwise.config.settings import Settings
from rankwise.devices.pinning import find_registrar
from rankwise.doctor.examination import PROBES, probe
from rankwise.session.device_choice import choose
from rankwise.staging import Stager, is_pinned
from tests.support import IS_OLD_TORCH, run_on_ranks
from tests.virtual.test_as_cuda import needs_cpu_or_cuda_wheel
from tests.virtual.test_cuda_surface import declared_members, other_failure, sample_arguments
from tests.virtual.test_training import batch, make_model, on_one_cpu, sharded, train

pytestmark = [pytest.mark.slow, needs_cpu_or_cuda_wheel]
NO_FLOAT64 = Settings(virtual_xpu_float64=False)


def on_xpu(program, **options):
    return run_on_ranks(program, device="virtual-xpu", **options)


def passes(program, **options):
    ran = on_xpu(program, **options)
    assert not ran.findings, ran


def on_both(program, **options):
    runs = [run_on_ranks(program, device=device, **options) for device in ("virtual-cuda", "virtual-xpu")]
    assert not any(ran.findings for ran in runs), runs
    return [ran.values[0] for ran in runs]


def test_it_is_marked_and_has_no_cuda():
    assert str(choose("virtual-xpu", 2, Settings())) == (
        "virtual-xpu (xccl): the virtual device posing as XPU, not a GPU"
    )
    assert "XPU with no float64, not a GPU" in str(choose("virtual-xpu", 2, NO_FLOAT64))

    def program():
        assert (torch.xpu.is_available(), torch.xpu.device_count()) == (True, 2)
        assert (dist.is_xccl_available(), dist.is_nccl_available()) == (True, False)
        assert (torch.cuda.is_available(), torch.version.cuda) == (False, None)
        assert torch.accelerator.current_accelerator().type == "xpu"
        assert not choose("auto", 1, Settings()).device.is_real
        for name in ("cudart", "default_stream", "nvtx", "host_register", "memory_summary"):
            assert not hasattr(torch.xpu, name)
        assert not hasattr(torch.xpu.Stream(), "cuda_stream")
        assert torch.xpu.Stream().sycl_queue != torch.xpu.current_stream().sycl_queue

    passes(program, ranks=1, init=False)


def test_every_function_of_torch_xpu_works_or_is_refused_by_name():
    properties = list(declared_members("_XpuDeviceProperties", "__init__.pyi"))

    def program():
        warnings.simplefilter("ignore")
        assert [name for name in properties if not hasattr(torch.xpu.get_device_properties(0), name)] == []
        failures = {}
        for module in (torch.xpu, torch.xpu.memory, torch.xpu.random):
            for name in filter(lambda name: callable(getattr(module, name)), module.__all__):
                function = getattr(module, name)
                failures[name] = other_failure(function, *sample_arguments(function, "xpu"))
        assert len(failures) > 40
        assert {name: failure for name, failure in failures.items() if failure} == {}

    passes(program, ranks=1)


def test_ddp_and_fsdp2_match_the_cpu():
    def program(world):
        torch.xpu.set_device(world.rank)
        dist.init_process_group("xccl")
        assert isinstance(dist.group.WORLD._get_backend(torch.device("xpu")), dist.ProcessGroupXCCL)
        mesh = dist.init_device_mesh("xpu", (1, 2), mesh_dim_names=("replicate", "shard"))
        replicated = nn.parallel.DistributedDataParallel(make_model().xpu(), device_ids=[world.rank])
        for model in (replicated, torch.compile(replicated, backend="aot_eager"), sharded(mesh=mesh)):
            replicated.module.load_state_dict(make_model().state_dict())
            torch.testing.assert_close(train(model, batch(world.rank).xpu()), on_one_cpu())
        with torch.autocast("xpu"):
            assert replicated(batch(0).xpu()).dtype == torch.float16

    passes(program, init=False)


def test_the_doctor_sees_what_it_lacks():
    expected = {
        "float8_e4m3fn": "unsupported",
        "bfloat16": "works",
        "batch_p2p": "works",
        "torch_stager_pins": "wrong",
        "stager_pins": "works",
        "pin_in_place": "works",
    }
    found = probe(choose("virtual-xpu", 2, Settings()).device, 2, {name: PROBES[name] for name in expected})
    assert {name: found[name].support for name in expected} == expected
    assert "in a reduction" in found["float8_e4m3fn"].detail


def test_the_stager_pins_through_level_zero_and_torch_does_not_see_it():
    def program():
        assert find_registrar().register.__module__ == "rankwise.devices.pinning.level_zero"
        staged = Stager(pin_memory=True, share_memory=True).stage({"weight": torch.arange(4.0).xpu()})[
            "weight"
        ]
        assert (staged.tolist(), is_pinned(staged), staged.is_pinned()) == ([0, 1, 2, 3], True, False)
        assert torch.ones(1).pin_memory().is_pinned()
        with pytest.raises(OSError, match="zexDriverImportExternalPointer"):
            find_registrar().register(staged.data_ptr(), 4)

    passes(program, ranks=1)


@pytest.mark.skipif(IS_OLD_TORCH, reason="its meshes split groups only on CUDA")
def test_a_mesh_cannot_split_a_group_that_is_bound_to_a_device():
    def program(world):
        dist.init_process_group("xccl", device_id=world.device)
        dist.init_device_mesh("xpu", (2, 1))

    (finding,) = on_xpu(program, init=False).findings
    assert "does not support splitting" in finding.message


def test_a_premultiplied_sum_changes_the_input():
    def program(world):
        whole, part = torch.ones(2, device=world.device), torch.empty(1, device=world.device)
        dist.reduce_scatter_tensor(part, whole, dist._make_nccl_premul_sum(3.0))
        return part.tolist(), whole.tolist()

    assert on_both(program) == [([6], [1, 1]), ([6], [3, 3])]


def test_a_column_is_scattered_as_if_it_had_no_gaps():
    def program(world):
        part = torch.empty(1, device=world.device)
        dist.reduce_scatter_tensor(part, torch.arange(4.0, device=world.device).view(2, 2)[:, 0])
        return part.item()

    assert on_xpu(program, sanitize=False).values == [0, 2]  # The column's sums are 0 and 4.
    assert on_xpu(program).codes == ["non-dense"]
    refused = run_on_ranks(program, device="virtual-cuda", sanitize=False)
    assert "must be contiguous" in refused.findings[0].message


def test_the_output_of_an_all_to_all_is_freed_late():
    def program(world):
        sent = torch.ones(256, device=world.device)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, async_op=True).wait()
        del received
        statistics = torch.accelerator.memory_stats()
        return statistics["active_bytes.all.current"] - statistics["allocated_bytes.all.current"]

    assert on_both(program, sanitize=False) == [0, 1024]


def test_a_call_outlasts_the_time_out_of_its_group():
    def program(world):
        group = dist.new_group(backend="xccl", timeout=timedelta(seconds=2))
        total = torch.ones(1, device=world.device)
        dist.all_reduce(total, group=group)
        total.item()
        time.sleep(3 * world.rank)
        dist.all_reduce(total, group=group)
        return total.item()

    assert on_xpu(program).values == [4, 4]


def test_a_hang_is_still_proved():
    def program(world):
        received = torch.empty(1, device=world.device)
        dist.recv(received, 1 - world.rank)
        received.item()

    assert on_xpu(program).codes == ["deadlock"]


def test_a_card_with_no_float64():
    def program(world):
        assert not torch.xpu.get_device_properties().has_fp64
        single, double = torch.ones(2).xpu(), torch.ones(2, dtype=torch.float64).xpu()
        assert (double.tolist(), double[0].item(), double.clone().cpu().sum()) == ([1, 1], 1, 2)
        assert "1.5000" in repr(single * 1.5)
        for call in (single.double, double.float, double.sum, lambda: single.sum(dtype=torch.float64)):
            with pytest.raises(RuntimeError, match="Required aspect fp64 is not supported"):
                call()
        replicated = nn.parallel.DistributedDataParallel(make_model().xpu())
        torch.testing.assert_close(train(replicated, batch(world.rank).xpu()), on_one_cpu())

    passes(program, settings=NO_FLOAT64)


def test_cuda_is_hard_coded_there_and_races_are_still_found():
    def program():
        values = torch.ones(2).xpu()
        torch.amp.GradScaler()
        with torch.xpu.stream(torch.xpu.Stream()):
            values.add_(1)
        values.sum()

    assert sorted(on_xpu(program, ranks=1).codes) == ["cuda-gated-feature", "stream-race"]
    assert on_xpu(lambda: torch.ones(1).cuda(), ranks=1).codes == ["hard-coded-device"]
