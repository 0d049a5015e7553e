"""Tells one listener where torch takes values to be equal on several ranks: DDP, DCP and DTensor."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_group
from torch.nn.parallel import DistributedDataParallel

from rankwise._torch.patching import TorchChangedError, patch_on_import, require_module, required

__tracebackhide__ = True

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class ReplicaListener(Protocol):
    def data_parallel(self, wrapper: DistributedDataParallel) -> None: ...

    def loaded(self, module: torch.nn.Module) -> None:
        """`load_state_dict` is called."""

    def checkpoint(self, state: Mapping[str, Any], group: dist.ProcessGroup) -> None: ...

    def replicated(self, tensor: torch.Tensor, groups: Callable[[], list[dist.ProcessGroup]]) -> None:
        """A DTensor is made from a local tensor, unchecked."""

    def blinded(self, error: TorchChangedError) -> None:
        """A module that the program has just imported could not be patched."""


_listener: ReplicaListener | None = None
_failed_patch: TorchChangedError | None = None


def listen(listener: ReplicaListener | None) -> None:
    global _listener
    if listener is not None and _failed_patch is not None:
        raise _failed_patch
    _listener = listener


@functools.cache
def install() -> None:
    _hook_data_parallel()
    _hook_loading()
    patch_on_import("torch.distributed.checkpoint.state_dict_saver", _hook_checkpoint, _note_failure)
    patch_on_import("torch.distributed.tensor._api", _hook_from_local, _note_failure)
    require_module("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    os.register_at_fork(after_in_child=lambda: listen(None))


def _note_failure(error: TorchChangedError) -> None:
    global _failed_patch
    _failed_patch = error
    if _listener is not None:
        _listener.blinded(error)


def is_plain(value: object) -> bool:
    """An ordinary tensor that has data."""
    if not isinstance(value, torch.Tensor) or type(value) not in _PLAIN:
        return False
    if value.layout is not torch.strided or value.is_meta or value.is_nested or value.is_quantized:
        return False
    return torch._C._has_storage(value) and not torch._is_functional_tensor(value)


def unsynchronised_names(wrapper: DistributedDataParallel) -> frozenset[str]:
    return frozenset(wrapper.parameters_to_ignore) - set(_delayed(wrapper))


def _delayed(wrapper: DistributedDataParallel) -> Iterator[str]:
    delayed = {id(parameter) for parameter in getattr(wrapper, "_delay_all_reduce_params", ())}
    return (name for name, parameter in wrapper.module.named_parameters() if id(parameter) in delayed)


def local_part(value: object) -> object:
    """What this rank holds of a DTensor. Anything else is returned as it is."""
    return getattr(value, "_local_tensor", value)


def replica_groups(tensor: torch.Tensor) -> list[dist.ProcessGroup]:
    """The groups within which a DTensor's local part should be equal."""
    api = sys.modules.get("torch.distributed.tensor._api")
    if api is None or not isinstance(tensor, api.DTensor):
        return []
    return _replicating_groups(tensor.device_mesh, tensor.placements)


def is_sharded_module_frame(frame: FrameType) -> bool:
    """Whether `self` in this frame is the FSDP2 parameter group that a collective is for."""
    code = frame.f_code
    return code.co_name in ("unshard", "post_backward") and code.co_filename.endswith("_fsdp_param_group.py")


def sharded_module_name(parameter_group: object) -> str:
    name = getattr(parameter_group, "_module_fqn", None)
    return f"module {name}" if name else "the root module"


def _replicating_groups(mesh: Any, placements: Any) -> list[dist.ProcessGroup]:
    dims = [dim for dim, place in enumerate(placements) if place.is_replicate() and mesh.size(dim) > 1]
    try:
        return [] if mesh.get_coordinate() is None else [mesh.get_group(dim) for dim in dims]
    except RuntimeError:
        return []  # A mesh outlives its groups.


def _hook_data_parallel() -> None:
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def construct_and_tell(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if _listener is not None:
            _listener.data_parallel(self)

    DistributedDataParallel.__init__ = construct_and_tell  # type: ignore[method-assign]


def _hook_loading() -> None:
    load = torch.nn.Module.load_state_dict

    @functools.wraps(load)
    def tell_and_load(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _listener is not None:
            _listener.loaded(self)
        return load(self, *args, **kwargs)

    torch.nn.Module.load_state_dict = tell_and_load  # type: ignore[method-assign]


def _hook_checkpoint(saver: ModuleType) -> None:
    save = required(saver, "_save_state_dict")

    @functools.wraps(save)
    def tell_and_save(*args: Any, **given: Any) -> Any:
        # Another planner may rename the keys, and without collectives each rank keeps its own copy.
        planned = given.get("planner") is None or type(given["planner"]) is saver.DefaultSavePlanner
        shared = not given.get("no_dist") and given.get("use_collectives", True) and dist.is_initialized()
        if _listener is not None and not args and planned and shared:
            _listener.checkpoint(given["state_dict"], given.get("process_group") or _get_default_group())
        return save(*args, **given)

    vars(saver)["_save_state_dict"] = tell_and_save


def _hook_from_local(api: ModuleType) -> None:
    function = required(api, "_FromTorchTensor")
    forward = required(function, "forward")

    @functools.wraps(forward)
    def tell_and_forward(
        ctx: Any, tensor: Any, mesh: Any, placements: Any, run_check: bool, *rest: Any
    ) -> Any:
        trusted = not torch.compiler.is_compiling() and not run_check
        if trusted and _listener and any(place.is_replicate() for place in placements) and is_plain(tensor):
            _listener.replicated(tensor, lambda: _replicating_groups(mesh, placements))
        return forward(ctx, tensor, mesh, placements, run_check, *rest)

    function.forward = staticmethod(tell_and_forward)
