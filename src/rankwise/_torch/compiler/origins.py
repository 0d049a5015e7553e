"""Makes Inductor write down which lines of the program each generated line came from, on every device."""

import functools
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from rankwise._torch.patching import patch_on_import, replace, required
from rankwise.support.frames import Line, Owner, owner_of
from rankwise.support.generated import origin_comment

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in ', re.MULTILINE)


@functools.cache
def install() -> None:
    patch_on_import("torch._inductor.scheduler", _comment_each_step)
    patch_on_import("torch._inductor.codecache", _add_lines_to_key)


def lines_of(node: torch.fx.Node) -> list[Line]:
    """Innermost first. A node of a backward graph has the lines of the operator that it differentiates."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [(path, int(number)) for path, number in reversed(frames) if owner_of(path) is not Owner.MACHINERY]


def latest_with_lines(nodes: Iterable[torch.fx.Node]) -> torch.fx.Node | None:
    return max(filter(lines_of, nodes), default=None)  # Nodes compare by their place in the graph.


def comment_for(node: torch.fx.Node | None) -> str:
    return origin_comment([] if node is None else lines_of(node))


def _comment_each_step(scheduler: ModuleType) -> None:
    state = required(scheduler, "V")

    def commenting(enter_context: Any) -> Any:
        def method(self: Any, step: Any) -> None:
            enter_context(self, step)
            if state.graph.cpp_wrapper or state.graph.fx_wrapper:
                return
            origins = [origin for part in step.get_nodes() if part.node for origin in part.node.get_origins()]
            state.graph.wrapper_code.writeline(comment_for(latest_with_lines(origins)))

        return method

    replace(required(scheduler, "Scheduler"), "enter_context", commenting)


def _add_lines_to_key(codecache: ModuleType) -> None:
    """Otherwise the same graph, written on other lines, would be given code that names the old ones."""

    def with_lines(initialise: Any) -> Any:
        def method(self: Any, gm: Any, *arguments: Any, **options: Any) -> None:
            initialise(self, gm, *arguments, **options)
            self.rankwise_origins = [comment_for(node) for node in nodes_of(gm)]

        return method

    replace(required(codecache, "FxGraphHashDetails"), "__init__", with_lines)


def nodes_of(graph: object) -> list[torch.fx.Node]:
    """Those of its subgraphs too."""
    if not isinstance(graph, torch.fx.GraphModule):
        return []
    parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    return [node for part in parts for node in part.graph.nodes]
