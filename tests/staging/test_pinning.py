"""Pinning against stand-ins for the vendors' libraries. test_on_ranks.py has the virtual device."""

import ctypes
import mmap
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from rankwise.devices.pinning import level_zero
from rankwise.staging import PinError, Stager, is_pinned, pin, unpin


class Vendor:
    def __init__(self):
        self.ranges = {}
        self.last_bytes = []
        self.is_full = False

    def register(self, address, size):
        if self.is_full:
            raise RuntimeError("too much is locked")
        self.ranges[address] = size

    def unregister(self, address):
        del self.ranges[address]
        self.last_bytes.append(ctypes.string_at(address, 1))  # It would crash after an munmap.


@pytest.fixture
def pose_as(monkeypatch):
    def pose(device_type, **functions):
        module = ModuleType("vendor")
        vars(module).update(functions)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(device_type))
        monkeypatch.setattr(torch, "get_device_module", lambda _: module)

    return pose


@pytest.fixture
def vendor(pose_as):
    vendor = Vendor()
    pose_as("hpu", host_register=vendor.register, host_unregister=vendor.unregister)
    return vendor


def test_a_tensor_is_pinned_where_it_lies_until_it_is_unpinned(vendor):
    tensor = torch.ones(100).share_memory_()
    assert pin(pin(tensor)) is tensor
    assert vendor.ranges == {tensor.data_ptr(): 400}
    assert is_pinned(tensor[50:])
    assert tensor.is_shared()
    unpin(tensor)
    unpin(tensor)
    assert not is_pinned(tensor)
    assert not vendor.ranges


def test_two_ranges_in_one_page_and_addresses_inside_them(vendor):
    page = mmap.mmap(-1, mmap.PAGESIZE)

    def at(start, end):
        return torch.frombuffer(page, dtype=torch.uint8, offset=start, count=end - start)

    first, second = pin(at(0, 100)), pin(at(200, 300))
    answers = [is_pinned(at(*span)) for span in [(10, 20), (99, 100), (100, 101), (90, 210), (299, 300)]]
    assert answers == [True, True, False, False, True]
    with pytest.raises(PinError, match="already pinned"):
        pin(at(150, 250))
    with pytest.raises(PinError, match="did not pin"):
        unpin(at(10, 20))
    unpin(first)
    assert (is_pinned(first), is_pinned(second)) == (False, True)


def test_memory_is_unpinned_after_its_last_view_and_before_it_is_freed(vendor):
    view = pin(torch.full((2**26,), 7, dtype=torch.uint8)).detach()[5:]
    assert is_pinned(view)
    del view
    assert (vendor.ranges, vendor.last_bytes) == ({}, [b"\7"])


def test_pinned_memory_is_not_freed_by_a_resize_or_a_move(vendor):
    tensor = pin(torch.full((100,), 7, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(1000)
    tensor.share_memory_().share_memory_()
    assert (vendor.ranges, vendor.last_bytes) == ({tensor.data_ptr(): 100}, [b"\7"])


@pytest.mark.parametrize("share_memory", [False, True])
def test_a_stager_pins_one_range_for_as_long_as_a_copy_needs_it(vendor, share_memory):
    with Stager(share_memory=share_memory) as stager:
        staged = stager.stage([torch.full((5,), 7, dtype=torch.uint8) for _ in range(50)])
    assert len(vendor.ranges) == 1
    assert all(map(is_pinned, staged))
    del staged
    assert (vendor.ranges, vendor.last_bytes) == ({}, [b"\7"])


def test_a_failed_pin_is_an_error_if_asked_for_and_otherwise_a_warning(vendor):
    vendor.is_full = True
    stager = Stager(pin_memory=True)
    with pytest.raises(PinError, match="too much is locked"):
        stager.stage([torch.ones(1)])
    with pytest.warns(UserWarning, match="not pinned"):
        assert not is_pinned(Stager().stage(torch.ones(1)))
    vendor.is_full = False
    assert is_pinned(stager.stage(torch.ones(1)))


def test_pinning_where_it_is_impossible_says_why(pose_as, monkeypatch):
    pose_as("hpu")
    with pytest.raises(PinError, match=r"torch\.hpu has no host_register"):
        Stager(pin_memory=True, share_memory=True)
    with pytest.raises(PinError, match="only dense host tensors"):
        pin(torch.empty(1, device="meta"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    with pytest.raises(PinError, match="no accelerator"):
        Stager(pin_memory=True)


def test_cuda(pose_as, monkeypatch):
    calls = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: (
            2 if size > 4 else calls.append((address, size, flags)) or 0
        ),
        cudaHostUnregister=lambda address: calls.append(address) or 0,
        cudaGetErrorString=lambda status: "out of memory",
    )
    pose_as("cuda", cudart=None)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    tensor = torch.ones(1)
    unpin(pin(tensor))
    assert calls == [(tensor.data_ptr(), 4, 1), tensor.data_ptr()]
    tensor = torch.ones(2)
    monkeypatch.setattr(torch, "ones", lambda *_, device: calls.append(device))
    with pytest.raises(PinError, match="CUDA error 2: out of memory"):
        pin(tensor)
    assert calls[-1] == torch.device("cuda")


def test_xpu_prefers_the_helper_in_torch(pose_as, monkeypatch):
    vendor = Vendor()
    helper = SimpleNamespace(pin_memory=vendor.register, unpin_memory=vendor.unregister)
    monkeypatch.setitem(sys.modules, "vendor._pin_memory_utils", helper)
    pose_as("xpu")
    tensor = pin(torch.ones(1))
    assert vendor.ranges == {tensor.data_ptr(): 4}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def pin_as_a_driver_does(address, size):
    """Registering a buffer with io_uring takes the same hold on its pages in Linux as cudaHostRegister."""
    libc = ctypes.CDLL(None, use_errno=True)
    ring = libc.syscall(425, 1, ctypes.create_string_buffer(120))
    if ring < 0 or libc.syscall(427, ring, 0, (ctypes.c_size_t * 2)(address, size), 1):
        pytest.skip(f"io_uring cannot pin here: {os.strerror(ctypes.get_errno())}")
    return ring


def own_kibibytes_at(address):
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(bound, 16) for bound in mapping.split()[0].split("-"))
        if start <= address < end:
            return int(re.search(r"Private_Dirty:\s+(\d+)", mapping)[1])
    raise LookupError(address)


def test_a_forked_child_reads_a_pinned_copy_and_pays_nothing_for_it(pose_as):
    rings = {}
    pose_as(
        "hpu",
        host_register=lambda address, size: rings.update({address: pin_as_a_driver_does(address, size)}),
        host_unregister=lambda address: os.close(rings.pop(address)),
    )
    stager = Stager(pin_memory=True)
    (staged,) = stager.stage([torch.ones(2**19)])
    assert not staged.is_shared()
    wait, go = os.pipe()
    if (child := os.fork()) == 0:
        is_copied = own_kibibytes_at(staged.data_ptr()) > 1024
        os.read(wait, 1)
        os._exit(99 if is_copied else int(staged[0]))
    del staged
    stager.stage([torch.full((2**19,), 2.0)])
    os.write(go, b"!")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_xpu_through_level_zero(pose_as, monkeypatch, tmp_path):
    pose_as("xpu")
    loader = tmp_path / "loader.so"
    monkeypatch.setattr(level_zero, "LOADER", str(loader))
    monkeypatch.setattr(level_zero, "load", level_zero.load.__wrapped__)
    with pytest.raises(PinError, match="cannot pin memory in place on xpu"):
        pin(torch.ones(1))
    source = Path(__file__).with_name("level_zero_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", loader, source], check=True)

    def drivers_holding(tensor):
        return ctypes.CDLL(loader).drivers_holding(ctypes.c_void_p(tensor.data_ptr()))

    staged = Stager(pin_memory=True, share_memory=True).stage([torch.ones(1), torch.ones(1)])
    assert (drivers_holding(staged[0]), is_pinned(staged[1])) == (2, True)
    small, large = pin(torch.ones(1)), torch.ones(2**20)
    with pytest.raises(PinError, match="zexDriverImportExternalPointer returned 0x70000002"):
        pin(large)
    assert (drivers_holding(small), drivers_holding(large)) == (2, 0)
    unpin(small)
    assert drivers_holding(small) == 0
