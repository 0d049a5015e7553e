"""Shows which tensors each operator reads and writes, for as long as someone wants to know."""

import ctypes
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from rankwise._torch.comm.hooks import in_backward
from rankwise._torch.patching import never_compiled

__tracebackhide__ = True

_NO_ACCESS = {"record_stream", "is_pinned", "is_same_size", "is_set_to", "_unsafe_view", "set_", "resize_as_"}
_MOST_CHECKSUM_BYTES = 1 << 20
_PARTIAL = ("index", "_index", "_unsafe_index", "scatter", "masked_", "gather", "take", "put", "embedding")
_HOST_READS = {"tolist": "tolist", "numpy": "numpy", "__repr__": "repr", "__reduce_ex__": "pickling"}
"""These read memory without running an operator."""


class Use(NamedTuple):
    operator: str
    writes: bool
    partial: bool = False
    """Which elements it touches depends on the data."""


class Version(NamedTuple):
    writes: int
    checksum: int | None

    def differs_from(self, earlier: "Version") -> bool:
        return self.writes != earlier.writes or earlier.checksum not in (None, self.checksum)


OnAccess = Callable[[torch.Tensor, Use], None]


class AccessWatch:
    """A dispatch mode costs tens of microseconds an operator, so it is on only while it is wanted."""

    def __init__(self, on_access: OnAccess, on_synchronize: Callable[[], None]) -> None:
        self._mode = _Mode(on_access)
        self._on_access = on_access
        self._on_synchronize = on_synchronize
        self._threads: set[int] = set()
        self._shadowed: dict[tuple[Any, str], Any] = {}

    @property
    def is_on(self) -> bool:
        return bool(self._threads or self._shadowed)

    def turn_on(self, device_types: Sequence[str]) -> None:
        """For this thread. It has no effect on operators during backward, which restores the modes."""
        if threading.get_ident() not in self._threads and not in_backward() and self._restack(add=True):
            self._threads.add(threading.get_ident())
        for name, label in _HOST_READS.items():
            self._shadow(torch.Tensor, name, functools.partial(self._host_read, label))
        for owner in _synchronizers(device_types):
            self._shadow(owner, "synchronize", self._synchronize)

    def turn_off(self) -> None:
        while self._shadowed:
            (owner, name), own = self._shadowed.popitem()
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)
        # Leaving inference mode restores the dispatch keys, and torch fails on a key that has no mode.
        if threading.get_ident() not in self._threads or in_backward() or torch.is_inference_mode_enabled():
            return
        if self._restack(add=False):
            self._threads.discard(threading.get_ident())

    def _restack(self, *, add: bool) -> bool:
        """Ours lies below the program's modes, whose `with` blocks need not nest with the pending work."""
        modes = _get_current_dispatch_mode_stack()
        if any(mode.is_infra_mode() for mode in modes) or (self._mode in modes) == add:
            return False
        for _ in modes:
            torch._C._pop_torch_dispatch_stack(None)
        for mode in [self._mode, *modes] if add else [mode for mode in modes if mode is not self._mode]:
            torch._C._push_on_torch_dispatch_stack(mode)
        return True

    def _shadow(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        if (owner, name) not in self._shadowed:
            self._shadowed[owner, name] = vars(owner).get(name)
            setattr(owner, name, wrap(getattr(owner, name)))

    def _host_read(self, label: str, original: Any) -> Any:
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._on_access(tensor, Use(label, writes=False))
            return original(tensor, *args, **kwargs)

        return read

    def _synchronize(self, original: Any) -> Any:
        def synchronize(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self._on_synchronize()

        return synchronize


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """One object for all views of some memory. None for sparse tensors and for wrappers such as DTensor."""
    if tensor.layout is not torch.strided or tensor.is_nested or not torch._C._has_storage(tensor):
        return None
    return None if _is_wrapper(type(tensor)) else tensor.untyped_storage()


def _is_wrapper(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def version_of(tensor: torch.Tensor) -> Version | None:
    """Changes with each in-place operator on a tensor or its views. Collectives are not among them."""
    if tensor.is_inference():
        return None
    storage = tensor.untyped_storage()
    # Memory that is shared with NumPy cannot be resized, and writes through NumPy are not counted.
    if tensor.is_cpu and not storage.resizable() and storage.data_ptr():
        start = ctypes.string_at(storage.data_ptr(), min(storage.nbytes(), _MOST_CHECKSUM_BYTES))
        return Version(tensor._version, zlib.crc32(start))
    return Version(tensor._version, None)


def _synchronizers(device_types: Sequence[str]) -> list[ModuleType]:
    modules = [getattr(torch, kind, None) for kind in device_types if kind != "cpu"]
    found = [module for module in modules if module is not None and hasattr(module, "synchronize")]
    return [torch.accelerator, *found] if modules else []


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, on_access: OnAccess) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_access = on_access

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for position, name, use in _uses(func):
            value = args[position] if position < len(args) else kwargs.get(name) if kwargs else None
            for tensor in _tensors_in(value):
                self._on_access(tensor, use)
        return func(*args, **(kwargs or {}))


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, torch.Tensor):
            # What a DTensor does with its local part happens out of the mode's sight.
            yield getattr(item, "_local_tensor", item) if _is_wrapper(type(item)) else item


@functools.cache
def _uses(func: Any) -> tuple[tuple[int, str, Use], ...]:
    """The arguments whose data the operator touches."""
    if not isinstance(func, torch._ops.OpOverload) or func.namespace in ("c10d", "prim", "profiler"):
        return ()
    name = func.overloadpacket.__name__.replace("_local_scalar_dense", "item")
    if name in _NO_ACCESS or name.endswith("_like") or name.startswith(("new_", "sym_", "wait_tensor")):
        return ()
    if torch.Tag.inplace_view in func.tags:
        return ()
    uses = []
    for position, argument in enumerate(func._schema.arguments):
        alias = argument.alias_info
        takes_only_shape = name.endswith("_as") and position > 0
        if "Tensor" in str(argument.type) and (alias is None or alias.is_write) and not takes_only_shape:
            uses.append((position, argument.name, Use(name, alias is not None, name.startswith(_PARTIAL))))
    return tuple(uses)
