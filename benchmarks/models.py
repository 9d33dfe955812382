"""Four Hugging Face models under `torch.compile`: Zellige beside Inductor and eager mode.

    python benchmarks/models.py            # the speed, and the first call's time with empty caches
    python benchmarks/models.py --check    # real weights: results, greedy tokens, and the share of time

On the CPU the models are float32, with their real weights. On a GPU they are bfloat16, with random ones.
Each case is compiled in a process of its own. Training, without dropout, is timed only on the CPU.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time

NAMES = {
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
CASES = ("gpt2 prefill", "gpt2 decode", "gpt2 train", "bert", "vit", "llama prefill", "llama decode")
BACKENDS = ("zellige", "inductor")
SMOL_LM = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}


def load(name, device, has_real_weights):
    import torch
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    kind, config = {
        "gpt2": lambda: (hf.GPT2LMHeadModel, hf.GPT2Config()),
        "bert": lambda: (hf.BertModel, hf.BertConfig()),
        "vit": lambda: (hf.ViTForImageClassification, hf.ViTConfig(num_labels=1000)),
        "llama": lambda: (hf.LlamaForCausalLM, hf.LlamaConfig(**SMOL_LM)),
    }[name]()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if has_real_weights:
        return kind.from_pretrained(NAMES[name], dtype=torch.float32).to(device).eval()
    with torch.device(device):
        return kind(config).to(torch.bfloat16 if device == "cuda" else torch.float32).eval()


def inputs_of(name, model, batch, length):
    """Every second sequence ends in padding."""
    import torch

    if name == "vit":
        return {"pixel_values": torch.randn(batch, 3, 224, 224, dtype=model.dtype, device=model.device)}
    ids = torch.randint(1000, 20000, (batch, length), device=model.device)
    mask = torch.ones_like(ids)
    mask[1::2, length - length // 4 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def train(inputs, runnable):
    """Forward and backward. It returns the gradient of the first weight, which all the others lead to."""
    import torch

    runnable.zero_grad()
    with torch.enable_grad():
        runnable(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    return next(runnable.parameters()).grad


def call_for(case, model):
    """A function from the model, compiled or not, to its first output."""
    name, _, phase = case.partition(" ")
    batch, length = (8, 512) if model.device.type == "cuda" else (2, 128)
    if phase != "decode":
        inputs = inputs_of(name, model, batch, length)
        return functools.partial(train, inputs) if phase == "train" else lambda run: run(**inputs)[0]
    inputs = inputs_of(name, model, 1, length + 1)
    cache = model(inputs["input_ids"][:, :-1]).past_key_values
    prefix = [(layer.keys, layer.values) for layer in cache.layers]
    inputs |= {"input_ids": inputs["input_ids"][:, -1:].clone(), "past_key_values": cache}

    def step(runnable):
        for layer, (keys, values) in zip(cache.layers, prefix, strict=True):
            layer.keys, layer.values = keys, values
        return runnable(**inputs)[0]

    return step


def least_ms(calls, device, rounds):
    """The calls take turns, so that a busy machine slows them alike."""
    import torch

    wait, repeats = (torch.cuda.synchronize, 4) if device == "cuda" else (lambda: None, 1)
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
            times[name].append((time.perf_counter() - start) * 1e3 / repeats)
    return {name: min(each[1:]) for name, each in times.items()}


def captured(call):
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def slowest_kernels(call):
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:8]
    return "; ".join(f"{e.key[:36]} {e.count}x{e.device_time_total / e.count:.1f}us" for e in events)


def describe(row):
    return ", ".join(f"{key} {value:.3g}" for key, value in row.items())


def measure(case, backend, options, all_compiled, turn, results):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for variable in ("ZELLIGE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = os.path.join(folder, variable)
        tempfile.tempdir = folder  # Inductor keeps its precompiled headers there.
        import torch

        try:
            model = load(case.split()[0], options.device, options.device == "cpu" and not options.random)
            call = call_for(case, model)
            expected = call(model).float()
            compiled = torch.compile(
                model, backend=backend, options={"cuda_graphs": False} if backend == "zellige" else None
            )
            start = time.perf_counter()
            found = call(compiled).float()
            row = {"error": float((found - expected).norm() / expected.norm())}
            row["first call"] = time.perf_counter() - start
            print(f"{case}, {backend}: compiled in {row['first call']:.1f} s", flush=True)
        finally:
            with contextlib.suppress(threading.BrokenBarrierError):
                all_compiled.wait(options.patience)
        with turn:
            calls = {"compiled": lambda: call(compiled)}
            if options.device == "cuda":
                calls["graph"] = captured(calls["compiled"])
            if options.device == "cpu" or backend == "zellige":
                calls["eager"] = lambda: call(model)
            results[case, backend] = row | least_ms(calls, options.device, options.rounds)
            print(f"{case}, {backend}: {describe(results[case, backend])}", flush=True)
            if options.profile:
                print(f"{case}, {backend}: {slowest_kernels(calls['compiled'])}", flush=True)


def compare(options):
    context = multiprocessing.get_context("spawn")
    jobs = [(case, backend) for case in options.cases for backend in options.backends]
    with context.Manager() as manager:
        results, turn = manager.dict(), context.Lock()
        for batch in [jobs] if options.together else [[job] for job in jobs]:
            barrier = context.Barrier(len(batch))
            workers = [
                context.Process(target=measure, args=(*job, options, barrier, turn, results)) for job in batch
            ]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
        show(dict(results), options.cases)


def show(results, cases):
    ratios = {}
    for case in cases:
        ours, theirs = (results.get((case, backend), {}) for backend in BACKENDS)
        if ours:
            ratios.setdefault("speed against eager", []).append(ours["eager"] / ours["compiled"])
        titles = {"compiled": "speed against Inductor", "graph": "the same, both as CUDA graphs"}
        for key, title in titles.items():
            if key in ours and key in theirs:
                ratios.setdefault(title, []).append(theirs[key] / ours[key])
        if ours and theirs:
            ratios.setdefault("first call over Inductor's", []).append(
                ours["first call"] / theirs["first call"]
            )
    print("Calls are in ms, first calls in s, and errors relative to eager's result.")
    for title, each in ratios.items():
        print(f"{title}: {statistics.geometric_mean(each):.2f} ({' '.join(f'{r:.2f}' for r in each)})")


def check(name, device):
    import torch
    import transformers

    import zellige

    torch.compiler.reset()
    model = load(name, device, True)
    compiled = torch.compile(model, backend="zellige")
    for batch, length in ((1, 16), (2, 45), (3, 130)):
        inputs = inputs_of(name, model, batch, length)
        found, expected = compiled(**inputs)[0], model(**inputs)[0]
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))
        with zellige.torch_backend.report() as report:
            compiled(**inputs)
        print(
            f"{name}, {batch} x {length}: differs by {(found - expected).abs().max():.1e};{report}",
            flush=True,
        )
        assert report.zellige_share >= 0.95
    if model.can_generate():
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAMES[name], padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        texts = ["The capital of France is", "A compiler is a program that turns source code into"]
        prompts = tokenizer(texts, return_tensors="pt", padding=True).to(device)
        expected = model.generate(**prompts, max_new_tokens=32, do_sample=False)
        model.forward = torch.compile(model.forward, backend="zellige")
        with zellige.torch_backend.report() as report:
            found = model.generate(**prompts, max_new_tokens=32, do_sample=False)
        assert torch.equal(found, expected) and report.zellige_share >= 0.95
        print(f"{name}: the same {found.shape[1] - prompts.input_ids.shape[1]} greedy tokens;{report}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--check", action="store_true", help="compare results instead of speeds")
    parser.add_argument("--random", action="store_true", help="random weights on the CPU too")
    parser.add_argument(
        "--together", action="store_true", help="compile all cases at once; time them in turn"
    )
    parser.add_argument("--patience", type=float, help="seconds to wait for the others before timing")
    parser.add_argument("--profile", action="store_true", help="list the slowest GPU kernels")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    cases = [case for case in CASES if options.device == "cpu" or "train" not in case]
    options.cases = [case for case in cases if case.split()[0] in options.models]
    if options.check:
        for name in options.models:
            check(name, options.device)
    else:
        compare(options)


if __name__ == "__main__":
    main()
