"""The communication sanitizer. With all its codes off it still runs on reused ranks, to see leaks."""

from rankwise.instruments.scope import Scope
from rankwise.records.codes.communication import CODES
from rankwise.records.instrument import Instrument, Watcher
from rankwise.sanitize.matching import Matcher
from rankwise.sanitize.matching.rehearsal import Rehearsal

_failed_preload: Exception | None = None
_is_preloaded = False


def preload(_device: object) -> None:
    """A second attempt would trip over what the first had attached, and hide why that one failed."""
    global _failed_preload, _is_preloaded
    if _failed_preload is not None:
        raise _failed_preload
    try:
        from rankwise.sanitize import capture

        capture.preload()
    except Exception as error:
        _failed_preload = error
        raise
    _is_preloaded = True


def instrument(scope: Scope) -> Instrument | None:
    if not _is_wanted(scope):
        _unload()
        return None
    if not _is_preloaded:
        preload(scope.device)
    from rankwise.sanitize import capture

    return capture.Sanitizer()


def watcher(scope: Scope) -> Watcher | None:
    if not _is_wanted(scope):
        return None
    return Matcher(scope.size) if scope.present is None else Rehearsal(scope.size, scope.present)


def _unload() -> None:
    if _is_preloaded:
        from rankwise.sanitize import capture

        capture.unload()


def _is_wanted(scope: Scope) -> bool:
    return scope.must_see_leaks or any(code.name not in scope.ignored for code in CODES)
