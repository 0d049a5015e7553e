"""Turns a device's name into a device, and `auto` into the best one there is."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rankwise.config.settings import Settings
from rankwise.devices.device import Device
from rankwise.devices.profile import VIRTUAL, VIRTUAL_DEVICES, XPU, Profile, virtual_name
from rankwise.devices.vendor_file import read_vendor_file
from rankwise.support.errors import UsageError
from rankwise.support.suggest import unknown_name
from rankwise.virtual.availability import is_installed

AUTO = "auto"

_MAX_VIRTUAL_DEVICES = 127


class DeviceUnavailable(UsageError):
    """The name is a device's, but this machine cannot offer it."""


class Choice(NamedTuple):
    device: Device
    reason: str = ""
    """Why `auto` took it, or what it really is."""

    def __str__(self) -> str:
        return f"{self.device.name} ({self.device.backend})" + (f": {self.reason}" if self.reason else "")


def device_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """`"CPU, virtual"` and `["cpu", "virtual"]` are the same."""
    listed = [names] if isinstance(names, str) else list(names)
    split = (name.strip().lower() for entry in listed for name in entry.split(","))
    unique = tuple(dict.fromkeys(name for name in split if name))
    if not unique:
        raise UsageError("no device is named; give one such as cpu, virtual or cuda")
    return unique


def one_device_name(names: str | Iterable[str]) -> str:
    first, *others = device_names(names)
    if others:
        raise UsageError(f"name one device, not {', '.join([first, *others])}")
    return first


def choose(name: str, size: int, settings: Settings) -> Choice:
    """A device that is asked for by name is never swapped for another."""
    if name != AUTO:
        device = _find_with_room(name, size, settings)
        if device.is_virtual and device.profile != VIRTUAL:
            lacks = "".join(f" with no {dtype}" for dtype in sorted(device.profile.missing_dtypes))
            return Choice(device, f"the virtual device posing as {device.kind.upper()}{lacks}, not a GPU")
        return Choice(device)
    real = _real_kind()
    try:
        if real is None:
            raise DeviceUnavailable("this machine has no accelerator")
        device = _find_with_room(real, size, settings)
        _check_fit_for_ranks(device)
        return Choice(device, f"this machine has {device.count}")
    except DeviceUnavailable as lack:
        try:
            return Choice(_find_with_room(_virtual_name(), size, settings), str(lack))
        except DeviceUnavailable as second_lack:
            return Choice(find("cpu", settings), f"{lack}, and {second_lack}")


def choose_for_dry_run(name: str, settings: Settings, *, is_named: bool) -> Choice:
    """Unless the device `is_named` for this very run, a real one gives way to the virtual device."""
    if name not in _virtual_profiles(settings):
        if is_named and name != AUTO:
            raise UsageError(f"a dry run needs a virtual device, such as virtual-cuda, and not {name}")
        name = _virtual_name()
    return choose(name, 1, settings)


def check_room(device: Device, size: int) -> None:
    if device.is_virtual and size > _MAX_VIRTUAL_DEVICES:
        raise DeviceUnavailable(f"torch allows at most {_MAX_VIRTUAL_DEVICES} virtual devices")
    if device.is_real and device.count < size:
        raise DeviceUnavailable(
            f"{size} {device.name} devices are needed and this machine has {device.count}"
        )


def with_room_for(device: Device, size: int) -> Device | None:
    """For probes, which may put their ranks on one real device if there are too few. None if they cannot."""
    if not device.is_real or device.count >= size:
        return device
    if device.profile.sharing_variables:
        return replace(device, is_shared=True)
    return None


def find(name: str, settings: Settings) -> Device:
    if name == "cpu":
        return Device(name, name, "gloo", settings.virtual_devices)
    if profile := _virtual_profiles(settings).get(name):
        if reason := _why_no_virtual_device(profile):
            raise DeviceUnavailable(reason)
        rules = None if profile == VIRTUAL_DEVICES.get(name) else profile
        count, memory = settings.virtual_devices, settings.virtual_memory
        return Device(
            name,
            profile.kind,
            profile.backend,
            count,
            memory=memory,
            rules=rules,
            fuses=settings.virtual_fusion,
        )
    return _find_real(name, settings)


def install(device: Device, size: int = 0) -> None:
    """Make a virtual device known to torch in this process."""
    if device.is_virtual:
        from rankwise.virtual import installation

        installation.install(device.profile, max(device.count, size), device.memory, fuse=device.fuses)


def install_for_collection(name: str, settings: Settings, *, hides_real: bool = False) -> None:
    """A virtual device, in pytest's own process. Not beside a real one, which ordinary tests may be using."""
    if hides_real or _real_kind() is None:
        install(find(name, settings))


def _virtual_name() -> str:
    """A process has room for only one virtual device, and beneath `rankwise exec` it has one already."""
    if not is_installed():
        return "virtual"
    from rankwise.virtual import state

    return virtual_name(state.profile)


def _virtual_profiles(settings: Settings) -> dict[str, Profile]:
    profiles = dict(VIRTUAL_DEVICES)
    if not settings.virtual_xpu_float64:
        profiles[virtual_name(XPU)] = replace(XPU, missing_dtypes=frozenset({"float64"}))
    for path in settings.vendors:
        profile = _vendor_in(path)
        if virtual_name(profile) in profiles:
            raise UsageError(f"{path} describes {profile.kind}, as an earlier file under `vendors` does")
        profiles[virtual_name(profile)] = profile
    if is_installed():  # Perhaps under other settings than these, by whoever started this process.
        from rankwise.virtual import state

        profiles[virtual_name(state.profile)] = state.profile
    return profiles


@functools.cache
def _vendor_in(path: str) -> Profile:
    return read_vendor_file(Path(path))


def _find_with_room(name: str, size: int, settings: Settings) -> Device:
    device = find(name, settings)
    check_room(device, size)
    return device


def _check_fit_for_ranks(device: Device) -> None:
    """For `auto` alone. A device that is named is tried, and fails with torch's own error."""
    from rankwise.devices.accelerator import driver_fault, serves

    if not serves(device.backend, device.kind):
        raise DeviceUnavailable(f"{device.backend} cannot communicate tensors on {device.name}")
    if fault := driver_fault(device.kind):
        raise DeviceUnavailable(f"the {device.name} driver does not start ({fault})")


@functools.cache
def _why_no_virtual_device(profile: Profile) -> str | None:
    from rankwise.virtual.availability import unavailable_reason

    return unavailable_reason(profile)


def _real_kind() -> str | None:
    from rankwise.devices.accelerator import count_devices, registered_kind

    kind = None if is_installed() else registered_kind()
    return kind if kind is not None and count_devices(kind) > 0 else None


def _find_real(name: str, settings: Settings) -> Device:
    from rankwise.devices.accelerator import backend_for, count_devices, is_device_kind

    if not is_device_kind(name):
        raise unknown_name("device", name, (AUTO, "cpu", *_virtual_profiles(settings), "cuda", "xpu"))
    count = 0 if is_installed() else count_devices(name)
    if count == 0:
        raise DeviceUnavailable(f"this machine has no {name} device")
    backend = backend_for(name)
    if backend is None:
        raise DeviceUnavailable(f"this torch has no communication backend for {name}")
    return Device(name, name, backend, count, is_real=True)
