"""Fused attention on DTensors and in compiled code, against one CPU process."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from tests.support import run_on_ranks
from tests.virtual.test_as_cuda import needs_cpu_or_cuda_wheel

on_both = pytest.mark.parametrize(
    "device", ["virtual", pytest.param("virtual-cuda", marks=needs_cpu_or_cuda_wheel)]
)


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
        parts = [tensor.to(world.device) for tensor in inputs]
        with context_parallel(mesh, buffers=parts, buffer_seq_dims=[2] * 3):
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
        results = output_and_gradients(compiled, [t.to(world.device) for t in make_inputs()], is_causal=True)
        expected = output_and_gradients(scaled_dot_product_attention, make_inputs(), is_causal=True)
        assert_close([result.cpu() for result in results], expected)

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran


@on_both
def test_asking_for_a_gpus_kernel(device):
    def program(world):
        from torch.nn.attention import SDPBackend, sdpa_kernel

        inputs = [tensor.to(world.device) for tensor in make_inputs()]
        expected = scaled_dot_product_attention(*make_inputs())
        for backend in (
            SDPBackend.FLASH_ATTENTION,
            SDPBackend.EFFICIENT_ATTENTION,
            SDPBackend.CUDNN_ATTENTION,
        ):
            with sdpa_kernel(backend):
                assert_close(scaled_dot_product_attention(*inputs).cpu(), expected)
                assert not scaled_dot_product_attention(*inputs, dropout_p=1.0).any()

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran
