"""What a run's checkers looked at, and what they could not."""

import msgspec


class Checked(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Those of several tests, or of several worlds, add up with `+`."""

    ranks: int = 0
    calls: int | None = None
    """Communication calls, each rank's counted apart. None where they were not watched."""
    device_operators: int | None = None
    """None where they were not counted. Only a virtual device counts them."""
    not_checked: tuple[str, ...] = ()
    """Each entry names a check that was not made, and says why."""
    have_met: bool = False
    """The ranks shared a process group."""
    libraries: tuple[str, ...] = ()
    """The loaded libraries that choose a device by themselves."""

    def __add__(self, other: "Checked") -> "Checked":
        return Checked(
            ranks=self.ranks + other.ranks,
            calls=_add(self.calls, other.calls),
            device_operators=_add(self.device_operators, other.device_operators),
            not_checked=tuple(dict.fromkeys(self.not_checked + other.not_checked)),
            have_met=self.have_met or other.have_met,
            libraries=tuple(dict.fromkeys(self.libraries + other.libraries)),
        )

    @property
    def is_empty(self) -> bool:
        """As for tests of which none asked for ranks."""
        return not self.ranks and not self.not_checked

    def closing_line(self) -> str:
        """A run's last line, without the `rankwise: ` before it."""
        counts = [_count(self.ranks, "rank")]
        if self.calls is not None:
            counts.append(_count(self.calls, "communication call"))
        if self.device_operators is not None:
            counts.append(_count(self.device_operators, "device operator"))
        line = f"checked {', '.join(counts)}"
        if self.not_checked:
            line += f"; not checked: {', '.join(self.not_checked)}"
        return line

    def as_json(self) -> dict[str, object]:
        """The value of `checked` in a command's JSON."""
        return {
            "ranks": self.ranks,
            "calls": self.calls or 0,
            "device_operators": self.device_operators or 0,
            "not_checked": self.not_checked,
        }


def _add(first: int | None, second: int | None) -> int | None:
    if first is None and second is None:
        return None
    return (first or 0) + (second or 0)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
