"""Turns torch's errors about devices into findings, on any accelerator. No torch."""

import re
import traceback
from pathlib import PurePath

from rankwise.devices import cuda_api
from rankwise.devices.profile import CUDA, XPU, Profile
from rankwise.records.finding import Finding, Location, locate
from rankwise.support.compiler_errors import cause_beneath
from rankwise.support.frames import Owner, owner_of, raising_route

_VENDORS = (CUDA, XPU)
"""Those whose module every build of torch has, so that naming one fails only when it is used."""
# What torch says of a device or a backend that it lacks. The names are filled in from each profile.
_NO_DEVICE = (
    r"not compiled with {kind}|No {kind} GPUs|{kind} driver (version|initialization)|{kind} error|"
    r"Cannot (initialize|get) {kind}|not linked with support for {kind}|from the '(Sparse)?{kind}' backend|"
    r"dummy base class _?{kind}|torch\._C' has no attribute '_{kind}|requires {kind}|"
    r"{kind} is not available|on an? {kind} device but|{kind}(:\d+)? does(n't| not) match the current|"
    r"Expected an? {kind} device|torch\.{kind}\.\w+Tensor not available|Backend {kind}|device type {kind}"
)
_NO_NVIDIA = re.compile(r"no NVIDIA driver|libcuda|libnvidia|Cannot access accelerator device when none")
_NOT_BUILT_IN = r"doesn't have {backend} built in|ProcessGroup{backend} is only supported with GPUs"
_MIXED_DEVICES = re.compile(
    r"Expected all tensors to be on the same device|indices should be either on cpu or on the same device|"
    r"Input type \(.*\) and weight type \(.*\) should be the same|device type for generator but found|"
    r"Input and (parameter|hidden) tensors are not at the same device|"
    r"is on \S+, different from other tensors|"
    r"[Ee]xpected .* to be on (the same )?(device|GPU|CPU)|expected device \S+ but got|"
    r"Tensors of the same index must be on the same device|must be on the same device|"
    r"to have the same device type|Tensors must be \w+ and dense|cannot be accessed from Triton|"
    r"found two different devices"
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

_Wording = tuple[str, str, str]
"""Code, message and hint."""


def explain_error(error: BaseException, rank: int, device: str) -> Finding | None:
    """`device` is the rank's own, such as `xpu:1`."""
    if not isinstance(error, Exception):
        return None
    locations = locate(raising_route(error), rank)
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
    return lines[-1] if lines[0].startswith("Caught ") else cause_beneath(error) or lines[0]


def _hard_coded(
    error: BaseException, text: str, kind: str, locations: tuple[Location, ...]
) -> _Wording | None:
    for vendor in _VENDORS:
        if vendor.kind == kind:
            continue
        if re.search(_NOT_BUILT_IN.format(backend=vendor.backend.upper()), text):
            message = f"the code asks for {vendor.backend.upper()}, but runs on {kind}: {text}"
            return (
                "hard-coded-device",
                message,
                "use torch.distributed.get_default_backend_for_device(device).",
            )
        called = _function_of(vendor, error)
        if called or (_says_lacking(vendor, text) and _is_from_torch(error)):
            what, hint = _name_the_call(vendor, called, locations[0].source if locations else "")
            return "hard-coded-device", f"{what}, but this rank runs on {kind}: {text}", hint
    return None


def _says_lacking(vendor: Profile, text: str) -> bool:
    if vendor is CUDA and _NO_NVIDIA.search(text):
        return True
    return bool(re.search(_NO_DEVICE.format(kind=vendor.kind), text, re.IGNORECASE))


def _name_the_call(vendor: Profile, called: str | None, source: str) -> tuple[str, str]:
    """What the code asked for, and the hint. The name on the user's line counts before one inside torch."""
    written = re.findall(rf"\b{vendor.kind}\.(\w+)", source)
    name = called
    if written and called not in written:
        name = written[-1]
    if name is None or name == "_lazy_init":
        hint = "use device = torch.accelerator.current_accelerator(), with .to(device) or device=device."
        return f"the code asks for {vendor.kind.upper()}", hint
    hint = cuda_api.hint_for(name, vendor.kind)
    return f"torch.{vendor.kind}.{name} works only on {vendor.kind.upper()}", hint[0].lower() + hint[1:]


def _is_from_torch(error: BaseException) -> bool:
    """Not so for a `raise` or an `assert` of the user's that only mentions CUDA."""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or owner_of(frames[-1].filename) is not Owner.USER:
        return True
    return not (frames[-1].line or "").startswith(("raise ", "assert "))


def _function_of(vendor: Profile, error: BaseException) -> str | None:
    """The function or class of the vendor's module, such as torch.cuda, that the error came out of."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        parts = PurePath(code.co_filename).parts
        is_in_module = ("torch", vendor.kind) in (parts[-3:-1], parts[-4:-2])
        if is_in_module and owner_of(code.co_filename) is Owner.MACHINERY:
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
    if _says_lacking(CUDA, text) and any(
        name.endswith("torch/nn/parallel/scatter_gather.py") for name in files
    ):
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
