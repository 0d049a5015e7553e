"""Finds the descendants that run torch and cannot be watched, such as those of another environment."""

import os
from collections.abc import Iterable
from pathlib import Path

from rankwise.launch import WATCH_VARIABLE
from rankwise.launch.family import descendants
from rankwise.records.finding import Finding
from rankwise.session.watched.boot import MARK
from rankwise.support.text import cut_middle

_LOOK_EVERY_SECONDS = 0.5
"""Less than importing torch takes, so that none is missed."""
_TORCH_LIBRARY = b"/libtorch_python.so"
_MOST_CHARACTERS = 200


class Strangers:
    def __init__(self, now: float) -> None:
        self._looked_at = now
        self._settled: set[tuple[int, bytes]] = set()
        """By command line too, since a process may become another program."""
        self._named: set[bytes] = set()

    def look(self, roots: Iterable[int], now: float) -> list[Finding]:
        if now < self._looked_at + _LOOK_EVERY_SECONDS:
            return []
        self._looked_at = now
        findings = []
        for pid in descendants(roots):
            command = _read(pid, "cmdline")
            if (pid, command) in self._settled:
                continue
            mapped = _read(pid, "maps")
            if _TORCH_LIBRARY not in mapped:
                continue
            self._settled.add((pid, command))
            if MARK.encode() not in mapped and command and command not in self._named:
                self._named.add(command)
                findings.append(_stranger(pid, command))
        return findings


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _stranger(pid: int, command: bytes) -> Finding:
    hint = "install Rankwise for that interpreter, and do not start it with -S."
    if f"\0{WATCH_VARIABLE}=".encode() not in b"\0" + _read(pid, "environ"):
        hint = f"its environment was cleared. Pass the variable {WATCH_VARIABLE} on to it."
    shown = " ".join(cut_middle(os.fsdecode(command).replace("\0", " "), _MOST_CHARACTERS).split())
    return Finding(
        code="unwatched",
        severity="warning",
        message=f"a process ran torch with neither the device nor the checks: {shown}",
        hint=hint,
    )
