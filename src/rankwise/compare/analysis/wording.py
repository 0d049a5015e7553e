"""How findings and the closing lines speak of tensors."""

from collections.abc import Sequence

from rankwise.compare.recording import Key

_NOUNS = {
    "init": "initial value",
    "input": "input",
    "forward": "output",
    "gradient": "gradient",
    "update": "update",
}
_MOST_NAMES = 5


def describe(key: Key) -> str:
    noun = _NOUNS[key.phase]
    if key.slot not in ("", "0"):
        noun = f"{noun} {key.slot.removeprefix('0.')}"
    return f"the {noun} of {key.name}"


def first_few(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest
