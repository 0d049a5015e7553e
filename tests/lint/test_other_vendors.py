"""Code for XPU is ported as code for CUDA is. Code that chooses among vendors or releases is left alone."""

import pytest

from tests.lint.helpers import findings, fixed, is_left_alone
from tests.lint.test_rewrites import REWRITES

ONLY_CUDA_HAS = (
    "amp",
    "memory_cached",
    "OutOfMemoryError",
    "is_cuda",
    "pin_memory",
    "parametrize",
    '"cuda", "cuda"',
)
FOR_XPU = [code for code in REWRITES if not any(word in code for word in ONLY_CUDA_HAS)]


def for_xpu(code):
    return code.replace("cuda", "xpu").replace("nccl", "xccl").replace("NCCL", "XCCL")


@pytest.mark.parametrize("code", FOR_XPU)
def test_xpu_is_rewritten_as_cuda_is(code):
    assert fixed(for_xpu(code)) == for_xpu(REWRITES[code])


def test_a_test_for_xpu_is_ported_whole_and_xpu_is_named():
    code = """
        @unittest.skipUnless(torch.xpu.is_available(), "needs an XPU device")
        def test():
            dist.init_process_group("xccl")
            assert torch.ones(1).xpu().is_xpu
    """
    assert "xpu" not in fixed(code).lower()
    assert not [each for each in findings(code) if "CUDA" in each.message]
    assert len(findings(code)) == 4


@pytest.mark.parametrize(
    "code",
    [
        '@unittest.skipIf(torch.xpu.is_available(), "")\ndef test(): ...',
        'if x.device.type == "xpu": tolerance = 1',
        'torch.accelerator.synchronize()\nif device == "xpu": torch.xpu.empty_cache()',
        "torch.accelerator.synchronize()\nif on_xpu: x.xpu()",
        "torch.accelerator.synchronize()\ndef wait_for_xpu(): torch.xpu.synchronize()",
    ],
)
def test_a_special_case_for_xpu_is_not_reported(code):
    assert findings(code) == ()


def test_the_xpu_twin_of_a_cuda_test_stays():
    twin = '@unittest.skipUnless(torch.xpu.is_available(), "")\ndef test_b(): x.xpu()'
    after = fixed(f"def test_a(): x.cuda()\n{twin}")
    assert after == f"def test_a(): x.to(DEVICE_TYPE)\n{twin}"


def test_a_guard_of_intels_own_library_stays():
    assert is_left_alone(
        "import intel_extension_for_pytorch as a\nif torch.xpu.is_available(): a.run(x.xpu())"
    )


@pytest.mark.parametrize(
    "code",
    [
        "if lib.is_xpu_available(): x.xpu()\nelse: x.cuda()",
        "if lib.npu(): torch.npu.init()\nelif lib.has_mps: x.to('mps')\nelse:\n    if y: torch.cuda.init()",
        "def f():\n    if lib.is_npu_available(): return torch.npu.Stream()\n    return torch.cuda.Stream()",
        "torch.npu.synchronize() if on_npu else torch.cuda.synchronize()",
        "if on_xla: n = torch.cuda.device_count(); x.cuda()\nelif on_npu: x.npu()",
    ],
)
def test_an_arm_of_a_chain_of_vendors_is_left_with_a_warning(code):
    assert is_left_alone(code, unsafe_fixes=True)
    assert {each.severity for each in findings(code)} == {"warning"}


def test_a_branch_that_only_spares_another_vendor_is_no_chain():
    assert fixed("if on_mps: dtype = half\nelse: x.cuda()").endswith("x.to(DEVICE_TYPE)")


@pytest.mark.parametrize(
    ("condition", "is_true_on_old"),
    [
        ('is_torch_version(">=", "2.3")', False),
        ('is_torch_version("<", "2.3.0")', True),
        ('version.parse(torch.__version__) >= version.parse("2.4")', False),
        ('"2.4" <= torch.__version__', False),
        ("TORCH_VERSION < (2, 4)", True),
        ("not TORCH_VERSION_AT_LEAST_2_5", True),
        ('is_torch_greater_or_equal("2.6")', False),
        ("_TORCH_GREATER_EQUAL_2_3", False),
        ('hasattr(torch.amp, "GradScaler")', False),
    ],
)
def test_the_branch_for_an_old_torch_is_left_alone(condition, is_true_on_old):
    old, new = "torch.cuda.amp.GradScaler()", 'torch.amp.GradScaler("cuda")'
    first, second = (old, new) if is_true_on_old else (new, old)
    code = f"if {condition}: {first}\nelse: {second}"
    assert fixed(code) == code.replace('"cuda"', "DEVICE_TYPE")
    assert len(findings(code)) == 1


def test_the_handler_for_a_missing_name_is_left_alone():
    code = "try: torch.accelerator.synchronize()\nexcept AttributeError: torch.cuda.synchronize()"
    assert findings(code) == ()


def test_a_branch_for_a_release_that_is_still_current_is_ported():
    assert fixed('if torch.__version__ < "2.14": x.cuda()').endswith("x.to(DEVICE_TYPE)")
