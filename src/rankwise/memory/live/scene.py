"""What is kept of an allocation that failed, for `post_mortem`."""

from typing import Any, NamedTuple


class Scene(NamedTuple):
    """The allocator at the moment of a failure, before unwinding frees anything."""

    segments: list[dict[str, Any]]
    autograd_node: str
