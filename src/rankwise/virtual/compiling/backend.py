"""Joins the device to Dynamo and Inductor, if and when the program imports them."""

import functools
import sys

from rankwise._torch.compiler import dynamo, inductor
from rankwise._torch.compiler.flex import hooks as flex
from rankwise.virtual import state
from rankwise.virtual.triton import hooks as triton


def register() -> None:
    dynamo.introduce(state.kind, state.index_of)
    backend = inductor.Backend(
        kind=state.kind,
        wants_fusion=lambda: state.fuses,
        on_left_out=_say_left_out,
        unsupported=state.unsupported,
    )
    inductor.introduce(backend)
    flex.introduce(state.kind, state.profile.dispatch_key)
    triton.register()


@functools.cache
def _say_left_out(feature: str) -> None:
    """Not a warning, which a project may have made an error."""
    print(f"rankwise: torch.compile runs without {feature} on the virtual device", file=sys.stderr)
