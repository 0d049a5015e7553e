"""Flex attention, eager and compiled, against the same attention written out on the CPU."""

import math
import warnings

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

from tests.support import run_on_ranks
from tests.virtual.test_as_cuda import needs_cpu_or_cuda_wheel

DEVICES = [
    "virtual",
    pytest.param("virtual-cuda", marks=[needs_cpu_or_cuda_wheel, pytest.mark.slow]),
    pytest.param("virtual-xpu", marks=[needs_cpu_or_cuda_wheel, pytest.mark.slow]),
]
HEADS = 4


def passes(program, *arguments, ranks=1, device="virtual"):
    def quietly(world):
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        return program(world, *arguments)

    ran = run_on_ranks(quietly, ranks=ranks, device=device)
    assert not ran.findings, ran


def make_inputs(device, length, key_samples=2, value_width=16):
    torch.manual_seed(0)
    shapes = (2, length, HEADS, 16), (key_samples, length, 2, 16), (key_samples, length, 2, value_width)
    return [torch.randn(shape).to(device).transpose(1, 2).requires_grad_() for shape in shapes]


def written_out(query, key, value, is_visible, modify=lambda scores: scores):
    key, value = (tensor.repeat_interleave(2, 1) for tensor in (key, value))
    scores = modify(query @ key.mT / 4).masked_fill(~is_visible, -math.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def with_gradients(results, inputs):
    loss = sum(result.square().mean() for result in results)
    return [tensor.cpu() for tensor in (*results, *torch.autograd.grad(loss * 100, inputs))]


def check_documents_with_a_learned_bias(world, is_compiled):
    attend = torch.compile(flex.flex_attention, dynamic=True) if is_compiled else flex.flex_attention
    for length, window in ((150, 70), (290, 200)):
        rows, columns = torch.arange(length)[:, None], torch.arange(length)
        documents = torch.stack([columns // 100, columns // 140])
        bias = torch.randn(HEADS, length, requires_grad=True)
        inputs = make_inputs("cpu", length, value_width=24)
        is_visible = (documents[:, None, :, None] == documents[:, None, None]) & (rows >= columns)
        is_visible &= rows - columns < window
        expected = written_out(*inputs, is_visible, lambda scores, bias=bias: scores.tanh() + bias[:, None])
        expected = with_gradients(expected, [*inputs, bias])

        documents, bias = documents.to(world.device), bias.detach().to(world.device).requires_grad_()

        def mask_mod(sample, head, row, column, documents=documents, window=window):
            is_near = (row >= column) & (row - column < window)
            return is_near & (documents[sample][row] == documents[sample, column])

        def score_mod(score, sample, head, row, column, bias=bias):
            return score.tanh() * torch.tensor(1.0, device=score.device) + bias[head, column]

        mask = flex.create_block_mask(mask_mod, 2, None, length, length, device=world.device)
        inputs = make_inputs(world.device, length, value_width=24)
        output, rest = attend(*inputs, score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
        assert output.transpose(1, 2).is_contiguous()
        assert_close(with_gradients([output, rest.lse], [*inputs, bias]), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_eager_with_a_block_mask_and_a_learned_bias(device):
    passes(check_documents_with_a_learned_bias, False, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_with_dynamic_shapes(device):
    passes(check_documents_with_a_learned_bias, True, device=device)


@pytest.mark.slow
def test_compiled_code_follows_the_blocks_as_a_gpu_does():
    """Eager code asks only the mask's function. One sample of keys serves both, and some rows see nothing."""

    def program(world):
        def on_device(values):
            return torch.tensor(values, dtype=torch.int32, device=world.device).repeat(2, 1, 1, 1)

        partial = on_device([[1], [1], [0]])[..., 0], on_device([[1, 0, 0], [1, 0, 0], [0, 0, 0]])
        full = on_device([[0], [1], [0]])[..., 0], on_device([[0, 0, 0], [2, 0, 0], [0, 0, 0]])
        mask = flex.BlockMask.from_kv_blocks(*partial, *full, 16, lambda b, h, row, column: column % 2 == 0)
        is_visible = torch.zeros(32, 48, dtype=torch.bool)
        is_visible[:, 16:32:2] = is_visible[16:, 32:] = True
        query, key, value = inputs = make_inputs("cpu", 48, key_samples=1)
        output = torch.nn.functional.pad(
            written_out(query[:, :, :32], key, value, is_visible)[0], (0, 0, 0, 16)
        )
        expected = with_gradients([output], inputs)
        inputs = make_inputs(world.device, 48, key_samples=1)
        output = torch.compile(flex.flex_attention)(*inputs, block_mask=mask, enable_gqa=True)
        assert_close(with_gradients([output], inputs), expected)

    passes(program)
    passes(program)  # From the compiler's cache.


def test_no_dense_scores_are_charged_and_autocast_applies():
    def program(world):
        inputs = make_inputs(world.device, 1024)
        torch.accelerator.reset_peak_memory_stats()
        with torch.autocast(world.device.type, torch.bfloat16):
            output = flex.flex_attention(*inputs, enable_gqa=True)
        output.sum().backward()
        assert output.dtype == torch.bfloat16
        assert torch.accelerator.max_memory_allocated() < 8 * inputs[0].nbytes

    passes(program)


def test_a_captured_tensor_is_checked_for_races():
    def program(world):
        inputs, bias = make_inputs(world.device, 8), torch.zeros(8, device=world.device)
        torch.accelerator.synchronize()
        with torch.Stream(world.device):
            bias.add_(1)
        flex.flex_attention(*inputs, lambda score, b, h, row, column: score + bias[row], enable_gqa=True)

    ran = run_on_ranks(program, ranks=1, device="virtual")
    assert ran.codes == ["stream-race"], ran
    assert ran.findings[0].message.startswith("flex_attention reads")
    assert [source[:19] for source in ran.sources] == ["bias.add_(1)", "flex.flex_attention"]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES[:2])
def test_context_parallel(device):
    def program(world):
        from torch.distributed.tensor.experimental import _attention as parallel
        from torch.distributed.tensor.parallel import parallelize_module

        class Attend(torch.nn.Module):
            def forward(self, query, key, value, mask):
                return torch.compile(flex.flex_attention)(query, key, value, block_mask=mask, enable_gqa=True)

        length, mesh = 512, world.mesh()
        inputs = make_inputs("cpu", length)
        output, _ = written_out(*inputs, torch.ones(length, length, dtype=torch.bool).tril())
        expected = [output, *torch.autograd.grad(output.square().sum(), inputs)]

        plan = parallel._ContextParallel(2, parallel._ContextParallel.AttentionType.FLEX)
        attend = parallelize_module(Attend(), mesh, plan)
        balancer = parallel._HeadTailLoadBalancer(length, world.size, world.device)
        mask = flex.create_block_mask(
            lambda b, h, row, column: row >= column, 2, 1, length, length, world.device
        )
        whole = [tensor.detach().to(world.device) for tensor in inputs]
        *parts, mask = parallel._context_parallel_shard(mesh, [*whole, mask], [2] * 4, balancer)
        parts = [part.requires_grad_() for part in parts]
        output = attend(*parts, mask)
        results = [output, *torch.autograd.grad(output.square().sum(), parts)]
        results = parallel.context_parallel_unshard(mesh, results, [2] * 4, balancer)
        assert_close([result.cpu() for result in results], expected, atol=1e-4, rtol=1e-4)

    passes(program, ranks=2, device=device)
