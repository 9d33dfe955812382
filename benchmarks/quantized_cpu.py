"""How fast `quantized_gemm` streams its weights for one token on one CPU thread, beside a plain sum.

python benchmarks/quantized_cpu.py

Both read 160 MB, which exceeds the caches. They take turns, and a time is the least CPU time of nine.
"""

import time
from functools import partial

import torch

from zellige import kernels

N, K, BYTES = 8192, 2048, 160_000_000


def seconds(call):
    start = time.thread_time()
    call()
    return time.thread_time() - start


def decode(x, weights):
    return [kernels.quantized_gemm(x, weight) for weight in weights]


def main():
    torch.set_num_threads(1)
    x, weight, plain = torch.randn(1, K), torch.randn(N, K), torch.ones(BYTES // 4)
    for fmt, group in (("int4", 32), ("int4", 128), ("int8", 32), ("int8", K)):
        words, scales, shape = kernels.pack_weight(weight, fmt, group)
        size = words.nbytes + scales.nbytes
        weights = [(words.clone(), scales.clone(), shape) for _ in range(BYTES // size)]
        times = [(seconds(partial(decode, x, weights)), seconds(plain.sum)) for _ in range(9)]
        ours, theirs = map(min, zip(*times, strict=True))
        rate, limit = size * len(weights) / ours / 1e9, BYTES / theirs / 1e9
        print(
            f"{fmt}, groups of {group:4}: {rate:5.1f} GB/s, torch.sum {limit:5.1f}, ratio {rate / limit:.2f}"
        )


if __name__ == "__main__":
    main()
