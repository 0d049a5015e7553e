"""Fused attention against what a real H100 did, with torch 2.11.0 and cuDNN 9.19."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import run_on_ranks
from tests.virtual.test_attention import on_both

UNFUSED, FLASH = SDPBackend.MATH.value, SDPBackend.FLASH_ATTENTION.value
EFFICIENT, CUDNN = SDPBackend.EFFICIENT_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value
GROUPED = {"key_heads": 2, "enable_gqa": True}

# The call, and the kernels that took it in bfloat16 and in float32, in the order of preference.
RECORDED = [
    ({}, [CUDNN, FLASH, EFFICIENT], [EFFICIENT]),
    ({"is_causal": True}, [CUDNN, FLASH, EFFICIENT], [EFFICIENT]),
    ({"is_causal": True, "key_length": 64}, [CUDNN, EFFICIENT], [EFFICIENT]),
    ({"dropout_p": 0.1}, [CUDNN, FLASH, EFFICIENT], [EFFICIENT]),
    ({"dropout_p": 1.0}, [CUDNN, FLASH, EFFICIENT], [EFFICIENT]),
    (GROUPED, [CUDNN, FLASH], []),
    (GROUPED | {"mask": "for each sample"}, [CUDNN], []),
    ({"key_heads": 1}, [], []),
    ({"learns": False}, [CUDNN, FLASH, EFFICIENT], [EFFICIENT]),
    ({"length": 1}, [CUDNN, FLASH, EFFICIENT], [EFFICIENT]),
    ({"length": 1, "learns": False}, [CUDNN, FLASH, EFFICIENT], [EFFICIENT]),
    ({"length": 1, "key_length": 1}, [FLASH, EFFICIENT], [EFFICIENT]),
    ({"key_length": 1}, [FLASH, EFFICIENT], [EFFICIENT]),
    ({"value_width": 32}, [CUDNN, EFFICIENT], [EFFICIENT]),
    ({"width": 192, "value_width": 128}, [CUDNN, EFFICIENT], [EFFICIENT]),
    ({"value_width": 12}, [], [EFFICIENT]),
    ({"mask": "bool"}, [CUDNN, EFFICIENT], [EFFICIENT]),
    ({"mask": "bool", "is_causal": True}, [CUDNN, EFFICIENT], [EFFICIENT]),
    ({"mask": "for each sample"}, [CUDNN, EFFICIENT], [EFFICIENT]),
    ({"mask": "for each head"}, [EFFICIENT], [EFFICIENT]),
    ({"mask": "float32"}, [CUDNN, EFFICIENT], [EFFICIENT]),
    ({"mask": "learned"}, [EFFICIENT], [EFFICIENT]),
]
for widths, *kernels in (
    ((1, 2), [FLASH], []),
    ((4, 12), [FLASH], [EFFICIENT]),
    ((64, 128, 136, 256), [CUDNN, FLASH, EFFICIENT], [EFFICIENT]),
    ((264,), [EFFICIENT], [EFFICIENT]),
):
    RECORDED += [({"width": width, "learns": on}, *kernels) for width in widths for on in (True, False)]


def make_call(
    device,
    dtype,
    *,
    width=16,
    value_width=None,
    key_heads=4,
    length=40,
    key_length=40,
    learns=True,
    **options,
):
    shapes = (length, 4, width), (key_length, key_heads, width), (key_length, key_heads, value_width or width)
    inputs = [torch.randn(2, *shape).to(device, dtype).transpose(1, 2) for shape in shapes]
    if mask := options.pop("mask", None):
        leading, mask_dtype = {
            "bool": ((), torch.bool),
            "for each sample": ((2, 1), torch.bool),
            "for each head": ((4,), dtype),
            "float32": ((), torch.float32),
            "learned": ((2, 4), dtype),
        }[mask]
        options["attn_mask"] = torch.ones(
            *leading, length, key_length, dtype=mask_dtype, device=device, requires_grad=mask == "learned"
        )
    return [tensor.requires_grad_(learns) for tensor in inputs], options


def kernels_that_take(inputs, options):
    """Switches off each kernel that is chosen, until only the unfused one is left."""
    enabled, taken = [CUDNN, FLASH, EFFICIENT, UNFUSED], []
    while True:
        with sdpa_kernel([SDPBackend(kernel) for kernel in enabled]):
            kernel = torch._fused_sdp_choice(*inputs, **options)
        if kernel == UNFUSED:
            return taken
        enabled.remove(kernel)
        taken.append(kernel)


@on_both
def test_the_same_kernels_take_each_call_in_the_same_order(device):
    def program(world):
        for case, *recorded in RECORDED:
            for dtype, expected in zip((torch.bfloat16, torch.float32), recorded, strict=True):
                if case.get("enable_gqa") and torch.__version__ >= "2.14":
                    expected = [*expected, EFFICIENT]  # By torch's sources.
                assert kernels_that_take(*make_call(world.device, dtype, **case)) == expected, (dtype, case)
        assert kernels_that_take(*make_call(world.device, torch.float16))[0] == CUDNN
        assert kernels_that_take(*make_call(world.device, torch.float64)) == []
        torch.use_deterministic_algorithms(True)
        assert kernels_that_take(*make_call(world.device, torch.bfloat16))[0] == FLASH

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran


def test_cudnn_keeps_nothing_for_a_backward_that_will_not_come():
    def program(world):
        inputs, _ = make_call(world.device, torch.bfloat16, learns=False)
        assert torch._scaled_dot_product_cudnn_attention(*inputs, None, False)[1] is None
        assert torch._scaled_dot_product_cudnn_attention(*inputs, None, True)[1].shape == (2, 4, 40, 1)

    ran = run_on_ranks(program, ranks=1, device="virtual")
    assert not ran.findings, ran
