"""Makes one test item for each world size and device."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, TypeVar

import pytest

from rankwise.plugin.internals import with_parameter_id
from rankwise.plugin.marker import RanksMarker, SizeRange, read_marker
from rankwise.plugin.options import Options
from rankwise.support.errors import UsageError

Node = TypeVar("Node", bound=pytest.Item | pytest.Collector)


class Variant(NamedTuple):
    sizes: SizeRange
    device: str
    key: str
    """Finds the test in another process. Node ids can repeat, and plugins rewrite them."""


VARIANT = pytest.StashKey[Variant]()
LEG = pytest.StashKey[str]()
"""In a run with legs, the device whose leg runs the test."""


class Expander:
    def __init__(self, options: Options) -> None:
        self._options = options

    # Innermost, so that `--lf` and node ids on the command line see the variants.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        report.result = list(self._expand_all(report.result))
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """For markers that a conftest has added."""
        items[:] = self._expand_all(items)

    def _expand_all(self, nodes: Iterable[Node]) -> Iterator[Node | pytest.Item]:
        seen: Counter[str] = Counter()
        for node in nodes:
            yield from self._expand(node, seen) or [node]

    def _expand(self, node: pytest.Item | pytest.Collector, seen: Counter[str]) -> list[pytest.Item]:
        if not isinstance(node, pytest.Item) or VARIANT in node.stash:
            return []
        marker = None
        if node.get_closest_marker("ranks"):
            with contextlib.suppress(UsageError):  # It is reported when the test's turn comes.
                marker = read_marker(node)
        if marker is None:
            return self._for_each_leg(node)
        items: list[pytest.Item] = []
        devices = self._devices(marker)
        if LEG in node.stash:  # A conftest has added the marker to a test that has its device already.
            leg = node.stash[LEG]
            devices = [("", leg if leg in (marker.devices or (leg,)) else devices[0][1])]
        for (size_id, sizes), (device_id, device) in itertools.product(_sizes(marker), devices):
            name = "-".join(filter(None, (device_id, size_id)))
            item = with_parameter_id(node, name) if name and isinstance(node, pytest.Function) else node
            item.stash[VARIANT] = Variant(sizes, device, _key(item, seen))
            item.stash[LEG] = node.stash.get(LEG, device)
            items.append(item)
            if item is node:  # A doctest, say, cannot be copied.
                break
        return items

    def _for_each_leg(self, test: pytest.Item) -> list[pytest.Item]:
        """Every leg has all the variants at first, so that an id on the command line is found in each."""
        if not self._options.has_legs or not isinstance(test, pytest.Function) or LEG in test.stash:
            return []
        items: list[pytest.Item] = []
        for device in self._options.all_devices:
            items.append(with_parameter_id(test, device))
            items[-1].stash[LEG] = device
        return items

    def _devices(self, marker: RanksMarker) -> list[tuple[str, str]]:
        devices = marker.devices or self._options.all_devices
        return [(name if len(devices) > 1 else "", name) for name in devices]


def _key(item: pytest.Item, seen: Counter[str]) -> str:
    names = [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item)]
    key = "::".join([os.path.relpath(item.path, item.config.rootpath), *names])
    seen[key] += 1
    return key if seen[key] == 1 else f"{key} #{seen[key]}"


def by_key(items: Iterable[pytest.Item]) -> dict[str, pytest.Item]:
    return {item.stash[VARIANT].key: item for item in items if VARIANT in item.stash}


def _sizes(marker: RanksMarker) -> list[tuple[str, SizeRange]]:
    if isinstance(marker.sizes, SizeRange):
        return [("", marker.sizes)]
    return [(f"{size}rank{'s' * (size > 1)}", SizeRange(size, size)) for size in marker.sizes]
