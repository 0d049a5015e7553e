"""All that follows from the arguments of a call. Programs repeat their calls, so it is worked out once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.comm.operators import Operator
from rankwise.records import comm
from rankwise.sanitize.capture.calls import describe
from rankwise.sanitize.capture.checks.buffers import is_plainly_dense
from rankwise.sanitize.capture.groups import Group, Groups
from rankwise.sanitize.capture.streams import Lane, lane_of
from rankwise.sanitize.collectives import collective_named

LONGEST_OWN_TIMEOUT_SECONDS = 15
"""A time-out up to this long on one call is the program's way to deal with a missing peer."""

_MOST_TENSORS = 2**16
"""In all the keys that are remembered. A program whose shapes vary would otherwise fill its memory."""
_STRIDED = torch.strided


@dataclass(slots=True, eq=False)
class Form:
    group: Group
    event: comm.CommEvent
    """With the fields that the arguments settle."""
    lane: Lane | None
    """None where the host itself communicates."""
    is_blocking: bool
    is_time_limited: bool
    reads: bool
    writes: bool
    """Whether this rank's part of the call reads the inputs, and writes the outputs."""
    is_one_block: bool
    """The call has a single buffer, which has no gaps."""


class Forms:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._known: dict[tuple[object, ...], Form | None] = {}
        self._tensors = 0

    def find(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        given: object,
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
    ) -> Form | None:
        """None for a call that is not watched, or that torch is about to refuse.

        `given` is as for `Operator.options`. It only finds a form, which is always made from `args`.
        """
        handle = operator.group(args)
        group = self._groups.find(handle)
        tensors = inputs if inputs is outputs else inputs + outputs
        if group is None or not tensors:
            return None
        parts = [operator, group, operator.options(args, given), len(inputs)]
        for tensor in tensors:
            layout = tensor.layout
            parts += (
                tensor.dtype,
                tensor.shape,
                tensor.device,
                tensor.stride() if layout is _STRIDED else layout,
            )
        key = tuple(parts)
        try:
            return self._known[key]
        except KeyError:
            pass
        if self._tensors >= _MOST_TENSORS:
            self._known.clear()
            self._tensors = 0
        self._tensors += len(tensors)
        form = self._known[key] = self._study(operator, args, inputs, outputs, group, handle)
        return form

    def _study(
        self,
        operator: Operator,
        args: Sequence[Any],
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
        group: Group,
        handle: dist.ProcessGroup,
    ) -> Form | None:
        first = (outputs or inputs)[0]
        profile = self._groups.profile(group, handle, first.device)
        place = comm.NO_RANK if operator.peer_at is None else args[operator.peer_at]
        if profile is None or (operator.peer_at is not None and not 0 <= place < len(group.members)):
            return None
        collective = collective_named(operator.name)
        if not inputs and collective.gathers:
            return None
        splits = () if operator.splits_at is None else args[operator.splits_at : operator.splits_at + 2]
        sent, received = describe(collective, inputs, outputs, len(group.members), splits)
        event = comm.CommEvent(
            id=0,
            time=0,
            group=group.key,
            backend=profile.backend,
            op=operator.name,
            inputs=sent,
            outputs=received,
            peer=place if operator.peer_at is None else group.members[place],
            tag=args[operator.tag_at] if operator.tag_at is not None and profile.has_tags else 0,
            reduce_op=operator.reduction(args),
        )
        is_queued = profile.queues_on_streams and not (first.is_cpu or first.is_meta)
        return Form(
            group,
            event,
            lane=lane_of(event, group, first.device, profile) if is_queued else None,
            is_blocking=operator.is_blocking(args) or operator.name == "monitored_barrier",
            is_time_limited=operator.timeout_seconds(args) <= LONGEST_OWN_TIMEOUT_SECONDS,
            reads=collective.senders.includes(is_root=place == group.place),
            writes=collective.receivers.includes(is_root=place == group.place),
            is_one_block=inputs is outputs and len(inputs) == 1 and is_plainly_dense(first),
        )
