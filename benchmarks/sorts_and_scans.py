"""Times `T.topk`, `T.sort`, `T.argmax` and `T.cumsum` on rows that fit a tile, and compiled long sorts."""

import torch
from contest import DEVICE, GPU, hardware, microseconds, randn, rotation

import zellige
import zellige.language as T
from zellige.kernels.moe import topk_gate

ELEMENTS = 1 << 24 if GPU else 1 << 19


def rows_per_block(length):
    return max(1024 // length, 1)


@zellige.jit
def topk(x, k, dtype):
    rows, length = T.const("rows, length")
    x: T.Tensor((rows, length), dtype)
    values, indices = T.empty((rows, k), dtype), T.empty((rows, k), T.int64)
    height = rows_per_block(length)
    with T.Kernel(rows // height, threads=128 if length < 4096 else 256) as block:
        part = slice(block * height, block * height + height)
        T.topk(x[part, :], k, values[part, :], indices[part, :])
    return values, indices


@zellige.jit
def argmax(x):
    rows, length = T.const("rows, length")
    x: T.Tensor((rows, length), T.float32)
    indices, height = T.empty((rows,), T.int64), rows_per_block(length)
    with T.Kernel(rows // height, threads=128) as block:
        part = slice(block * height, block * height + height)
        T.argmax(x[part, :], indices[part])
    return indices


@zellige.jit
def cumsum(x):
    rows, length = T.const("rows, length")
    x: T.Tensor((rows, length), T.float32)
    sums, height = T.empty((rows, length), T.float32), rows_per_block(length)
    with T.Kernel(rows // height, threads=128) as block:
        part = slice(block * height, block * height + height)
        T.cumsum(x[part, :], sums[part, :], dim=1)
    return sums


def compare(title, length, ours, theirs, dtype=torch.float32):
    inputs = rotation(lambda: (randn(ELEMENTS // length, length, dtype=dtype),))
    torch.testing.assert_close(ours(*inputs[0]), theirs(*inputs[0]), rtol=0, atol=1e-3)
    ours_us, theirs_us = microseconds(ours, inputs), microseconds(theirs, inputs)
    print(f"{title:48} {ours_us:9.1f} us {theirs_us:9.1f} us {theirs_us / ours_us:6.2f}x", flush=True)


def compare_topk(length, k, dtype):
    def theirs(x):
        return (x.sort(descending=True) if k == length else x.topk(k)).values

    compare(f"{k} of {length}, {dtype}", length, lambda x: topk(x, k, dtype)[0], theirs, dtype)


def compare_compiled(length, k):
    def theirs(x):
        return (x.sort(descending=True) if k == length else x.topk(k)).values

    torch.compiler.reset()
    compare(f"{k} of {length}, compiled", length, torch.compile(theirs, backend="zellige"), theirs)


if __name__ == "__main__":
    print(f"{hardware()} ({DEVICE}): Zellige, the peer, and the ratio of their speeds")
    for length, k in [(256, 8), (4096, 64), (64, 64), (1024, 1024), (4096, 4096)]:
        compare_topk(length, k, torch.float32)
    compare_topk(1024, 1024, torch.bfloat16)
    compare("8 of 256, beside topk_gate", 256, lambda x: topk(x, 8, x.dtype)[1], lambda x: topk_gate(x, 8))
    for length in (32, 256, 4096):
        compare(f"argmax of {length}", length, argmax, lambda x: x.argmax(1))
        compare(f"cumsum of {length}", length, cumsum, lambda x: x.cumsum(1))
    for length, k in [(32768, 32768), (150_000, 150_000), (150_000, 50), (150_000, 1000)]:
        compare_compiled(length, k)
