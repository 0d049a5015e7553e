"""Measures coverage in each rank, and adds it to the parent's."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rankwise.session.supervisor.result import Result

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

CoverageSettings = dict[str, Any]

_TOPIC = "coverage"
_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")


def _running() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage is not None else None


@contextlib.contextmanager
def measuring(settings: CoverageSettings | None, rank: "Rank") -> Iterator[None]:
    if settings is None:
        yield
        return
    import coverage

    while (inherited := _running()) is not None:
        inherited.stop()
    own = coverage.Coverage(data_file=None, **settings)
    own.set_option(
        "run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"]
    )
    own.start()
    try:
        yield
    finally:
        own.stop()
        data = own.get_data()
        read = data.arcs if data.has_arcs() else data.lines
        rank.send(_TOPIC, {path: seen for path in data.measured_files() if (seen := read(path))})


class CoverageCollector:
    def __init__(self) -> None:
        self._seen: defaultdict[str, set[Any]] = defaultdict(set)

    def settings(self) -> CoverageSettings | None:
        running = _running()
        if running is None:
            return None
        options = {name: running.get_option(f"run:{name}") for name in _OPTIONS}
        return {"config_file": running.config.config_file or False, **options}

    def add(self, result: Result) -> None:
        for measured in (measured for state in result.ranks for measured in state.values(_TOPIC)):
            for path, seen in measured.items():
                self._seen[path].update(tuple(entry) if isinstance(entry, list) else entry for entry in seen)

    def hand_over(self) -> None:
        if self._seen and (running := _running()) is not None:
            data = running.get_data()
            (data.add_arcs if running.get_option("run:branch") else data.add_lines)(self._seen)
