"""Which calls there are, and how each moves its data. Capture and matching both go by this table."""

import enum
from dataclasses import dataclass


class Payload(enum.Enum):
    """What the tensors of a call are to its members."""

    NOTHING = enum.auto()
    SAME = enum.auto()
    """Every member brings tensors of the same shapes."""
    LIST = enum.auto()
    """A list holds one tensor for each member."""
    ROWS = enum.auto()
    """One tensor is split by rows among the members."""
    MESSAGE = enum.auto()
    """One tensor goes from one rank to another."""


class Who(enum.Enum):
    EVERYONE = enum.auto()
    ROOT = enum.auto()
    OTHERS = enum.auto()
    NOBODY = enum.auto()

    def includes(self, *, is_root: bool) -> bool:
        if self is Who.ROOT:
            return is_root
        if self is Who.OTHERS:
            return not is_root
        return self is Who.EVERYONE


@dataclass(frozen=True, slots=True)
class Collective:
    payload: Payload
    senders: Who = Who.EVERYONE
    receivers: Who = Who.EVERYONE
    gathers: bool = False
    """On the host, these copy element by element, so the layouts of their tensors do not matter."""
    packs_inputs: bool = False
    packs_outputs: bool = False
    """Every backend copies such a list through a buffer of its own, so its tensors may have gaps."""
    runs_as: str = ""
    """Another call that backends run in the same way, so that ranks may mix the two."""

    @property
    def has_parts(self) -> bool:
        """Whether members may send each other tensors of different sizes."""
        return self.payload in (Payload.LIST, Payload.ROWS)


COLLECTIVES = {
    "all_gather": Collective(Payload.LIST, gathers=True, packs_outputs=True),
    "all_gather_coalesced": Collective(Payload.SAME, gathers=True, packs_outputs=True),
    "all_gather_into_tensor": Collective(Payload.SAME, gathers=True, runs_as="all_gather"),
    "all_reduce": Collective(Payload.SAME),
    "all_to_all": Collective(Payload.LIST),
    "all_to_all_single": Collective(Payload.ROWS),
    "barrier": Collective(Payload.NOTHING, Who.NOBODY, Who.NOBODY),
    "broadcast": Collective(Payload.SAME, Who.ROOT, Who.OTHERS),
    "gather": Collective(Payload.LIST, receivers=Who.ROOT, gathers=True),
    "gather_into_tensor": Collective(Payload.SAME, receivers=Who.ROOT, gathers=True),
    "monitored_barrier": Collective(Payload.NOTHING, Who.NOBODY, Who.NOBODY),
    "recv": Collective(Payload.MESSAGE, senders=Who.NOBODY),
    # gloo uses every member's tensor as scratch space, so all of them count as receivers.
    "reduce": Collective(Payload.SAME),
    "reduce_scatter": Collective(Payload.LIST, packs_inputs=True),
    "reduce_scatter_tensor": Collective(Payload.SAME),
    "scatter": Collective(Payload.LIST, senders=Who.ROOT),
    "send": Collective(Payload.MESSAGE, receivers=Who.NOBODY),
}
TRANSFERS = frozenset(op for op, collective in COLLECTIVES.items() if collective.payload is Payload.MESSAGE)

PICKLING_FUNCTIONS = frozenset(
    {"all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"}
)
"""The functions of torch.distributed that move Python objects, each in several collectives."""
BLOCKING_TRANSFER_FUNCTIONS = frozenset({"send", "recv", "send_object_list", "recv_object_list"})
"""These start an asynchronous transfer and wait for it at once."""

_UNKNOWN = Collective(Payload.NOTHING)


def collective_named(op: str) -> Collective:
    """A call that only a later torch has is still paired by its order. Its tensors are not compared."""
    return COLLECTIVES.get(op, _UNKNOWN)
