"""liger-kernel, installed as usual, and with it Triton."""

import pytest
import torch

import rankwise.memory
from tests.support import run_on_ranks


def test_a_triton_kernel_is_refused_by_name():
    def program():
        from liger_kernel.transformers import LigerRMSNorm

        with pytest.raises(
            NotImplementedError, match="a Triton kernel is not supported on the virtual device"
        ):
            LigerRMSNorm(8).cuda()(torch.ones(2, 8, device="cuda"))

    ran = run_on_ranks(program, ranks=1, device="virtual-cuda")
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
