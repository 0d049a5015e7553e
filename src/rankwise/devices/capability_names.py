"""The names that `requires=` takes and `rankwise doctor` shows. No torch."""

import re
from collections.abc import Iterable

from rankwise.support.errors import UsageError
from rankwise.support.suggest import unknown_name

NAMES_BY_TOPIC: dict[str, tuple[str, ...]] = {
    "collectives": (
        "all_reduce",
        "broadcast",
        "reduce",
        "all_gather",
        "all_gather_into_tensor",
        "all_gather_uneven",
        "gather",
        "scatter",
        "reduce_scatter",
        "reduce_scatter_tensor",
        "all_to_all",
        "all_to_all_single",
        "all_to_all_uneven",
        "barrier",
        "async_op",
        "object_collectives",
        "functional_collectives",
        "subgroups",
    ),
    "point to point": ("p2p", "batch_p2p", "p2p_tags", "p2p_any_source"),
    "reduce ops": ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum"),
    "dtypes": (
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "complex64",
        "complex128",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint8",
        "bool",
    ),
    "non-dense tensors": (
        "non_dense_all_reduce",
        "non_dense_broadcast",
        "non_dense_all_gather",
        "non_dense_p2p",
        "transposed_p2p",
        "sparse_all_reduce",
    ),
    "device": (
        "accelerator",
        "streams",
        "events",
        "event_timing",
        "autocast",
        "rng_state",
        "memory_stats",
        "pin_memory",
        "pin_in_place",
    ),
    "checkpoint staging": ("torch_stager_pins", "torch_stager_shares", "stager_pins", "stager_shares"),
}
CAPABILITY_NAMES = tuple(name for names in NAMES_BY_TOPIC.values() for name in names)

_OTHER_NAMES = {
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "send": "p2p",
    "recv": "p2p",
    "isend": "p2p",
    "irecv": "p2p",
    "send_recv": "p2p",
    "batch_isend_irecv": "batch_p2p",
    "new_group": "subgroups",
    "average": "avg",
    "double": "float64",
    "fp64": "float64",
    "fp32": "float32",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "float8": "float8_e4m3fn",
    "pinning": "pin_memory",
    "pinned_memory": "pin_memory",
    "memory_statistics": "memory_stats",
}


def _letters(name: str) -> str:
    """`ReduceOp.AVG`, `torch.bfloat16`, `All-Reduce` and `allreduce` are all understood."""
    return re.sub(r"[\s_-]", "", name.rpartition(".")[2].lower())


_BY_LETTERS = {_letters(name): name for name in CAPABILITY_NAMES} | {
    _letters(other): name for other, name in _OTHER_NAMES.items()
}


def check_capability_names(names: str | Iterable[object]) -> tuple[str, ...]:
    """Each name once, in its usual spelling. A string may hold several, with commas between them."""
    if isinstance(names, str):
        names = [name for name in names.split(",") if name.strip()]
    if not isinstance(names, Iterable):
        raise UsageError(f"capabilities are given by name, such as ['all_to_all', 'bfloat16'], not {names!r}")
    return tuple(dict.fromkeys(_check(str(name)) for name in names))


def _check(name: str) -> str:
    if (known := _BY_LETTERS.get(_letters(name))) is None:
        raise unknown_name("capability", name, CAPABILITY_NAMES)
    return known
