"""Reads a user's description of a vendor that Rankwise does not know. No torch."""

import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from rankwise.config.tables import convert_table, parse_toml
from rankwise.devices.profile import CALLS, VIRTUAL, Profile
from rankwise.support.errors import UsageError
from rankwise.support.files import read_text
from rankwise.support.suggest import unknown_name

FORMAT = 1

_MAX_BYTES = 2**16
_NAME = re.compile(r"[a-z]{2,32}")
_TAKEN_KINDS = (
    *("cpu", "cuda", "xpu", "hip", "hpu", "mps", "mtia", "xla", "ipu", "ve", "maia", "fpga", "meta", "lazy"),
    *("vulkan", "mkldnn", "opengl", "opencl", "ideep", "privateuseone", VIRTUAL.kind),
)
_TAKEN_BACKENDS = ("gloo", "nccl", "xccl", "ucc", "mpi", "fake", "undefined", "custom", VIRTUAL.backend)
_DTYPES = VIRTUAL.sent_dtypes | {"int16", "uint16", "uint32", "uint64"}
_REDUCTIONS = VIRTUAL.reductions | {"band", "bor", "bxor"}


class _VendorFile(msgspec.Struct, kw_only=True, rename="kebab"):
    """What it leaves out is as on `virtual`."""

    format: int
    kind: str
    backend: str
    missing_dtypes: frozenset[str] = VIRTUAL.missing_dtypes
    sent_dtypes: frozenset[str] = VIRTUAL.sent_dtypes
    reduced_dtypes: frozenset[str] = VIRTUAL.reduced_dtypes
    reductions: frozenset[str] = VIRTUAL.reductions
    missing_calls: frozenset[str] = VIRTUAL.missing_calls
    splits_groups: bool = VIRTUAL.splits_groups
    has_watchdog: bool = VIRTUAL.has_watchdog
    pins_in_place: bool = VIRTUAL.pins_in_place


def read_vendor_file(path: Path) -> Profile:
    table = parse_toml(read_text(path, max_bytes=_MAX_BYTES), path).unwrap()
    # Before the other keys, which a later format may have more of.
    stated = next((value for key, value in table.items() if key.strip().lower() == "format"), None)
    if stated != FORMAT:
        found = "has no format" if stated is None else f"has format {stated!r}"
        raise UsageError(f"{path} {found}, and this Rankwise reads `format = {FORMAT}`")
    described = convert_table(table, _VendorFile, str(path))
    try:
        return _to_profile(described)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _to_profile(described: _VendorFile) -> Profile:
    return Profile(
        _free_name("kind", described.kind, _TAKEN_KINDS),
        _free_name("backend", described.backend, _TAKEN_BACKENDS),
        missing_dtypes=_among("dtype", described.missing_dtypes, _DTYPES),
        sent_dtypes=_among("dtype", described.sent_dtypes, _DTYPES),
        reduced_dtypes=_among("dtype", described.reduced_dtypes, _DTYPES),
        reductions=_among("reduction", described.reductions, _REDUCTIONS),
        missing_calls=_among("call", described.missing_calls, CALLS),
        splits_groups=described.splits_groups,
        has_watchdog=described.has_watchdog,
        pins_in_place=described.pins_in_place,
        traces_host_waits=VIRTUAL.traces_host_waits,
    )


def _free_name(key: str, written: str, taken: Collection[str]) -> str:
    name = written.strip().lower()
    if not _NAME.fullmatch(name):
        raise UsageError(f"the {key} must be a word of 2 to 32 letters, not {written!r}")
    if name in taken:
        raise UsageError(f"the {key} {name} is torch's or Rankwise's own; give the vendor another")
    return name


def _among(what: str, written: Collection[str], known: Collection[str]) -> frozenset[str]:
    """`torch.float64` and `ReduceOp.SUM` are understood too."""
    names = frozenset(name.strip().lower().rpartition(".")[2] for name in written)
    if unknown := names.difference(known):
        raise unknown_name(what, min(unknown), known)
    return names
