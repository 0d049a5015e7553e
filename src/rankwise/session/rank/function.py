"""A function as a job's task: how it travels to the ranks, and how its results come back."""

import importlib
import inspect
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch

from rankwise.launch.process import shutdown
from rankwise.session.rank.script import debug_on_terminal
from rankwise.support.errors import UsageError

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

RETURNED = "return"

_is_importing = False


def is_importing() -> bool:
    """Whether this is a rank that is importing its function's module."""
    return _is_importing


@dataclass(frozen=True)
class FunctionTask:
    call: bytes
    path: list[str]
    directory: str
    environment: dict[str, str]

    @classmethod
    def of(cls, function: Callable[..., object], *arguments: object) -> "FunctionTask":
        if not callable(function):
            raise UsageError(f"spawn needs a function, not {function!r}")
        try:
            call = _dumps((function, arguments, _takes_world(function, arguments)))
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(f"the function or its arguments cannot be sent to the ranks: {error}") from error
        return cls(call, list(sys.path), os.getcwd(), dict(os.environ))

    def prepare(self, rank: "Rank") -> None:
        """The template may be older than the caller's present surroundings."""
        sys.path[:] = self.path
        os.chdir(self.directory)
        os.environ.clear()
        os.environ.update({**self.environment, **rank.environment})
        debug_on_terminal(rank)

    def run(self, rank: "Rank") -> None:
        global _is_importing
        _is_importing = True
        function, arguments, takes_world = pickle.loads(self.call)
        _is_importing = False
        value = function(rank.world, *arguments) if takes_world else function(*arguments)
        if rank.is_forked_child():
            shutdown.leave_fork(None)
        rank.end_instruments()
        rank.send(RETURNED, _dumps(value))


def _takes_world(function: Callable[..., object], arguments: tuple[object, ...]) -> bool:
    try:
        signature = inspect.signature(function)
        signature.bind(None, *arguments)
    except (TypeError, ValueError):
        return False
    try:
        signature.bind(*arguments)
    except TypeError:
        return True
    return next(iter(signature.parameters)) == "world"


def _is_special_module(value: object) -> bool:
    if not isinstance(value, types.ModuleType) or type(value) is types.ModuleType:
        return False
    return sys.modules.get(value.__name__) is value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name that findings need.
            return marshal.loads, (marshal.dumps(value),)
        # cloudpickle knows only plain modules, which `torch.ops` and `torch.backends.cudnn` are not.
        if _is_special_module(value):
            return importlib.import_module, (value.__name__,)
        # The other side may not have the device, and must not share this side's.
        if type(value) is torch.Tensor and value.device.type not in ("cpu", "meta"):
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
