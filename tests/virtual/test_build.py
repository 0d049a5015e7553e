"""The native build, tried on a source that compiles in a moment."""

import ctypes
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rankwise._native.build import CACHE_VARIABLE, BuildError, build
from rankwise.virtual.library import build_library
from tests.support import outside_environment, run_command


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "a cache"))
    path = tmp_path / "my answer.cpp"
    path.write_text('extern "C" __attribute__((visibility("default"))) int answer() { return 42; }')
    return path


def build_one(source, abridged=None):
    return build("answer", [source.parent], ["-O1"], abridged)


def test_concurrent_builds_compile_once(source, capsys):
    with ThreadPoolExecutor(3) as pool:
        (library,) = set(pool.map(build_one, [source] * 3))
    assert ctypes.CDLL(str(library)).answer() == 42
    assert capsys.readouterr().err.count("compiling the answer") == 1


def test_the_cache_needs_no_compiler_until_the_source_changes(source, monkeypatch):
    library = build_one(source)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build_one(source) == library
    source.write_text(source.read_text().replace("42", "43"))
    with pytest.raises(BuildError, match=r"CXX=no-such-compiler is none; install g\+\+"):
        build_one(source)


def test_a_library_that_was_cut_short_is_rebuilt(source):
    library = build_one(source)
    library.write_bytes(library.read_bytes()[:100])
    assert ctypes.CDLL(str(build_one(source))).answer() == 42


def test_a_compiler_that_is_killed_leaves_nothing_that_counts_as_built(source, monkeypatch):
    dying = source.with_name("dying")
    dying.write_text('#!/bin/sh\nfor last; do :; done\necho half > "$last"\nkill -9 $$\n')
    dying.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", str(dying))
        with pytest.raises(BuildError, match="could not compile the answer"):
            build_one(source)
    assert ctypes.CDLL(str(build_one(source))).answer() == 42


def test_a_cache_that_cannot_be_written_is_named(source, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(source))
    with pytest.raises(BuildError, match=f"set {CACHE_VARIABLE} to a folder"):
        build_one(source)


@pytest.mark.parametrize(("stand_in", "answer"), [("#define CHAR_BIT 7", 7), ("// Too short.", 8)])
def test_an_abridged_header_is_used_only_if_it_compiles(source, tmp_path_factory, stand_in, answer):
    abridged = tmp_path_factory.mktemp("abridged headers")
    (abridged / "limits.h").write_text(stand_in)
    source.write_text("#include <limits.h>\n" + source.read_text().replace("42", "CHAR_BIT"))
    assert ctypes.CDLL(str(build_one(source, abridged))).answer() == answer


def test_a_changed_header_is_compiled_anew(source):
    source.write_text('#include "answer.h"\n' + source.read_text().replace("42", "ANSWER"))
    for answer in (1, 2):
        source.with_name("answer.h").write_text(f"#define ANSWER {answer}")
        assert ctypes.CDLL(str(build_one(source))).answer() == answer


def test_the_device_compiles_with_the_abridged_headers():
    assert build_library().with_suffix(".log").read_text() == ""


@pytest.mark.slow  # It compiles the device once more. A user's build spends no time on warnings.
def test_the_device_compiles_without_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX') or 'g++'} -Wall -Wextra")
    assert build_library.__wrapped__().with_suffix(".log").read_text() == ""


def test_with_no_compiler_auto_takes_the_cpu_and_virtual_is_refused(tmp_path):
    script = tmp_path / "program.py"
    script.write_text("print('ran')")
    hidden = {CACHE_VARIABLE: str(tmp_path), "PATH": str(tmp_path), "CXX": "", "CUDA_VISIBLE_DEVICES": ""}
    environment = outside_environment() | hidden
    fallen_back = run_command("run", "-n", 1, script, env=environment)
    assert (fallen_back.returncode, "ran" in fallen_back.stdout) == (0, True)
    assert "install g++" in fallen_back.stderr
    refused = run_command("run", "-n", 1, "--device", "virtual", script, env=environment)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert len(refused.stderr.splitlines()) == 1
    assert "install g++" in refused.stderr


BARE = """
import json, sys, warnings
import rankwise.virtual
seen = {"torch was loaded": "torch" in sys.modules}
import os, torch
threads = len(os.listdir("/proc/self/task"))
rankwise.virtual.install()
seen["threads started"] = len(os.listdir("/proc/self/task")) - threads
values = torch.ones(2, device="virtual")
try:
    with torch.Stream("virtual"):
        values.add_(1)
except RuntimeError as error:
    seen["raised"] = str(error).partition(":")[0]
with warnings.catch_warnings(record=True) as caught:
    torch.ones(2, device="virtual").to("cpu", non_blocking=True).tolist()
seen["warned"] = [str(warning.message).partition(":")[0] for warning in caught]
rankwise.virtual.install(check=False)
values.add_(1)
print(json.dumps(seen))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="threads are counted through /proc")
def test_outside_the_runner_a_race_is_raised_or_warned_of():
    ran = subprocess.run([sys.executable, "-c", BARE], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == {
        "torch was loaded": False,
        "threads started": 0,
        "raised": "error[stream-race]",
        "warned": ["error[host-race]"],
    }
