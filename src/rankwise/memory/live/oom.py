"""Explains an out-of-memory error, also where nothing was tracking. Little is loaded until one comes."""

import contextlib
import functools
import re
import sys

from rankwise.memory.live.scene import Scene
from rankwise.records.finding import Finding

_ATTRIBUTE = "_rankwise_finding"
_HOST_MESSAGE = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory")


_scenes: dict[str, Scene] = {}


@functools.cache
def watch(device_type: str) -> None:
    """Costs nothing until an allocation fails."""
    from rankwise._torch.memory import allocator_history

    def keep_scene(index: int) -> None:
        with contextlib.suppress(RuntimeError):
            segments = allocator_history.snapshot(device_type)["segments"]
            _scenes[f"{device_type}:{index}"] = Scene(segments, allocator_history.running_autograd_node())

    if allocator_history.has_history(device_type):
        allocator_history.watch_for_out_of_memory(device_type, keep_scene)


def is_out_of_memory(error: BaseException) -> bool:
    return _out_of_memory_in(error) is not None


def _out_of_memory_in(error: BaseException | None) -> BaseException | None:
    """The error itself, or one that it was raised `from`."""
    torch = sys.modules.get("torch")
    seen = set()
    while torch is not None and error is not None and id(error) not in seen:
        is_host = isinstance(error, RuntimeError) and _HOST_MESSAGE.search(str(error))
        if is_host or issubclass(type(error), torch.OutOfMemoryError):
            return error
        seen.add(id(error))
        error = error.__cause__
    return None


def attach(error: BaseException, finding: Finding) -> None:
    """The error keeps its type, since programs catch it to retry with less."""
    failure = _out_of_memory_in(error)
    if failure is not None and not hasattr(failure, _ATTRIBUTE):
        setattr(failure, _ATTRIBUTE, finding)
        if sys.version_info >= (3, 11):
            error.add_note(str(finding))


def explain(error: BaseException) -> Finding | None:
    failure = _out_of_memory_in(error)
    if failure is None:
        return None
    tracked: Finding | None = getattr(failure, _ATTRIBUTE, None)
    if tracked is not None:
        return tracked
    from rankwise.memory.live.post_mortem import explain_untracked

    return explain_untracked(error, failure, _scenes)
