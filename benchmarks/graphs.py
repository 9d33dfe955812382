"""Graphs beside their peers, in one run.

python benchmarks/graphs.py rewriting [--tvm-python PYTHON]   an interpreter that has apache-tvm
python benchmarks/graphs.py qkv decoder [--device cuda] [--compile]
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from zellige import graph
from zellige.graph import R
from zellige.graph.dpl import PatternContext, is_op, wildcard

HERE = Path(__file__).parent


def race(device, *calls, seconds=0.1, rounds=7):
    """Seconds per call for each, host time included: the best of several rounds, taken in turns."""

    def timed(call, count):
        wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    counts = [max(int(seconds / min(timed(call, 3), timed(call, 3))), 1) for call in calls]
    times = [[timed(call, count) for call, count in zip(calls, counts, strict=True)] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def rewriting(options):
    def measure(*command):
        return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])

    script = str(HERE / "graph_rewriting.py")
    ours = measure(sys.executable, "-m", "zellige", "run", script, "5")
    theirs = measure(options.tvm_python, script, "1") if options.tvm_python else {}
    for kind in ("independent", "chained"):
        few, many = ours[f"{kind} 100"], ours[f"{kind} 1000"]
        line = f"{kind} QKV groups: 100 in {few:.3f} s, 1000 in {many:.3f} s ({many / few:.1f} times as long)"
        if peer := theirs.get(f"{kind} 1000"):
            line += f"; TVM {peer:.1f} s, {peer / many:.1f} times ours"
        print(line)


def qkv(options):
    @R.function
    def main(
        x: R.Tensor((2, 1024, 640), "float32"),
        w0: R.Tensor((640, 640), "float32"),
        w1: R.Tensor((640, 640), "float32"),
        w2: R.Tensor((640, 640), "float32"),
    ):
        with R.dataflow():
            out = (R.matmul(x, w0), R.matmul(x, w1), R.matmul(x, w2))
            R.output(out)
        return out

    with PatternContext() as context:
        source, patterns = wildcard(), [wildcard() for _ in range(3)]
        products = [is_op("relax.matmul")(source, weight) for weight in patterns]

    def merge(found, _):
        merged = R.matmul(found[source], R.concat([found[weight] for weight in patterns], axis=1))
        return {
            found[p]: R.strided_slice(merged, [2], [640 * i], [640 * (i + 1)]) for i, p in enumerate(products)
        }

    built = graph.build(graph.rewrite_bindings(context, merge, main), options.device)
    x, *weights = (torch.randn(*param.struct_info.shape, device=options.device) for param in main.params)
    torch.testing.assert_close(built(x, *weights), tuple(x @ w for w in weights), rtol=1e-4, atol=1e-3)
    ours, eager = race(options.device, lambda: built(x, *weights), lambda: [x @ w for w in weights])
    print(f"merged QKV, float32: {ours * 1e3:.3f} ms, eager {eager * 1e3:.3f} ms, speed {eager / ours:.2f}x")


def decoder(options):
    example = runpy.run_path(str(HERE.parent / "examples" / "decoder_layer.py"))
    sizes, dtype = (
        ((4096, 32, 8, 14336), torch.bfloat16)
        if options.device == "cuda"
        else ((1024, 16, 4, 2816), torch.float32)
    )
    with torch.device(options.device):
        layer = example["DecoderLayer"](*sizes).to(dtype).requires_grad_(False)
    cases = {tokens: layer.example_inputs(tokens) for tokens in (1, 2048)}
    expected = {tokens: layer(*inputs) for tokens, inputs in cases.items()}
    module = example["as_graph"](layer)

    def prepared(name, make):
        start = time.perf_counter()
        function = make()
        for tokens, inputs in cases.items():
            error = (function(*inputs) - expected[tokens]).float().norm() / expected[tokens].float().norm()
            assert error < 4 * torch.finfo(dtype).eps, f"{name} is off by {error} at {tokens} tokens"
        print(f"{name}: built and first run at both lengths in {time.perf_counter() - start:.1f} s")
        return function

    print(f"decoder layer {sizes}, {dtype}")
    functions = {"zellige": prepared("zellige", lambda: graph.build(module, options.device)), "eager": layer}
    if options.compile:
        functions["torch.compile"] = prepared("torch.compile", lambda: torch.compile(layer, dynamic=False))
    for tokens, inputs in cases.items():
        ours, *peers = race(options.device, *(lambda f=f, x=inputs: f(*x) for f in functions.values()))
        ratios = (
            f"{name} {t * 1e3:.3f} ms ({t / ours:.2f}x)"
            for name, t in zip(list(functions)[1:], peers, strict=True)
        )
        print(f"  {tokens} tokens: {ours * 1e3:.3f} ms; {', '.join(ratios)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["rewriting", "qkv", "decoder"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tvm-python")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_cache:
        for variable in ("ZELLIGE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = str(Path(empty_cache) / variable)
        for part in arguments.parts:
            globals()[part](arguments)
