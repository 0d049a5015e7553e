"""Joins the device to Dynamo and Inductor, if and when the program imports them."""

import functools
import sys

from rankwise._torch.compiler import dynamo, inductor, streams
from rankwise._torch.compiler.flex import hooks as flex
from rankwise.records.finding import Finding, locate
from rankwise.support.frames import Line, Route, calling_route, route_of
from rankwise.virtual import faults, state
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
    streams.watch(_report_dropped_stream)
    flex.introduce(state.kind, state.profile.dispatch_key)
    triton.register()


@functools.cache
def _say_left_out(feature: str) -> None:
    """Not a warning, which a project may have made an error."""
    print(f"rankwise: torch.compile runs without {feature} on the virtual device", file=sys.stderr)


def _report_dropped_stream(lines: list[Line]) -> None:
    route = route_of(lines) or calling_route()
    faults.report(faults.Sighting(("dropped-stream", route), functools.partial(_dropped_stream, route)))


def _dropped_stream(route: Route | None, rank: int | None) -> Finding:
    return Finding(
        code="dropped-stream",
        severity="warning",
        message="torch.compile runs this on the current stream and not on the one that the code names, "
        "so a missing wait for that stream cannot be found",
        hint="test it without torch.compile too, or use the default backend on torch 2.13 or later.",
        ranks=() if rank is None else (rank,),
        locations=locate(route, rank),
    )
