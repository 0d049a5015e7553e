"""Classes in the style of DeepSpeed's `DistributedTest` and `DistributedFixture`.

Projects copy and change that harness, so this follows its documented attributes and not its launcher.
"""

import contextlib
import inspect
import os
import sys
import unittest
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from rankwise.plugin import internals
from rankwise.plugin.harnesses.launcher import Launcher
from rankwise.session.job import check_world_size
from rankwise.support.errors import UsageError

_TEST_FLAG = "is_dist_test"
_FIXTURE_FLAG = "is_dist_fixture"


@dataclass(frozen=True)
class MethodBody:
    owner: Any
    name: str
    arguments: Mapping[str, object]

    def set_up(self, rank: int, size: int, folder: Path) -> None:
        if getattr(self.owner(), "set_dist_env", True):
            os.environ["LOCAL_SIZE"] = str(size)

    def run(self, rank: int) -> None:
        import torch.distributed as dist

        case = self.owner()
        if dist.is_initialized() and (deepspeed := _harness_global(self.owner, "deepspeed")):
            deepspeed.init_distributed(dist_backend=case.backend)  # It adopts the default group.
        method = getattr(case, self.name)
        if self.name != "run" and _wraps_its_tests(self.owner):
            case._current_test, method = method, case.run
        method(**self.arguments)

    def skip_reason(self, status: object) -> None:
        """This harness skips by exceptions alone."""


class DeepSpeedAdapter:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._fixture_names: set[str] = set()

    def needs_ranks(self, item: pytest.Item) -> bool:
        return _is_test(item) or not self._fixture_names.isdisjoint(getattr(item, "fixturenames", ()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: object) -> None:
        """Until 8.4 pytest takes such a class for a fixture itself. Ours comes later, and so hides it."""
        if _is_fixture_class(obj):
            self._fixture_names.add(name)
            internals.register_fixture(name, self._fixture_for(obj), collector)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if isinstance(item, pytest.Function) and _is_test(item) and "request" not in item.fixturenames:
            item.fixturenames.append("request")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """The project's conftest starts its own processes for a class with the flag, so that is lowered."""
        __tracebackhide__ = True
        if not isinstance(item, pytest.Function) or not _is_test(item):
            return (yield)

        def run_test() -> None:
            __tracebackhide__ = True
            flag.undo()
            call = _call(item.cls, item.originalname, item.funcargs)
            with self._launcher.launching():
                sizes = _sizes_of_test(call, item.get_closest_marker("world_size"))
                _launch(call, sizes, self._launcher, is_fixture=False)

        with pytest.MonkeyPatch.context() as flag, pytest.MonkeyPatch.context() as patch:
            flag.setattr(item.cls, _TEST_FLAG, False)
            patch.setattr(item, "runtest", run_test)
            return (yield)

    def _fixture_for(self, owner: Any) -> Any:
        """An ordinary fixture that asks for the fixtures that the class's `run` asks for."""

        def fixture(**fixtures: object) -> None:
            __tracebackhide__ = True
            call = _call(owner, "run", fixtures)
            with self._launcher.launching():
                _launch(call, owner().world_size, self._launcher, is_fixture=True)

        request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        _self, *wanted = inspect.signature(owner.run).parameters.values()
        others = [parameter for parameter in wanted if parameter.name != request.name]
        fixture.__signature__ = inspect.Signature([request, *others])  # type: ignore[attr-defined]
        return fixture


def _is_test(item: pytest.Item) -> bool:
    return getattr(getattr(item, "cls", None), _TEST_FLAG, False) is True


def _is_fixture_class(candidate: object) -> bool:
    is_flagged = inspect.isclass(candidate) and getattr(candidate, _FIXTURE_FLAG, False) is True
    return is_flagged and hasattr(candidate, "run") and not inspect.isabstract(candidate)


def _call(owner: Any, name: str, fixtures: Mapping[str, Any]) -> MethodBody:
    """Unlike pytest, the harness also gives a fixture to a parameter that has a default."""
    arguments = {}
    for parameter in inspect.signature(getattr(owner, name)).parameters.values():
        if parameter.name in fixtures:
            arguments[parameter.name] = fixtures[parameter.name]
        elif parameter.default is not parameter.empty:
            with contextlib.suppress(pytest.FixtureLookupError):
                arguments[parameter.name] = fixtures["request"].getfixturevalue(parameter.name)
    return MethodBody(owner, name, arguments)


def _sizes_of_test(call: MethodBody, marker: pytest.Mark | None) -> object:
    if marker is None:
        return call.arguments.get("world_size", getattr(call.owner(), "world_size", 2))
    if len(marker.args) != 1:
        raise UsageError("give @pytest.mark.world_size one size or one list, such as world_size([2, 4])")
    return marker.args[0]


def _launch(call: MethodBody, sizes: object, launcher: Launcher, *, is_fixture: bool) -> None:
    __tracebackhide__ = True
    if not isinstance(sizes, list | tuple | range):
        sizes = [sizes]
    listed = [check_world_size(size) for size in sizes]
    if not listed:
        raise UsageError("the list of world sizes is empty")
    case = call.owner()  # Any of the attributes may be a property.
    try:
        for size in listed:
            launcher.run(
                call,
                size,
                timeout=getattr(case, "exec_timeout", None),
                init=getattr(case, "init_distributed", True),
                selects_device=True,
                backend=_backend(case, launcher.choice.device.backend),
                reuse=getattr(case, "reuse_dist_env", False),
                has_torchrun_variables=getattr(case, "set_dist_env", True),
                is_fixture=is_fixture,
            )
    except unittest.SkipTest as request:
        raise pytest.skip.Exception(str(request), _use_item_location=True) from None


def _wraps_its_tests(owner: type) -> bool:
    """The harness reaches each test through `run`, which a test class may extend with checks of its own."""
    inherited = getattr(_harness_class(owner), "run", None)
    return inherited is not None and getattr(owner, "run", None) != inherited


def _harness_class(owner: type) -> type:
    return next(base for base in reversed(owner.__mro__) if {_TEST_FLAG, _FIXTURE_FLAG} & vars(base).keys())


def _harness_global(owner: type, name: str) -> Any:
    return getattr(sys.modules.get(_harness_class(owner).__module__), name, None)


def _backend(case: object, of_device: str) -> str | None:
    """The harness's own default stands for the device's; one that a test class names is kept."""
    owner = type(case)
    named: str | None = getattr(case, "backend", None)
    source = next((base for base in owner.__mro__ if "backend" in vars(base)), object)
    return named if named == of_device or source not in _harness_class(owner).__mro__ else None
