"""ONNX models with dynamic axes on the CPU: Zellige beside ONNX Runtime, at equal threads.

    python benchmarks/onnx_models.py --threads 1
    python benchmarks/onnx_models.py --tvm VENV/bin/python    # an interpreter with apache-tvm and onnx

The models have random weights, and are exported once into --folder. The sides take turns, and the least time
of each counts. With one thread that is CPU time, which a busy machine disturbs less.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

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
    import torch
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


def least_ms(calls, rounds, threads):
    clock, best = time.thread_time if threads == 1 else time.perf_counter, [float("inf")] * len(calls)
    for _ in range(rounds):
        for side, call in enumerate(calls):
            time.sleep(0.2 * (threads > 1))  # The other side's workers spin for a while.
            for _ in range(2):
                start = clock()
                call()
                best[side] = min(best[side], (clock() - start) * 1e3)
    return best


def time_in_tvm(name, path, threads):
    """Runs in TVM's own interpreter, and prints a time for each case. TVM is not tuned."""
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    machine = tvm.relax.VirtualMachine(tvm.compile(from_onnx(onnx.load(path)), host_target(tvm)), tvm.cpu())
    for sizes in CASES[name].values():
        arrays = [tvm.runtime.tensor(x) for x in inputs_of(name, *sizes).values()]
        print(least_ms([lambda arrays=arrays: machine["main"](*arrays)], 1, threads)[0])


def host_target(tvm):
    return tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})


def tvm_column(name, path, options):
    command = [options.tvm, __file__, "--in-tvm", "--models", name, "--folder", path.parent]
    settings = {**os.environ, "TVM_NUM_THREADS": str(options.threads), "PYTHONPATH": ""}
    done = subprocess.run(
        [*command, f"--threads={options.threads}"], env=settings, capture_output=True, text=True
    )
    if done.returncode:
        print(f"TVM fails on {name}: {(done.stderr.strip() or 'it was killed').splitlines()[-1][:200]}")
    return [] if done.returncode else list(map(float, done.stdout.split()[-len(CASES[name]) :]))


def compare(name, path, options):
    import onnxruntime
    import torch

    from zellige import graph

    torch.set_num_threads(options.threads)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    start = time.process_time()
    built = graph.build(graph.from_onnx(path), "cpu")
    print(f"{name}: imported and planned in {time.process_time() - start:.1f} s", flush=True)
    in_tvm, ratios = iter(tvm_column(name, path, options) if options.tvm else ()), []
    for label, sizes in CASES[name].items():
        feed = inputs_of(name, *sizes)
        calls = [lambda feed=feed: built(*feed.values()), lambda feed=feed: session.run(None, feed)]
        found, expected = (call() for call in calls)
        for ours, theirs in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 0, 1e-4 * np.abs(theirs).max())
        ours, theirs = least_ms(calls, options.rounds, options.threads)
        ratios.append(theirs / ours)
        tvm = "" if (ms := next(in_tvm, None)) is None else f"   TVM {ms:8.1f} ms {theirs / ms:.3f}x"
        print(f"  {label:18} ONNX Runtime {theirs:7.1f} ms   Zellige {ours:7.1f} ms {ratios[-1]:.2f}x{tvm}")
    return statistics.geometric_mean(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "zellige-onnx-models"))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tvm", metavar="PYTHON")
    parser.add_argument("--in-tvm", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    paths = {name: options.folder / f"{name}.onnx" for name in options.models}
    if options.in_tvm:
        return time_in_tvm(*paths.popitem(), options.threads)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.threads :])
    options.folder.mkdir(exist_ok=True)
    for name, path in paths.items():
        if not path.exists():
            export(name, path)
    ratios = [compare(name, path, options) for name, path in paths.items()]
    print(
        f"geometric mean at {options.threads} threads: {statistics.geometric_mean(ratios):.2f}x ONNX Runtime"
    )


if __name__ == "__main__":
    sys.exit(main())
