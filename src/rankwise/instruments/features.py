"""Warns of CUDA's features that switch themselves off on another accelerator."""

import importlib

from rankwise.devices.device import Device
from rankwise.instruments.scope import Scope
from rankwise.records.instrument import Instrument


def preload(device: Device) -> None:
    if device.kind != "cpu":
        importlib.import_module("rankwise.devices.gated_features")


def instrument(scope: Scope) -> Instrument | None:
    if scope.device.kind == "cpu":  # A program that falls back to the CPU expects to go without them.
        return None
    from rankwise.devices.gated_features import GatedFeatures

    return GatedFeatures(scope.device.kind)
