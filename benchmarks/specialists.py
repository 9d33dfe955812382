"""Our kernels of serving and training, each beside the best specialist library, on a Hopper GPU.

It needs FlashInfer, DeepGEMM and Liger. The clock is `flushed`, by reading, and our result must agree with
the specialist's. The rows are in the files `specialists_*.py`.
"""

from functools import partial

import specialists_attention
import specialists_gemms
import specialists_head
from harness import CLOCKS, OURS, Case, Entry, Rules, floor_ms

RULES = Rules(["flashinfer-python", "sgl-deep-gemm", "liger-kernel"], per_core=1.25)


def entries(name, make, options):
    row = make()
    calls = {OURS: row.ours}
    if options.vary:
        calls |= {f"{OURS} {label}": call for label, call in (row.variants or {}).items()}
    results = [call() for call in calls.values()]
    if not options.alone or row.peer in ("PyTorch", "cuDNN"):
        calls[row.peer] = row.prepare_peer()
        expected = calls[row.peer]()
        for result in results:
            row.compare(result, expected)
    for side, call in calls.items():
        clock = partial(CLOCKS.flushed, call, by_reading=True)
        yield Entry(name, side, clock, floor_ms=floor_ms(row.bytes, row.flops))


def cases(options):
    for name, make in (specialists_attention.ROWS | specialists_gemms.ROWS | specialists_head.ROWS).items():
        yield Case(name, [partial(entries, name, make, options)], gib=4)
