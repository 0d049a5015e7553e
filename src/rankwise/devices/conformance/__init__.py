"""The conformance suite: small programs that every rank runs, each of which checks the values it gets.

A probe that returns has shown that its feature works. It raises `WrongResult` for a wrong value, and any
other error counts as a refusal. It may also crash or hang, so `session.probing` runs it in ranks of its own.
"""

from rankwise.devices.conformance import collectives, device, layouts, point_to_point, values
from rankwise.devices.conformance.place import Place, Probe, Unsupported, Untested, WrongResult

PROBES: dict[str, Probe] = {
    **collectives.PROBES,
    **point_to_point.PROBES,
    **values.PROBES,
    **layouts.PROBES,
    **device.PROBES,
}

__all__ = ["PROBES", "Place", "Probe", "Unsupported", "Untested", "WrongResult"]
