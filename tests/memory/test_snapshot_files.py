import gzip
import pickle
from collections import OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.memory.snapshots.analysis import analyse_file
from rankwise.support.errors import UsageError
from tests.memory.snapshots import MiB, training, write

WHOLE = pickle.dumps(training().snapshot())


def with_event(**fields):
    return pickle.dumps({"segments": [], "device_traces": [[{"action": "alloc", "addr": 1, **fields}]]})


REFUSED = {
    "empty": (b"", "is empty"),
    "truncated": (WHOLE[: len(WHOLE) // 2], "truncated or damaged pickle"),
    "truncated gzip": (gzip.compress(WHOLE)[:-40], "truncated or damaged gzip"),
    "text": (b"cats,dogs\n1,2\n", "is not a memory snapshot"),
    "json": (b'{"traceEvents": []}', "is not a memory snapshot"),
    "checkpoint": (b"PK\x03\x04", "torch.save"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "other pickle": (pickle.dumps({"weights": [1]}), "not a memory snapshot"),
    "class": (pickle.dumps(OrderedDict(segments=[])), "names the class or function collections.OrderedDict"),
    "class, protocol 0": (pickle.dumps(OrderedDict(), 0), "names the class"),
    "missing size": (with_event(), "no 'size'"),
    "text for a size": (with_event(size="big"), "not a well-formed"),
    "negative size": (with_event(size=-1), "a block of -1 bytes"),
    "damaged memo index": (b"\x80\x02}r\xff\xff\xff\x7f.", "damaged pickle"),
}


@pytest.mark.parametrize(("data", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_gets_one_line(memory_command, tmp_path, data, cause):
    path = tmp_path / "bad.pickle"
    path.write_bytes(data)
    ran = memory_command(path)
    assert (ran.status, ran.out, ran.document) == (2, "", None)
    (line,) = ran.err.splitlines()
    assert cause in line
    assert str(path) in line


def test_a_missing_file_or_a_folder(memory_command, tmp_path):
    assert "No such file" in memory_command(tmp_path / "none").err
    assert "Is a directory" in memory_command(tmp_path).err


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_gzip_is_known_by_its_content(memory_command, tmp_path, pack, protocol):
    path = tmp_path / "snapshot"
    path.write_bytes(pack(pickle.dumps(training().snapshot(), protocol)))
    assert memory_command(path).document["devices"][0]["peak_bytes"] == 120 * MiB


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_is_on_what_the_file_unpacks_to(memory_command, tmp_path, pack):
    path = tmp_path / "large"
    path.write_bytes(pack(WHOLE + bytes(MiB)))
    ran = memory_command(path, "--max-size", "1MiB")
    assert ran.status == 2
    assert "larger than the limit of 1.0 MiB" in ran.err


def test_an_empty_snapshot_says_so(memory_command, tmp_path):
    ran = memory_command(write(tmp_path / "a.pickle", {"segments": [], "device_traces": [[], []]}))
    assert (ran.status, ran.document["devices"]) == (0, [])
    assert "no device memory" in ran.out


def test_the_page_never_replaces_a_snapshot(memory_command, tmp_path):
    first, second = (write(tmp_path / f"{name}.pickle", training()) for name in "ab")
    assert memory_command("--html", first, second).status == 2
    assert first.read_bytes() == second.read_bytes()


@given(st.integers(0, len(WHOLE) - 1), st.integers(0, 255))
def test_a_damaged_byte_is_read_or_refused(tmp_path_factory, position, value):
    path = tmp_path_factory.getbasetemp() / "damaged.pickle"
    path.write_bytes(WHOLE[:position] + bytes([value]) + WHOLE[position + 1 :])
    try:
        outcome = analyse_file(path)
    except UsageError as error:
        outcome = error
    assert str(path) in str(outcome)
