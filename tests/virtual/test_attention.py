"""Fused attention: its operators, the choice among them, and its results against one CPU process."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.support import IS_OLD_TORCH, run_on_ranks
from tests.virtual.test_as_cuda import needs_cpu_or_cuda_wheel

on_both = pytest.mark.parametrize(
    "device", ["virtual", pytest.param("virtual-cuda", marks=needs_cpu_or_cuda_wheel)]
)
KERNELS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION")


def only(kernel):
    return torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel))


class FusedCalls(TorchDispatchMode):
    """Notes the fused operators that run, and holds their results against what torch expects of CUDA's."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **(options or {}))
        if "scaled_dot_product" in str(operator):
            self.names.append(operator.overloadpacket.__name__.removeprefix("_scaled_dot_product_"))
            expected = operator(*tree_map_only(torch.Tensor, without_data, arguments), **(options or {}))
            found, wanted = [*map(layout, results)], [*map(layout, expected)]
            assert found == wanted, (operator, found, wanted)
        return results


def without_data(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def layout(result):
    if not torch.is_tensor(result):
        return result
    strides = [stride for stride, size in zip(result.stride(), result.shape, strict=True) if size > 1]
    return result.dtype, result.shape, strides if result.numel() else None


def make_inputs(key_heads=4):
    torch.manual_seed(0)
    return [torch.randn(2, 8, heads, 4).transpose(1, 2) for heads in (4, key_heads, key_heads)]


def output_and_gradients(attend, inputs, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = attend(*inputs, **options)
    return [output.detach(), *torch.autograd.grad(output, inputs, output.detach())]


@on_both
def test_it_is_sharded_by_batch_and_by_head(device):
    def program(world):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        def spread(value, placement):
            return distribute_tensor(value, world.mesh(), [placement]) if torch.is_tensor(value) else value

        mask = torch.eye(8).expand(2, 4, 8, 8).contiguous()
        for placement in (Shard(0), Shard(1), Replicate()):
            for key_heads, options in (
                (4, {"is_causal": True, "scale": 0.3}),
                (4, {"attn_mask": mask}),
                (2, {"is_causal": True, "enable_gqa": True}),
            ):
                if IS_OLD_TORCH and "attn_mask" in options:
                    continue  # Its DTensor fails on a mask that needs no gradient.
                inputs = make_inputs(key_heads)
                results = output_and_gradients(
                    scaled_dot_product_attention,
                    [spread(tensor, placement) for tensor in inputs],
                    **{name: spread(value, placement) for name, value in options.items()},
                )
                expected = output_and_gradients(scaled_dot_product_attention, inputs, **options)
                assert_close([result.full_tensor().cpu() for result in results], expected)

    ran = run_on_ranks(program, device=device)
    assert not ran.findings, ran


@on_both
def test_context_parallel(device):
    def program(world):
        from torch.distributed.tensor.experimental import context_parallel
        from torch.distributed.tensor.experimental._attention import context_parallel_unshard

        inputs, mesh = [tensor.contiguous() for tensor in make_inputs()], world.mesh()
        expected = output_and_gradients(scaled_dot_product_attention, inputs, is_causal=True)
        # Flash pads these heads, and an old DTensor gathers the sequence to cut the padding off.
        kernels = [name for name in KERNELS if not (IS_OLD_TORCH and name == "FLASH_ATTENTION")]
        for choice in (contextlib.nullcontext(), *map(only, kernels)):
            parts = [tensor.to(world.device) for tensor in inputs]
            with context_parallel(mesh, buffers=parts, buffer_seq_dims=[2] * 3), choice:
                assert parts[0].size(2) == 8 // dist.get_world_size()
                attend = torch.nn.functional.scaled_dot_product_attention
                results = context_parallel_unshard(
                    mesh, output_and_gradients(attend, parts, is_causal=True), [2] * 4
                )
            assert_close([result.cpu() for result in results], expected)

    ran = run_on_ranks(program, device=device)
    assert not ran.findings, ran


@on_both
def test_compiled(device):
    def program(world):
        compiled = torch.compile(scaled_dot_product_attention, backend="aot_eager")
        halves, _ = sample(world.device, torch.bfloat16)
        assert_close(compiled(*halves), scaled_dot_product_attention(*halves))
        torch.compiler.reset()
        results = output_and_gradients(compiled, [t.to(world.device) for t in make_inputs()], is_causal=True)
        expected = output_and_gradients(scaled_dot_product_attention, make_inputs(), is_causal=True)
        assert_close([result.cpu() for result in results], expected)

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran


@on_both
def test_asking_for_a_gpus_kernel(device):
    def program(world):
        inputs = [tensor.to(world.device) for tensor in make_inputs()]
        expected = scaled_dot_product_attention(*make_inputs())
        for kernel in KERNELS:
            with only(kernel):
                assert_close(scaled_dot_product_attention(*inputs).cpu(), expected)
                assert not scaled_dot_product_attention(*inputs, dropout_p=1.0).any()

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran


def sample(device, dtype, width=16, value_width=None, key_heads=4, length=6, key_length=6, **options):
    torch.manual_seed(0)
    shapes = (length, 4, width), (key_length, key_heads, width), (key_length, key_heads, value_width or width)
    inputs = [torch.randn(2, *shape).to(device, dtype).transpose(1, 2) for shape in shapes]
    if (mask := options.pop("mask", None)) is not None:
        bias = torch.randn(length, key_length).to(device, torch.float32 if mask == "float32" else dtype)
        bias[0] = -torch.inf
        options["attn_mask"] = bias > -1 if mask == "bool" else bias.requires_grad_(mask == "learned")
    return inputs, options


CHOICES = [
    (torch.bfloat16, {}, "cudnn"),
    (torch.float16, {"is_causal": True, "key_heads": 2, "enable_gqa": True}, "cudnn"),
    (torch.bfloat16, {"mask": "bool"}, "cudnn"),
    (torch.bfloat16, {"mask": "float32"}, "cudnn"),
    (torch.bfloat16, {"value_width": 8, "key_heads": 2, "enable_gqa": True, "is_causal": True}, "cudnn"),
    (torch.bfloat16, {"width": 12}, "flash"),
    (torch.bfloat16, {"length": 1, "key_length": 1}, "flash"),
    (torch.bfloat16, {"width": 264}, "efficient"),
    (torch.bfloat16, {"mask": "learned"}, "efficient"),
    (torch.float32, {"is_causal": True, "key_length": 9, "scale": 0.1}, "efficient"),
    (torch.float32, {"mask": "learned", "value_width": 8}, "efficient"),
    (torch.float32, {"width": 2}, None),
    (torch.float64, {}, None),
]


@on_both
def test_the_choice_is_an_h100s_and_the_results_are_laid_out_as_cudas(device):
    def results_on(device, dtype, case):
        inputs, options = sample(device, dtype, **case)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        output = scaled_dot_product_attention(*inputs, **options)
        learned = [options["attn_mask"]] if case.get("mask") == "learned" else []
        return [t.cpu() for t in (output, *torch.autograd.grad(output, inputs + learned, output.detach()))]

    def program(world):
        for dtype, case, kernel in CHOICES:
            with FusedCalls() as calls:
                results = results_on(world.device, dtype, case)
            assert calls.names == ([f"{kernel}_attention", f"{kernel}_attention_backward"] if kernel else [])
            with only("MATH"):
                expected = results_on("cpu", dtype, case)
            tolerance = 2e-5 if dtype.itemsize > 2 else 0.1
            assert_close(results, expected, atol=tolerance, rtol=tolerance)

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran


@pytest.mark.parametrize("length", [100, 140, 200, 260])
def test_the_results_do_not_depend_on_how_many_heads_are_computed_together(length):
    """At these lengths the host takes two samples, one sample, a group of heads and one head at a time."""

    def program(world):
        torch.manual_seed(0)
        shapes = (6, length, 16), (3, length, 16), (3, length, 8)
        inputs = [torch.randn(3, *shape) for shape in shapes]
        options = {"is_causal": True, "enable_gqa": True}
        with only("CUDNN_ATTENTION"):
            on_device = [tensor.to(world.device) for tensor in inputs]
            results = output_and_gradients(scaled_dot_product_attention, on_device, **options)
        expected = output_and_gradients(scaled_dot_product_attention, inputs, **options)
        assert_close([result.cpu() for result in results], expected, atol=1e-4, rtol=1e-4)

    ran = run_on_ranks(program, ranks=1, device="virtual")
    assert not ran.findings, ran


@on_both
def test_dropout_follows_the_devices_generator_and_backward_drops_the_same(device):
    def program(world):
        (query, key, _), _ = sample(world.device, torch.float32, length=16, key_length=16)
        value = torch.eye(16, device=world.device).repeat(2, 4, 1, 1)  # The output is then the weights.
        for kernel in KERNELS:
            with only(kernel):
                torch.manual_seed(1)
                results = output_and_gradients(
                    scaled_dot_product_attention, (query, key, value), dropout_p=0.25
                )
                assert not scaled_dot_product_attention(query, key, value, dropout_p=0.25).equal(results[0])
                torch.manual_seed(1)
                assert scaled_dot_product_attention(query, key, value, dropout_p=0.25).equal(results[0])
            kept = results[0] != 0
            assert 0.7 < kept.float().mean() < 0.8

            def by_hand(query, key, value, kept=kept):
                return ((query @ key.mT / 4).softmax(-1) * kept / 0.75) @ value

            assert_close(results, output_and_gradients(by_hand, (query, key, value)))

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran


@on_both
def test_no_kernel_is_charged_for_dense_scores(device):
    def program(world):
        inputs, _ = sample(world.device, torch.float32, width=8, length=512, key_length=512)
        for kernel in KERNELS:
            with only(kernel):
                torch.accelerator.reset_peak_memory_stats()
                output_and_gradients(scaled_dot_product_attention, inputs, dropout_p=0.5)
                assert torch.accelerator.max_memory_allocated() < 9 * inputs[0].nbytes

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran


def test_a_kernel_that_a_gpu_would_refuse_runs_with_a_warning():
    def program(world):
        inputs, _ = sample(world.device, torch.float32)
        with only("FLASH_ATTENTION"), pytest.warns(UserWarning, match="No available kernel"):
            scaled_dot_product_attention(*inputs)

    ran = run_on_ranks(program, ranks=1, device="virtual")
    assert not ran.findings, ran


def test_the_flash_operator_lines_up_the_last_query_with_the_last_key():
    def program(world):
        inputs, _ = sample(world.device, torch.float32, key_length=9)
        visible = torch.ones(6, 9, dtype=torch.bool, device=world.device).tril(3)
        output, *_ = torch._scaled_dot_product_flash_attention(*inputs, is_causal=True)
        assert_close(output, scaled_dot_product_attention(*inputs, visible))

    ran = run_on_ranks(program, ranks=1, device="virtual")
    assert not ran.findings, ran


def test_attention_is_put_off_until_a_late_peer_has_sent_its_keys():
    def program(world):
        (query, key, value), _ = sample(world.device, torch.bfloat16)
        expected = scaled_dot_product_attention(query, key * 2, value).cpu()
        key, hosts = key.contiguous(), dist.new_group(backend="gloo")
        dist.barrier()  # The first call waits for the peer, to connect.
        if world.rank == 1:
            dist.barrier(hosts)
        dist.all_reduce(key)
        output = scaled_dot_product_attention(query, key, value)
        if world.rank == 0:
            dist.barrier(hosts)
        assert_close(output.cpu(), expected)

    ran = run_on_ranks(program, device="virtual")
    assert not ran.findings, ran
