"""Copies of a git repository as it was and as it is, made without writing to it."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rankwise.support.errors import UsageError

_CACHES = frozenset(
    {"__pycache__", ".pytest_cache", ".hypothesis", ".mypy_cache", ".ruff_cache", ".coverage"}
)


class Repository:
    def __init__(self, inside: Path) -> None:
        self.top = inside
        self.top = Path(self._git("rev-parse", "--show-toplevel").rstrip("\n"))

    def commit_of(self, revision: str) -> str:
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
        except UsageError:
            raise UsageError(f"git knows no commit {revision!r} in {self.top}") from None

    def copy_commit(self, commit: str, target: Path) -> None:
        target.mkdir()
        index = {"GIT_INDEX_FILE": f"{target}.index"}
        whole = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
        self._git(*whole, "read-tree", commit, **index)
        self._git(*whole, "checkout-index", "--all", f"--prefix={target}/", **index)
        self._link_the_rest(target)

    def copy_working_tree(self, target: Path) -> None:
        target.mkdir()
        copy_files(self.files(), self.top, target)
        self._link_the_rest(target)

    def files(self) -> list[str]:
        """Tracked files, and untracked ones that git does not ignore."""
        names = self._names("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        return [name for name in names if (self.top / name).is_file() or (self.top / name).is_symlink()]

    def files_of(self, commit: str) -> list[str]:
        return self._names("ls-tree", "-z", "-r", "--name-only", commit)

    def import_path_for(self, copy: Path) -> str:
        """Puts the copy before an editable install or a path entry that leads into the repository."""
        entries = [Path(entry).resolve() for entry in sys.path if entry]
        for project in _editable_projects():
            entries += [project / "src", project]
        inside = (entry for entry in entries if entry.is_relative_to(self.top) and entry.is_dir())
        mapped = [
            copy / entry.relative_to(self.top) for entry in inside if not entry.is_relative_to(sys.prefix)
        ]
        return os.pathsep.join(
            [*dict.fromkeys(map(str, mapped)), *filter(None, [os.environ.get("PYTHONPATH")])]
        )

    def _link_the_rest(self, target: Path) -> None:
        """Built extensions, data and submodules are part of the environment, the same for every copy."""
        ignored = self._names("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        staged = self._names("ls-files", "-z", "--stage")
        submodules = [line.partition("\t")[2] for line in staged if line.startswith("160000 ")]
        for name in (*ignored, *submodules):
            link = target / name
            if link.name in _CACHES or not link.parent.resolve().is_relative_to(target.resolve()):
                continue
            if link.is_dir() and not link.is_symlink() and not any(link.iterdir()):
                link.rmdir()  # git leaves an empty folder for a submodule.
            if not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.top / name)

    def _names(self, *arguments: str) -> list[str]:
        return list(dict.fromkeys(filter(None, self._git(*arguments).split("\0"))))

    def _git(self, *arguments: str, **variables: str) -> str:
        try:
            ran = subprocess.run(
                ["git", *arguments],
                cwd=self.top,
                env={**os.environ, **variables},
                capture_output=True,
                check=False,
            )
        except OSError as error:
            raise UsageError(f"cannot run git: {error.strerror}") from error
        if ran.returncode != 0:
            raise UsageError(f"git failed in {self.top}: {ran.stderr.decode(errors='replace').strip()}")
        return os.fsdecode(ran.stdout)


def copy_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        destination = target / name
        if destination.parent.resolve().is_relative_to(target.resolve()):  # Never through a link.
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.unlink(missing_ok=True)
            shutil.copy(source / name, destination, follow_symlinks=False)


def _editable_projects() -> Iterator[Path]:
    for distribution in importlib.metadata.distributions():
        try:
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        except ValueError:
            continue
        if origin.get("dir_info", {}).get("editable"):
            yield Path(unquote(urlsplit(origin["url"]).path)).resolve()
