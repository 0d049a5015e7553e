"""A connection between two machines that notices when the other end dies or is cut off."""

import contextlib
import queue
import socket
import threading

from rankwise.launch.wire import FrameSplitter, framed

SILENCE_SECONDS = 10.0
"""After this long without a heartbeat, the other machine counts as lost."""

_HEARTBEAT_SECONDS = 0.5
_MAX_FRAME_BYTES = 2**28


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.settimeout(SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._received: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._writing = threading.RLock()  # A signal handler may send.
        self._closed = threading.Event()
        self._why_lost = ""
        self._reader = threading.Thread(target=self._read, name="rankwise-link", daemon=True)
        self._reader.start()
        threading.Thread(target=self._beat, name="rankwise-heartbeat", daemon=True).start()

    @property
    def why_lost(self) -> str:
        """Empty while the link is up, and until all that arrived has been received."""
        reason = self._why_lost
        return reason if self._received.empty() else ""

    def send(self, frame: bytes) -> None:
        """A failure is not raised here: it shows in `why_lost`."""
        with self._writing, contextlib.suppress(OSError):
            self._socket.sendall(framed(frame))

    def receive(self, timeout: float) -> list[bytes]:
        frames = []
        with contextlib.suppress(queue.Empty):
            frames.append(self._received.get(timeout=timeout))
            while True:
                frames.append(self._received.get_nowait())
        return frames

    def close(self) -> None:
        """Waits briefly for the other end to close too, so that a reset does not discard what was sent."""
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._reader.join(2 * _HEARTBEAT_SECONDS)
        self._socket.close()

    def _read(self) -> None:
        splitter = FrameSplitter()
        reason = "its connection closed"
        try:
            while splitter.pending < _MAX_FRAME_BYTES and (data := self._socket.recv(2**20)):
                for frame in filter(None, splitter.feed(data)):
                    self._received.put(frame)
        except TimeoutError:
            reason = f"it has been silent for {SILENCE_SECONDS:g} s"
        except OSError as error:
            reason = f"its connection failed ({error.strerror})"
        self._why_lost = reason
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Frees a send that waits for the other end.

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            self.send(b"")
