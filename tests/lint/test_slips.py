"""The mistakes that people make while they port."""

import pytest

from tests.lint.helpers import findings, fixed, flagged, is_left_alone

CURRENT = "torch.accelerator.current_accelerator()"

# Each line that ends in `# !` must be reported, and no other.
CASES = {
    "cuda-gated-feature": """
        DataLoader(data, pin_memory=torch.cuda.is_available())  # !
        use_cuda = torch.cuda.is_available() and not args.cpu
        DataLoader(data, pin_memory=use_cuda)  # !
        x.to(device, non_blocking=device.type == "cuda")  # !
        options = {"pin_memory": True} if use_cuda else {}  # !
        scaler = GradScaler(enabled=use_cuda)  # !
        AdamW(parameters, fused=use_cuda)  # !
        attention(x, fused=use_cuda)
        def stage(self, x):
            self.pin_memory = wanted and torch.cuda.is_available()  # !
            if x.is_cuda:  # !
                y = y.pin_memory()
        def configure(self):
            if self.pin_memory and not bool(torch.cuda.is_available()):  # !
                warn()
            if pin_memory and torch.cuda.is_available():  # !
                torch.cuda.cudart().cudaHostRegister(x.pin_memory())
            if not torch.cuda.is_available():  # !
                self.use_pinned_memory = False
        DataLoader(data, pin_memory=torch.accelerator.is_available())
        DataLoader(data, pin_memory=torch.cuda.is_available() or torch.xpu.is_available())
        @unittest.skipUnless(torch.cuda.is_available(), "")
        def test(): x.pin_memory()
    """,
    "unused-device-context": """
        from torch.accelerator import device_index as on
        torch.accelerator.device_index(rank)  # !
        on(rank)  # !
        torch.cuda.device(rank)  # !
        torch.get_device_module(device).stream(side)  # !
        torch.autocast(kind)  # !
        with torch.accelerator.device_index(rank): ...
        later = torch.accelerator.device_index(rank)
        with pytest.raises(RuntimeError):
            torch.device("nonsense")
    """,
    "lost-cpu-fallback": f"""
        a = {CURRENT}.type  # !
        b = {CURRENT}.type if hasattr(torch, "accelerator") else "cuda"  # !
        c = {CURRENT}  # !
        torch.device(f"{{c}}:0")
        d = acc.type if (acc := {CURRENT}) else "cpu"  # !
        torch.get_device_module().is_available()  # !
        torch.accelerator.empty_cache()  # !
        e = {CURRENT}.type if torch.accelerator.is_available() else "cpu"
        f = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        x.to({CURRENT})
        def helper(): return {CURRENT}.type
        def main():
            if not enough_gpus(2): exit()
            helper()
        @skip_if_lt_x_gpu(2)
        def test(): torch.accelerator.memory_allocated()
    """,
    "untracked-xfail": """
        from pytest import mark
        ISSUE = "https://example.com/issues/1"
        @pytest.mark.xfail  # !
        def test_a(): pytest.xfail("flaky on FP-16 with UTF-8")  # !
        @mark.xfail(reason="broken")  # !
        def test_b(): ...
        @unittest.expectedFailure  # !
        def test_c(): ...
        @pytest.mark.xfail(reason="see #123")
        def test_d(): pytest.xfail(f"see {ISSUE}")
        # PROJ-77
        @other
        @unittest.expectedFailure
        def test_e(): ...
        @unittest.expectedFailure  # gh-9
        def test_f(): ...
    """,
    "hard-coded-world-size": """
        import torch.multiprocessing as mp
        from torch.distributed.device_mesh import init_device_mesh
        dist.init_process_group(world_size=8)  # !
        mp.spawn(main, (), 4)  # !
        os.environ["WORLD_SIZE"] = "2"  # !
        init_device_mesh(kind, (2, 4))  # !
        def test():
            world_size = 2  # !
            mp.spawn(main, nprocs=world_size)
        WORLD_SIZE: int = 4  # !
        class T:
            def world_size(self):
                return 4  # !
        class U:
            def world_size(self):
                return min(4, torch.accelerator.device_count())
        dist.init_process_group(world_size=1)
        init_device_mesh(kind, (2, size // 2))
        shard(items, world_size=4)
    """,
    "exact-comparison": """
        reference = torch.nn.Linear(2, 2)
        copy = torch.nn.Linear(2, 2)
        parallel = Sharded(2, 2).cuda()
        expected = reference(x)
        assert torch.all(torch.eq(expected, parallel(x)))  # !
        assert (expected == parallel(x)).all()  # !
        assert torch.equal(expected, copy(x))
        assert torch.equal(parallel(x), x)
    """,
    "hard-coded-backend": """
        def on_device():
            start(backend="gloo")  # !
            model.to("cuda")
        def on_host():
            dist.init_process_group("gloo")
            if wanted: model.cuda()
        def beside():
            dist.new_group(backend="gloo")
            model.cuda()
    """,
    "deprecated-api": """
        torch.accelerator.current_device_idx()  # !
        torch.cuda.reset_max_memory_allocated()  # !
        scaler = torch.cuda.amp.GradScaler()  # !
        torch.accelerator.current_device_index()
    """,
}


@pytest.mark.parametrize("code", CASES)
def test_marked_lines_are_reported(code):
    marked = [line.strip() for line in CASES[code].splitlines() if line.endswith("# !")]
    assert flagged(CASES[code], code) == marked


def test_gated_pinning_is_fixed():
    assert (
        fixed("f(pin_memory=torch.cuda.is_available())") == "f(pin_memory=torch.accelerator.is_available())"
    )


def test_a_comparison_that_gates_a_feature_is_fixed():
    assert fixed('f(pin_memory=device.type == "cuda")') == "f(pin_memory=device.type == DEVICE_TYPE)"


def test_a_bare_context_is_fixed_only_on_request():
    code = "torch.accelerator.device_index(rank)"
    assert is_left_alone(code)
    assert fixed(code, unsafe_fixes=True) == "torch.accelerator.set_device_index(rank)"


DECORATORS = """
import contextlib, functools, inspect, unittest

def plain(function):
    @functools.wraps(function)
    def wrapper(*args): return function(*args)
    return wrapper

def factory(reason=""):
    def decorator(function):
        def wrapper(*args): return function(*args)
        return functools.wraps(function)(wrapper)
    return decorator

def delegating(reason): return factory(reason)
def applying(function): return plain(function)
def short(function): return lambda *args: function(*args)
ready = factory("ready")

class Callable:
    def __call__(self, function): return plain(function)

@contextlib.contextmanager
def context(): yield

def aware(function):
    if inspect.isclass(function): return function
    return plain(function)

def marking(function):
    function.marked = True
    return function

def skipping(reason): return unittest.skipIf(False, reason)

def either(function=None):
    def decorator(function): return function
    return decorator if function is None else decorator(function)

def endless(function): return function if function else endless(function)
"""


@pytest.mark.parametrize(
    "decorator",
    [
        *("plain", "factory()", "delegating('')", "applying", "short", "ready", "Callable()", "context()"),
        *("aware", "marking", "skipping('')", "either", "either()", "endless"),
    ],
)
@pytest.mark.parametrize("origin", ["here", "package", "star"])
def test_hidden_tests_agree_with_what_python_does(decorator, origin):
    test_class = f"@{decorator}\nclass TestIt:\n    def test_it(self): ...\n"
    namespace = {}
    exec(DECORATORS + test_class, namespace)
    header = {
        "here": DECORATORS,
        "package": f"from project.testing import {decorator.partition('(')[0]}\n",
        "star": "from project.testing import *\n",
    }[origin]
    others = {
        "src/project/testing/__init__.py": "from .skips import *",
        "src/project/testing/skips.py": DECORATORS,
    }
    is_hidden = not isinstance(namespace["TestIt"], type)
    assert flagged(test_class, "hidden-tests", header=header, others=others) == [f"@{decorator}"] * is_hidden


def test_only_test_classes_can_hide_tests():
    code = """
        from torch.testing._internal.common_distributed import skip_if_lt_x_gpu
        @skip_if_lt_x_gpu(2)
        class Helper: ...
        class TestFine:
            @skip_if_lt_x_gpu(2)
            def test_it(self): ...
        @skip_if_lt_x_gpu(4)
        class Derived(FSDPTest): ...
    """
    assert [each.locations[0].source for each in findings(code)] == ["@skip_if_lt_x_gpu(4)"]
