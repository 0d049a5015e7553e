"""Compiles C++ against the installed torch, once for each torch build, into the user's cache."""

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

import torch

from rankwise.support.cache import CACHE_VARIABLE, cache_root
from rankwise.support.errors import UsageError

_TORCH = Path(torch.__file__).parent
_SHARED_HEADERS = sorted(Path(__file__).parent.glob("*.h"))
_COMPILERS = ("g++", "clang++", "c++")
_GET_A_COMPILER = "install g++ or clang (`apt install g++`, `dnf install gcc-c++`), or name one in CXX"
_GCC_SHORTCUTS = ["--param=ggc-min-heapsize=2000000"]  # Collect no garbage below 2 GB.


class BuildError(UsageError):
    """The library cannot be had. One line that says why and what to do."""


def build(title: str, folders: Sequence[Path], flags: Sequence[str], abridged: Path | None = None) -> Path:
    """The shared library, compiled now unless it is cached. `title` is like `virtual device`.

    The folders' sources are compiled as one file, because torch's headers cost more than the code.
    `abridged` has short stand-ins for long headers. Where they do not compile, the real ones are used.
    """
    sources = [path for folder in folders for path in sorted(folder.glob("*.cpp"))]
    headers = [path for folder in (*folders, abridged) if folder for path in sorted(folder.rglob("*.h"))]
    flags = [*_common_flags(), *flags]
    texts = [path.read_bytes() for path in (*_SHARED_HEADERS, *headers, *sources)]
    library = cache_folder() / f"{title.replace(' ', '-')}-{_digest(_torch_build(), *flags, *texts)}.so"
    if _is_whole(library):
        return library
    compiler = _find_compiler(title)
    from filelock import FileLock  # Slow to import, and most runs find the library cached.

    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):
                print(f"rankwise: compiling the {title} for torch {torch.__version__}, once", file=sys.stderr)
                _compile(title, compiler, sources, flags, abridged, library)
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
    return ["-std=c++20", "-fPIC", "-DNDEBUG", "-fvisibility=hidden", "-pipe", abi]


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


def _compile(
    title: str,
    compiler: list[str],
    sources: list[Path],
    flags: list[str],
    abridged: Path | None,
    library: Path,
) -> None:
    shortcuts = [*(_GCC_SHORTCUTS if _is_gcc(compiler) else []), *(["-I", str(abridged)] if abridged else [])]
    log = library.with_suffix(".log")
    with tempfile.TemporaryDirectory(dir=library.parent, prefix="draft-") as folder, log.open("wb") as output:
        whole, draft = Path(folder, "whole.cpp"), Path(folder, library.name)
        whole.write_bytes(b"".join(b'#include "%s"\n' % os.fsencode(path.absolute()) for path in sources))
        with_torch = ["-isystem", str(_TORCH / "include"), f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
        arguments = [*flags, "-shared", str(whole), *with_torch, "-o", str(draft)]
        for command in ([*compiler, *shortcuts, *arguments], [*compiler, *arguments]):
            ran = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, check=False)
            if ran.returncode == 0:
                _publish(draft, library)
                return
    raise BuildError(
        f"{compiler[0]} could not compile the {title} for torch {torch.__version__} (see {log}); "
        f"it needs C++20: {_GET_A_COMPILER}"
    )


def _is_gcc(compiler: list[str]) -> bool:
    """`c++` may be either, and clang defines gcc's macros too."""
    macros = subprocess.run([*compiler, "-dM", "-E", "-xc++", os.devnull], capture_output=True, check=False)
    return b"__GNUC__" in macros.stdout and b"__clang__" not in macros.stdout
