"""Kernels for test_triton.py. Ranks import them by name, as a program's would be."""

import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at, at < count)
    tl.store(target + at, 2 * values, at < count)


@triton.jit
def copy_columns(source, target, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)
    tl.store(target + at, tl.load(source + at))


@triton.jit
def squared(values):
    return values * values


@triton.jit
def mix(source, target, scale, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)[:, None] * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(source + at)
    smooth = tanh(values.to(tl.float32)) + tl.extra.libdevice.erfinv(tl.sigmoid(scale.to(tl.float32)))
    mixed = tl.dot(squared(values) - 1, values) + smooth + tl.where(values < 0, -values, values).sum(0)
    tl.store(target + at, mixed)


@triton.jit
def count_into(bins, indices, weights, lock, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.atomic_add(bins + tl.load(indices + at), tl.load(weights + at))
    tl.atomic_xchg(lock, 0)


@triton.jit
def gather_first(table, target):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(target + tl.program_id(0), tl.load(source))


@triton.autotune([triton.Config({"BLOCK": 4}, num_warps=2), triton.Config({"BLOCK": 16})], key=["count"])
@triton.jit
def add_to(target, source, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(target + at, at < count) + tl.load(source + at, at < count), at < count)


def add_in_place(target, source):
    add_to[lambda meta: (triton.cdiv(target.numel(), meta["BLOCK"]),)](target, source, target.numel())


@torch.library.triton_op("test_triton::doubled", mutates_args=())
def doubled(source: torch.Tensor) -> torch.Tensor:
    target = torch.empty_like(source)
    torch.library.wrap_triton(double)[(triton.cdiv(source.numel(), 8),)](source, target, source.numel(), 8)
    return target


doubled.register_autograd(lambda context, gradient: doubled(gradient.contiguous()))
