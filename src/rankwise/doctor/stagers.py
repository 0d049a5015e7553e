"""Probes of torch's checkpoint stager and ours. They are here because `devices` cannot import `staging`."""

import warnings
from typing import Any

import torch

from rankwise._torch.memory.host_memory import torch_stager
from rankwise.devices.conformance.place import Place, by_name, expect, require
from rankwise.staging import Stager, is_pinned


def torch_stager_pins(place: Place) -> None:
    place.need_accelerator()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _pins(torch_stager(pin_memory=True, share_memory=True), place)


def torch_stager_shares(place: Place) -> None:
    _shares(torch_stager(pin_memory=False, share_memory=True), place)


def stager_pins(place: Place) -> None:
    place.need_accelerator()
    for share_memory in (False, True):
        _pins(Stager(pin_memory=True, share_memory=share_memory), place)


def stager_shares(place: Place) -> None:
    _shares(Stager(pin_memory=False, share_memory=True), place)


def _pins(stager: Any, place: Place) -> None:
    require(is_pinned(_staged(stager, place)), "pin_memory=True was dropped, and the copy is not pinned")


def _shares(stager: Any, place: Place) -> None:
    require(_staged(stager, place).is_shared(), "share_memory=True was dropped, and the copy is not shared")


def _staged(stager: Any, place: Place) -> torch.Tensor:
    copy: torch.Tensor = stager.stage({"weight": place.values()})["weight"]
    expect(copy, place.values())
    return copy


PROBES = by_name(torch_stager_pins, torch_stager_shares, stager_pins, stager_shares)
