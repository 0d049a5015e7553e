"""A program's `score_mod` and `mask_mod`. An operator takes them as text, and runs them on the host."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.graph_module import _format_import_block
from torch.overrides import TorchFunctionMode
from torch.package import sys_importer
from torch.utils._pytree import tree_map

Function = Callable[..., Any]

_lent: dict[str, Function] = {}


@contextlib.contextmanager
def lend(*functions: Function) -> Iterator[list[str]]:
    """Gives each a name that stands for it during an eager call."""
    names = [uuid.uuid4().hex for _ in functions]
    _lent.update(zip(names, functions, strict=True))
    try:
        yield names
    finally:
        for name in names:
            del _lent[name]


def source_of(traced: torch.fx.GraphModule) -> str:
    """For generated code, which another process may load from the cache."""
    code = traced.graph.python_code("self")
    lines = [_format_import_block(code.globals, sys_importer), "from torch import device", code.src]
    for node in traced.graph.find_nodes(op="get_attr"):
        constant = getattr(traced, node.target)
        with unset_fake_temporarily():
            values = constant.tolist()
        lines.append(f"self.{node.target} = torch.tensor({values}, dtype={constant.dtype}, device='cpu')")
    return "\n".join(lines)


@functools.cache
def _from_source(source: str) -> Function:
    names: dict[str, Any] = {"self": SimpleNamespace()}
    exec(source, names)
    return functools.partial(names["forward"], names["self"])


def over_tiles(text: str, captured: Sequence[object], *, takes: int, gives: Any = 0) -> Function:
    """The function of one score, for a whole tile.

    Of the score before the four indices and its gradient after them, it `takes` none, the first or both.
    `gives` says which results have a value for each score.
    """
    # This module is loaded while torch imports those.
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    function = _lent.get(text) or _from_source(text)
    before, after = (0,) * min(takes, 1), (0,) * max(takes - 1, 0)
    mapped = _vmap_for_bhqkv(function, before, after + (None,) * len(captured), gives)

    def call(*arguments: torch.Tensor) -> Any:
        with _allowing_vmap(), _OnHost(), TransformGetItemToIndex():
            return mapped(*arguments, *captured)

    return call


@contextlib.contextmanager
def _allowing_vmap() -> Iterator[None]:
    """Beneath a dispatch mode, its keys are switched off."""
    with contextlib.ExitStack() as guards:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            key = torch._C._dispatch_key_parse(f"FuncTorch{name}")
            guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


class _OnHost(TorchFunctionMode):
    """A traced function names the device in its constants, and has primitives that vmap would loop over."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.ops.prims.convert_element_type.default:
            function = torch.Tensor.to
        arguments, options = tree_map(_on_host, (arguments, options or {}))
        if options.get("device") is not None:
            options["device"] = "cpu"
        return getattr(function, "impl_aten", function)(*arguments, **options)


def _on_host(value: object) -> object:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.cpu() if isinstance(value, torch.Tensor) and not value.is_cpu else value
