"""Lets context parallelism take sequences as short as those of tests."""

from collections.abc import Callable
from types import ModuleType

from torch import Tensor

from rankwise._torch.patching import patch_on_import, replace, required


def trim_sums_in_context_parallelism() -> None:
    """The efficient kernel pads its sums to 32 rows, which torch's merging of the ring's steps overlooks."""

    def trimming(step: Callable[..., None]) -> Callable[..., None]:
        def step_with_trimmed_sums(merger: object, output: Tensor, sums: Tensor, partial: bool) -> None:
            step(merger, output, sums.narrow(2, 0, output.size(2)), partial)

        return step_with_trimmed_sums

    def patch(module: ModuleType) -> None:
        replace(required(module, "_SDPAMerger"), "step", trimming)

    patch_on_import("torch.distributed.tensor.experimental._context_parallel._attention", patch)
