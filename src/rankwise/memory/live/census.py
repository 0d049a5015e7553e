"""Learns the kind of an allocation from the tensor that owns it, which is surer than any stack."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch

from rankwise._torch.tensors.storages import address_of, gradients_of, storages_of
from rankwise.memory.analysis.kind import Kind
from rankwise.memory.analysis.trace import Trace

_Label = TypeVar("_Label")

Labels = dict[str, dict[int, Kind]]
"""By device, then by address."""


def label(tensors: Iterable[torch.Tensor], optimizers: Iterable[torch.optim.Optimizer] = ()) -> Labels:
    tensors, optimizers = list(tensors), list(optimizers)
    trained = [
        parameter
        for optimizer in optimizers
        for group in getattr(optimizer, "param_groups", ())
        for parameter in group["params"]
    ]
    states: list[Any] = [
        state for optimizer in optimizers for state in getattr(optimizer, "state", {}).values()
    ]
    owners = {
        Kind.OPTIMIZER: [value for state in states if isinstance(state, dict) for value in state.values()],
        Kind.GRADIENTS: gradients_of(tensors + trained),
        Kind.PARAMETERS: trained + [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)],
    }
    labels: Labels = defaultdict(dict)
    for kind, owned in owners.items():
        for storage in storages_of(owned):
            labels[str(storage.device)][address_of(storage)] = kind
    return labels


def apply_labels(trace: Trace, labels: Iterable[tuple[int, dict[int, Kind]]]) -> None:
    trace.labels.update(rows_named(trace, labels))


def rows_named(trace: Trace, labels: Iterable[tuple[int, dict[int, _Label]]]) -> dict[int, _Label]:
    """Each label names the allocation that was at its address at its position."""
    named = {}
    # Addresses are reused, so search the allocations by address and then by birth.
    order = np.lexsort((trace.born, trace.address))
    addresses, births = trace.address[order], trace.born[order]
    for position, kinds in labels:
        for address, kind in kinds.items():
            first, last = np.searchsorted(addresses, [address, address + 1])
            index = first + np.searchsorted(births[first:last], position, "right") - 1
            if index >= first and trace.freed[order[index]] > position:
                named[int(order[index])] = kind
    return named
