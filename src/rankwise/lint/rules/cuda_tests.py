"""Test guards from PyTorch and the Hugging Face libraries that let a test run on CUDA alone."""

from collections.abc import Iterator

import libcst as cst

from rankwise.lint.flags import DEVICE, Context, Flag, Role
from rankwise.lint.guards import names_other_vendor
from rankwise.lint.syntax.conditions import is_cuda_flag
from rankwise.lint.syntax.tree import Tree, argument, string, walk

_ANY_DEVICE = "Use unittest.skipUnless(torch.accelerator.is_available(), ...)."
_DECORATORS = {
    ("torch", "onlyCUDA"): _ANY_DEVICE,
    ("torch", "requires_cuda"): _ANY_DEVICE,
    ("transformers", "require_torch_gpu"): "Use require_torch_accelerator.",
    ("transformers", "require_torch_multi_gpu"): "Use require_torch_multi_accelerator.",
    ("diffusers", "require_torch_gpu"): "Use require_torch_accelerator.",
    ("accelerate", "require_cuda"): "Use require_non_cpu.",
}


def check(context: Context) -> Iterator[Flag]:
    for node, qualified in context.tree.imported:
        package, name = qualified.partition(".")[0], qualified.rpartition(".")[2]
        if is_cuda_flag(qualified):
            hint = "Ask torch.accelerator.is_available() or torch.accelerator.device_count()."
            yield Flag(DEVICE, node, f"`{name}` is false on every other accelerator", hint, role=Role.GUARD)
        elif advice := _DECORATORS.get((package, name)):
            yield Flag(DEVICE, node, f"`{name}` skips on every other accelerator", advice, role=Role.GUARD)
    yield from _instantiated_for_cuda(context.tree)


def _instantiated_for_cuda(tree: Tree) -> Iterator[Flag]:
    for call in tree.all(cst.Call):
        given = argument(call, 3, "only_for")
        if given and tree.called(call) == "instantiate_device_type_tests" and not names_other_vendor(given):
            for text in (each for each in walk(given) if string(each) == "cuda"):
                message = "`only_for` makes no tests for other accelerators"
                yield Flag(DEVICE, text, message, 'Leave it out, or use except_for="cpu".', role=Role.GUARD)
