"""Compiles C++ against the installed torch, once for each torch build, into the user's cache."""

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from rankwise.support.cache import CACHE_VARIABLE, cache_root
from rankwise.support.errors import UsageError

_TORCH = Path(torch.__file__).parent
_SHARED_HEADERS = sorted(Path(__file__).parent.glob("*.h"))
_COMPILERS = ("g++", "clang++", "c++")
_GET_A_COMPILER = "install g++ or clang (`apt install g++`, `dnf install gcc-c++`), or name one in CXX"


class BuildError(UsageError):
    """The library cannot be had. One line that says why and what to do."""


class Unit(NamedTuple):
    """Sources compiled as one file, because torch's headers cost far more than the code."""

    sources: Sequence[Path]
    flags: Sequence[str] = ("-O2",)


def build(title: str, units: Sequence[Unit], headers: Sequence[Path] = ()) -> Path:
    """The shared library, compiled now unless it is cached. `title` is like `virtual device`."""
    headers = [*_SHARED_HEADERS, *headers]
    shared = _digest(_torch_build(), *_common_flags(), *(header.read_bytes() for header in headers))
    keys = [_digest(shared, *unit.flags, *(path.read_bytes() for path in unit.sources)) for unit in units]
    library = cache_folder() / f"{title.replace(' ', '-')}-{_digest(*keys)}.so"
    if _is_whole(library):
        return library
    compiler = _find_compiler(title)
    from filelock import FileLock  # Slow to import, and most runs find the library cached.

    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):
                print(f"rankwise: compiling the {title} for torch {torch.__version__}, once", file=sys.stderr)
                _compile(title, compiler, dict(zip(keys, units, strict=True)), library)
    except OSError as error:
        raise BuildError(
            f"cannot build the {title} in {library.parent}: {error.strerror}; "
            f"set {CACHE_VARIABLE} to a folder that can be written"
        ) from error
    return library


def cache_folder() -> Path:
    return cache_root() / "native"


def _torch_build() -> str:
    return f"{torch.__version__} {torch.version.git_version} {sys.platform} {platform.machine()}"


def _common_flags() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return ["-std=c++20", "-fPIC", "-DNDEBUG", "-fvisibility=hidden", "-Wall", "-Wextra", abi]


def _digest(*parts: str | bytes) -> str:
    joined = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(joined).hexdigest()[:16]


def _is_whole(path: Path) -> bool:
    """A file cut short, by a full disk or a half-restored CI cache, would crash the loader."""
    try:
        return path.with_suffix(".size").read_bytes() == b"%d" % path.stat().st_size
    except OSError:
        return False


def _publish(draft: Path, path: Path) -> None:
    size = draft.with_suffix(".size")
    size.write_bytes(b"%d" % draft.stat().st_size)
    os.replace(draft, path)
    os.replace(size, path.with_suffix(".size"))


def _find_compiler(title: str) -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(named[0]) is None:
            raise BuildError(
                f"the {title} needs a C++ compiler, and CXX={named[0]} is none; {_GET_A_COMPILER}"
            )
        return named
    if found := next(filter(None, map(shutil.which, _COMPILERS)), None):
        return [found]
    raise BuildError(f"the {title} needs a C++ compiler and none was found; {_GET_A_COMPILER}")


def _compile(title: str, compiler: list[str], units: dict[str, Unit], library: Path) -> None:
    """Objects are kept, so a build that was interrupted, or differs in one unit, reuses the others."""
    objects = {key: library.with_name(f"unit-{_digest(key, *compiler)}.o") for key in units}
    missing = [key for key in units if not _is_whole(objects[key])]
    log = library.with_suffix(".log")
    log.write_bytes(b"")
    with tempfile.TemporaryDirectory(dir=library.parent, prefix="draft-") as folder:
        drafts = {key: Path(folder, f"{key}.o") for key in missing}
        _run_all(title, [[*compiler, *_unit_arguments(units[key], drafts[key])] for key in missing], log)
        for key, draft in drafts.items():
            _publish(draft, objects[key])
        linked = Path(folder, library.name)
        inputs = [*map(str, objects.values()), f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
        _run_all(title, [[*compiler, "-shared", *inputs, "-o", str(linked)]], log)
        _publish(linked, library)


def _unit_arguments(unit: Unit, target: Path) -> list[str]:
    source = target.with_suffix(".cpp")
    source.write_bytes(b"".join(b'#include "%s"\n' % os.fsencode(path.absolute()) for path in unit.sources))
    include = ["-isystem", str(_TORCH / "include")]
    return [*_common_flags(), *unit.flags, *include, "-c", str(source), "-o", str(target)]


def _run_all(title: str, commands: list[list[str]], log: Path) -> None:
    with log.open("ab") as output, contextlib.ExitStack() as running:
        processes = []
        for command in commands:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            running.enter_context(process)
            running.callback(process.kill)
            processes.append(process)
        statuses = [process.wait() for process in processes]
    if any(statuses):
        raise BuildError(
            f"{commands[0][0]} could not compile the {title} for torch {torch.__version__} (see {log}); "
            f"it needs C++20: {_GET_A_COMPILER}"
        )
