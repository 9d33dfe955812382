"""`kernels.attention` beside PyTorch's, which is cuDNN's on a GPU. The clock is `replayed`."""

from functools import partial

from harness import DEVICE, GPU, OURS, Case, Entry, Rules, randn, replayed

import zellige
from zellige.bench import rows
from zellige.bench.comparison import check
from zellige.kernels import attention
from zellige.kernels._attention import operators
from zellige.kernels._calls import traced
from zellige.templates import attention_schedules as schedules
from zellige.templates.machines import machine_for

RULES = Rules(pooled=True)
# Batch, query heads, key heads, queries, keys, channels, causal.
ON_GPU = [
    (4, 32, 32, 4096, 4096, 128, True),
    (4, 32, 32, 4096, 4096, 128, False),
    (1, 32, 8, 2048, 2048, 128, True),
    (4, 32, 32, 2048, 2048, 64, True),
    (1, 32, 8, 1, 4096, 128, False),
    (1, 32, 8, 1, 32768, 128, False),
    (32, 32, 8, 1, 2048, 128, False),
]
ON_CPU = [(1, 8, 8, 1024, 1024, 64, True), (1, 32, 8, 512, 512, 128, True), (1, 32, 8, 1, 4096, 128, False)]


def with_tiles(tiles, batch, heads, key_heads, queries, keys, size, causal):
    out, k = randn(batch, heads, queries, size), randn(1, key_heads, 1, size)
    program = traced(
        operators.attention, out, k, k, None, None, (causal, None, None, None), False, schedule=tiles
    )
    kernel = zellige.compile(program)
    return lambda *qkv: kernel(*qkv, out) or out


def field_for(batch, heads, key_heads, queries, keys, size, causal):
    machine = machine_for(DEVICE)
    chosen = schedules.choose(machine, batch * key_heads, heads // key_heads, queries, keys, size, size, 2)
    if queries > 1:
        shapes = [
            (128, 128, 3, 256),
            (128, 64, 3, 256),
            (128, 192, 2, 256),
            (64, 128, 2, 128),
        ]
        others = [schedules.Tiles(*shape) for shape in shapes]
    else:
        shapes = [(64, 128, 2), (64, 128, 3), (64, 64, 2), (64, 64, 6), (16, 64, 3), (16, 128, 3)]
        others = [schedules.Tiles(*shape, 128, True, n * chosen.workers) for shape in shapes for n in (1, 2)]
    return [tiles for tiles in others if schedules.shared_bytes(tiles, size, size, 2) <= machine.shared_bytes]


def entries(title, case, vary):
    batch, heads, key_heads, queries, keys, size, causal = case

    def make():
        return randn(batch, heads, queries, size), *(randn(batch, key_heads, keys, size) for _ in "kv")

    baseline, inputs = partial(rows.attention, causal=causal), make()
    sides = {OURS: partial(attention, causal=causal), "cuDNN" if GPU else "PyTorch": baseline}
    sides |= {f"{OURS} {tiles}": with_tiles(tiles, *case) for tiles in (field_for(*case) if vary else ())}
    for side, function in sides.items():
        check(function(*inputs), baseline(*inputs))
        yield Entry(title, side, replayed(function, make))


def cases(options):
    for case in ON_GPU if GPU else ON_CPU:
        title = "{}x{}/{}x{}/{}x{}".format(*case) + " causal" * case[-1]
        yield Case(title, [partial(entries, title, case, options.vary and GPU)])
