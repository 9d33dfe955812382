"""Our kernels of serving and training, each beside the best specialist library, on a Hopper GPU.

python benchmarks/specialists.py                     # needs FlashInfer, DeepGEMM and Liger
python benchmarks/specialists.py --only paged --vary # other schedules too

A ratio is the specialist's time divided by ours. Rows compile at once, each in its own process, and are
timed in turns. A time is the median of 20 calls, each queued behind a flush of the L2 cache, which also
hides the host's time. The rows are in the files `specialists_*.py`.
"""

import argparse
import importlib
import json
import multiprocessing
import statistics
import timeit
from pathlib import Path

import torch

_PATIENCE_SECONDS = 400


def microseconds(call):
    if not torch.cuda.is_available():
        return min(timeit.repeat(call, number=1, repeat=2)) * 1e6
    filler = torch.zeros(1 << 28, dtype=torch.int32, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(23)]
    for start, end in events:
        filler.max()  # A read leaves no dirty lines for the timed call to write back.
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) * 1e3 for start, end in events[3:])


def attempt(work, *arguments):
    """The result, or the failure as text. One fault must not cost a whole run."""
    try:
        return work(*arguments)
    except Exception as error:
        return f"FAILED {type(error).__name__}: {str(error)[-400:]}"


def serve(module, name, vary, pipe):
    torch.manual_seed(0)
    row = attempt(importlib.import_module(module).ROWS[name])
    if isinstance(row, str):
        return pipe.send({"Zellige": row})
    peer = attempt(row.prepare_peer)
    expected = peer if isinstance(peer, str) else attempt(peer)

    def checked(call):
        result = call()
        if not isinstance(expected, str):
            row.compare(result, expected)
        return call

    ours = {"Zellige": row.ours, **((row.variants or {}) if vary else {})}
    calls = {row.peer: expected if isinstance(expected, str) else peer}
    calls |= {label: attempt(checked, call) for label, call in ours.items()}
    pipe.send(None)
    pipe.recv()
    report = {}
    for label, call in calls.items():
        report[label] = us = call if isinstance(call, str) else attempt(microseconds, call)
        if not isinstance(us, str):
            rates = {"tflops": round(row.flops / us / 1e6), "tb_per_s": round(row.bytes / us / 1e6, 2)}
            report[label] = {"us": round(us, 1), **rates}
            if label != row.peer and not isinstance(report[row.peer], str):
                report[label]["ratio"] = round(report[row.peer]["us"] / us, 3)
    return pipe.send(report)


def answer(pipe):
    return attempt(pipe.recv) if pipe.poll(_PATIENCE_SECONDS) else "FAILED to answer in time"


def row_names():
    modules = [path.stem for path in sorted(Path(__file__).parent.glob("specialists_*.py"))]
    return [(module, name) for module in modules for name in importlib.import_module(module).ROWS]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name contains one of these")
    parser.add_argument("--vary", action="store_true", help="time other schedules too")
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    context, pipes = multiprocessing.get_context("spawn"), {}
    for module, name in row_names():
        if any(text in name for text in options.only):
            pipes[name], far = context.Pipe()
            context.Process(target=serve, args=(module, name, options.vary, far), daemon=True).start()
            far.close()
    results = {name: answer(pipe) for name, pipe in pipes.items()}
    for name, pipe in pipes.items():
        if results[name] is None:
            pipe.send(None)
            results[name] = answer(pipe)
        report = results[name] if isinstance(results[name], dict) else {"Zellige": results[name]}
        print(name, *(f"  {label:44}{figures}" for label, figures in report.items()), sep="\n", flush=True)
        if options.save:
            options.save.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
