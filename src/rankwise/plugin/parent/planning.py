"""Decides where each `ranks` test runs, or why it does not."""

import math
from dataclasses import dataclass

import pytest

from rankwise.config.settings import DEFAULT_TIMEOUT
from rankwise.dry.plan import DryRun
from rankwise.plugin.marker import RanksMarker, SizeRange, read_marker
from rankwise.plugin.options import Options
from rankwise.plugin.parent.same_as import SameAs, read_same_as
from rankwise.plugin.variants import VARIANT
from rankwise.session.device_choice import (
    AUTO,
    Choice,
    DeviceUnavailable,
    check_room,
    choose,
    choose_for_dry_run,
)
from rankwise.session.job import Job, Task
from rankwise.support.errors import UsageError


@dataclass(frozen=True)
class Plan:
    marker: RanksMarker
    choice: Choice
    size: int
    is_device_named: bool
    same_as: SameAs | None

    def job(self, task: Task, options: Options, outer_timeout: float | None = None) -> Job:
        marker, settings = self.marker, options.settings
        turned_off = {code for code, is_on in marker.switches.items() if not is_on}
        may_reuse = self.same_as is None and marker.dry_run is None
        return Job(
            task,
            self.choice.device,
            self.size,
            backend=marker.backend,
            init=marker.init,
            timeout=self._timeout(settings.timeout, outer_timeout),
            sanitize=settings.sanitize if marker.sanitize is None else marker.sanitize,
            ignore=(options.ignore - marker.switches.keys()) | turned_off,
            reuse=may_reuse and (settings.reuse if marker.reuse is None else marker.reuse),
            strict=options.strict,
            is_device_named=self.is_device_named,
            dry=marker.dry_run,
        )

    def _timeout(self, of_project: float | None, of_pytest: float | None) -> float:
        """The shorter of the marker's and pytest-timeout's, if either is set. 0 is no limit."""
        limits = [limit for limit in (self.marker.timeout, of_pytest) if limit is not None]
        if limits:
            return min(filter(None, limits), default=0)
        return DEFAULT_TIMEOUT if of_project is None else of_project


@dataclass(frozen=True)
class Refusal:
    reason: str
    is_skip: bool


def plan(item: pytest.Item, options: Options) -> Plan | Refusal:
    try:
        return _plan(item, options)
    except UsageError as error:
        return Refusal(str(error), is_skip=False)


def _plan(item: pytest.Item, options: Options) -> Plan | Refusal:
    marker = read_marker(item)
    if marker is None or VARIANT not in item.stash:
        raise UsageError("@pytest.mark.ranks must be on the test when collection ends")
    sizes, name, _ = item.stash[VARIANT]
    if options.ranks is not None:
        sizes = SizeRange(options.ranks, options.ranks)
    if options.devices_are_from_option and not {name, AUTO} & set(options.devices):
        return Refusal(
            f"it is for {name}, and --rankwise-device is {','.join(options.all_devices)}", is_skip=True
        )
    if marker.dry_run is not None:
        return _plan_dry_run(item, marker, marker.dry_run, name, sizes.least, options)
    machines = options.torchrun.machines if options.torchrun else 1
    try:
        choice = choose(name, math.ceil(sizes.least / machines) if name == AUTO else 1, options.settings)
    except DeviceUnavailable as lack:
        return Refusal(str(lack), is_skip=name not in options.devices)
    size = sizes.fit(choice.device.count * machines)
    try:
        check_room(choice.device, math.ceil(size / machines))
        same_as = read_same_as(item, choice.device, options.settings)
    except DeviceUnavailable as lack:
        return Refusal(str(lack), is_skip=True)
    if same_as is not None and machines > 1:
        raise UsageError("@pytest.mark.same_as works on one machine only")
    return Plan(marker, choice, size, is_device_named=name != AUTO, same_as=same_as)


def _plan_dry_run(
    item: pytest.Item, marker: RanksMarker, dry_run: DryRun, name: str, size: int, options: Options
) -> Plan:
    if item.get_closest_marker("same_as"):
        raise UsageError("@pytest.mark.same_as compares values, which a dry run does not have")
    dry_run.check_ranks(size)
    choice = choose_for_dry_run(name, options.settings, is_named=marker.devices is not None)
    return Plan(marker, choice, size, is_device_named=True, same_as=None)
