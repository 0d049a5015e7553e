"""Sends the ranks' output where torchrun's flags say. torch's own `LogsSpecs` lays the files out."""

import importlib.metadata
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from rankwise.launch.crew import Stream
from rankwise.session.torchrun import LogOptions
from rankwise.support.errors import UsageError


class LogFiles:
    """For one machine's ranks, through all attempts of a run."""

    def __init__(self, options: LogOptions, role: str, scratch: Path) -> None:
        """`scratch` takes the files that nobody has asked for."""
        self._role = role
        self._filters = {"stdout": options.stdout_filters, "stderr": options.stderr_filters}
        self._specs = _specs(options, scratch)
        self._places: Any = None
        self._unfinished: defaultdict[tuple[int, Stream], bytes] = defaultdict(bytes)

    def begin(self, environments: list[dict[str, str]]) -> None:
        """Makes an attempt's files, and adds `TORCHELASTIC_ERROR_FILE` to each local rank's variables."""
        try:
            self._places = self._specs.reify(dict(enumerate(environments)))
        except OSError as error:
            raise UsageError(f"cannot write in --log-dir: {error}") from error
        self._unfinished.clear()
        for paths in (self._places.stdouts, self._places.stderrs):
            for path in filter(None, paths.values()):
                _append(path, b"")

    def take(self, local_rank: int, stream: Stream, data: bytes) -> bool:
        """Whether the output is still to be shown."""
        path = getattr(self._places, f"{stream}s").get(local_rank)
        if not path:
            return True
        _append(path, data)
        if getattr(self._places, f"tee_{stream}s").get(local_rank) is None:
            return False
        self._duplicate(local_rank, stream, data)
        return True

    def _duplicate(self, local_rank: int, stream: Stream, data: bytes) -> None:
        if not self._filters[stream]:
            return
        *lines, rest = (self._unfinished[local_rank, stream] + data).split(b"\n")
        self._unfinished[local_rank, stream] = rest
        prefix = f"[{self._role}{local_rank}]:".encode()
        for line in lines:
            if any(os.fsencode(wanted) in line for wanted in self._filters[stream]):
                _append(getattr(self._places, f"filtered_{stream}"), prefix + line + b"\n")


def _specs(options: LogOptions, scratch: Path) -> Any:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

    kind = DefaultLogsSpecs
    if options.specs is not None:
        found = importlib.metadata.entry_points(group="torchrun.logs_specs", name=options.specs)
        if not found:
            raise UsageError(f"--logs-specs names {options.specs!r}, which no installed package offers")
        kind = next(iter(found)).load()
    try:
        redirects, tee = Std.from_str(options.redirects), Std.from_str(options.tee)
    except ValueError as error:
        raise UsageError(f"--redirects and --tee take 0 to 3, or a list like 0:1,1:3: {error}") from error
    folder = options.folder
    if folder is None and redirects == tee == Std.NONE and options.specs is None:
        folder = str(scratch)
    try:
        return kind(log_dir=folder, redirects=redirects, tee=tee, local_ranks_filter=set(options.shown_ranks))
    except OSError as error:
        raise UsageError(f"cannot use --log-dir: {error}") from error


def _append(path: str, data: bytes) -> None:
    try:
        with open(path, "ab") as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
