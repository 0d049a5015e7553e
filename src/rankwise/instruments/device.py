"""Explains device errors on any device, and finds races and misplaced tensors on a virtual one."""

import importlib

from rankwise.devices.device import Device
from rankwise.instruments.scope import Scope
from rankwise.records.instrument import Instrument, Watcher
from rankwise.virtual.placement import PlacementWatcher


def preload(device: Device) -> None:
    from rankwise._torch.compiler import dynamo, origins

    importlib.import_module("rankwise.virtual.instrument")
    dynamo.keep_out()
    origins.install()


def instrument(scope: Scope) -> Instrument:
    from rankwise.virtual.instrument import DeviceErrors, VirtualDeviceChecks

    return VirtualDeviceChecks() if scope.device.is_virtual else DeviceErrors()


def explainer(scope: Scope) -> Instrument:
    from rankwise.virtual.instrument import DeviceErrors

    return DeviceErrors()


def watcher(scope: Scope) -> Watcher | None:
    return PlacementWatcher(scope.size) if scope.device.is_virtual else None
