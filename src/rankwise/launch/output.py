"""What the ranks print, labelled by rank: kept within bounds, and echoed as it comes."""

import re
from collections import defaultdict
from collections.abc import Callable

from rankwise.launch.crew import Stream
from rankwise.support.text import as_plain_text

KEPT_BYTES = 64 * 1024
"""Of each rank's stream: half from its start and half from its end."""

Echo = Callable[[Stream, str], None]

_LINE = re.compile(r"([^\r\n]*)(\r\n|\r|\n|\Z)")


def label(rank: int, text: str) -> str:
    """A carriage return stays one, so that a progress bar redraws its own line."""
    return "".join(
        f"[rank {rank}] {as_plain_text(line)}" + ("\r" if end == "\r" else "\n")
        for line, end in _LINE.findall(text)
        if line or "\n" in end
    )


class _Kept:
    def __init__(self) -> None:
        self._data = bytearray()
        self._cut = 0

    def add(self, data: bytes) -> None:
        self._data += data
        if (excess := len(self._data) - KEPT_BYTES) > 0:
            del self._data[KEPT_BYTES // 2 : KEPT_BYTES // 2 + excess]
            self._cut += excess

    def text(self) -> str:
        note = f"\n... {self._cut:,} bytes of output cut ...\n".encode() if self._cut else b""
        return (self._data[: KEPT_BYTES // 2] + note + self._data[KEPT_BYTES // 2 :]).decode(errors="replace")


class Transcript:
    def __init__(self, echo: Echo | None = None) -> None:
        self._echo = echo
        self._kept: defaultdict[tuple[int, Stream], _Kept] = defaultdict(_Kept)
        self._unfinished: defaultdict[tuple[int, Stream], bytes] = defaultdict(bytes)

    def add(self, rank: int, stream: Stream, data: bytes) -> None:
        self._kept[rank, stream].add(data)
        if self._echo is None:
            return
        pending = self._unfinished[rank, stream] + data
        whole = max(pending.rfind(b"\n"), pending.rfind(b"\r", 0, -1)) + 1
        if len(pending) - whole > KEPT_BYTES:
            whole = len(pending)
        self._unfinished[rank, stream] = pending[whole:]
        if whole:
            self._echo(stream, label(rank, pending[:whole].decode(errors="replace")))

    def flush(self) -> None:
        """Echo the lines that were never ended."""
        for (rank, stream), pending in self._unfinished.items():
            if pending and self._echo is not None:
                self._echo(stream, label(rank, pending.decode(errors="replace").removesuffix("\r")))
        self._unfinished.clear()

    def text(self, stream: Stream) -> str:
        ranks = sorted(rank for rank, kept in self._kept if kept == stream)
        return "".join(label(rank, self._kept[rank, stream].text()) for rank in ranks).replace("\r", "\n")
