"""ONNX models with dynamic axes on the CPU: Zellige beside ONNX Runtime, at equal threads.

The models have random weights, and are exported once into the temporary folder. `--tvm` adds TVM, untuned.
"""

import os
import subprocess
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from harness import OURS, Case, Entry, Rules, scratch

from zellige import graph
from zellige.bench.clocks import fastest

RULES = Rules(["onnxruntime"])
IN_TVM = """
import sys, timeit, numpy, onnx, tvm
from tvm.relax.frontend.onnx import from_onnx
target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
main = tvm.relax.VirtualMachine(tvm.compile(from_onnx(onnx.load(sys.argv[1])), target), tvm.cpu())["main"]
arrays = [tvm.runtime.tensor(x) for x in numpy.load(sys.argv[2]).values()]
print(min(timeit.repeat(lambda: main(*arrays), number=1, repeat=2)) * 1e3)
"""
LAYERS, HEADS, HEAD = 12, 12, 64
CACHE = [f"{part}_{layer}" for layer in range(LAYERS) for part in ("key", "value")]
CASES = {
    "bert": {"1 x 128": (1, 128), "4 x 96": (4, 96)},
    "resnet": {"1 image": (1,), "4 images": (4,)},
    "gpt2": {"128 tokens": (1, 128, 0), "1 token after 128": (1, 1, 128)},
}


def inputs_of(name, batch, length=0, past=0):
    rng = np.random.default_rng(0)
    if name == "resnet":
        return {"pixels": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    mask = np.ones((batch, past + length), np.int64)
    mask[1::2, -length // 4 :] = 0
    cache = {key: rng.standard_normal((batch, HEADS, past, HEAD), np.float32) for key in CACHE}
    return {
        "ids": rng.integers(1000, 20000, (batch, length)),
        "mask": mask,
        **(cache if name == "gpt2" else {}),
    }


def export(name, path):
    import transformers as hf

    class Plain(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, first, mask=None, *past):
            if name != "gpt2":
                return self.model(first)[0] if mask is None else self.model(first, mask)[0]
            cache = hf.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            logits = self.model(first, past_key_values=cache, attention_mask=mask).logits
            return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    torch.manual_seed(0)
    model = {
        "bert": lambda: hf.BertModel(hf.BertConfig()),
        "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)),
        "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config()),
    }[name]()
    example = inputs_of(name, 2, 8, 3 * (name == "gpt2"))
    axes = {"pixels": {}, "ids": {1: "length"}, "mask": {1: "total" if name == "gpt2" else "length"}}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Plain(model).eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            dynamic_axes={key: {0: "batch", **axes.get(key, {2: "past"})} for key in example},
            opset_version=17,
            dynamo=False,
        )


def after_a_rest(call):
    time.sleep(0.2)  # The other side's workers spin for a while.
    return fastest(call)


def entries(name, tvm):
    path, threads = Path(tempfile.gettempdir(), f"zellige-{name}.onnx"), torch.get_num_threads()
    if not path.exists():
        export(name, draft := path.with_suffix(".tmp"))
        draft.replace(path)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    built = graph.build(graph.from_onnx(path), "cpu")
    for label, sizes in CASES[name].items():
        row, feed = f"{name}, {label}", inputs_of(name, *sizes)
        calls = {OURS: partial(built, *feed.values()), "ONNX Runtime": partial(session.run, None, feed)}
        found, expected = (call() for call in calls.values())
        for ours, theirs in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 0, 1e-4 * np.abs(theirs).max())
        yield from (Entry(row, side, partial(after_a_rest, call)) for side, call in calls.items())
        if tvm:
            np.savez(inputs := scratch(f"{row}.npz"), **feed)
            variables = os.environ | {"TVM_NUM_THREADS": str(threads), "PYTHONPATH": ""}
            run = partial(subprocess.check_output, [tvm, "-c", IN_TVM, path, inputs], env=variables)
            yield Entry(row, "TVM", lambda run=run: float(run().split()[-1]))


def cases(options):
    return [Case(name, [partial(entries, name, options.tvm)]) for name in CASES]
