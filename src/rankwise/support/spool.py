"""Keeps a long series of similar byte strings in little memory."""

import zlib
from collections.abc import Iterable, Iterator

import msgspec

_FRAMES_IN_A_CHUNK = 128
_decode = msgspec.msgpack.Decoder(list[bytes]).decode


class Spool:
    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._loose: list[bytes] = []

    def extend(self, frames: Iterable[bytes]) -> None:
        for frame in frames:
            self._loose.append(frame)
            if len(self._loose) == _FRAMES_IN_A_CHUNK:
                self._chunks.append(zlib.compress(msgspec.msgpack.encode(self._loose), 1))
                self._loose = []

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._chunks:
            yield from _decode(zlib.decompress(chunk))
        yield from self._loose
