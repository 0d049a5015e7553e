"""What each name in `torch.cuda` becomes, for the linter and for the hints on errors. No torch.

Other vendors' modules copy these names. The tests check the tables against the installed torch.
"""

import re
from typing import NamedTuple


class Generic(NamedTuple):
    """A function of `torch.accelerator` that does the same on CUDA. Its argument is positional."""

    name: str
    since: tuple[int, int]
    needs_device: bool = False
    """Without a device the two forms differ, so this one is written only below a check for a device."""


ACCELERATOR = {
    "is_available": Generic("is_available", (2, 7)),
    "device_count": Generic("device_count", (2, 7)),
    "current_device": Generic("current_device_index", (2, 7)),
    "set_device": Generic("set_device_index", (2, 7)),
    "synchronize": Generic("synchronize", (2, 7)),
    "empty_cache": Generic("empty_cache", (2, 9), needs_device=True),
    "memory_allocated": Generic("memory_allocated", (2, 9), needs_device=True),
    "memory_reserved": Generic("memory_reserved", (2, 9), needs_device=True),
    "max_memory_allocated": Generic("max_memory_allocated", (2, 9), needs_device=True),
    "max_memory_reserved": Generic("max_memory_reserved", (2, 9), needs_device=True),
    "reset_peak_memory_stats": Generic("reset_peak_memory_stats", (2, 9), needs_device=True),
    "reset_accumulated_memory_stats": Generic("reset_accumulated_memory_stats", (2, 9), needs_device=True),
}

QUERIES = frozenset({"is_available", "device_count"})
"""These answer on every machine. The rest of `ACCELERATOR` raise or do nothing without a device."""

DEVICE_MODULE = frozenset(ACCELERATOR) | {
    *("Event", "Stream", "StreamContext", "current_stream", "set_stream", "stream", "device", "device_of"),
    *("get_rng_state", "get_rng_state_all", "set_rng_state", "set_rng_state_all", "default_generators"),
    *("manual_seed", "manual_seed_all", "initial_seed", "seed", "seed_all"),
    *("memory_stats", "memory_stats_as_nested_dict", "mem_get_info", "set_per_process_memory_fraction"),
    *("init", "is_initialized", "is_bf16_supported", "get_device_name", "get_device_properties"),
}
"""Names that other accelerators' modules have too, with the same meaning."""

COMMON_PROPERTIES = frozenset({"name", "total_memory"})
SUBMODULES = frozenset({"memory", "random", "streams"})
"""`torch.cuda.memory.empty_cache` is `torch.cuda.empty_cache`."""

TOP_LEVEL = {"OutOfMemoryError": (2, 5)}
"""The same object in `torch`."""

ANNOTATIONS = {"Stream": (2, 5), "Event": (2, 5)}
"""`torch` has a class of the same name for every accelerator."""

LEGACY_TYPE = re.compile(r"[A-Z]\w*(Tensor|Storage)")
LEGACY_ADVICE = "Give `dtype=` and `device=` instead, as in torch.tensor(values, dtype=..., device=...)."
LEGACY_DTYPES = {
    "BFloat16Tensor": "bfloat16",
    "BoolTensor": "bool",
    "ByteTensor": "uint8",
    "CharTensor": "int8",
    "DoubleTensor": "float64",
    "FloatTensor": "float32",
    "HalfTensor": "float16",
    "IntTensor": "int32",
    "LongTensor": "int64",
    "ShortTensor": "int16",
}

RENAMED = {
    "memory_cached": "memory_reserved",
    "max_memory_cached": "max_memory_reserved",
    "reset_max_memory_allocated": "reset_peak_memory_stats",
    "reset_max_memory_cached": "reset_peak_memory_stats",
}

DEPRECATED_ACCELERATOR = {"set_device_idx": "set_device_index", "current_device_idx": "current_device_index"}

_GRAPHS = "torch.accelerator.Graph is a different class; port by hand, or keep this behind a check for CUDA."
ADVICE = {
    "CUDAGraph": _GRAPHS,
    "graph": _GRAPHS,
    "graphs": _GRAPHS,
    "graph_pool_handle": _GRAPHS,
    "make_graphed_callables": _GRAPHS,
    "get_device_capability": (
        "torch.accelerator.get_device_capability() lists dtypes, not (major, minor). "
        "Ask for the feature that you need, or keep this behind a check for CUDA."
    ),
    "get_device_properties": "Only `name` and `total_memory` are common to accelerators.",
    "default_stream": "Keep the result of current_stream() from before the first switch of streams.",
    "memory_summary": "Print what you need from torch.accelerator.memory_stats().",
    "nvtx": "torch.profiler.record_function() marks a range on every device.",
    "_sleep": "Queue real work, such as a large matrix product, to keep a stream busy.",
}
NO_EQUIVALENT = "Keep it behind torch.cuda.is_available(), with another path for other accelerators."


def hint_for(name: str, kind: str) -> str:
    """What to write in place of `torch.<kind>.<name>`, in a program that runs on an accelerator."""
    name = RENAMED.get(name, name)
    if LEGACY_TYPE.fullmatch(name):
        return LEGACY_ADVICE
    if name in ACCELERATOR:
        return f"Use torch.accelerator.{ACCELERATOR[name].name}(), which works on every accelerator."
    if name in ANNOTATIONS:
        return f"Use torch.get_device_module().{name}, or torch.{name}."
    if name in DEVICE_MODULE:
        return f"Use torch.get_device_module().{name}, which works on other accelerators too."
    advice = ADVICE.get(name, NO_EQUIVALENT) if kind == "cuda" else NO_EQUIVALENT.replace("cuda", kind)
    return f"It has no generic form. {advice}"
