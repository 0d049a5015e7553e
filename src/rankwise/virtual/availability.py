"""Whether this machine can have the virtual device."""

import sys

from rankwise.devices.profile import VIRTUAL, Profile
from rankwise.support.errors import UsageError


def is_installed() -> bool:
    """If so, the accelerator that torch reports is the virtual device, whatever it is called."""
    library = sys.modules.get("rankwise.virtual.library")
    return library is not None and bool(library.is_loaded())


def unavailable_reason(profile: Profile = VIRTUAL) -> str | None:
    """One line that says why not. Compiles the native part if it is not cached, but installs nothing."""
    from rankwise.virtual import installation

    try:
        installation.prepare(profile)
    except UsageError as error:
        return str(error)
    return None
