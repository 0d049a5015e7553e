"""Length-prefixed frames over pipes and sockets."""

import os
import struct
import threading
from os import write  # By name, since tests patch `os`.

_LENGTH = struct.Struct("<Q")
_CHUNK_BYTES = 2**20


def framed(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


class FrameWriter:
    """Any thread may write, and so may a finalizer that interrupts a write."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.RLock()

    def write(self, payload: bytes) -> None:
        frame = framed(payload)
        with self._lock:
            written = write(self._descriptor, frame)
            while written < len(frame):
                written += write(self._descriptor, memoryview(frame)[written:])


class FrameSplitter:
    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def pending(self) -> int:
        """The bytes of an unfinished frame."""
        return len(self._buffer)

    def feed(self, data: bytes) -> list[bytes]:
        """The frames that this data completes."""
        buffer = self._buffer
        buffer += data
        frames = []
        position, available = 0, len(buffer)
        while (start := position + _LENGTH.size) <= available:
            end = start + _LENGTH.unpack_from(buffer, position)[0]
            if end > available:
                break
            frames.append(bytes(buffer[start:end]))
            position = end
        del buffer[:position]
        return frames


def read_frame(descriptor: int) -> bytes | None:
    """Block for exactly one frame. None when the other end has closed."""
    header = _read_exactly(descriptor, _LENGTH.size)
    return None if header is None else _read_exactly(descriptor, _LENGTH.unpack(header)[0])


def _read_exactly(descriptor: int, size: int) -> bytes | None:
    data = bytearray()
    while len(data) < size:
        try:
            chunk = os.read(descriptor, min(size - len(data), _CHUNK_BYTES))
        except ConnectionError:
            return None
        if not chunk:
            return None
        data += chunk
    return bytes(data)
