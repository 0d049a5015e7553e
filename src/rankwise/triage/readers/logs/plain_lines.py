"""Remembers the lines that say nothing about tests or errors, which in a long log are nearly all."""

from collections.abc import Callable

_MAX_REMEMBERED = 20_000
_MAX_LENGTH = 400
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")


class PlainLines:
    """Lines that differ only in their digits are one. Each is examined once, when it comes a second time."""

    def __init__(self, is_plain: Callable[[str], bool]) -> None:
        self._is_plain = is_plain
        self._verdicts: dict[bytes, bool | None] = {}

    def __contains__(self, raw: str) -> bool:
        shape = raw.encode(errors="replace").translate(_DIGITS_TO_ZERO)
        verdict = self._verdicts.get(shape)
        if verdict is not None:
            return verdict
        if shape in self._verdicts:
            self._verdicts[shape] = self._is_plain(raw)
        elif len(shape) <= _MAX_LENGTH:
            if len(self._verdicts) >= _MAX_REMEMBERED:
                self.forget()
            self._verdicts[shape] = None
        return False

    def forget(self) -> None:
        self._verdicts.clear()
