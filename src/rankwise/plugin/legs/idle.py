"""Finds plain tests that used an earlier leg's device and leave this leg's idle, having fallen to the CPU."""

import hashlib
import os
from collections.abc import Generator
from pathlib import Path

import pytest
from msgspec.structs import replace

from rankwise.instruments.evidence import NOTHING_CHECKED
from rankwise.instruments.usage import operators_so_far
from rankwise.plugin.details import Details, get_details, set_details
from rankwise.records.finding import Finding
from rankwise.records.node_ids import without_device

_HINT = (
    'look for a fallback such as `"cuda" if torch.cuda.is_available() else "cpu"`, which `rankwise lint` '
    f"finds. If this is meant, ignore {NOTHING_CHECKED}."
)


class IdleTests:
    """A test that uses the device leaves a file in the legs' folder, where xdist's workers find it too."""

    def __init__(self, device: str, folder: Path) -> None:
        self._device = device
        self._folder = folder
        self._owner = os.getpid()
        self._finding: Finding | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if os.getpid() != self._owner or item.get_closest_marker("ranks"):  # Ranks count for themselves.
            return (yield)
        before = operators_so_far()
        yield
        name = without_device(item.nodeid, self._device).encode(errors="backslashreplace")
        mark = self._folder / hashlib.sha256(name).hexdigest()
        if operators_so_far() > before:
            mark.write_text(self._device)
        elif mark.exists() and (other := mark.read_text()) != self._device:
            message = f"the test used {other}, but passed on {self._device} without using that device"
            self._finding = Finding(code=NOTHING_CHECKED, severity="warning", message=message, hint=_HINT)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        finding, self._finding = self._finding, None
        details = get_details(report) or Details()
        if finding is not None and report.passed and not details.ranks:
            set_details(report, replace(details, findings=(*details.findings, finding)))
        return report
