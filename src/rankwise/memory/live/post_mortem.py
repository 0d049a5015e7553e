"""Explains an out-of-memory error from its message and from what is still alive after it."""

import re
from collections.abc import Mapping

import msgspec
import torch

from rankwise._torch.memory import allocator_history
from rankwise._torch.tensors.storages import address_of, live_objects, live_storages
from rankwise.memory.analysis.explain import out_of_memory
from rankwise.memory.analysis.origin import Backward, Provenance, read_stack
from rankwise.memory.analysis.replay import DeviceHistory, replay_snapshot
from rankwise.memory.analysis.trace import FailedAllocation
from rankwise.memory.live import census
from rankwise.memory.live.scene import Scene
from rankwise.memory.live.variables import frames_of, name_holders
from rankwise.records.finding import Finding, locate
from rankwise.support.frames import raising_route
from rankwise.support.units import parse_size

_SIZE = r"(\d+(?:\.\d+)? ?(?:[KMGT]iB|bytes|B\b))"
_REQUEST = re.compile(rf"tried to allocate {_SIZE}", re.IGNORECASE)
_CAPACITY = re.compile(rf"total capa\w+ of {_SIZE}")
_FREE = re.compile(rf"{_SIZE} is free")
_INDEX = re.compile(r"(?:GPU|[Dd]evice) (?:\w+:)?(\d+)|\w:(\d+) has")
_TRACK_HINT = (
    "With --track-memory, a memory_budget marker or rankwise.memory.track(), every allocation has its line."
)


def explain_untracked(error: BaseException, failure: BaseException, scenes: Mapping[str, Scene]) -> Finding:
    """The error's traceback keeps its frames alive, and with them most of what filled the device.

    `failure` is the allocator's own error: `error`, or one that it was raised from.
    """
    text = str(failure)
    size, device = _size_in(_REQUEST, text), _device_of(failure)
    if size is None:
        message = text.partition("\n")[0] or "out of memory"
        return Finding(code="out-of-memory", message=message, locations=locate(raising_route(error)))
    scene = scenes.get(str(device))
    history = _allocator_state(device, scene) or _reachable_state(device)
    trace = history.trace
    name_holders(trace, error, device)
    census.apply_labels(trace, [(0, census.label(*live_objects()).get(str(device), {}))])
    finding = out_of_memory(
        trace,
        FailedAllocation(0, size, _size_in(_FREE, text), _origin_of(error, scene)),
        f"on {device}",
        is_local=True,
        capacity=_size_in(_CAPACITY, text),
        reserved=history.fragmentation.reserved_bytes,
    )
    return msgspec.structs.replace(finding, hint=f"{finding.hint} {_TRACK_HINT}".strip())


def _size_in(pattern: re.Pattern[str], text: str) -> int | None:
    return parse_size(match[1]) if (match := pattern.search(text)) else None


def _device_of(error: BaseException) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or "DefaultCPUAllocator" in str(error):
        return torch.device("cpu")
    match = _INDEX.search(str(error))
    index = int(match[1] or match[2]) if match else torch.accelerator.current_device_index()
    return torch.device(accelerator.type, index)


def _origin_of(error: BaseException, scene: Scene | None) -> Provenance:
    frames = reversed(frames_of(error))
    stack = tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    return read_stack(stack, Backward(scene.autograd_node) if scene and scene.autograd_node else None)


def _allocator_state(device: torch.device, scene: Scene | None) -> DeviceHistory | None:
    if device.type == "cpu" or not allocator_history.has_history(device.type):
        return None
    try:
        segments = scene.segments if scene else allocator_history.snapshot(device.type)["segments"]
    except RuntimeError:
        return None
    return replay_snapshot({"segments": segments}).get(device.index)


def _reachable_state(device: torch.device) -> DeviceHistory:
    sizes = {address_of(storage): storage.nbytes() for storage in live_storages() if storage.device == device}
    blocks = [{"address": at, "size": size, "state": "active_allocated"} for at, size in sizes.items()]
    return replay_snapshot({"segments": [{"total_size": sum(sizes.values()), "blocks": blocks}]})[0]
