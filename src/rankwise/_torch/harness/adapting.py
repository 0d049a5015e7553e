"""Adapts the modules of torch's harness at the moment that a test imports them. It imports none."""

import importlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

from rankwise._torch.harness.names import DISTRIBUTED, INDUCTOR, PLATFORM, UTILITIES, WITH_A_DEVICE, Patch
from rankwise.support.importing import ImportWatch, when_imported

if TYPE_CHECKING:
    from rankwise._torch.harness.cases import StartRanks


class ShownDevice(Protocol):
    @property
    def kind(self) -> str: ...

    @property
    def backend(self) -> str: ...

    @property
    def is_virtual(self) -> bool: ...


_watches: list[ImportWatch] = []


def adapt_on_import(
    device: Callable[[], ShownDevice | None], assign: Patch, start_ranks: "StartRanks | None" = None
) -> Callable[[], None]:
    """Returns a function that stops it. `device` is first called before the harness looks for devices."""

    def patch(owner: object, name: str, value: object) -> None:
        from rankwise._torch.patching import required

        required(owner, name)
        assign(owner, name, value)

    def adapt(module: ModuleType) -> None:
        from rankwise._torch.harness.cases import replace_launchers
        from rankwise._torch.harness.devices import DeviceView

        if module.__name__ == DISTRIBUTED and start_ranks is not None:
            replace_launchers(module, patch, start_ranks)
        if (chosen := device()) is None:
            return
        view = DeviceView(chosen.kind, chosen.backend, patch, patch_optional=assign)
        if module.__name__ in WITH_A_DEVICE:
            view.show_to(module)
        elif chosen.is_virtual:
            view.show_virtual_features(module)

    def stop() -> None:
        for watch in watches:
            watch.stop()
            _watches.remove(watch)

    names = (UTILITIES, PLATFORM, INDUCTOR, *WITH_A_DEVICE)
    watches = [when_imported(name, adapt, before=device) for name in names]
    _watches.extend(watches)
    return stop


def show_device_in_rank(device: ShownDevice) -> None:
    """A fork of pytest has inherited this already."""
    if not _watches:
        adapt_on_import(lambda: device, setattr)


def preload(device: ShownDevice, names: Iterable[str]) -> None:
    """For a template that is a new interpreter. These imports take seconds."""
    show_device_in_rank(device)
    for name in names:
        importlib.import_module(name)
