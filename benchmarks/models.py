"""Four Hugging Face models under `torch.compile`: Zellige beside Inductor and eager mode.

As a suite it has random weights, float32 on the CPU and bfloat16 on a GPU. The clock is `called`, and first
calls start from empty caches. Training, without dropout, is timed only on the CPU.

    python benchmarks/models.py [NAME ...]    # real weights: results, greedy tokens, and the share of time
"""

import functools
import sys

import torch
import transformers as hf
from harness import CLOCKS, DEVICE, GPU, OURS, Case, Entry, Rules

import zellige
from zellige.bench import clocks, comparison

RULES = Rules(["transformers"], cold=True, turns=1)
NAMES = {
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
CASES = ("gpt2 prefill", "gpt2 decode", "gpt2 train", "bert", "vit", "llama prefill", "llama decode")
SMOL_LM = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}


def load(name, device, has_real_weights):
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
    if name == "vit":
        return {"pixel_values": torch.randn(batch, 3, 224, 224, dtype=model.dtype, device=model.device)}
    ids = torch.randint(1000, 20000, (batch, length), device=model.device)
    mask = torch.ones_like(ids)
    mask[1::2, length - length // 4 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def train(inputs, runnable):
    """Forward and backward. It returns the gradient of the first weight, which all the others lead to."""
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


def entries(case, side):
    model = load(case.split()[0], DEVICE, has_real_weights=False)
    call = call_for(case, model)
    expected, compiled = call(model), functools.partial(call, torch.compile(model, backend=side.lower()))
    found, seconds = clocks.once(compiled)
    comparison.check(found, expected, 0.1 if GPU else 1e-3)
    yield Entry(case, side, functools.partial(CLOCKS.called, compiled, 4), {"first_call_s": seconds})
    if side != OURS:
        yield Entry(case, "eager", functools.partial(CLOCKS.called, lambda: call(model), 4))


def cases(options):
    for case in CASES:
        if not (GPU and "train" in case):
            yield Case(case, [functools.partial(entries, case, side) for side in (OURS, "Inductor")])


def check(name, device):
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
        tokenizer = hf.AutoTokenizer.from_pretrained(NAMES[name], padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        texts = ["The capital of France is", "A compiler is a program that turns source code into"]
        prompts = tokenizer(texts, return_tensors="pt", padding=True).to(device)
        expected = model.generate(**prompts, max_new_tokens=32, do_sample=False)
        model.forward = torch.compile(model.forward, backend="zellige")
        with zellige.torch_backend.report() as report:
            found = model.generate(**prompts, max_new_tokens=32, do_sample=False)
        assert torch.equal(found, expected) and report.zellige_share >= 0.95
        print(f"{name}: the same {found.shape[1] - prompts.input_ids.shape[1]} greedy tokens;{report}")


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        check(name, DEVICE)
