"""Times every function of zellige.kernels beside its peer, in one run.

    PYTHONPATH=<the real tilelang and tile_kernels> python benchmarks/library.py     # on a GPU
    python benchmarks/library.py --only 'norm|swiglu'                                # on a CPU

On a GPU the peer is TileKernels, at a training and a decoding size; a time is the median replay of a
CUDA graph over inputs that exceed the L2 cache, and the host's cost is that of a call at the decoding
size. On a CPU the peer is torch.compile of the reference, and a time is the fastest call. Every result
is first checked against the reference. `--tiles` also times other tile sizes, for tuning.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from contest import DEVICE, GPU, check, hardware, microseconds
from torch.utils._pytree import tree_leaves

from zellige import kernels
from zellige.kernels import _dispatch

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from library_calls import CALLS, Draw, resolve
from library_calls.draw import PACKED_TMA

TOKENS = {"training": 8192, "decoding": 128} if GPU else {"training": 512}
EMBEDDING = {"hidden": 256, "rows_per_token": 32}
USUAL = {"engram_sinkhorn_step": EMBEDDING, "engram_sinkhorn_finalize": EMBEDDING}
USUAL["engram_sinkhorn_step_reduce"] = EMBEDDING
ROUTED = {"routed": True, "weighted": True, "limit": 1.0, "scales": PACKED_TMA}
# Options that take another path through a program. They are shown, and left out of the means.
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
TILERS = {"": _dispatch.GPU if GPU else _dispatch.CPU}


def all_rows(only, hidden):
    for name in CALLS:
        short = name.rsplit(".", 1)[1]
        for label, choices in {"": {}, **VARIANTS.get(short, {})}.items():
            title = f"{short} ({label})" if label else short
            if re.search(only, f"{name} {label}"):
                yield title, name, {"hidden": hidden, **USUAL.get(short, {}), **choices}


def draw(name, choices, tokens):
    return CALLS[name](Draw(DEVICE, tokens=tokens, **choices))


@contextlib.contextmanager
def tiles(spelling):
    """Run the library with some fields of its tiler changed, as in "threads=256,depth=0.5"."""
    if spelling not in TILERS:
        fields = {key: json.loads(value) for key, value in (part.split("=") for part in spelling.split(","))}
        TILERS[spelling] = dataclasses.replace(TILERS[""], **fields)
    setattr(_dispatch, "GPU" if GPU else "CPU", TILERS[spelling])
    try:
        yield
    finally:
        setattr(_dispatch, "GPU" if GPU else "CPU", TILERS[""])


def peer_of(name, call):
    if GPU:
        import tile_kernels
        import tilelang

        tilelang.set_log_level("ERROR")
        return resolve(tile_kernels, name)
    torch.compiler.reset()
    return torch.compile(call.reference, dynamic=False)


def warm_up(job):
    (_, name, choices), spellings, alone = job
    # A failure shows again, with its message, when the row is timed.
    for tokens in () if alone else TOKENS.values():
        with contextlib.suppress(Exception):
            call = draw(name, choices, tokens)
            peer_of(name, call)(*call.args)
    for spelling in spellings:
        with contextlib.suppress(Exception), tiles(spelling):
            call = draw(name, choices, TOKENS["decoding"])
            resolve(kernels, name)(*call.args)
            torch.cuda.empty_cache()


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


def eager_microseconds(function, args, calls, waits):
    samples = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function(*args)
        if waits:
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e6 / calls)
    return min(samples)


def cpu_microseconds(function, inputs):
    # With one thread, its own clock leaves out the time that other processes take.
    clock, samples = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter, []
    for args in inputs:
        start = clock()
        function(*args)
        samples.append((clock() - start) * 1e6)
    return min(samples)


def measure(name, choices, tokens, spellings, alone):
    call, ours = draw(name, choices, tokens), resolve(kernels, name)
    expected = tree_leaves(call.outcome(call.reference))
    size = sum(t.nbytes for t in expected if isinstance(t, torch.Tensor))
    inputs = [call.copy_of_args() for _ in range(min(max(200_000_000 // size, 3), 20) if GPU else 2)]

    def timed(function):
        if GPU and name.endswith(UNCAPTURED):
            return eager_microseconds(function, inputs[0], 5, waits=True)
        return microseconds(function, inputs) if GPU else cpu_microseconds(function, inputs * 3)

    row = {"megabytes": size / 1e6, "tiles": {}}
    for spelling in spellings:
        try:
            with tiles(spelling):
                verify(call, ours, expected)
                row["tiles"][spelling] = timed(ours)
        except Exception:
            if not spelling:
                raise
    row["us"], sides = row["tiles"].pop(""), {"host_us": ours}
    try:
        if not alone:
            peer = peer_of(name, call)
            row["peer_us"], sides["peer_host_us"] = timed(peer), peer
    except Exception as error:
        row["note"] = f"the peer failed: {describe(error)}"
    if tokens == TOKENS.get("decoding"):
        row |= {
            key: eager_microseconds(function, call.args, 50, waits=False) for key, function in sides.items()
        }
    return row


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def show(title, sizes):
    parts = []
    for row in sizes.values():
        peer = row.get("peer_us", torch.nan)
        parts.append(f"{row['us']:7.1f} {peer:7.1f} {peer / row['us']:5.2f}x")
        if "host_us" in row:
            parts.append(f"{row['host_us']:3.0f} {row.get('peer_host_us', torch.nan):3.0f}")
    for row in sizes.values():
        if row["tiles"]:
            parts.append(" ".join(f"{row['us'] / us:.2f}" for us in row["tiles"].values()))
    notes = {row["note"] for row in sizes.values() if "note" in row}
    print(f"{title[-38:]:38}{sizes['training']['megabytes']:5.0f}", " | ".join(parts), *notes, flush=True)


def summarise(results):
    plain = {title: sizes for title, sizes in results.items() if sizes and "(" not in title}
    for size, ours, theirs in [(size, "us", "peer_us") for size in TOKENS] + [
        ("decoding", "host_us", "peer_host_us")
    ] * GPU:
        speeds = {title: s[size][theirs] / s[size][ours] for title, s in plain.items() if theirs in s[size]}
        if speeds:
            worst = min(speeds, key=speeds.get)
            mean = statistics.geometric_mean(speeds.values())
            print(
                f"{'host' if 'host' in ours else size}: geometric mean {mean:.2f}x "
                f"over {len(speeds)} functions, least {speeds[worst]:.2f}x ({worst})"
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="a regular expression for names such as quant.cast")
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--tiles", nargs="*", default=[], help="such as threads=256 threads=64,depth=2")
    parser.add_argument("--alone", action="store_true", help="leave the peer out")
    parser.add_argument("--save", type=Path, help="write the figures as JSON")
    parser.add_argument("--resume", action="store_true", help="keep the rows that are in --save")
    options = parser.parse_args()
    saved = options.save or Path(tempfile.mkdtemp()) / "library.json"
    rows, spellings = list(all_rows(options.only, options.hidden)), ["", *options.tiles]
    results = json.loads(saved.read_text()) if options.resume else {}
    if GPU and not options.resume:
        start, workers = time.perf_counter(), min(len(os.sched_getaffinity(0)), len(rows), 16)
        with (
            contextlib.suppress(Exception),
            ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
        ):
            warming = pool.map(warm_up, [(row, spellings, options.alone) for row in reversed(rows)])
            if not options.alone:
                importlib.import_module("tile_kernels")
            list(warming)
        print(f"compiled both sides in {time.perf_counter() - start:.0f} s")
    if not options.resume:
        print(f"{hardware()}; hidden {options.hidden}; tokens {TOKENS}; tiles {options.tiles}")
        print("MB | by size: us, peer's us, speed | host us, peer's | by size: speed of the other tiles")
    for title, name, choices in rows:
        if title in results:
            continue
        try:
            results[title] = {
                size: measure(name, choices, count, spellings, options.alone)
                for size, count in TOKENS.items()
            }
            show(title, results[title])
        except Exception as error:
            results[title] = None
            print(f"{title} FAILED {describe(error)}", flush=True)
        saved.write_text(json.dumps(results, indent=1))
        try:
            if GPU:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except Exception:
            # A fault spoils the CUDA context, so a new process takes the remaining rows.
            os.execv(sys.executable, [sys.executable, *sys.argv, "--resume", "--save", str(saved)])
    summarise(results)
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
