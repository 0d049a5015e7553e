"""Turns torch's errors about devices into findings, on any accelerator. No torch."""

import re
import traceback
from pathlib import PurePath

from rankwise.records.finding import Finding, Location, locate
from rankwise.support.frames import Owner, owner_of, raising_line

_NO_CUDA = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA driver (version|initialization)|"
    r"Cannot (initialize|get) CUDA|Cannot access accelerator device when none|"
    r"not linked with support for cuda|from the '(Sparse)?CUDA' backend|dummy base class|"
    r"torch\._C' has no attribute '_cuda|requires CUDA|CUDA is not available|on a CUDA device but|"
    r"cuda(:\d+)? does(n't| not) match the current|Expected a cuda device|"
    r"torch\.cuda\.\w+Tensor not available|Backend CUDA|device type cuda|libcuda|libnvidia|CUDA error",
    re.IGNORECASE,
)
_NO_NCCL = re.compile(r"doesn't have NCCL built in|ProcessGroupNCCL is only supported with GPUs")
_MIXED_DEVICES = re.compile(
    r"Expected all tensors to be on the same device|indices should be either on cpu or on the same device|"
    r"Input type \(.*\) and weight type \(.*\) should be the same|device type for generator but found|"
    r"Input and (parameter|hidden) tensors are not at the same device|"
    r"is on \S+, different from other tensors|"
    r"[Ee]xpected .* to be on (the same )?(device|GPU|CPU)|expected device \S+ but got|"
    r"Tensors of the same index must be on the same device|must be on the same device|"
    r"to have the same device type|Tensors must be \w+ and dense"
)
_NOT_ON_HOST = re.compile(r"can't convert \S+ device type tensor to numpy")
_NO_BACKEND = re.compile(r"No backend type associated with device type (\w+)")
_FREED = re.compile(r"uses a tensor whose device memory was freed")
# Where torch fails before the virtual device is asked.
_UNSUPPORTED = {
    "nn.DataParallel": re.compile(
        r"no attribute '_(scatter|broadcast_coalesced)'|\(device_ids\[0\]\) but found"
    ),
    "sending a device tensor to another process": re.compile(r"_share_(fd|filename)_: only available on CPU"),
    "a device graph": re.compile(r"Graph is not supported on device type"),
    "DLPack": re.compile(r"Unknown device type virtual for Dlpack"),
}

_GENERIC_CALLS = {
    "Event": "torch.Event",
    "Stream": "torch.Stream",
    "current_device": "torch.accelerator.current_device_index",
    "device": "torch.accelerator.device_index",
    "mem_get_info": "torch.accelerator.get_memory_info",
    "set_device": "torch.accelerator.set_device_index",
    "stream": "the stream itself in a `with` statement",
} | {
    name: f"torch.accelerator.{name}"
    for name in (
        "current_stream",
        "device_count",
        "empty_cache",
        "max_memory_allocated",
        "max_memory_reserved",
        "memory_allocated",
        "memory_reserved",
        "memory_stats",
        "reset_accumulated_memory_stats",
        "reset_peak_memory_stats",
        "set_stream",
        "synchronize",
    )
}
_ON_DEVICE_MODULES = frozenset(
    {"default_generators", "get_device_name", "get_device_properties", "get_rng_state", "get_rng_state_all"}
    | {"initial_seed", "is_bf16_supported", "set_rng_state", "init"}
)

_Wording = tuple[str, str, str]
"""Code, message and hint."""


def explain_error(error: BaseException, rank: int, device: str) -> Finding | None:
    """`device` is the rank's own, such as `xpu:1`."""
    if not isinstance(error, Exception):
        return None
    locations = locate(raising_line(error), rank)
    text = _own_text(error)
    kind = device.partition(":")[0]
    wording = _unsupported(error, text, kind) or _hard_coded(error, text, kind, locations) or _misplaced(text)
    if wording is None:
        return None
    code, message, hint = wording
    return Finding(code=code, message=message, hint=hint, ranks=(rank,), locations=locations)


def _own_text(error: BaseException) -> str:
    """The line that says what happened. An error from a DataLoader's worker has it last."""
    lines = str(error).strip().splitlines() or [""]
    return lines[-1] if lines[0].startswith("Caught ") else lines[0]


def _hard_coded(
    error: BaseException, text: str, kind: str, locations: tuple[Location, ...]
) -> _Wording | None:
    if kind == "cuda":
        return None
    if _NO_NCCL.search(text):
        hint = "use torch.distributed.get_default_backend_for_device(device)."
        return "hard-coded-device", f"the code asks for NCCL, but runs on {kind}: {text}", hint
    called = _cuda_function(error)
    if not called and not (_NO_CUDA.search(text) and _is_from_torch(error)):
        return None
    source = locations[0].source if locations else ""
    named = re.findall(r"\bcuda\.(\w+)", source)
    name = called if called in named or not named else named[-1]
    if name in (None, "_lazy_init"):
        what = "the code asks for a CUDA device"
        hint = "use device = torch.accelerator.current_accelerator(), with .to(device) or device=device."
    else:
        what, hint = f"torch.cuda.{name} works only on CUDA", _generic_form(str(name))
    return "hard-coded-device", f"{what}, but this rank runs on {kind}: {text}", hint


def _generic_form(name: str) -> str:
    if name in _GENERIC_CALLS:
        return f"use {_GENERIC_CALLS[name]}, which works on every accelerator."
    if name in _ON_DEVICE_MODULES:
        return f"use torch.get_device_module().{name}, which works on other accelerators too."
    if name.endswith("Tensor"):
        return "use torch.tensor(..., dtype=..., device=torch.accelerator.current_accelerator())."
    return "it has no generic form, so call it only where the device's type is cuda."


def _is_from_torch(error: BaseException) -> bool:
    """Not so for a `raise` or an `assert` of the user's that only mentions CUDA."""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or owner_of(frames[-1].filename) is not Owner.USER:
        return True
    return not (frames[-1].line or "").startswith(("raise ", "assert "))


def _cuda_function(error: BaseException) -> str | None:
    """The function or class of torch.cuda that the error came out of."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        parts = PurePath(code.co_filename).parts
        if ("torch", "cuda") in (parts[-3:-1], parts[-4:-2]) and owner_of(
            code.co_filename
        ) is Owner.MACHINERY:
            if code.co_name in ("__new__", "__init__", "__enter__"):
                owner = frame.f_locals.get("cls") or type(frame.f_locals.get("self"))
                return str(owner.__name__)
            return code.co_name
    return None


def _misplaced(text: str) -> _Wording | None:
    if _FREED.search(text):
        hint = "its storage was resized, as FSDP does to a parameter outside forward and backward."
        return "use-after-free", text, hint
    if _NOT_ON_HOST.search(text):
        return "device-mismatch", text, "NumPy reads only host memory: use tensor.cpu().numpy()."
    if found := _NO_BACKEND.search(text):
        return (
            "device-mismatch",
            f"the process group has no backend for a tensor on {found[1]}",
            "move the tensor to the group's device, or give init_process_group a backend for each "
            'device, as in "cpu:gloo,cuda:nccl". A program meant for the CPU runs with --device cpu.',
        )
    if _MIXED_DEVICES.search(text):
        return (
            "device-mismatch",
            text,
            "make the tensor with device=..., or move it with .to(device). Module.to() moves only "
            "parameters and buffers, so keep a module's other tensors with register_buffer.",
        )
    return None


def _unsupported_feature(error: BaseException, text: str) -> str | None:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    # On torch's CUDA wheel it gets as far as asking for a GPU.
    if _NO_CUDA.search(text) and any(name.endswith("torch/nn/parallel/scatter_gather.py") for name in files):
        return "nn.DataParallel"
    return next((name for name, pattern in _UNSUPPORTED.items() if pattern.search(text)), None)


def _unsupported(error: BaseException, text: str, kind: str) -> _Wording | None:
    if kind != "virtual" or (feature := _unsupported_feature(error, text)) is None:
        return None
    return (
        "rank-failed",
        f"{feature} is not supported on the virtual device: {text}",
        "run this with --device cpu.",
    )
