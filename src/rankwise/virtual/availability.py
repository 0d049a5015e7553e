"""Whether this machine can have the virtual device."""

from rankwise.records.errors import UsageError


def unavailable_reason() -> str | None:
    """One line that says why not. Compiles the native part if it is not cached, but installs nothing."""
    from rankwise.virtual import installation, library

    try:
        installation.check_installable()
        library.build_library(as_cuda=False)
    except UsageError as error:
        return str(error)
    return None
