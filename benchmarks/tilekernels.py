"""The installed TileKernels' own kernels, compiled by Zellige and by the installed TileLang.

The calls and their sizes are those of the suite `library`. The clock is `flushed`, by reading, and the two
sides' results must agree. Where its tensors lie changes a kernel of 5 µs by up to a tenth, and where its code
lies by a few percent. So both compilers share a process and take turns on the same tensors, and a row is the
mean over several processes and sets of tensors.
"""

import collections
import contextlib
import importlib
import statistics
import sys
from functools import cache, partial

import torch
from harness import CLOCKS, DEVICE, GPU, OURS, Case, Entry, Rules
from library import CALLS, TOKENS, UNCAPTURED, USUAL, VARIANTS, Draw, resolve
from torch.utils._pytree import tree_leaves

from zellige import compat

RULES = Rules(["tilelang", "tile-kernels"], turns=1)
ROWS_FOR_EACH_PROCESS, PROCESSES = 8, 4
SAMPLED_ELEMENTS = 50_000
SETS_OF_TENSORS = {"training": 2, "decoding": 4}
"""Even numbers, so that each side goes first as often as the other."""
PACKAGES = "tilelang", "tile_kernels", "tvm", "tvm_ffi"
MODULES = collections.defaultdict(dict)
"""Each side's own copy of `PACKAGES`."""


@contextlib.contextmanager
def imports_of(side):
    if side == OURS:
        compat.install(["tilelang", "tvm"])
    sys.modules.update(MODULES[side])
    try:
        yield
    finally:
        names = [name for name in sys.modules if name.partition(".")[0] in PACKAGES]
        MODULES[side] = {name: sys.modules.pop(name) for name in names}
        compat.uninstall()


def sample(x):
    x = x.detach().flatten()[:: x.numel() // SAMPLED_ELEMENTS | 1]
    return x.double().nan_to_num(0, 0, 0).cpu().numpy()


def row_entries(sides, title, name, choices):
    functions = {}

    def draw(tokens):
        return CALLS[name](Draw(DEVICE, tokens=tokens, **choices))

    @cache
    def times(size):
        found = collections.defaultdict(list)
        for turn, call in enumerate([draw(TOKENS[size]) for _ in range(SETS_OF_TENSORS[size])]):
            for side in sides[:: (-1) ** turn]:
                with imports_of(side):
                    found[side].append(CLOCKS.flushed(partial(functions[side], *call.args), by_reading=True))
        return {side: statistics.fmean(each) for side, each in found.items()}

    for side in sides:
        with imports_of(side):
            if side != OURS:
                importlib.import_module("tilelang").set_log_level("ERROR")
            functions[side] = resolve(importlib.import_module("tile_kernels"), name)
            results = [
                sample(x) for x in tree_leaves(draw(128).outcome(functions[side])) if torch.is_tensor(x)
            ]
        for size in TOKENS:
            yield Entry(
                f"{title} @ {size}", side, lambda size=size, side=side: times(size)[side], sample=results
            )


def entries(sides, rows):
    return [entry for row in rows for entry in row_entries(sides, *row)]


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
    sides = [OURS] if options.alone else ["TileLang", OURS]
    for first in range(0, len(rows), ROWS_FOR_EACH_PROCESS):
        some = rows[first : first + ROWS_FOR_EACH_PROCESS]
        yield Case(" ".join(title for title, *_ in some), [partial(entries, sides, some)] * PROCESSES, gib=7)
