"""Lints many files, on every core."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

from rankwise.lint.discovery import python_files
from rankwise.lint.options import UNREADABLE_FILE, Options, load_options
from rankwise.lint.results import FileResult, Mode, failure
from rankwise.lint.syntax.source import SourceError, is_relevant, read_bytes
from rankwise.support.errors import UsageError

_WORTH_A_POOL_BYTES = 30_000

Progress = Callable[[int, int], None]
"""Called with the files that are done, and the number that have to be parsed."""


class _Job(NamedTuple):
    path: Path
    options: Options
    size: int


def lint_paths(
    paths: Sequence[Path],
    mode: Mode = Mode.CHECK,
    overrides: Mapping[str, object] | None = None,
    progress: Progress | None = None,
) -> list[FileResult]:
    """One result for each Python file, in order of path."""
    results, jobs = [], []
    for path, options in _files(paths, overrides or {}):
        try:
            data = read_bytes(path)
        except SourceError as error:
            results.append(FileResult(path=str(path), findings=(failure(path, UNREADABLE_FILE, str(error)),)))
            continue
        if is_relevant(data):
            jobs.append(_Job(path, options, len(data)))
        else:
            results.append(FileResult(path=str(path)))
    if jobs:
        jobs = _prepared(jobs, mode)
        for done, result in enumerate(_run(jobs, mode), 1):
            results.append(result)
            if progress:
                progress(done, len(jobs))
        results += _new_modules(jobs, results)
    return sorted(results, key=lambda result: Path(result.path).parts)


def _prepared(jobs: list[_Job], mode: Mode) -> list[_Job]:
    from rankwise.lint import device_constant, project

    project.forget()
    if mode is Mode.CHECK:
        return jobs
    options = device_constant.with_constants({job.path: job.options for job in jobs})
    return [job._replace(options=options[job.path]) for job in jobs]


def _new_modules(jobs: list[_Job], results: list[FileResult]) -> list[FileResult]:
    """The part of a patch that adds each shared constant, once for all the files that import it."""
    from rankwise.lint import engine
    from rankwise.lint.editing import header

    importers = {result.path for result in results if result.needs_new_module}
    patches = {}
    for job in jobs:
        shared = job.options.shared_constant
        if shared and shared.new_module and str(job.path) in importers:
            path = shared.new_module if job.path.is_absolute() else Path(os.path.relpath(shared.new_module))
            patches[shared.new_module] = FileResult(
                path=str(path), diff=engine.diff_of(path, b"", header.shared_module(job.options))
            )
    return list(patches.values())


def _files(paths: Sequence[Path], overrides: Mapping[str, object]) -> list[tuple[Path, Options]]:
    by_folder: dict[Path, Options] = {}
    files: dict[str, tuple[Path, Options]] = {}
    for path in paths:
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise UsageError(
                f"{path} is not a file or a folder" if os.path.exists(path) else f"{path} does not exist"
            )
        folder = path if path.is_dir() else path.parent
        if folder not in by_folder:
            by_folder[folder] = load_options(folder, overrides)
        for file in python_files(path, by_folder[folder]):
            files.setdefault(os.path.realpath(file), (file, by_folder[folder]))
    return list(files.values())


def _run(jobs: list[_Job], mode: Mode) -> Iterator[FileResult]:
    from rankwise.lint import engine

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, len(jobs))
    if workers == 1 or sum(job.size for job in jobs) < _WORTH_A_POOL_BYTES:
        yield from (engine.lint_file(job.path, job.options, mode) for job in jobs)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), initializer=_start_worker)
    try:
        largest_first = sorted(jobs, key=lambda job: -job.size)
        futures = {pool.submit(engine.lint_file, job.path, job.options, mode): job for job in largest_first}
        for future in as_completed(futures):
            try:
                yield future.result()
            except BrokenProcessPool:
                path = futures[future].path
                found = failure(path, UNREADABLE_FILE, "not checked, because a worker process died")
                yield FileResult(path=str(path), findings=(found,))
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, a worker finishes the file that it has.
    gc.freeze()
    gc.set_threshold(100_000)  # A syntax tree is many small objects that all live until the file is done.
