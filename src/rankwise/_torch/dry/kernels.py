"""Which kernels a dry run uses, and which it leaves out, as it does most that Inductor generates."""

from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend

Judge = Callable[[list[torch.Tensor], list[bool] | None], bool]

_judge: Judge | None = None


def judge_with(judge: Judge) -> None:
    global _judge
    _judge = judge


def is_worth_running(tensors: list[torch.Tensor], is_written: list[bool] | None = None) -> bool:
    """Always, outside a dry run. If it is not, the tensors that it would write have been made up."""
    return _judge is None or _judge(tensors, is_written)


def prefer_flash_attention() -> None:
    """It is torch's first choice on most GPUs, and the name that policies of checkpointing are sure to list.

    Under cuDNN's name such a policy would recompute attention, and the dry run would promise too little.
    """
    flash = SDPBackend.FLASH_ATTENTION.value
    others = [kernel for kernel in torch._C._get_sdp_priority_order() if kernel != flash]
    torch._C._set_sdp_priority_order([flash, *others])
