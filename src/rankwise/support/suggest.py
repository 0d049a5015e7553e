"""Errors for a mistyped name."""

import difflib
from collections.abc import Collection

from rankwise.support.errors import UsageError


def unknown_name(kind: str, name: str, known: Collection[str]) -> UsageError:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(sorted(known))}"
    return UsageError(f"unknown {kind} {name!r}; {advice}")
