"""The installed TileKernels' own kernels, compiled by Zellige and by the installed TileLang.

The calls and their sizes are those of the suite `library`. Every few rows get a process for each
compiler. The clock is `flushed`, by reading, and the two sides' results must agree.
"""

import importlib
import sys
from functools import partial

import torch
from harness import CLOCKS, DEVICE, GPU, OURS, Case, Entry, Rules
from library import CALLS, TOKENS, UNCAPTURED, USUAL, VARIANTS, Draw, resolve
from torch.utils._pytree import tree_leaves

from zellige import compat

RULES = Rules(["tilelang", "tile-kernels"])
ROWS_FOR_EACH_PROCESS = 8
SAMPLED_ELEMENTS = 50_000


def sample(x):
    x = x.detach().flatten()[:: x.numel() // SAMPLED_ELEMENTS | 1]
    return x.double().nan_to_num(0, 0, 0).cpu().numpy()


def entries(side, rows):
    if side == OURS:
        compat.install(["tilelang", "tvm"])
    else:
        importlib.import_module("tilelang").set_log_level("ERROR")
    for title, name, choices in rows:
        function = resolve(importlib.import_module("tile_kernels"), name)

        def draw(tokens, name=name, choices=choices):
            return CALLS[name](Draw(DEVICE, tokens=tokens, **choices))

        def clock(tokens, function=function, draw=draw):
            return CLOCKS.flushed(partial(function, *draw(tokens).args), by_reading=True)

        results = [sample(x) for x in tree_leaves(draw(128).outcome(function)) if torch.is_tensor(x)]
        for size, tokens in TOKENS.items():
            yield Entry(f"{title} @ {size}", side, partial(clock, tokens), sample=results)


def cases(options):
    if not GPU:
        sys.exit("tilekernels needs a GPU")
    rows = []
    # Those that copy a table from the host would time the host.
    for name in (name for name in CALLS if not name.endswith(UNCAPTURED)):
        short = name.rsplit(".", 1)[1]
        for label, choices in {"": {}, **VARIANTS.get(short, {})}.items():
            title = f"{short} ({label})" if label else short
            rows.append((title, name, {"hidden": 7168, **USUAL.get(short, {}), **choices}))
    for first in range(0, len(rows), ROWS_FOR_EACH_PROCESS):
        some, sides = (
            rows[first : first + ROWS_FOR_EACH_PROCESS],
            [OURS, "TileLang"][: 1 if options.alone else 2],
        )
        yield Case(
            " ".join(title for title, *_ in some), [partial(entries, side, some) for side in sides], gib=7
        )
