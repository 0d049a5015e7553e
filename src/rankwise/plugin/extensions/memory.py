"""The `memory_budget` marker, and memory findings for tests that do not run on ranks."""

import contextlib
import inspect
import sys
from collections.abc import Generator, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import pytest

from rankwise.memory.live import oom
from rankwise.memory.live.listening import Listener, listeners
from rankwise.plugin import internals
from rankwise.plugin.details import Details, set_details
from rankwise.plugin.state import IN_RANK
from rankwise.records.codes.memory import CODES
from rankwise.records.finding import Finding, FindingError
from rankwise.records.ignoring import is_ignored
from rankwise.records.run import MemoryCurve
from rankwise.support.errors import UsageError
from rankwise.support.suggest import unknown_name
from rankwise.support.text import as_plain_text

_KEYS = ("budget", "device", "phases", "warm_up")
_OUR_CODES = {code.name for code in CODES}


class _Heard(NamedTuple):
    findings: list[Finding]
    curves: list[MemoryCurve]


_HEARD = pytest.StashKey[_Heard]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "memory_budget(budget, *, device, phases, warm_up): "
        "fail if the test's tensors need more memory than this, such as '200MiB', on any rank.",
    )


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    with contextlib.ExitStack() as running:
        if IN_RANK not in item.config.stash:
            running.enter_context(_listening(item))
        if marker := item.get_closest_marker("memory_budget"):
            running.enter_context(_tracking(item, marker))
        return (yield)


@contextlib.contextmanager
def _listening(item: pytest.Item) -> Iterator[None]:
    heard = item.stash[_HEARD] = _Heard([], [])
    listener = Listener(heard.findings.append, heard.curves.append)
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


@contextlib.contextmanager
def _tracking(item: pytest.Item, marker: pytest.Mark) -> Iterator[None]:
    from rankwise.memory.live.tracker import Tracker

    code = getattr(inspect.unwrap(getattr(item, "function", print)), "__code__", None)
    with contextlib.ExitStack() as running:
        try:
            tracker = Tracker(**_arguments(marker), code=code)
            running.enter_context(_keeping_locals(code))
            running.enter_context(tracker)
        except UsageError as error:
            raise pytest.fail.Exception(f"@pytest.mark.memory_budget: {error}", pytrace=False) from None
        yield


def _arguments(marker: pytest.Mark) -> dict[str, Any]:
    for key in marker.kwargs:
        if key not in _KEYS:
            raise unknown_name("argument", key, _KEYS)
    arguments = dict(zip(_KEYS[:1], marker.args, strict=False), **marker.kwargs)
    has_limit = arguments.get("budget") is not None or arguments.get("phases")
    if not has_limit or len(marker.args) + ("budget" in marker.kwargs) > 1:
        raise UsageError("give one size, such as memory_budget('200MiB')")
    return arguments


@contextlib.contextmanager
def _keeping_locals(code: CodeType | None) -> Iterator[None]:
    """Hold the test's frame, or its return would make all its tensors look like temporaries."""
    kept: list[FrameType] = []

    def catch(frame: FrameType, _event: str, _argument: object) -> None:
        if frame.f_code is code:
            kept.append(frame)
            sys.setprofile(None)

    if code is not None and sys.getprofile() is None:
        sys.setprofile(catch)
    try:
        yield
    finally:
        kept.clear()
        if sys.getprofile() is catch:
            sys.setprofile(None)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Inside a rank, the instrument does this."""
    report = yield
    if call.when != "call" or _HEARD not in item.stash:
        return report
    heard = item.stash[_HEARD]
    cause = _cause_of(call.excinfo.value) if call.excinfo else None
    details = Details(findings=tuple(heard.findings), attachments=tuple(heard.curves))
    if cause is not None:
        at = next(iter(cause.locations), None)
        place = (at.path, at.line) if at else internals.item_place(item)
        text = as_plain_text(str(cause))
        if cause.code == "out-of-memory":  # The traceback stays, and may hold the finding as a note.
            traceback = report.longreprtext
            text = traceback if cause.message in traceback else f"{traceback}\n\n{text}"
        report.longrepr = internals.failure_text(text, *place, cause.headline)
        findings = (cause, *details.findings)
        details = Details(
            message=cause.headline, location=at, findings=findings, attachments=details.attachments
        )
    if details.findings or details.attachments:
        set_details(report, details)
    heard.findings.clear()
    heard.curves.clear()
    return report


def _cause_of(error: BaseException) -> Finding | None:
    if isinstance(error, FindingError):
        return error.finding if error.finding.code in _OUR_CODES else None
    finding = oom.explain(error)
    return None if finding is None or is_ignored(finding) else finding
