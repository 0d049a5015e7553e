"""Sets the peaks of several files, ranks or devices side by side."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from rankwise.records.memory import Comparison, DeviceMemory, Difference, Holding
from rankwise.support.frames import installed_path


def compare_peaks(devices: Sequence[DeviceMemory]) -> Comparison | None:
    if len(devices) < 2:
        return None
    sizes: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0] * len(devices))
    for column, device in enumerate(devices):
        for holding in device.peak.holdings:
            sizes[_portable_place(holding), holding.kind][column] += holding.bytes
    differences = [
        Difference(where=where, kind=kind, bytes=tuple(row))
        for (where, kind), row in sizes.items()
        if len(set(row)) > 1
    ]
    differences.sort(key=lambda difference: min(difference.bytes) - max(difference.bytes))
    return Comparison(
        labels=_labels(devices),
        peak_bytes=tuple(device.peak_bytes for device in devices),
        differences=tuple(differences),
    )


def _portable_place(holding: Holding) -> str:
    """Two runs often check the same code out into different folders."""
    if not holding.path:
        return holding.what
    name = PurePosixPath(holding.path.replace("\\", "/")).name
    if holding.library_path:
        return f"{name}:{holding.line} > {installed_path(holding.library_path)}:{holding.library_line}"
    return f"{name}:{holding.line}"


def _labels(devices: Sequence[DeviceMemory]) -> tuple[str, ...]:
    """The shortest names that tell them apart."""
    choices = [
        tuple(PurePosixPath(device.file).name for device in devices),
        tuple(f"device {device.index}" for device in devices),
        tuple(device.file for device in devices),
    ]
    longest = tuple(f"{device.file} device {device.index}" for device in devices)
    return next((labels for labels in choices if len(set(labels)) == len(devices)), longest)
