"""Notices a `with stream:` block that the compiler drops, so that its operators run on the current stream.

Dynamo only labels those operators. No backend but Inductor follows the labels, and torch 2.11's does not.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from rankwise._torch.compiler import origins
from rankwise._torch.patching import patch_on_import, replace, required
from rankwise.support.frames import Line

OnDropped = Callable[[list[Line]], None]
"""Is given the lines of the graph's first such operator, innermost first."""

_graphs_with_streams_kept = 0


def watch(on_dropped: OnDropped) -> None:
    patch_on_import("torch._dynamo.output_graph", lambda module: _watch_backends(module, on_dropped))
    patch_on_import("torch._inductor.compile_fx", _count_inductors_graphs)


def _count_inductors_graphs(entry: ModuleType) -> None:
    """A backend's name does not say whether it ends in Inductor, as DDP's and a program's own may."""

    def counting(compile_fx: Any) -> Any:
        @functools.wraps(compile_fx)
        def function(*arguments: Any, **options: Any) -> Any:
            global _graphs_with_streams_kept
            _graphs_with_streams_kept += 1
            return compile_fx(*arguments, **options)

        return function

    scheduler = required(importlib.import_module("torch._inductor.scheduler"), "Scheduler")
    if hasattr(scheduler, "_populate_stream_assignments"):
        replace(entry, "compile_fx", counting)


def _watch_backends(module: ModuleType, on_dropped: OnDropped) -> None:
    inputs = importlib.import_module("torch._dynamo.graph_bytecode_inputs")
    objects = required(inputs, "index_to_external_object_weakref")

    def watching(call_backend: Any) -> Any:
        def method(self: Any, graph: Any, *arguments: Any, **options: Any) -> Any:
            moved = [node for node in origins.nodes_of(graph) if _is_on_side_stream(node, objects)]
            before = _graphs_with_streams_kept
            compiled = call_backend(self, graph, *arguments, **options)
            if moved and _graphs_with_streams_kept == before:
                on_dropped(origins.lines_of(moved[0]))
            return compiled

        return method

    replace(required(module, "OutputGraph"), "call_user_compiler", watching)


def _is_on_side_stream(node: torch.fx.Node, objects: dict[int, Callable[[], Any]]) -> bool:
    label = node.meta.get("custom", {}).get("stream")
    if label not in objects or not node.op.startswith("call_") or node.meta.get("example_value") is None:
        return False
    stream = objects[label]()
    if stream is None:  # The graph makes it.
        return True
    return bool(stream.stream_id != torch.accelerator.current_stream(stream.device_index).stream_id)
