"""Checks and names that look as if they needed CUDA, beside their near twins that do."""

import pytest

from tests.lint.helpers import findings, fixed, is_left_alone

SKIP = '@pytest.mark.skipif(not torch.cuda.is_available(), reason="")'
HELPERS = {
    "helpers.py": """
    import torch
    HAS_CUDA = torch.cuda.is_available()
    CUDA_AVAILABLE = torch.cuda.is_available() and has_extension()
    def is_cuda_available():
        return torch.cuda.is_available()
    def is_sm_at_least_90(): return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
    def init_cuda():
        if torch.cuda.is_available():
            torch.cuda.init()
    def warm_cuda_up():
        if torch.cuda.is_available():
            torch.cuda.CUDAGraph()
    """
}


@pytest.mark.parametrize(
    ("check", "is_plain"),
    [
        ("torch.testing._internal.common_cuda.TEST_CUDA", True),
        ("helpers.HAS_CUDA", True),
        ("helpers.is_cuda_available()", True),
        ("helpers.CUDA_AVAILABLE", False),
        ("torch.testing._internal.common_cuda.TEST_MULTIGPU", False),
    ],
)
def test_a_helper_that_only_asks_for_a_device_is_ported(check, is_plain):
    code = f'import helpers\n@unittest.skipIf(not {check}, "")\ndef test(): helpers.run(x.cuda())'
    expected = "torch.accelerator.is_available()" if is_plain else check
    assert f"skipIf(not {expected}, " in fixed(code, others=HELPERS)
    assert is_left_alone(code.replace("x.cuda()", "torch.cuda.CUDAGraph()"), others=HELPERS)


@pytest.mark.parametrize(
    ("body", "is_portable"),
    [
        ("helpers.init_cuda()", True),
        ("helpers.warm_cuda_up()", False),
        ("assert torch.ops.mylib.quantize.default in targets", True),
        ("torch.ops.mylib.quantize.default(x)", False),
        ("assert torch.ops.mylib.quantize(x) == 1", False),
        ("torch.utils._triton.has_triton() and torch.compile(f)(x)", True),
        ("torch.utils._triton.has_triton() and f(x)", False),
    ],
)
def test_a_name_keeps_a_skip_only_if_its_code_needs_cuda(body, is_portable):
    code = f"import helpers\n{SKIP}\ndef test():\n    helpers\n    {body}"
    assert is_left_alone(code, others=HELPERS) != is_portable


@pytest.mark.parametrize(
    ("code", "is_safe"),
    [
        ("def f(device): dtype = torch.float16 if CHECK else torch.float32", True),
        ("def f(device): dtype = torch.float8_e4m3fn if CHECK else torch.float32", False),
        ("def f(device): index = device.index if CHECK else None", True),
        ("def f(device, x):\n    if CHECK:\n        x = x.to(device)", True),
        ("def f(device, x):\n    if CHECK:\n        x = fast(x.to(device))", False),
        ("def f(device, x):\n    if CHECK:\n        return x.to(device)\n    slow(x)", False),
        ('def f(device): kernel = "fused" if CHECK else None', False),
        ("def f(device): block = 128 if CHECK else 16", False),
        ("def test(device): sizes = [(1, 1024)] if CHECK else []", True),
        ("def test(device):\n    if not CHECK:\n        pytest.skip()\n    run(device)", True),
        ("def test(device):\n    if not CHECK:\n        pytest.skip()\n    torch.cuda.CUDAGraph()", False),
    ],
)
def test_a_comparison_is_ported_if_it_can_choose_no_kernel(code, is_safe):
    assert ("device.type == DEVICE_TYPE" in fixed(code.replace("CHECK", 'device.type == "cuda"'))) == is_safe


def test_a_devices_index_is_a_number():
    code = "def f(x, device, on):\n    place = device.index if on else None\n    x.cuda(place)"
    assert fixed(code).endswith("x.to(torch.device(DEVICE_TYPE, place))")


def test_the_old_name_for_running_out_of_memory_keeps_no_skip():
    code = f"{SKIP}\ndef test():\n    with pytest.raises(torch.cuda.OutOfMemoryError): x.cuda()"
    old = {"requirements.txt": "torch>=2.4"}
    after = fixed(code, others=old)
    assert SKIP not in after
    assert [each.severity for each in findings(after, others=old)] == ["warning"]


def test_a_condition_is_ported_whole_or_not_at_all():
    code = "if torch.cuda.is_available() and torch.cuda.is_bf16_supported():\n    x.cuda(somewhere())"
    assert is_left_alone(code)
    assert "cuda" not in fixed(code.replace("somewhere()", "0"))


def test_a_capability_that_leaves_cases_out_is_reported():
    code = """
        import helpers
        @pytest.mark.parametrize("emulate", [True, False] if helpers.is_sm_at_least_90() else [True])
        def test(emulate): ...
    """
    (finding,) = findings(code, others=HELPERS)
    assert (finding.severity, "leaves cases of the test out" in finding.message) == ("warning", True)


def test_a_stream_that_is_asked_for_cudas_handle_stays():
    code = "launch(torch.cuda.current_stream().cuda_stream)"
    assert is_left_alone(code)
    assert [each.message for each in findings(code)] == ["`cuda_stream` has no generic form"]
