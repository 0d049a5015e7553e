"""Snapshot analysis for the terminal."""

from rankwise.memory.analysis.holdings import columns, holding_rows, kinds_line
from rankwise.records.memory import Comparison, DeviceMemory
from rankwise.support.units import format_size

_WIDEST_COMPARISON = 4


def describe_device(device: DeviceMemory, top: int) -> str:
    peak, cache = device.peak, device.fragmentation
    lines = [_when(device)]
    if peak.holdings:
        rows = (f"  {row}" for row in holding_rows(peak.holdings, top))
        lines += [kinds_line(peak.kinds), "alive at the peak:", *rows]
    lines.append(
        f"fragmentation at the end: {format_size(cache.free_bytes)} free of "
        f"{format_size(cache.reserved_bytes)} reserved, {format_size(cache.trapped_bytes)} of it between "
        f"live blocks; the largest free block is {format_size(cache.largest_free_block_bytes)}"
    )
    headline = (
        f"{device.file}, device {device.index}: peak {format_size(device.peak_bytes)} allocated "
        f"({device.peak_bytes:,} bytes), {format_size(device.peak_active_bytes)} active, "
        f"{format_size(device.peak_reserved_bytes)} reserved"
    )
    return "\n  ".join([headline, *lines])


def _when(device: DeviceMemory) -> str:
    if device.peak.event == 0 and device.start_bytes == device.final_bytes:
        return "no allocation was traced, so this is the final state; _record_memory_history() adds a trace"
    clock = "" if device.peak.seconds is None else f", {device.peak.seconds:.3f} s in"
    return (
        f"at event {device.peak.event:,} of {device.events:,}{clock}; the trace starts with "
        f"{format_size(device.start_bytes)} and ends with {format_size(device.final_bytes)}"
    )


def describe_comparison(comparison: Comparison, top: int) -> str:
    peaks, labels = comparison.peak_bytes, comparison.labels
    order = sorted(range(len(peaks)), key=peaks.__getitem__)
    low, high = order[0], order[-1]
    if peaks[low] == peaks[high]:
        lines = [f"comparison: every peak is {format_size(peaks[low])}"]
    else:
        gap = format_size(peaks[high] - peaks[low])
        lines = [f"comparison: {labels[high]} peaks {gap} higher than {labels[low]}"]
    shown = range(len(peaks)) if len(peaks) <= _WIDEST_COMPARISON else [low, order[len(order) // 2], high]
    rows = [[*(labels[column] for column in shown), "", ""]]
    rows.append([*(format_size(peaks[column]) for column in shown), "peak", ""])
    for difference in comparison.differences[:top]:
        rows.append([*(format_size(difference.bytes[at]) for at in shown), difference.kind, difference.where])
    return "\n  ".join(lines + columns(rows, range(len(shown))))
