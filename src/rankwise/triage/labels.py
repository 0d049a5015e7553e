"""Labels a group by symptom, module, device and dtype, from its error and the names of its tests."""

import re
from collections.abc import Iterable, Sequence

from rankwise.records.group import Labels
from rankwise.triage.causes import Cause, Weight

_MAX_TESTS_READ = 200


def _words(*patterns: str) -> re.Pattern[str]:
    """An underscore parts words too, as in `test_add_cuda_float32`."""
    return re.compile(rf"(?<![a-z0-9])(?:{'|'.join(patterns)})(?![a-z0-9])")


_DEVICE = _words(
    "virtual-cuda", "virtual-xpu", "cpu", "cuda", "xpu", "hpu", "npu", "mps", "mtia", "xla", "virtual"
)
_DTYPE = _words(
    r"b?float(?:16|32|64)",
    r"float8(?:_e\dm\d[a-z]*)?",
    r"u?int(?:8|16|32|64)",
    r"complex\d+",
    "[bf][fp](?:16|32|64)",
)
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_MODULES = {
    "fsdp": _words(r"fsdp2?", "fully_shard"),
    "ddp": _words("ddp", "distributeddataparallel"),
    "dtensor": _words("dtensor", "distributed/tensor"),
    "checkpoint": _words("checkpoint", "dcp", "state_dict"),
    "pipelining": _words("pipelining"),
    "c10d": _words("c10d", "nccl", "gloo", "xccl", "all_?(?:reduce|gather|to_all)", "reduce_scatter"),
    "inductor": _words("inductor", "triton"),
    "dynamo": _words("dynamo"),
    "autograd": _words("autograd"),
    "profiler": _words("profiler"),
    "optim": _words("optim"),
    "quantization": _words("quantization"),
    "sparse": _words("sparse"),
}
_SYMPTOMS = {
    symptom: re.compile(pattern, re.IGNORECASE)
    for symptom, pattern in {
        "out-of-memory": r"out.of.memory|OutOfMemory|MemoryError|OOMKilled|bad_alloc",
        "timeout": r"^error\[(?:timeout|deadlock)\]",
        "crash": r"^error\[rank-crashed\]|illegal memory access|device-side assert|Sanitizer",
        "import": r"ImportError|ModuleNotFoundError|undefined symbol|shared (?:object|librar)",
        "build": r"^(?:fatal )?error\b[^\[]|undefined reference|CMake Error|^ninja|ld: ",
        "accuracy": r"are not (?:close|equal)|Not equal to tolerance|accuracy|\bnan\b",
        "not-implemented": r"NotImplementedError|not implemented|not supported|unsupported",
        "assertion": r"^AssertionError|^assert |^Failed: ",
    }.items()
}
# Only text comes with such an error, from our own code, from C++ and from torch's dispatcher.
_DEVICE_LIMIT = re.compile(
    r"is not supported on the virtual device|^virtual(?:-\w+)? lacks "
    r"|with arguments from the '\w*virtual' backend"
)
_SYMPTOMS_BY_WEIGHT = {
    Weight.CRASH: "crash",
    Weight.ABORT: "crash",
    Weight.TIMEOUT: "timeout",
    Weight.LOST_PEER: "lost-peer",
    Weight.INFRASTRUCTURE: "infrastructure",
    Weight.WRAPPER: "unexplained",
}


def is_device_limit(text: str) -> bool:
    """Whether an error or a skip is for something that the virtual device lacks."""
    return bool(_DEVICE_LIMIT.search(text))


def device_named_in(*texts: str) -> str:
    """The one device that the first text to speak of devices names. An accelerator outranks the CPU."""
    for text in texts:
        if names := set(_DEVICE.findall(text.lower())):
            accelerators = names - {"cpu"} or names
            return accelerators.pop() if len(accelerators) == 1 else ""
    return ""


def device_of_test(test: str) -> str:
    """From the last part of its name only, where parametrisation puts it."""
    path, bracket, parameters = test.partition("[")
    return device_named_in(bracket + parameters, path.rpartition("::")[2] if "::" in path else "")


def label(cause: Cause, tests: Sequence[str], devices: Iterable[str]) -> Labels:
    names = " ".join(tests[:_MAX_TESTS_READ]).lower()
    places = f"{names} {cause.location.path.lower() if cause.location else ''}"
    modules = [name for name, pattern in _MODULES.items() if pattern.search(places)]
    dtypes = _DTYPE.findall(f"{names} {cause.headline.lower()}")
    return Labels(
        symptom=_symptom(cause),
        module=tuple(modules or (name for name, pattern in _MODULES.items() if pattern.search(cause.stack))),
        device=tuple(sorted(set(filter(None, devices)))),
        dtype=tuple(sorted({_DTYPE_NAMES.get(dtype, dtype) for dtype in dtypes})),
    )


def _symptom(cause: Cause) -> str:
    if cause.weight in _SYMPTOMS_BY_WEIGHT:
        return _SYMPTOMS_BY_WEIGHT[cause.weight]
    for symptom, pattern in _SYMPTOMS.items():
        if pattern.search(cause.headline):
            return symptom
    finding = re.match(r"error\[([a-z-]+)\]", cause.headline)
    return finding[1] if finding else "exception"
