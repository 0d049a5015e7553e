"""Where trackers send their warnings and curves: to the run that is in progress, if there is one."""

import warnings
from collections.abc import Callable

from rankwise.records.finding import Finding
from rankwise.records.run import MemoryCurve

Listener = Callable[[Finding | MemoryCurve], None]

listeners: list[Listener] = []
"""Only the last one hears."""


def announce(news: Finding | MemoryCurve) -> None:
    if listeners:
        listeners[-1](news)
    elif isinstance(news, Finding):
        warnings.warn(str(news), RuntimeWarning, stacklevel=4)
