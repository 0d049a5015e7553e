"""Classes in the style of DeepSpeed's `DistributedTest` and `DistributedFixture`.

Projects copy and change that harness, so this follows its documented attributes and none of its methods.
"""

import contextlib
import inspect
import os
import sys
import unittest
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from rankwise.records.errors import UsageError

if TYPE_CHECKING:
    from rankwise.plugin.harnesses.launcher import Launcher

_TEST_FLAG = "is_dist_test"
_FIXTURE_FLAG = "is_dist_fixture"


@dataclass(frozen=True)
class Call:
    owner: Any
    name: str
    arguments: Mapping[str, object]

    def set_up(self, rank: int, size: int, folder: Path) -> None:
        if getattr(self.owner, "set_dist_env", True):
            os.environ["LOCAL_SIZE"] = str(size)

    def run(self, rank: int) -> None:
        import torch.distributed as dist

        if dist.is_initialized() and (deepspeed := _harness_global(self.owner, "deepspeed")):
            deepspeed.init_distributed(dist_backend=self.owner.backend)  # It adopts the default group.
        getattr(self.owner(), self.name)(**self.arguments)


def is_test_class(candidate: type) -> bool:
    return getattr(candidate, _TEST_FLAG, False) is True


def is_fixture_class(candidate: object) -> bool:
    is_flagged = inspect.isclass(candidate) and getattr(candidate, _FIXTURE_FLAG, False) is True
    return is_flagged and hasattr(candidate, "run") and not inspect.isabstract(candidate)


@contextlib.contextmanager
def taking_over(item: pytest.Function, launcher: Callable[[], "Launcher"]) -> Iterator[None]:
    """The project's conftest starts its own processes for a class with the flag, so the flag is lowered."""

    def run_test() -> None:
        __tracebackhide__ = True
        owner, name = item.cls, item.originalname
        call = Call(owner, name, _arguments(getattr(owner, name), item.funcargs))
        marker = item.get_closest_marker("world_size")
        sizes = (
            marker.args[0] if marker else call.arguments.get("world_size", getattr(owner, "world_size", 2))
        )
        flag.undo()
        _launch(call, sizes, launcher())

    with pytest.MonkeyPatch.context() as flag, pytest.MonkeyPatch.context() as patch:
        flag.setattr(item.cls, _TEST_FLAG, False)
        patch.setattr(item, "runtest", run_test)
        yield


def register_fixture(
    owner: Any, name: str, node: pytest.Collector, launcher: Callable[[], "Launcher"]
) -> None:
    """An ordinary fixture that asks for the fixtures that the class's `run` asks for."""

    def fixture(**arguments: object) -> None:
        __tracebackhide__ = True
        _launch(Call(owner, "run", arguments), owner.world_size, launcher())

    wanted = list(inspect.signature(owner.run).parameters.values())[1:]
    fixture.__signature__ = inspect.Signature(wanted)  # type: ignore[attr-defined]
    if hasattr(pytest, "register_fixture"):  # From pytest 9.1.
        pytest.register_fixture(name=name, func=fixture, node=node)


def _arguments(method: Callable[..., object], fixtures: Mapping[str, object]) -> dict[str, object]:
    return {name: fixtures[name] for name in inspect.signature(method).parameters if name in fixtures}


def _launch(call: Call, sizes: object, launcher: "Launcher") -> None:
    __tracebackhide__ = True
    listed = list(sizes) if isinstance(sizes, list | tuple | range) else [sizes]
    if not listed:
        raise UsageError("the list of world sizes is empty")
    try:
        for size in listed:
            launcher.run(
                call,
                size,
                timeout=getattr(call.owner, "exec_timeout", None),
                init=getattr(call.owner, "init_distributed", True),
                backend=_backend(call.owner, launcher.device.backend),
                reuse=getattr(call.owner, "reuse_dist_env", False),
                has_torchrun_variables=getattr(call.owner, "set_dist_env", True),
            )
    except unittest.SkipTest as request:
        raise pytest.skip.Exception(str(request), _use_item_location=True) from None


def _harness_class(owner: type) -> type:
    return next(base for base in reversed(owner.__mro__) if {_TEST_FLAG, _FIXTURE_FLAG} & vars(base).keys())


def _harness_global(owner: type, name: str) -> Any:
    return getattr(sys.modules.get(_harness_class(owner).__module__), name, None)


def _backend(owner: type, of_device: str) -> str | None:
    """The harness's own default stands for the device's; one that a test class names is kept."""
    named: str | None = getattr(owner, "backend", None)
    source = next((base for base in owner.__mro__ if "backend" in vars(base)), object)
    return named if named == of_device or source not in _harness_class(owner).__mro__ else None
