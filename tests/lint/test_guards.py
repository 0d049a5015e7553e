"""A check for CUDA is ported only if the code that it protects can run elsewhere."""

import pytest

from tests.lint.helpers import CONSTANT, findings, fixed, is_left_alone

SKIP = 'pytest.mark.skipif(not torch.cuda.is_available(), reason="")'
KERNEL = "import triton\n@triton.jit\ndef add(x): ...\n"

GUARDS = {
    "if": "if torch.cuda.is_available():\n    BODY",
    "else": "if not torch.cuda.is_available():\n    pass\nelse:\n    BODY",
    "membership": 'if device.type in ("cuda",):\n    torch.cuda.synchronize(), BODY',
    "and": "torch.cuda.device_count() > 1 and BODY",
    "return": "def f():\n    if torch.cuda.device_count() < 2: return\n    BODY",
    "count in a variable": "def f():\n    n = torch.cuda.device_count()\n    if n == 0: return\n    BODY",
    "skip": "def test():\n    if not torch.cuda.is_available(): pytest.skip()\n    BODY",
    "flag": "HAS = torch.cuda.is_available()\ndef f():\n    if HAS: BODY",
    "function": "def has(): return torch.cuda.is_available()\ndef f():\n    if has(): BODY",
    "attribute": "def a(self): self.on = torch.cuda.is_available()\ndef b(self): self.on and BODY",
    "decorator": f"@{SKIP}\ndef test(): BODY",
    "named decorator": f"needs = {SKIP}\n@needs\ndef test(): BODY",
    "wrapper": "def needs(f):\n    return f if torch.cuda.is_available() else None\n@needs\ndef test(): BODY",
    "class": '@unittest.skipUnless(torch.cuda.is_available(), "")\nclass T:\n    def test(self): BODY',
    "setUp": (
        "class T:\n    def setUp(self):\n        if not torch.cuda.is_available(): self.skipTest('')\n"
        "    def test(self): BODY"
    ),
    "pytestmark": f"pytestmark = [{SKIP}]\ndef test(): BODY",
    "module": "if not torch.cuda.is_available(): pytest.skip(allow_module_level=True)\ndef test(): BODY",
    "helper": f"def helper(): BODY\ndef outer(): helper()\n@{SKIP}\ndef test(): outer()",
    "method": f"class T:\n    def helper(self): BODY\n    @{SKIP}\n    def test(self): self.helper()",
    "choice of device": 'device = "cuda" if torch.cuda.is_available() else "cpu"\ndef f(): g(device, BODY)',
    "choice in a script": 'device = "cuda" if torch.cuda.is_available() else "cpu"\ng(device, BODY)',
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_of_portable_code_is_ported(guard):
    assert "cuda" not in fixed(KERNEL + GUARDS[guard].replace("BODY", "x.cuda()")).replace(CONSTANT, "")


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("body", ["torch.cuda.CUDAGraph()", "add[grid](x)"])
def test_a_guard_of_cuda_code_stays(guard, body):
    assert is_left_alone(KERNEL + GUARDS[guard].replace("BODY", body), unsafe_fixes=True)


@pytest.mark.parametrize(
    "body",
    [
        "import cupy",
        "torch.ops.mine.fused(x)",
        "launch(torch.cuda.current_stream().cuda_stream)",
        "torch.backends.cudnn.benchmark = True",
        "fused_cuda.step(x)",
        "kernels.softmax(x)",
        "x.cuda()  # rankwise: ignore",
    ],
)
def test_kinds_of_cuda_code(body):
    others = {"kernels.py": KERNEL}
    assert is_left_alone(
        f"import fused_cuda, kernels\nif torch.cuda.is_available():\n    {body}", others=others
    )


def test_a_guard_that_stays_is_a_warning_that_names_its_cause():
    guard, graph = findings("if torch.cuda.is_available():\n    x.cuda()\n    torch.cuda.CUDAGraph()")
    assert (guard.severity, graph.severity) == ("warning", "warning")
    assert "`torch.cuda.CUDAGraph` on line 8" in guard.hint


def test_an_inner_guard_frees_the_outer_one():
    inner = "    if x.is_cuda: torch.cuda.nvtx.mark('')"
    after = fixed(f"@{SKIP}\ndef test():\n{inner}")
    assert after == f"@{SKIP.replace('cuda', 'accelerator')}\ndef test():\n{inner}"


@pytest.mark.parametrize(
    "code",
    [
        "on = torch.cuda.is_available()\nif on: torch.backends.cudnn.benchmark = True",
        "if torch.cuda.is_available(): torch.backends.cudnn.benchmark = True; torch.cuda.synchronize()",
    ],
)
def test_a_harmless_setting_keeps_no_guard_that_has_other_work(code):
    assert "torch.cuda" not in fixed(code)


def test_each_test_has_its_own_verdict():
    after = fixed(f"@{SKIP}\ndef test_a(): torch.cuda.CUDAGraph()\n@{SKIP}\ndef test_b(): x.cuda()")
    assert ["accelerator" in line for line in after.splitlines()[::2]] == [False, True]


@pytest.mark.parametrize("body", ["torch.cuda.FloatTensor(1)", "x.cuda(where)", 'imported("cuda")'])
def test_a_guard_waits_for_the_hand_edits_below_it(body):
    code = f"@{SKIP}\ndef test(): {body}"
    assert is_left_alone(code)
    assert "must be ported first" in findings(code)[0].hint


def test_a_guard_does_not_wait_for_an_annotation():
    after = fixed("if torch.cuda.is_available():\n    block: torch.cuda.StreamContext = x.cuda()")
    assert (
        after
        == "if torch.accelerator.is_available():\n    block: torch.cuda.StreamContext = x.to(DEVICE_TYPE)"
    )


def test_a_guard_waits_for_a_rule_that_is_switched_off():
    code = 'backend = "nccl" if torch.cuda.is_available() else "gloo"'
    assert is_left_alone(code, ignore=("hard-coded-backend",))


def test_a_list_of_vendors_is_left_with_one_warning():
    code = """
        if torch.cuda.is_available():
            device = "cuda"
        elif torch.backends.mps.is_available():
            device = "mps"
    """
    assert is_left_alone(code, unsafe_fixes=True)
    assert [each.severity for each in findings(code)] == ["warning"]


def test_guards_from_test_libraries_are_reported():
    code = """
        from torch.testing._internal.common_cuda import TEST_CUDA
        from transformers.testing_utils import require_torch_gpu as gpu
        @gpu
        @unittest.skipIf(not TEST_CUDA, "")
        def test(): ...
    """
    assert [each.message.split()[0] for each in findings(code)] == ["`require_torch_gpu`", "`TEST_CUDA`"]
