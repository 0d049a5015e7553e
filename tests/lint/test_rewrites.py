"""What each fix writes."""

import textwrap

import pytest

from tests.lint.helpers import CONSTANT, findings, fixed, fixed_file, is_left_alone

MODULE = "torch.get_device_module(DEVICE_TYPE)"
BACKEND = "dist.get_default_backend_for_device(DEVICE_TYPE)"

REWRITES = {
    'torch.ones(1, device="cuda")': "torch.ones(1, device=DEVICE_TYPE)",
    "x.to('cuda:1')": "x.to(f'{DEVICE_TYPE}:1')",
    'x.to(f"cuda:{rank}")': 'x.to(f"{DEVICE_TYPE}:{rank}")',
    'x.to(f"cuda")': "x.to(DEVICE_TYPE)",
    'x.to("cuda:%d" % rank)': 'x.to("%s:%d" % (DEVICE_TYPE, rank))',
    'x.to("cuda:%d" % (rank / 2))': 'x.to("%s:%d" % (DEVICE_TYPE, rank / 2))',
    'x.to("cuda:%d" % (rank,))': 'x.to(f"{DEVICE_TYPE}:%d" % (rank,))',
    'x.to("cuda:%d" % torch.cuda.current_device())': (
        'x.to("%s:%d" % (DEVICE_TYPE, torch.accelerator.current_device_index()))'
    ),
    'x.to("cuda:" + str(rank))': 'x.to(f"{DEVICE_TYPE}:{rank}")',
    'x.to("cuda:{n}".format(n=env["R"]))': """x.to(f'{DEVICE_TYPE}:{env["R"]}')""",
    'x.to("cuda:{}".format(*ranks))': 'x.to(f"{DEVICE_TYPE}:{{}}".format(*ranks))',
    'x.to("cuda:{}".format(torch.cuda.current_device()))': (
        'x.to(f"{DEVICE_TYPE}:{torch.accelerator.current_device_index()}")'
    ),
    'load_model("cuda:1")': 'load_model(f"{DEVICE_TYPE}:1")',
    'torch.cuda.memory_allocated("cuda")': f"{MODULE}.memory_allocated(DEVICE_TYPE)",
    'from torch import device as D; d = D("cuda")': "from torch import device as D; d = D(DEVICE_TYPE)",
    'start = dist.init_process_group; start("nccl")': f"start = dist.init_process_group; start({BACKEND})",
    'f(pin_memory=device.type in ("cuda",))': "f(pin_memory=device.type in (DEVICE_TYPE,))",
    'x.to("cuda:{}".format(args.gpu))': 'x.to(f"{DEVICE_TYPE}:{args.gpu}")',
    'x.to("cuda:{}".format(a + 1))': 'x.to(f"{DEVICE_TYPE}:{a + 1}")',
    'x.to("cpu"if a else"cuda")': 'x.to("cpu"if a else DEVICE_TYPE)',
    'd = "cuda"; x.to(d)': "d = DEVICE_TYPE; x.to(d)",
    'device, dtype = "cuda", "cuda"': 'device, dtype = DEVICE_TYPE, "cuda"',
    'def f(device="cuda"): ...': "def f(device=DEVICE_TYPE): ...",
    'def f(a, device): ...\nf("cuda", "cuda")': 'def f(a, device): ...\nf("cuda", DEVICE_TYPE)',
    'options = {"device": "cuda"}': 'options = {"device": DEVICE_TYPE}',
    'p.add_argument("--device", default="cuda")': 'p.add_argument("--device", default=DEVICE_TYPE)',
    'os.environ.get("DEVICE", "cuda")': 'os.environ.get("DEVICE", DEVICE_TYPE)',
    'torch.load(path, "cuda")': "torch.load(path, DEVICE_TYPE)",
    'parametrize("device", ["cpu", "cuda"])': 'parametrize("device", ["cpu", DEVICE_TYPE])',
    'parametrize("a,device", [("cuda", "cuda")])': 'parametrize("a,device", [("cuda", DEVICE_TYPE)])',
    'a = "cuda" if b else "cpu"': 'a = DEVICE_TYPE if b else "cpu"',
    'map_location = {"cuda:0": "cuda:1"}': 'map_location = {f"{DEVICE_TYPE}:0": f"{DEVICE_TYPE}:1"}',
    'def test(): assert a == torch.device("cuda")': "def test(): assert a == torch.device(DEVICE_TYPE)",
    'a = ("cuda:0", 1)': 'a = (f"{DEVICE_TYPE}:0", 1)',
    'device = "cuda" if torch.cuda.is_available() else "cpu"': (
        'device = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"'
    ),
    "x.cuda().half().cuda( )": "x.to(DEVICE_TYPE).half().to( DEVICE_TYPE)",
    "x.cuda(non_blocking=True)": "x.to(DEVICE_TYPE, non_blocking=True)",
    "x.cuda(rank)": "x.to(torch.device(DEVICE_TYPE, rank))",
    "x.cuda(device=(0))": "x.to(device=(torch.device(DEVICE_TYPE, 0)))",
    "x.cuda(None)": "x.to(DEVICE_TYPE)",
    'x.cuda("cuda:1")': 'x.to(f"{DEVICE_TYPE}:1")',
    'rank = torch.device("cuda", 1); x.cuda(rank)': "rank = torch.device(DEVICE_TYPE, 1); x.to(rank)",
    "x.cuda(torch.cuda.current_device())": (
        "x.to(torch.device(DEVICE_TYPE, torch.accelerator.current_device_index()))"
    ),
    'f"{x.cuda()}"': 'f"{x.to(DEVICE_TYPE)}"',
    "torch.cuda.set_device(device = (rank))": "torch.accelerator.set_device_index((rank))",
    "torch.cuda.synchronize(**options)": f"{MODULE}.synchronize(**options)",
    "torch.cuda.memory.empty_cache()": f"{MODULE}.empty_cache()",
    "torch.cuda.IntTensor([0])": "torch.tensor([0], dtype=torch.int32, device=DEVICE_TYPE)",
    "torch.cuda.memory_cached()": f"{MODULE}.memory_reserved()",
    "if torch.cuda.is_available(): torch.cuda.empty_cache()": (
        "if torch.accelerator.is_available(): torch.accelerator.empty_cache()"
    ),
    "torch.cuda.manual_seed(rank)": f"{MODULE}.manual_seed(rank)",
    "torch.cuda.get_device_properties(0).total_memory": f"{MODULE}.get_device_properties(0).total_memory",
    "def f(s: torch.cuda.Stream): torch.cuda.stream(s).x": f"def f(s: torch.Stream): {MODULE}.stream(s).x",
    "import typing; typing.List[torch.cuda.Event]": "import typing; typing.List[torch.Event]",
    "b = dist.Backend.NCCL; f(b)": f"b = {BACKEND}; f(b)",
    "rows = [[dist.Backend.NCCL, 1]]": f"rows = [[{BACKEND}, 1]]",
    "pytest.raises(torch.cuda.OutOfMemoryError)": "pytest.raises(torch.OutOfMemoryError)",
    "gpu = torch.cuda; gpu.synchronize()": "gpu = torch.cuda; torch.accelerator.synchronize()",
    "sync = torch.cuda.synchronize; sync()": f"sync = {MODULE}.synchronize; sync()",
    "a = torch.cuda.amp.autocast()": "a = torch.amp.autocast(DEVICE_TYPE, dtype=torch.float16)",
    "a = torch.cuda.amp.autocast(on)": "a = torch.amp.autocast(DEVICE_TYPE, enabled=on, dtype=torch.float16)",
    "a = torch.cuda.amp.autocast(on, kind)": "a = torch.amp.autocast(DEVICE_TYPE, enabled=on, dtype=kind)",
    "torch.cuda.amp.GradScaler(8.0)": "torch.amp.GradScaler(DEVICE_TYPE, 8.0)",
    "torch.amp.GradScaler(enabled=on)": "torch.amp.GradScaler(DEVICE_TYPE, enabled=on)",
    "@torch.cuda.amp.custom_bwd\ndef f(): 0": "@torch.amp.custom_bwd(device_type=DEVICE_TYPE)\ndef f(): 0",
    "torch.cuda.amp.custom_fwd(f)": "torch.amp.custom_fwd(f, device_type=DEVICE_TYPE)",
    "torch.accelerator.set_device_idx(0)": "torch.accelerator.set_device_index(0)",
    'dist.init_process_group("nccl")': f"dist.init_process_group({BACKEND})",
    'dist.init_process_group("NCCL")': f"dist.init_process_group({BACKEND})",
    "dist.new_group(backend=dist.Backend.NCCL)": f"dist.new_group(backend={BACKEND})",
    'backend = "cpu:gloo,cuda:nccl"': f'backend = f"cpu:gloo,{{DEVICE_TYPE}}:{{{BACKEND}}}"',
    "def test(x: Tensor): assert x.is_cuda": "def test(x: Tensor): assert x.device.type == DEVICE_TYPE",
    "def test(): assert not x.grad.is_cuda": "def test(): assert x.grad.device.type != DEVICE_TYPE",
    'if d.device.type == "cuda": torch.cuda.synchronize()': (
        "if d.device.type == DEVICE_TYPE: torch.accelerator.synchronize()"
    ),
}


@pytest.mark.parametrize("before", REWRITES)
def test_rewrite(before):
    assert fixed(before) == REWRITES[before]


@pytest.mark.parametrize(
    "code",
    [
        'print("cuda", "nccl", f"cuda:{rank}")  # x.cuda()',
        '"""Use x.cuda() or device="cuda"."""',
        'os.path.join(root, "cuda")',
        'table = {"cuda": 1, "nccl": 2}; table["cuda"]',
        'def f(device: Literal["cuda", "cpu"]): ...',
        'devices = ["cuda", "xpu"]',
        'match device:\n    case "cuda": ...',
        "if args.cuda and self.is_cuda: ...",
        'language == "cuda"',
        "def f(torch): torch.cuda.synchronize()",
        "from jax import cuda\ncuda.synchronize()",
        "import tvm\ntvm.cuda(0)",
        'torch.load(path, map_location={"cuda:0": "cpu"})',
        'class Kind(enum.Enum):\n    CUDA_DEVICE = "cuda"',
        "from torch.profiler import ProfilerActivity as A\nactivities = [A.CUDA, A.XPU]",
        'instantiate_device_type_tests(T, globals(), only_for=("cuda", "xpu"))',
        'set_symm_mem(backend="NCCL")',
        "torch.backends.cudnn.benchmark = True",
        'if not hasattr(torch, "accelerator"): torch.cuda.synchronize()',
        "torch.accelerator.synchronize(); x.to(rank)",
    ],
)
def test_what_is_no_use_of_cuda_is_not_reported(code):
    assert findings(code) == ()


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("torch.cuda.get_device_capability()", None),
        ("torch.cuda.get_device_properties(0).major", None),
        ("torch.cuda.FloatTensor(3)", None),
        ('x.type("torch.cuda.FloatTensor")', None),
        ("torch.cuda.CUDAGraph()", None),
        ("x.cuda(0, True)", None),
        ("def f():\n    x.cuda(0)\n    import torch.nn", None),
        ("storage.cuda(0)", None),
        ('f"{x.cuda()=}"', None),
        ("a = torch.cuda.amp.autocast(*options)", None),
        ("@torch.jit.script\ndef f(x): return x.cuda()", None),
        ("class M:\n    def forward(self, x): return x.cuda()\ntorch.jit.script(M())", None),
        ("(torch  # why\n .cuda.synchronize())", None),
        ("class M:\n    def forward(self, x): return x.cuda()\nm = M().eval()\ntorch.jit.script(m)", None),
        ("def forward(self): self.g()\ndef g(self): x.cuda()\ndef export(m): torch.jit.script(m)", None),
        ("from torch.cuda import *", None),
        ('instantiate_device_type_tests(T, globals(), only_for="cuda")', None),
        ("x.cuda(device)", "unsafe"),
        ("self.device = None\nx.cuda(self.device)", "unsafe"),
        ('if hasattr(x, "cuda"): x.cuda()', "unsafe"),
        ("import tvm\ntvm.target.cuda()", "unsafe"),
        ("def f(rank: torch.device): x.cuda(rank)", "unsafe"),
        ("for rank in self.devices: x.cuda(rank)", "unsafe"),
        ("self.module = torch.cuda", "unsafe"),
        ('torch.library.custom_op("a::b", device_types="cuda")', "unsafe"),
        ('if device.type in ("cpu", "cuda"): fused(x)', "unsafe"),
        ("class Net(Module):\n    def to(self, device): ...\nNet().cuda()", "unsafe"),
        ("def test(options): assert options.is_cuda", "unsafe"),
        ("def g(x): return x.cuda()\n@torch.jit.script\ndef f(x): return g(x)", None),
        ("class Batch:\n    def cuda(self): return self.x.cuda()\nbatch.cuda()", "unsafe"),
        ("if x.is_cuda: fused(x)", "unsafe"),
        ('if device.type == "cuda": fused(x)', "unsafe"),
        ('if dist.get_backend() == "nccl": fused(x)', "unsafe"),
        ('p.add_argument("--device", default="cuda", choices=["cpu", "cuda"])', "unsafe"),
    ],
)
def test_what_cannot_be_proved_safe_is_reported_and_left(code, fix):
    found = findings(code)
    assert {each.fix for each in found} == {fix}
    assert all(each.hint for each in found)
    assert is_left_alone(code)
    assert is_left_alone(code, unsafe_fixes=True) == (fix is None)


def test_a_class_of_the_project_with_its_own_cuda_method():
    others = {"batches.py": "class Batch:\n    def cuda(self): ..."}
    assert is_left_alone("from batches import Batch\nbatch = Batch()\nbatch.cuda()", others=others)
    assert is_left_alone("from batches import Batch\ndef step(batch: Batch): batch.cuda()", others=others)


@pytest.mark.parametrize(
    "user", ["from case import *", "from .case import synchronize", "import case\ncase.synchronize"]
)
def test_an_import_stays_if_another_module_takes_it_from_here(user):
    imports = "import torch\nfrom torch.cuda import synchronize\n"
    after = fixed_file(f"{imports}synchronize()\n", others={"user.py": user})
    assert after == f"{imports}torch.accelerator.synchronize()\n"


def test_a_class_that_a_package_passes_on_with_its_own_to_method():
    classes = "class Plain(Module): ...\nclass Pipe(Module):\n    def to(self): ..."
    others = {"nets/__init__.py": "from .pipe import (\n    Pipe,\n    Plain,\n)", "nets/pipe.py": classes}
    after = fixed("import nets\nnets.Pipe().cuda(), nets.Plain().cuda()", others=others)
    assert after.endswith("nets.Pipe().cuda(), nets.Plain().to(DEVICE_TYPE)")


def test_a_scaler_stays_if_its_old_class_is_asked_for():
    assert is_left_alone("isinstance(torch.cuda.amp.GradScaler(), torch.cuda.amp.GradScaler)")


def test_a_file_that_patches_cuda_keeps_going_through_it():
    code = 'with patch("torch.cuda.device_count"): n = torch.cuda.device_count()'
    assert fixed(code).endswith(f"n = {MODULE}.device_count()")


def test_layout_and_comments_survive():
    before = """
        x = (
            model  # the model
            .cuda(
                non_blocking=True,  # why
            )
        )
        a = torch.cuda.amp.autocast(
            enabled=on,  # when
        )
    """
    after = """
        x = (
            model  # the model
            .to(
                DEVICE_TYPE,
                non_blocking=True,  # why
            )
        )
        a = torch.amp.autocast(
            DEVICE_TYPE,
            dtype=torch.float16,
            enabled=on,  # when
        )
    """
    assert fixed(before) == textwrap.dedent(after)


FILES = {
    "an alias": (
        "import torch as th\nx = th.ones(1).cuda()\n",
        f"import torch as th\n\n{CONSTANT.replace('torch', 'th')}\n\nx = th.ones(1).to(DEVICE_TYPE)\n",
    ),
    "no plain import": (
        "import os\nfrom torch import nn\n\n\ndef f(): nn.ReLU().cuda()\n",
        f"import os\nimport torch\nfrom torch import nn\n\n{CONSTANT}\n\n\n"
        "def f(): nn.ReLU().to(DEVICE_TYPE)\n",
    ),
    "imports left unused": (
        "import torch\nfrom torch.cuda import synchronize as sync, nvtx, set_device\n"
        "sync(); set_device(0); nvtx\n",
        "import torch\nfrom torch.cuda import nvtx\n"
        "torch.accelerator.synchronize(); torch.accelerator.set_device_index(0); nvtx\n",
    ),
    "a whole import left unused": (
        "from torch import cuda\n\ncuda.synchronize()\n",
        "import torch\n\ntorch.accelerator.synchronize()\n",
    ),
    "an exported import": (
        'import torch\nfrom torch.cuda import synchronize\n__all__ = ["synchronize"]\nsynchronize()\n',
        'import torch\nfrom torch.cuda import synchronize\n__all__ = ["synchronize"]\n'
        "torch.accelerator.synchronize()\n",
    ),
    "the name is taken": (
        "import torch\n\nDEVICE_TYPE = 1\nx.cuda()\n",
        f"import torch\n\n{CONSTANT.replace('DEVICE', 'ACCELERATOR')}\n\n"
        "DEVICE_TYPE = 1\nx.to(ACCELERATOR_TYPE)\n",
    ),
    "the constant is there": (
        f"import torch\n{CONSTANT}\ndef f(): x.cuda()\n",
        f"import torch\n{CONSTANT}\ndef f(): x.to(DEVICE_TYPE)\n",
    ),
    "torch is imported lazily": (
        "def f():\n    import torch\n    x.cuda()\n",
        f"def f():\n    import torch\n    x.to({CONSTANT.partition('= ')[2]})\n",
    ),
    "torch is optional": (
        "try:\n    import torch\nexcept ImportError:\n    torch = None\ndef f(): torch.cuda.synchronize()\n",
        "try:\n    import torch\nexcept ImportError:\n    torch = None\n"
        "def f(): torch.accelerator.synchronize()\n",
    ),
    "torch comes from pytest": (
        'import pytest\ntorch = pytest.importorskip("torch")\ntorch.cuda.synchronize()\n',
        'import pytest\ntorch = pytest.importorskip("torch")\ntorch.accelerator.synchronize()\n',
    ),
    "torch is not used": ('import xgboost\nxgboost.train(device="cuda")\n',) * 2,
    "requires_nccl": (
        "from torch.testing._internal.common_distributed import (\n    a,\n    requires_nccl,\n)\n"
        "@requires_nccl()\ndef test(): a\n",
        "from torch.testing._internal.common_distributed import (\n    a,\n"
        "    requires_accelerator_dist_backend,\n)\n"
        "@requires_accelerator_dist_backend()\ndef test(): a\n",
    ),
}


@pytest.mark.parametrize("case", FILES)
def test_the_top_of_the_file(case):
    before, after = FILES[case]
    assert fixed_file(before) == after


def test_an_unsafe_import_goes_below_the_docstring():
    before = '#!/usr/bin/env python\n"""Doc."""\nx.cuda()\n'
    after = f'#!/usr/bin/env python\n"""Doc."""\nimport torch\n\n{CONSTANT}\n\nx.to(DEVICE_TYPE)\n'
    assert fixed_file(before, unsafe_fixes=True) == after


def test_the_projects_own_device():
    options = {"device": "torch_device", "device_import": "from testing import torch_device"}
    before = 'import torch\n\nx.cuda().to("cuda:1")\n'
    after = 'import torch\nfrom testing import torch_device\n\nx.to(torch_device).to(f"{torch_device}:1")\n'
    assert fixed_file(before, **options) == after
    # It may be "cpu", for which autocast would start to cast.
    assert fixed('a = torch.autocast("cuda")', **options) == "a = torch.autocast(DEVICE_TYPE)"
    assert fixed('torch_device = "cuda"', **options) == "torch_device = DEVICE_TYPE"
    assert fixed("x.cuda()", device="torch_device") == "x.to(DEVICE_TYPE)"


@pytest.mark.parametrize(
    ("device", "code"),
    [
        ("torch_device", 'kind = "cuda"\nwith torch.autocast(kind): ...'),
        ("torch_device", 'torch.get_device_module("cuda").empty_cache()'),
        ("torch_device", 'with pytest.raises(AssertionError): x.to("cuda")'),
        ("torch_device", 'def f(torch_device="cpu"): x.to("cuda")'),
        ("self.device", 'def f(self):\n    x.to("cuda")\n    self.device = "cuda"'),
        ("self.device", 'def device(self): return "cuda"'),
    ],
)
def test_the_projects_own_device_is_not_used_where_it_would_change_the_meaning(device, code):
    after = fixed(f"from testing import torch_device\n{code}", device=device)
    assert after.endswith(code.replace('"cuda"', "DEVICE_TYPE"))


def test_the_oldest_torch_limits_the_fixes():
    code = "if torch.cuda.is_available(): torch.cuda.empty_cache()"
    assert fixed(code, min_torch="2.8") == f"if torch.accelerator.is_available(): {MODULE}.empty_cache()"
    assert is_left_alone(code, min_torch="2.5")
    assert "needs torch 2.7" in findings("x.cuda()", min_torch="2.5")[0].hint
