"""Every use of pytest's and pluggy's private parts."""

import contextlib
import dataclasses
import io
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import pytest
from _pytest import debugging, junitxml, python, runner, skipping
from _pytest._code.code import ReprExceptionInfo, ReprFileLocation, ReprTracebackNative
from _pytest.config import _prepareconfig
from _pytest.unittest import TestCaseFunction


class _TestCaseVariant(TestCaseFunction):
    def _getinstance(self) -> Any:
        parent: Any = self.parent
        return parent.obj(self.originalname)

    def setup(self) -> None:
        if pytest.version_tuple >= (8, 2):
            super().setup()
            return
        # Before that, pytest looks the method up by the item's name, which here has an id in it.
        name, self.name = self.name, self.originalname
        try:
            super().setup()
        finally:
            self.name = name


def with_parameter_id(item: pytest.Function, name: str) -> pytest.Function:
    """A copy of the item with one more part in its id. Unlike parametrize, this serves unittest cases too."""
    call: Any = getattr(item, "callspec", None)
    if call is None:
        call_class = vars(python).get("CallSpec") or vars(python)["CallSpec2"]
        call = call_class()
    call = dataclasses.replace(call, _idlist=[*call._idlist, name])
    kind: Any = _TestCaseVariant if type(item) is TestCaseFunction else type(item)
    copy: pytest.Function = kind.from_parent(
        item.parent,
        name=f"{item.originalname}[{call.id}]",
        callspec=call,
        fixtureinfo=item._fixtureinfo,
        keywords={**item.keywords, call.id: True},
        originalname=item.originalname,
    )
    copy.own_markers[:] = item.own_markers
    return copy


def on_unittest_failure(item: pytest.Item, hear: Callable[[BaseException, str], None]) -> None:
    """pytest itself tells of the error only after tearDown."""

    def hearing(add: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def add_and_hear(case: Any, raw: Any) -> None:
            add(case, raw)
            hear(raw[1], str(item.repr_failure(pytest.ExceptionInfo.from_exc_info(raw))))

        return add_and_hear

    if isinstance(item, TestCaseFunction):
        for name in ("addError", "addFailure"):
            setattr(item, name, hearing(getattr(item, name)))
        if hasattr(item.instance, "_feedErrorsToResult"):
            _tell_errors_before_clean_up(item.instance, item)


def _tell_errors_before_clean_up(case: Any, result: object) -> None:
    """Python 3.10's unittest keeps them until the test is over."""

    def after_telling(step: Callable[[], object]) -> Callable[[], object]:
        def tell_and_step() -> object:
            errors = case._outcome.errors if case._outcome else []
            own = [error for error in errors if error[0] is case]
            errors[:] = [error for error in errors if error[0] is not case]
            case._feedErrorsToResult(result, own)
            return step()

        return tell_and_step

    for name in ("_callTearDown", "doCleanups"):
        setattr(case, name, after_telling(getattr(case, name)))


def collected_items(session: pytest.Session) -> list[pytest.Item]:
    """In pytest 7 a session that has not collected, such as xdist's controller's, has no list."""
    return getattr(session, "items", [])


def skip_reason(item: pytest.Item) -> str | None:
    skip = skipping.evaluate_skip_marks(item)
    return None if skip is None else skip.reason


def any_failure_is_expected(item: pytest.Item) -> str | None:
    """The reason of an xfail mark that does not ask for a certain exception."""
    xfail = None if item.config.getoption("runxfail", True) else skipping.evaluate_xfail_marks(item)
    return xfail.reason if xfail is not None and xfail.raises is None else None


def tear_down_for(session: pytest.Session, next_item: pytest.Item | None) -> None:
    """End the fixtures that the next item does not share."""
    session._setupstate.teardown_exact(next_item)


def failure_text(text: str, path: str, line: int, message: str) -> Any:
    """A `longrepr` that xdist can carry, with the one line that the summary and JUnit XML show."""
    return ReprExceptionInfo(ReprTracebackNative([text + "\n"]), ReprFileLocation(path, line, message))


def is_subtest(report: pytest.TestReport) -> bool:
    """Subtests come from pytest itself since version 9, and before that from the plugin pytest-subtests."""
    if pytest.version_tuple >= (9,):
        return isinstance(report, pytest.SubtestReport)
    plugin = sys.modules.get("pytest_subtests.plugin") or sys.modules.get("pytest_subtests")
    return plugin is not None and isinstance(report, plugin.SubTestReport)


def restore_report(report: Any, serialized: dict[str, Any]) -> None:
    """Undoes what the way from another process has done to a report."""
    for name in ("longrepr", "location"):
        if isinstance(vars(report).get(name), list):
            setattr(report, name, tuple(getattr(report, name)))
    if is_subtest(report):
        # pytest takes their repr once more when it reads a report, which turns `i=1` into `i='1'`.
        object.__setattr__(report.context, "kwargs", serialized["_subtest.context"]["kwargs"])


def register_fixture(name: str, function: Callable[..., object], node: pytest.Collector) -> None:
    if hasattr(pytest, "register_fixture"):  # From pytest 9.1.
        pytest.register_fixture(name=name, func=function, node=node)
        return
    holder = ModuleType(name)
    setattr(holder, name, pytest.fixture(name=name)(function))
    node.session._fixturemanager.parsefactories(holder, node.nodeid)


def keep_only(config: pytest.Config, plugin: object, hooks: Iterable[str]) -> None:
    for name in hooks:
        caller = getattr(config.hook, name)
        for other in {implementation.plugin for implementation in caller.get_hookimpls()} - {plugin}:
            caller._remove_plugin(other)


def keep_standard_protocol(config: pytest.Config) -> None:
    """A plugin that reruns or forks a test would do so on one rank alone."""
    caller = config.hook.pytest_runtest_protocol
    replacing = {hook.plugin for hook in caller.get_hookimpls() if not (hook.wrapper or hook.hookwrapper)}
    for plugin in replacing - {runner}:
        caller._remove_plugin(plugin)


def threads_of_plugins(config: pytest.Config) -> set[int]:
    """Installed plugins serve the parent with these, as pytest-rerunfailures does. Ranks do not miss them."""
    modules = {getattr(plugin, "__name__", "") for plugin, _ in config.pluginmanager.list_plugin_distinfo()}
    return {
        thread.ident
        for thread in threading.enumerate()
        if thread.ident and getattr(getattr(thread, "_target", None), "__module__", None) in modules
    }


def send_output_to_standard_streams(config: pytest.Config) -> None:
    """In a rank: the supervisor does the capturing, and the parent's capture files are not ours to use."""
    config.option.capture = "no"
    manager: Any = config.pluginmanager.getplugin("capturemanager")
    if manager is not None:
        inherited = manager._global_capturing
        for capture, stream in ((inherited.out, sys.stdout), (inherited.err, sys.stderr)):
            if capture is not None:
                capture.tmpfile.write = stream.write  # Log handlers made on import still hold it.
        config.add_cleanup(lambda: inherited)  # Freeing it would close those files.
        manager._method, manager._global_capturing = "no", None
        manager.start_global_capturing()
    reporter: Any = config.pluginmanager.getplugin("terminalreporter")
    if reporter is not None:
        reporter._tw._file = sys.stdout


@contextlib.contextmanager
def real_standard_streams(config: pytest.Config) -> Iterator[None]:
    """Unlike the usual way to disable capturing, this covers standard input too."""
    manager: Any = config.pluginmanager.getplugin("capturemanager")
    if manager is None:
        yield
        return
    was_capturing = manager._global_capturing.is_started()
    manager.suspend_global_capture(in_=True)
    try:
        yield
    finally:
        manager.resume_global_capture()
        if not was_capturing:
            manager.suspend_global_capture()


def stop_capturing(config: pytest.Config) -> None:
    """For a config that has been parsed but not yet configured."""
    manager: Any = config.pluginmanager.getplugin("capturemanager")
    if manager is not None:
        manager.resume_global_capture()
        manager._global_capturing.pop_outerr_to_orig()
        manager.suspend_global_capture(in_=True)


def switch_off_junit(config: pytest.Config) -> None:
    if (writer := config.stash.get(junitxml.xml_key, None)) is not None:
        del config.stash[junitxml.xml_key]
        config.pluginmanager.unregister(writer)


def silence_terminal(config: pytest.Config) -> None:
    """pytest's own lines go nowhere. What tests print under `-s` still shows."""
    reporter: Any = config.pluginmanager.getplugin("terminalreporter")
    if reporter is not None:
        reporter._tw._file = io.StringIO()


def base_temp(config: pytest.Config) -> Path:
    folder: Path = config._tmp_path_factory.getbasetemp()  # type: ignore[attr-defined]
    return folder


def set_base_temp(config: pytest.Config, folder: Path) -> None:
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._basetemp = folder


def post_mortem(traceback: TracebackType) -> None:
    debugging.post_mortem(traceback)


def parse_config(arguments: list[str], plugins: list[str]) -> pytest.Config:
    return _prepareconfig(arguments, plugins)


def start_session(config: pytest.Config) -> pytest.Session:
    session = pytest.Session.from_config(config)
    config._do_configure()
    reporter: Any = config.pluginmanager.getplugin("terminalreporter")
    if reporter is not None:
        for hook in ("pytest_sessionstart", "pytest_collectreport", "pytest_collection_finish"):
            getattr(config.hook, hook)._remove_plugin(reporter)
    config.hook.pytest_sessionstart(session=session)
    return session


def item_place(item: pytest.Item) -> tuple[str, int]:
    path, line, _ = item.reportinfo()
    return os.fspath(path), (line or 0) + 1
