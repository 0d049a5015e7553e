"""All that CUDA offers either works on `virtual-cuda` or says that it is not supported.

The lists come from the installed torch, so a name that a new version adds fails here until it is served.
"""

import ast
import inspect
import re
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchgen
import yaml
from torch import nn
from torch.nn import functional

from tests.support import run_on_ranks
from tests.virtual.test_as_cuda import needs_cpu_or_cuda_wheel, passes

pytestmark = needs_cpu_or_cuda_wheel
UNSUPPORTED = "is not supported on the virtual device"
# Each has a test of its results, here or with attention and training.
SERVED_OPERATORS = re.compile(
    r"_use_(cudnn|miopen)_ctc_loss.*|(add|b|baddb)?mm\.dtype(_out)?|batch_norm_(stats|elemt|gather_\w+|backward_\w+)|record_stream|"
    r"_thnn_fused_(lstm|gru)_cell|_scaled_dot_product_(cudnn|flash|efficient)_attention(_backward)?"
)
SUBMODULES = ("memory", "random", "graphs", "nvtx", "profiler", "nccl", "gds", "tunable")


def sample_arguments(function, kind="cuda"):
    """Something for each parameter that needs a value, by its name."""
    module = torch.get_device_module(kind)
    samples = {
        "debug_mode": 0,
        "device": 0,
        "fraction": 1.0,
        "msg": "step",
        "new_state": module.get_rng_state(),
        "new_states": module.get_rng_state_all(),
        "obj": torch.ones(1, device=kind),
        "peer_device": 1,
        "stream": module.current_stream(),
    }
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    needed = [
        each for each in parameters if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD
    ]
    return [samples.get(each.name, 0) for each in needed]


def other_failure(function, *arguments):
    """None if the call works, or names itself as unsupported."""
    try:
        result = function(*arguments)
        if hasattr(result, "__enter__"):
            with result:
                pass
    except Exception as error:
        return None if UNSUPPORTED in str(error) else repr(error)
    return None


def test_every_function_of_torch_cuda():
    def program():
        warnings.simplefilter("ignore")
        failures, tried = {}, 0
        for module in (torch.cuda, *(getattr(torch.cuda, name) for name in SUBMODULES)):
            for name in module.__all__:
                function = getattr(module, name)
                if callable(function) and not name.startswith("tunableop") and "_gemm_" not in name:
                    failures[f"{module.__name__}.{name}"] = other_failure(
                        function, *sample_arguments(function)
                    )
                    tried += 1
        assert tried > 150
        assert {name: failure for name, failure in failures.items() if failure} == {}

    passes(program, ranks=1)


def declared_members(class_name, stub):
    """A build without CUDA lacks the class, but ships its declaration."""
    tree = ast.parse(Path(torch.__file__).with_name("_C").joinpath(stub).read_bytes())
    (declared,) = (node for node in tree.body if getattr(node, "name", "") == class_name)
    return {getattr(node, "name", None) or node.target.id: node for node in declared.body}


def test_every_member_of_nccl_and_of_the_device_properties():
    members = declared_members("ProcessGroupNCCL", "_distributed_c10d.pyi")
    classes = [name for name, node in members.items() if isinstance(node, ast.ClassDef)]
    methods = [name for name in members if name not in (*classes, "__init__", "abort")]
    properties = list(declared_members("_CudaDeviceProperties", "__init__.pyi"))

    def program():
        assert [name for name in properties if not hasattr(torch.cuda.get_device_properties(0), name)] == []
        assert [name for name in classes if not hasattr(dist.ProcessGroupNCCL, name)] == []
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        for name in [*methods, "abort"]:
            member = getattr(backend, name)
            arguments = [timedelta(minutes=1)] if "timeout" in name or "split" in name else []
            assert not callable(member) or other_failure(member, *arguments) is None, name
        assert not hasattr(dist.group.WORLD._get_backend(torch.device("cpu")), "uid")

    passes(program, ranks=1)


def operators_that_only_cuda_has():
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    for entry in yaml.load(table.read_bytes(), yaml.CSafeLoader):
        keys = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
        if "CUDA" in keys and not any(key.startswith(("CPU", "Composite")) for key in keys):
            yield entry["func"].partition("(")[0]


def call_with_any_arguments(name):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    tensor = torch.ones(1, device="cuda")
    samples = {"Tensor": tensor, "List[Tensor]": [tensor], "List[int]": [1], "List[bool]": [True], "str": ""}
    samples |= {"bool": True, "float": 1.0, "int": 1, "number": 1, "Optional[Device]": tensor.device}
    options = {}
    for argument in operator._schema.arguments:
        if not argument.has_default_value() or argument.name == "device":
            sample = samples.get(str(argument.type))
            options[argument.name] = sample * argument.N if argument.N else sample
    with torch.inference_mode():
        operator(**options)


def test_every_operator_that_only_cuda_has():
    names = [name for name in operators_that_only_cuda_has() if not SERVED_OPERATORS.fullmatch(name)]
    assert len(names) > 50

    def program():
        unnamed = {}
        for name in names:
            with pytest.raises(Exception) as raised:  # noqa: PT011
                call_with_any_arguments(name)
            if name.partition(".")[0] not in str(raised.value) or UNSUPPORTED not in str(raised.value):
                unnamed[name] = str(raised.value)
        assert unnamed == {}

    passes(program, ranks=1)


@pytest.mark.parametrize("device", ["virtual", "virtual-cuda"])
def test_products_accumulate_in_out_dtype(device):
    def program(world):
        # 257 is the first whole number that bfloat16 lacks.
        row = torch.ones(1, 257, device=world.device, dtype=torch.bfloat16)
        total = torch.ones(1, 1, device=world.device)
        with torch.autocast(world.device.type, torch.bfloat16):
            assert torch.mm(row, row.t(), out_dtype=torch.float32).item() == 257
            assert torch.bmm(row[None], row.t()[None], out_dtype=torch.float32).item() == 257
        assert (
            torch.baddbmm(total[None], row[None], row.t()[None], out_dtype=torch.float32, beta=2).item()
            == 259
        )
        assert torch.addmm(total, row, row.t(), out_dtype=torch.float32, alpha=2, out=total) is total
        assert total.item() == 515
        with pytest.raises(RuntimeError, match="out_dtype must be"):
            torch.mm(row, row.t(), out_dtype=torch.float64)

    ran = run_on_ranks(program, ranks=1, device=device)
    assert not ran.findings, ran


def test_dtypes_that_only_cuda_has():
    def program():
        counts = torch.histc(torch.tensor([0, 3, 3], device="cuda", dtype=torch.int32), bins=4, min=0, max=3)
        assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 0, 0, 2])
        for compute in (
            lambda values: functional.avg_pool3d(values, 2),
            lambda values: functional.interpolate(values, 2, mode="bilinear", antialias=True),
            lambda values: functional.multi_margin_loss(values[0, 0], values.new_zeros(4, dtype=torch.long)),
        ):
            wide = torch.linspace(0, 1, 32).view(1, 2, 4, 4).requires_grad_()
            half = wide.detach().cuda().half().requires_grad_()
            for values in (wide, half):
                compute(values).sum().backward()
            torch.testing.assert_close(compute(half).cpu(), compute(wide).half(), atol=2e-3, rtol=0)
            torch.testing.assert_close(half.grad.cpu(), wide.grad.half(), atol=2e-3, rtol=0)

    passes(program, ranks=1)


def test_legacy_tensor_types():
    def program():
        made = torch.cuda.LongTensor([1, 2], device=1)
        assert (made.device.index, made.dtype, made.tolist()) == (1, torch.int64, [1, 2])
        assert torch.cuda.FloatTensor(2, 3).shape == (2, 3)
        assert isinstance(torch.ones(1).type(torch.cuda.HalfTensor), torch.cuda.HalfTensor)
        assert not isinstance(made, torch.cuda.HalfTensor)

    passes(program, ranks=1)


def test_a_memory_fraction_limits_the_device():
    def program():
        torch.cuda.set_per_process_memory_fraction(2**-10)
        held = torch.empty(15 * 2**20, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2 * 2**20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"] == held.nbytes

    passes(program, ranks=1)


@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_data_parallel_gives_the_gradients_of_one_device(source):
    def program():
        layer, inputs = nn.Linear(3, 2), torch.rand(5, 3)
        (expected,) = torch.autograd.grad(layer(inputs).square().sum(), layer.weight)
        nn.DataParallel(layer.cuda())(inputs.to(source)).square().sum().backward()
        torch.testing.assert_close(layer.weight.grad.cpu(), expected)
        assert torch.cuda.max_memory_allocated(1) > 0

    passes(program, ranks=1, init=False)


@pytest.mark.parametrize("device", ["virtual", "virtual-cuda"])
def test_the_fake_backend_serves_the_device(device):
    def program(world):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
        gathered = torch.zeros(64, device=world.device)
        dist.all_gather(list(gathered.split(1)), torch.ones(1, device=world.device))
        assert gathered.sum() == 64

    ran = run_on_ranks(program, ranks=1, device=device, init=False)
    assert not ran.findings, ran
