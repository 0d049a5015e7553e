"""liger-kernel, installed as usual, and with it Triton."""

import functools

import pytest
import torch
from torch.testing import assert_close

import rankwise.memory
from tests.support import run_on_ranks

on_both = pytest.mark.parametrize("device", ["virtual", "virtual-cuda"])


def check_same(ours, theirs, *inputs, **tolerance):
    """The result, and its gradient for each input."""
    results = []
    for function in (ours, theirs):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*(leaf.clone() for leaf in leaves))
        results.append([output, *torch.autograd.grad(output.float().square().sum(), leaves)])
    assert_close(*results, **tolerance)


@on_both
def test_rms_norm_and_cross_entropy(device):
    def program(world):
        from liger_kernel.transformers import LigerCrossEntropyLoss, LigerRMSNorm
        from transformers.models.llama.modeling_llama import LlamaRMSNorm

        def with_weight(norm):
            return lambda hidden, weight: torch.func.functional_call(norm, {"weight": weight}, hidden)

        torch.manual_seed(0)
        labels = torch.tensor([3, -100, 99, 0, 41, 7], device=world.device)
        for dtype, bound in ((torch.float32, 1e-5), (torch.bfloat16, 3e-2)):
            hidden, weight = (torch.randn(shape, device=world.device).to(dtype) for shape in ((6, 100), 100))
            norms = map(with_weight, (LigerRMSNorm(100), LlamaRMSNorm(100)))
            check_same(*norms, hidden, weight, rtol=bound, atol=4 * bound)
            losses = [
                kind(label_smoothing=0.1) for kind in (LigerCrossEntropyLoss, torch.nn.CrossEntropyLoss)
            ]
            check_same(
                *(functools.partial(loss, target=labels) for loss in losses), hidden, rtol=bound, atol=bound
            )

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran


@on_both
def test_the_compiled_jsd_loss(device):
    def program(world):
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        torch.manual_seed(0)
        hidden, head, *teacher = (torch.randn(rows, 8, device=world.device) for rows in (12, 50, 12, 50))
        labels = torch.arange(12, device=world.device)

        def loss(compiled):
            function = LigerFusedLinearJSDLoss(compiled=compiled, chunk_size=4)
            return lambda hidden, head: function(hidden, head, *teacher, labels)

        check_same(loss(True), loss(False), hidden, head, rtol=1e-4, atol=1e-5)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0

    ran = run_on_ranks(program, ranks=1, device=device, timeout=600)
    assert not ran.findings, ran


def test_the_peak_of_the_jsd_loss_is_explained_by_ligers_lines():
    tokens, words = 128, 4096

    def program():
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        hidden = torch.rand(tokens, 8, device="cuda", requires_grad=True)
        head = torch.rand(words, 8, device="cuda", requires_grad=True)
        labels = torch.zeros(tokens, dtype=torch.long, device="cuda")
        with rankwise.memory.track() as tracker:
            LigerFusedLinearJSDLoss(compiled=False)(hidden, head, hidden.detach(), head.detach(), labels)
        return tracker.usage

    ran = run_on_ranks(program, ranks=1, device="virtual-cuda")
    assert ran.codes == ["memory-spike"], ran
    assert ran.findings[0].responsible == "liger_kernel.chunked_loss.jsd_loss"
    (usage,) = ran.values
    inside = [held for held in usage.holdings if "liger_kernel/chunked_loss" in held.library_path]
    logits = tokens * words * 4
    assert usage.peak_bytes > 10 * logits
    assert sum(held.bytes for held in inside) > 0.95 * usage.peak_bytes
    assert len({(held.library_path, held.library_line) for held in inside}) >= 5
    assert {held.path for held in inside} == {__file__}
