"""A program that fills the device gets OutOfMemoryError before the host runs out."""

import ctypes
import os
from pathlib import Path

import pytest
import torch

from tests.support import run_on_ranks

MIB = 2**20
CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
CGROUP_FILES = {
    "0::/": ("", "memory.max", "memory.current", "inactive_file"),
    ":memory:/": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def kibibytes(path, label):
    return next(
        int(line.split()[1]) for line in Path(path).read_text().splitlines() if line.startswith(label)
    )


def show_instead(source, target):
    """In a mount namespace of this rank's own. False if the machine does not allow one."""
    libc = ctypes.CDLL(None)
    if libc.unshare(CLONE_NEWNS) or libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None):
        return False
    return libc.mount(os.fsencode(source), os.fsencode(target), None, MS_BIND, None) == 0


def use_a_host_with_768_mib(source, target):
    if not show_instead(source, target):
        return False
    assert torch.accelerator.get_memory_info() == (384 * MIB, 16 * 2**30)
    with pytest.raises(torch.OutOfMemoryError, match="lives in the host's memory"):
        torch.empty(769 * MIB, dtype=torch.uint8, device="virtual")
    column = torch.ones(2**15, 1, device="virtual")
    with pytest.raises(torch.OutOfMemoryError, match="lives in the host's memory"):
        column * column.t()

    # Within its share a rank pays only for what it writes. Beyond it, the other ranks must see the cost.
    before = kibibytes("/proc/self/status", "RssAnon")
    held = [torch.empty(200 * MIB, dtype=torch.uint8, device="virtual")]
    assert kibibytes("/proc/self/status", "RssAnon") - before < 20 * 1024
    held.append(torch.empty(400 * MIB, dtype=torch.uint8, device="virtual"))
    assert kibibytes("/proc/self/status", "RssAnon") - before > 390 * 1024
    return True


def check_on_a_rank(source, target):
    ran = run_on_ranks(use_a_host_with_768_mib, source, target, ranks=1, device="virtual")
    assert not ran.findings, ran
    if ran.values == [False]:
        pytest.skip("this machine allows no mount namespace")


def test_the_machine_limits_the_device(tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal:  2097152 kB\nMemAvailable:  1048576 kB\n")
    check_on_a_rank(tmp_path / "meminfo", "/proc/meminfo")


@pytest.mark.parametrize("entry", CGROUP_FILES, ids=["v2", "v1"])
def test_a_cgroup_limits_the_device(entry, tmp_path):
    if entry not in Path("/proc/self/cgroup").read_text():
        pytest.skip("this machine has the other version of cgroups")
    folder, limit, usage, cached = CGROUP_FILES[entry]
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / limit).write_text(f"{2048 * MIB}\n")
    (tmp_path / folder / usage).write_text(f"{1536 * MIB}\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 1\n{cached} {512 * MIB}\n")
    check_on_a_rank(tmp_path, "/sys/fs/cgroup")


def test_the_devices_together_offer_no_more_than_this_host_has():
    def program():
        offered = sum(torch.accelerator.get_memory_info(index)[0] for index in range(2))
        assert 0 < offered < kibibytes("/proc/meminfo", "MemAvailable") * 1024

    ran = run_on_ranks(program, ranks=1, device="virtual")
    assert not ran.findings, ran
