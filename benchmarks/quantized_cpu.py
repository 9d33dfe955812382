"""How fast `quantized_gemm` streams its weights for one token on one CPU thread, beside a plain sum.

python benchmarks/quantized_cpu.py

Both read 160 MB, which exceeds the caches. They take turns, and each figure is a median of 21, in CPU time.
"""

import time
from functools import partial
from statistics import median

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
        ours, gigabytes = partial(decode, x, weights), size * len(weights) / 1e9
        rates = [(gigabytes / seconds(ours), BYTES / 1e9 / seconds(plain.sum)) for _ in range(21)]
        rate, limit, ratio = map(median, (*zip(*rates, strict=True), [a / b for a, b in rates]))
        print(f"{fmt}, groups of {group:4}: {rate:5.1f} GB/s, torch.sum {limit:5.1f}, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
