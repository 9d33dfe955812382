"""How fast `quantized_gemm` streams its weights for one token on the CPU, beside a sum of as many bytes.

Both read about 160 MB, which exceeds the caches.
"""

from functools import partial

import torch
from harness import OURS, Case, Entry, Rules

from zellige import kernels
from zellige.bench.clocks import fastest
from zellige.bench.comparison import check

RULES = Rules(pooled=True, turns=4)
N, K, BYTES = 8192, 2048, 160_000_000


def entries(title, fmt, group):
    x, packed = torch.randn(1, K), kernels.pack_weight(torch.randn(N, K), fmt, group)
    check(kernels.quantized_gemm(x, packed), x @ kernels.unpack_weight(packed).float().T)
    words, scales, shape = packed
    size = words.nbytes + scales.nbytes
    weights = [(words.clone(), scales.clone(), shape) for _ in range(BYTES // size)]
    yield Entry(title, OURS, partial(fastest, lambda: [kernels.quantized_gemm(x, each) for each in weights]))
    yield Entry(title, "torch.sum", partial(fastest, torch.ones(size * len(weights) // 4).sum))


def cases(options):
    for fmt, group in (("int4", 32), ("int4", 128), ("int8", 32), ("int8", K)):
        yield Case(title := f"{fmt}, groups of {group}", [partial(entries, title, fmt, group)])
