"""Graphs beside eager PyTorch, by the clock `called`. With `--tvm`, rewriting beside TVM's too."""

import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from harness import CLOCKS, DEVICE, GPU, OURS, Case, Entry, Rules

from zellige import graph
from zellige.bench.comparison import check
from zellige.graph import R
from zellige.graph.dpl import PatternContext, is_op, wildcard

RULES = Rules()
HERE = Path(__file__).parent


def rewriting(side, command, repeats):
    """TVM's interpreter need not have torch or Zellige, so that script keeps its own processor time."""
    output = subprocess.check_output([*command, HERE / "graph_rewriting.py", str(repeats)], text=True)
    for name, seconds in json.loads(output.splitlines()[-1]).items():
        yield Entry(f"rewriting QKV groups, {name}", side, partial(float, seconds * 1e3))


def qkv():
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

    built = graph.build(graph.rewrite_bindings(context, merge, main), DEVICE)
    x, *weights = (torch.randn(*param.struct_info.shape, device=DEVICE) for param in main.params)
    torch.testing.assert_close(built(x, *weights), tuple(x @ w for w in weights), rtol=1e-4, atol=1e-3)
    for side, call in {OURS: lambda: built(x, *weights), "PyTorch": lambda: [x @ w for w in weights]}.items():
        yield Entry("merged QKV", side, partial(CLOCKS.called, call, 100))


def decoder():
    example = runpy.run_path(str(HERE.parent / "examples" / "decoder_layer.py"))
    sizes, dtype = ((4096, 32, 8, 14336), torch.bfloat16) if GPU else ((1024, 16, 4, 2816), torch.float32)
    with torch.device(DEVICE):
        layer = example["DecoderLayer"](*sizes).to(dtype).requires_grad_(False)
    built = graph.build(example["as_graph"](layer), DEVICE)
    for tokens in (1, 2048):
        inputs = layer.example_inputs(tokens)
        check(built(*inputs), layer(*inputs), 4 * torch.finfo(dtype).eps)
        for side, function in {OURS: built, "PyTorch": layer}.items():
            clock = partial(CLOCKS.called, partial(function, *inputs), 20)
            yield Entry(f"decoder layer, length {tokens}", side, clock)


def cases(options):
    yield from (Case("merged QKV", [qkv]), Case("decoder layer", [decoder]))
    if options.tvm:
        ours = partial(rewriting, OURS, [sys.executable, "-m", "zellige", "run"], 5)
        yield Case("rewriting", [ours, partial(rewriting, "TVM", [options.tvm], 1)])
