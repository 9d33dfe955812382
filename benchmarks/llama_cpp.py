"""Decoding on the CPU with int8 and int4 weights, beside llama.cpp's Q8_0 and Q4_0.

It needs `llama-bench` on PATH and the package `gguf`. Both sides have random weights in the shapes of
Llama 3.2 1B, with a 16-bit scale for each 32, also in the last layer. A time is a token's share of the
fastest run of 8 that follow 128 others. Our side is Hugging Face's model with a static cache.
Build llama.cpp for your processor: conda-forge's build uses no AVX.
"""

import json
import subprocess
from functools import partial

import gguf
import numpy as np
import torch
import transformers
from harness import OURS, Case, Entry, Rules, scratch

import zellige
from zellige.bench.clocks import fastest

RULES = Rules(["transformers"])
WIDTH, INNER, HEADS, KEY_HEADS, VOCABULARY, GROUP = 2048, 8192, 32, 8, 128256, 32
LAYERS, CONTEXT, TOKENS, RUNS = 16, 128, 8, 3
FORMATS = {"int8": gguf.GGMLQuantizationType.Q8_0, "int4": gguf.GGMLQuantizationType.Q4_0}


def write_gguf(path, kind):
    writer, keys = gguf.GGUFWriter(path, "llama"), WIDTH // HEADS * KEY_HEADS
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")

    def add(name, rows, columns):
        some = gguf.quantize(np.random.normal(0, 0.02, (64, columns)).astype(np.float32), kind)
        writer.add_tensor(f"{name}.weight", np.tile(some, (rows // 64, 1)), raw_dtype=kind)

    add("token_embd", VOCABULARY, WIDTH)
    add("output", VOCABULARY, WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    rows = {"attn_q": WIDTH, "attn_k": keys, "attn_v": keys, "attn_output": WIDTH}
    for layer in range(LAYERS):
        for name, count in (rows | {"ffn_gate": INNER, "ffn_up": INNER}).items():
            add(f"blk.{layer}.{name}", count, WIDTH)
        add(f"blk.{layer}.ffn_down", WIDTH, INNER)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def theirs_ms(path):
    sizes = f"-p 0 -n {TOKENS} -d {CONTEXT} -r {RUNS} -t {torch.get_num_threads()} -o json"
    output = subprocess.check_output(["llama-bench", "-m", path, *sizes.split()], stderr=subprocess.DEVNULL)
    return min(json.loads(output)[0]["samples_ns"]) / 1e6 / TOKENS


def quantised_model(fmt):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes, **heads)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for weight in model.parameters():
        weight.view(-1, WIDTH)[:] = torch.randn(WIDTH) * 0.02 + (weight.ndim == 1)
    return zellige.torch_backend.quantise(model.eval(), fmt, group_size=GROUP)


def our_run(fmt):
    """A function that decodes `TOKENS` tokens. llama.cpp rounds the keys that it reads up to 256."""
    model = quantised_model(fmt)
    cache = transformers.StaticCache(config=model.config, max_cache_len=(CONTEXT + TOKENS + 255) & -256)
    token = torch.zeros((1, 1), dtype=torch.int64)
    model(token, past_key_values=cache)
    compiled = torch.compile(model, backend="zellige", fullgraph=True, dynamic=False)

    def run():
        for layer in cache.layers:
            layer.cumulative_length.fill_(CONTEXT)
        for position in range(CONTEXT, CONTEXT + TOKENS):
            at = torch.tensor([[position]])
            logits = compiled(token.random_(VOCABULARY), position_ids=at, past_key_values=cache).logits
        return logits

    assert run().isfinite().all()
    return run


def entries(fmt):
    torch.set_grad_enabled(False)
    write_gguf(path := scratch(f"{fmt}.gguf"), FORMATS[fmt])
    row, run = f"{fmt} beside {FORMATS[fmt].name}", our_run(fmt)
    yield Entry(row, OURS, lambda: fastest(run, RUNS) / TOKENS)
    yield Entry(row, "llama.cpp", partial(theirs_ms, path))


def cases(options):
    return [Case(fmt, [partial(entries, fmt)]) for fmt in FORMATS]
