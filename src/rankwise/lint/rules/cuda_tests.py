"""Test guards from PyTorch and the Hugging Face libraries that let a test run on CUDA alone."""

from collections.abc import Iterator

from rankwise.lint.conditions import is_cuda_flag
from rankwise.lint.sites import DEVICE, Context, Role, Site

_ANY_DEVICE = "Use unittest.skipUnless(torch.accelerator.is_available(), ...)."
_DECORATORS = {
    ("torch", "onlyCUDA"): _ANY_DEVICE,
    ("torch", "requires_cuda"): _ANY_DEVICE,
    ("transformers", "require_torch_gpu"): "Use require_torch_accelerator.",
    ("transformers", "require_torch_multi_gpu"): "Use require_torch_multi_accelerator.",
    ("diffusers", "require_torch_gpu"): "Use require_torch_accelerator.",
    ("accelerate", "require_cuda"): "Use require_non_cpu.",
}


def check(context: Context) -> Iterator[Site]:
    for node, qualified in context.tree.imported:
        package, name = qualified.partition(".")[0], qualified.rpartition(".")[2]
        if is_cuda_flag(qualified):
            hint = "Ask torch.accelerator.is_available() or torch.accelerator.device_count()."
            yield Site(DEVICE, node, f"`{name}` is false on every other accelerator", hint, role=Role.GUARD)
        elif advice := _DECORATORS.get((package, name)):
            yield Site(DEVICE, node, f"`{name}` skips on every other accelerator", advice, role=Role.GUARD)
