"""The communication sanitizer. With all its codes off it still runs on reused ranks, to see leaks."""

from rankwise.instruments.scope import Scope
from rankwise.records.codes.communication import CODES
from rankwise.records.instrument import Instrument, Watcher
from rankwise.sanitize.matching import Matcher


def preload(_device: object) -> None:
    from rankwise.sanitize import capture

    capture.preload()


def instrument(scope: Scope) -> Instrument | None:
    from rankwise.sanitize import capture

    return capture.Sanitizer() if _is_wanted(scope) else None


def watcher(scope: Scope) -> Watcher | None:
    return Matcher(scope.size) if _is_wanted(scope) else None


def _is_wanted(scope: Scope) -> bool:
    return scope.must_see_leaks or any(code.name not in scope.ignored for code in CODES)
