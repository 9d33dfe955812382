"""Every function of zellige.kernels, checked against its reference and timed beside a peer.

On a GPU the peer is TileKernels, at a training and a decoding size, and the clock is `replayed`; the host's
cost is that of a call at the decoding size. On a CPU the peer is torch.compile of the reference.
"""

import dataclasses
import importlib
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from harness import CLOCKS, DEVICE, GPU, OURS, Case, Entry, Rules, replayed
from torch.utils._pytree import tree_leaves

from zellige import kernels
from zellige.bench.comparison import check
from zellige.kernels import _dispatch

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from library_calls import CALLS, Draw, resolve
from library_calls.draw import PACKED_TMA

RULES = Rules(["tilelang", "tile-kernels"], pooled=True, turns=1)
TOKENS = {"training": 8192, "decoding": 128} if GPU else {"training": 512}
EMBEDDING = {"hidden": 256, "rows_per_token": 32}
USUAL = {"engram_sinkhorn_step": EMBEDDING, "engram_sinkhorn_finalize": EMBEDDING}
USUAL["engram_sinkhorn_step_reduce"] = EMBEDDING
ROUTED = {"routed": True, "weighted": True, "limit": 1.0, "scales": PACKED_TMA}
# Options that take another path through a program.
VARIANTS = {
    "per_token_cast": {
        "ue8m0 32": {"scales": PACKED_TMA, "group": 32},
        "e2m1": {"fmt": "e2m1", "group": 32, "scales": PACKED_TMA},
        "requantise": {"given_block": (32, 32), "group": 32},
    },
    "per_token_cast_back": {"e2m1": {"fmt": "e2m1", "group": 32, "given_scales": PACKED_TMA}},
    "per_block_cast": {"32x32": {"group": 32, "block_rows": 32}},
    "per_channel_cast": {"requantise": {"group": 128}},
    "swiglu_forward_and_per_token_cast": {"routed": ROUTED},
    "swiglu_backward_and_per_token_cast": {"routed": {**ROUTED, "recomputes": True}},
    "norm_forward_and_per_token_cast": {"residual": {"residual": True, "scales": PACKED_TMA}},
    "moe_topk_gate_backward": {"auxiliary": {"auxiliary": True}},
    "apply_rotary": {"interleaved": {"interleaved": True, "size": 128}},
}
# TileKernels copies a table from the host in these, which a graph cannot hold. Both sides run eagerly.
UNCAPTURED = ("unpack_from_e2m1fn_x2", "batched_transpose_weight_sf", "mhc_multilayer_recompute")
TILES = [{"threads": 64}, {"threads": 256}, {"depth": 0.5}, {"depth": 2}]


def verify(call, function, expected):
    for ours, theirs in zip(tree_leaves(call.outcome(function)), expected, strict=True):
        if not isinstance(theirs, torch.Tensor) or torch.equal(
            *(t.flatten().view(torch.uint8) for t in (ours.contiguous(), theirs.contiguous()))
        ):
            continue
        if call.exact:
            raise ValueError("the bits differ from the reference's")
        if theirs.is_floating_point():
            check(ours.float().nan_to_num(), theirs.float().nan_to_num())
        elif (ours != theirs).float().mean() > 1e-3:
            raise ValueError("the integers differ from the reference's")


def peer_of(name, call):
    if GPU:
        importlib.import_module("tilelang").set_log_level("ERROR")
        return "TileKernels", resolve(importlib.import_module("tile_kernels"), name)
    torch._dynamo.config.recompile_limit = 100  # Many references share their code.
    return "torch.compile", torch.compile(call.reference, dynamic=False)


def with_tiles(function, fields):
    tiler = "GPU" if GPU else "CPU"
    other = dataclasses.replace(getattr(_dispatch, tiler), **fields)
    return mock.patch.object(_dispatch, tiler, other)(lambda *args: function(*args))


def entries(title, name, choices, size, options):
    def draw():
        return CALLS[name](Draw(DEVICE, tokens=TOKENS[size], **choices))

    def clock(function):
        call = draw()
        if GPU and name.endswith(UNCAPTURED):
            return CLOCKS.called(partial(function, *call.args), 5)
        return replayed(function, call.copy_of_args, most=20)()

    call, ours = draw(), resolve(kernels, name)
    sides = {OURS: ours} | {f"{OURS} {each}": with_tiles(ours, each) for each in TILES if options.vary}
    expected = tree_leaves(call.outcome(call.reference))
    for function in sides.values():
        verify(call, function, expected)
    if not options.alone:
        peer, sides[peer] = peer_of(name, call)
        sides[peer](*call.copy_of_args())
    for side, function in sides.items():
        yield Entry(f"{title} @ {size}", side, partial(clock, function))
        if size == "decoding":
            yield Entry(f"{title} @ host", side, partial(CLOCKS.host, partial(function, *call.args), 50))


def cases(options):
    for name in CALLS:
        short = name.rsplit(".", 1)[1]
        for label, choices in {"": {}, **VARIANTS.get(short, {})}.items():
            title = f"{short} ({label})" if label else short
            job = partial(entries, title, name, {"hidden": 7168, **USUAL.get(short, {}), **choices})
            yield Case(title, [lambda job=job: [e for size in TOKENS for e in job(size, options)]], gib=8)
