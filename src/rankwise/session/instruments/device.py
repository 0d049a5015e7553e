"""Explains device errors on any device, and finds races and misplaced tensors on a virtual one."""

import importlib

from rankwise.records.instrument import Instrument, Watcher
from rankwise.session.job import Device, Job
from rankwise.virtual.placement import PlacementWatcher


def preload(device: Device) -> None:
    importlib.import_module("rankwise.virtual.instrument")


def instrument(job: Job) -> Instrument:
    from rankwise.virtual.instrument import DeviceErrors, VirtualDeviceChecks

    return VirtualDeviceChecks() if job.device.is_virtual else DeviceErrors()


def watcher(job: Job) -> Watcher | None:
    return PlacementWatcher(job.size) if job.device.is_virtual else None
