"""A fix is made with all that depends on it or not at all, and what keeps a test to CUDA is reported."""

import pytest

from tests.lint.helpers import findings, fixed, flagged, is_left_alone

SKIP = 'pytest.mark.skipif(not torch.cuda.is_available(), reason="")'
GUARDS = """
    import torch, unittest
    def require_gpu(test): return unittest.skipUnless(torch.cuda.is_available(), "")(test)
    def require_multi_gpu(test): return unittest.skipUnless(torch.cuda.device_count() > 1, "")(test)
    def require_accelerator(test): return unittest.skipUnless(torch.accelerator.is_available(), "")(test)
    def skip_if_no_cuda(): return unittest.skipIf(not torch.cuda.is_available(), "")
    needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="")
    def require_any_gpu(test): return require_accelerator(test)
    def is_sm_at_least_90(): return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
    def is_sm_at_least_80(): return torch.cuda.get_device_capability() >= (8, 0)
"""
OTHERS = {"guards.py": GUARDS}

SOURCES = {
    "parametrize": '@pytest.mark.parametrize("device", ["cpu", "cuda"])\ndef test(device): build(device)',
    "argument": 'build("cuda")',
    "keyword": 'build(device="cuda")',
    "variable": 'chosen = "cuda"\nbuild(chosen)',
    "loop": 'for each in ("cuda", "cpu"): build(each)',
    "fixture": '@pytest.fixture(params=["cuda"])\ndef device(request): ...\ndef test(device): build(device)',
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_comparison_that_places_tensors_is_ported_with_its_value(source):
    after = fixed(f'def build(device):\n    if device == "cuda": net.to("cuda")\n{SOURCES[source]}')
    assert "cuda" not in after


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("branch", ["move(net)", "net.cuda(), torch.cuda.CUDAGraph()"])
def test_a_value_waits_for_a_comparison_that_stays(source, branch):
    code = f'def build(device):\n    if device == "cuda": {branch}\n{SOURCES[source]}'
    assert is_left_alone(code)
    assert "the comparison on line 7 depends on it" in findings(code)[-1].hint


@pytest.mark.parametrize(
    "comparison", ['device == "cuda"', 'device in ("cuda", "cuda:0")', 'device.startswith("cuda")']
)
@pytest.mark.parametrize("branch", ["move(net)", "wrap(net.to(device))"])
def test_a_value_waits_if_it_is_used_only_below_its_comparison(comparison, branch):
    code = f'def build(device):\n    if {comparison}: {branch}\n@{SKIP}\ndef test(): build("cuda")'
    assert is_left_alone(code)


def test_a_value_waits_for_a_match_that_knows_cuda_alone():
    code = 'def build(device):\n    match device:\n        case "cuda": move(net)\nbuild("cuda")'
    assert is_left_alone(code)
    assert "the comparison on line 8 depends on it" in findings(code)[-1].hint
    assert fixed(code.replace('case "cuda"', 'case "cuda" | "xpu"')).endswith("build(DEVICE_TYPE)")


def test_a_value_that_places_tensors_itself_does_not_wait():
    code = 'device = "cuda"\nif device == "cuda": tune()\nnet.to(device)'
    assert fixed(code) == code.replace('device = "cuda"', "device = DEVICE_TYPE")


def test_a_skip_waits_for_a_choice_that_would_fall_to_the_cpu():
    code = f'from lib import is_cuda_available as on\n@{SKIP}\ndef test(): net.to("cuda" if on() else "cpu")'
    assert SKIP in fixed(code)
    assert len(findings(code)) == 3


def test_columns_of_a_parametrize_are_followed_into_the_test():
    code = f'@{SKIP}\n@pytest.mark.parametrize("a, b", [("cuda", "cuda")])\ndef test(a, b): x.to(a).name(b)'
    assert '[(DEVICE_TYPE, "cuda")]' in fixed(code)
    assert "cuda" not in fixed(code.replace("name(b)", "to(b)"))


@pytest.mark.parametrize(
    "code",
    [
        'def test():\n    with patch("torch.cuda.set_device"): select(device="cuda:3")',
        f'@{SKIP}\n@mock.patch("lib.torch.cuda.set_device")\ndef test(m): select(device="cuda")',
        'def test(monkeypatch):\n    monkeypatch.setattr(torch.cuda, "init", f)\n    x.to("cuda")',
        'class T:\n    def setUp(self): patch.object(torch.cuda, "init")\n    def test(self): x.to("cuda")',
        '@pytest.fixture\ndef fake(): patch("torch.cuda.init")\ndef test(fake): x.to("cuda")',
    ],
)
def test_a_mock_is_reported_and_holds_its_test_back(code):
    assert is_left_alone(code)
    assert sum("the mock replaces" in each.message for each in findings(code)) == 1


def test_a_mock_holds_back_no_other_test():
    code = 'def test_a(): patch("torch.cuda.init")\ndef test_b(): x.to("cuda")'
    assert fixed(code).endswith("x.to(DEVICE_TYPE)")


def test_a_mock_in_another_file_still_meets_the_ported_call():
    others = {"tests/test_it.py": 'with patch("case.torch.cuda.set_device"): ...'}
    after = fixed("torch.cuda.set_device(0), torch.cuda.synchronize()", others=others)
    assert after == "torch.get_device_module(DEVICE_TYPE).set_device(0), torch.accelerator.synchronize()"


@pytest.mark.parametrize(
    ("mark", "severity"),
    [
        ("unknown.require_torch_gpu", "error"),
        ("unknown.requires_cuda()", "error"),
        ("unknown.skip_if_no_cuda", "error"),
        ("guards.require_multi_gpu", "warning"),
        ('unittest.skipUnless(unknown.is_cuda_available(), "")', "error"),
        ('unittest.skipIf(not unknown.HAS_CUDA, "")', "error"),
        ('unittest.skipIf(not unknown.is_sm_at_least_89(), "")', "warning"),
        ('unittest.skipUnless(unknown.SM90OrLater, "")', "warning"),
        ('pytest.mark.skipif("not torch.cuda.is_available()")', "error"),
    ],
)
def test_a_guard_that_keeps_a_test_to_cuda_is_left_over_after_the_fix(mark, severity):
    after = fixed(f"import guards, unknown\n@{mark}\ndef test(): x.cuda()", others=OTHERS)
    assert after.endswith(f"@{mark}\ndef test(): x.to(DEVICE_TYPE)")
    assert [each.severity for each in findings(after, others=OTHERS)] == [severity]


@pytest.mark.parametrize(
    "mark",
    [
        "guards.require_any_gpu",
        "unknown.require_cuda_or_xpu",
        "unknown.require_non_cuda",
        "torch.testing._internal.common_distributed.skip_if_no_gpu",
        'unittest.skipIf(unknown.is_sm_at_least_90(), "")',
        'pytest.mark.skipif("not (torch.cuda.is_available() or torch.xpu.is_available())")',
    ],
)
def test_a_guard_that_admits_other_accelerators_is_not_reported(mark):
    assert findings(f"import guards, unknown\n@{mark}\ndef test(): ...", others=OTHERS) == ()


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        ("guards", "require_gpu", "require_accelerator"),
        ("transformers.testing_utils", "require_torch_multi_gpu", "require_torch_multi_accelerator"),
        ("accelerate.test_utils", "require_cuda", "require_non_cpu"),
    ],
)
def test_a_decorator_gives_way_to_its_generic_twin_unless_the_test_needs_cuda(module, old, new):
    code = f"from {module} import {old}\n@{old}\nclass T:\n    def test(self): BODY"
    assert fixed(code, others=OTHERS).endswith(code.replace(old, new))
    assert is_left_alone(code.replace("BODY", "x.cuda(), torch.cuda.CUDAGraph()"), others=OTHERS)


def test_a_decorator_with_no_twin_becomes_a_plain_skip_on_a_function():
    code = "import guards\n@guards.skip_if_no_cuda()\ndef test(): guards"
    skip = 'unittest.skipUnless(torch.accelerator.is_available(), "needs an accelerator")'
    assert fixed(code, others=OTHERS) == code.replace("guards.skip_if_no_cuda()", skip)
    assert is_left_alone(code.replace("def test()", "class TestIt"), others=OTHERS)


@pytest.mark.parametrize(
    "code",
    [
        '@parameterized.expand([("cuda", "HERE")])\ndef test(self, kind, device): ...',
        '@parameterized.expand(list(product(["cuda"], ["HERE"])))\ndef test(self, kind, device): ...',
        '@parameterized.expand(["HERE"])\ndef test(self, where): x.to(where)',
        'def test(): assert status.devices == {"cuda": ["cpu", "HERE"]}',
        'def test():\n    expected = [{"a": "HERE"}]\n    self.assertEqual(model.devices, expected)',
        'def test(): assert languages == ["cuda"], x.to("HERE")',
    ],
)
def test_a_device_is_found_in_a_tests_cases_and_expected_values(code):
    assert fixed(code.replace("HERE", "cuda")) == code.replace('"HERE"', "DEVICE_TYPE")


@pytest.mark.parametrize(
    "harmless",
    ["torch._inductor.config.triton.unique_kernel_names = True", "a = 1 if torch.version.hip else 2"],
)
def test_what_does_nothing_elsewhere_keeps_no_skip(harmless):
    assert SKIP not in fixed(f"@{SKIP}\ndef test(): {harmless}")


def test_hiding_devices_is_reported_unless_other_vendors_are_served():
    code = 'os.environ["CUDA_VISIBLE_DEVICES"] = "0"'
    assert [each.severity for each in findings(code)] == ["warning"]
    assert findings(f'{code}; os.environ["ZE_AFFINITY_MASK"] = "0"') == ()


def test_a_mark_with_no_twin_becomes_a_plain_mark():
    code = "import guards\n@guards.needs_cuda\nclass TestIt: guards"
    mark = 'pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")'
    assert fixed(code, others=OTHERS) == code.replace("guards.needs_cuda", mark)


def test_a_helper_that_other_files_import_keeps_its_meaning():
    code = "def is_cuda_available(): return torch.cuda.is_available()"
    assert is_left_alone(code, others={"user.py": "from case import is_cuda_available"})
    assert not is_left_alone(code)


def test_a_capability_keeps_the_skip_above_it_only_if_it_would_raise_elsewhere():
    code = f"import guards\n@{SKIP}\ndef test():\n    if not guards.is_sm_at_least_90(): pytest.skip()"
    assert SKIP not in fixed(code, others=OTHERS)
    assert is_left_alone(code.replace("90", "80"), others=OTHERS)


def test_a_capability_beside_the_check_for_cuda_keeps_it_if_other_devices_would_newly_skip():
    code = 'import guards\n@unittest.skipIf(CUDA not guards.is_sm_at_least_90(), "")\ndef test(): ...'
    assert is_left_alone(code.replace("CUDA", "torch.cuda.is_available() and"), others=OTHERS)
    assert "accelerator" in fixed(code.replace("CUDA", "not torch.cuda.is_available() or"), others=OTHERS)


def test_each_skip_on_a_variable_that_stays_is_reported():
    code = """
        ON = torch.cuda.is_available()
        @unittest.skipUnless(ON, "a")
        def test_a(): torch.cuda.CUDAGraph()
        @unittest.skipUnless(ON, "b")
        def test_b(): x.cuda()
    """
    assert '@unittest.skipUnless(ON, "b")' in flagged(code, "hard-coded-device")


REASONS = {
    "needs CUDA": "needs accelerator",
    "A CUDA GPU is required. #3": "An accelerator is required. #3",
    "needs a CUDA-capable device, or two cuda devices.": "needs an accelerator, or two accelerators.",
    "needs a GPU": "needs a GPU",
    "see torch.cuda, CUDA_HOME and CUDA 12": "see torch.cuda, CUDA_HOME and CUDA 12",
}


@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.parametrize(
    "skip",
    [
        '@pytest.mark.skipif(not torch.cuda.is_available(), reason="REASON")\ndef test(): BODY',
        'def test():\n    if torch.cuda.device_count() < 2: pytest.skip(f"{n}: REASON")\n    BODY',
        'ON = torch.cuda.is_available()\n@unittest.skipUnless(ON, "REASON")\ndef test(): BODY',
    ],
)
def test_a_skips_reason_goes_with_its_guard(skip, reason):
    ported = skip.replace("torch.cuda", "torch.accelerator").replace("REASON", REASONS[reason])
    code = skip.replace("REASON", reason)
    assert fixed(code) == ported
    assert is_left_alone(code.replace("BODY", "torch.cuda.FloatTensor(1)"))


@pytest.mark.parametrize(
    ("call", "count"),
    [
        ("torch.autocast(kind, dtype=torch.float32)", 1),
        ("torch.amp.autocast(kind, torch.float)", 1),
        ("torch.autocast(kind, dtype=torch.float32, enabled=False)", 0),
        ("torch.autocast(kind, dtype=torch.bfloat16)", 0),
    ],
)
def test_autocast_to_float32_works_only_on_cuda(call, count):
    assert len(flagged(f"with {call}: ...", "cuda-gated-feature")) == count
