"""Reads users' text files as people save them, and replaces files atomically."""

import json
import os
import secrets
import shutil
from pathlib import Path

from rankwise.support.errors import UsageError


def read_text(path: Path, *, max_bytes: int) -> str:
    """The file's text with Unix line ends. It may be UTF-8, UTF-16 or UTF-32."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise UsageError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file in one step, keeping its permissions and any link that leads to it."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # A device or a pipe must not be replaced.
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def reserve(path: Path) -> None:
    """Check that the file can be written later, and remove what an earlier run left there."""
    if path.is_file() or not path.exists():
        write_atomically(path, b"")
        path.resolve().unlink()
    elif path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")


def _replace(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".rankwise-{secrets.token_hex(6)}.tmp")
    try:
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
