"""Decoding on the CPU with int8 and int4 weights, beside llama.cpp's Q8_0 and Q4_0.

    python benchmarks/llama_cpp.py [--threads N] [--llama-bench COMMAND ...]

It needs `llama-bench` and the package `gguf`. Both sides have random weights in the shapes of Llama 3.2 1B,
with a 16-bit scale for each 32, also in the last layer. They take turns, and a turn is the fastest of a few
runs of 8 tokens that follow `--context` others. Our side is Hugging Face's model with a static cache.
Build llama.cpp for your processor: conda-forge's build uses no AVX.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import tempfile
import time

import gguf
import numpy as np
import torch
import transformers

import zellige

WIDTH, INNER, HEADS, KEY_HEADS, VOCABULARY, GROUP = 2048, 8192, 32, 8, 128256, 32
TOKENS, RUNS = 8, 3
FORMATS = {"int8": gguf.GGMLQuantizationType.Q8_0, "int4": gguf.GGMLQuantizationType.Q4_0}


def write_gguf(path, kind, layers):
    writer, keys = gguf.GGUFWriter(path, "llama"), WIDTH // HEADS * KEY_HEADS
    writer.add_block_count(layers)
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
    for layer in range(layers):
        for name, count in (rows | {"ffn_gate": INNER, "ffn_up": INNER}).items():
            add(f"blk.{layer}.{name}", count, WIDTH)
        add(f"blk.{layer}.ffn_down", WIDTH, INNER)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def theirs_ms(command, path, options):
    sizes = f"-p 0 -n {TOKENS} -d {options.context} -r {RUNS} -t {options.threads} -o json"
    run = subprocess.run(
        [*shlex.split(command), "-m", path, *sizes.split()], capture_output=True, text=True, check=True
    )
    return min(json.loads(run.stdout)[0]["samples_ns"]) / 1e6 / TOKENS


def quantised_model(fmt, layers):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": layers}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes, **heads)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for weight in model.parameters():
        weight.view(-1, WIDTH)[:] = torch.randn(WIDTH) * 0.02 + (weight.ndim == 1)
    return zellige.torch_backend.quantise(model.eval(), fmt, group_size=GROUP)


def our_run(fmt, options):
    """A function that decodes `TOKENS` tokens. llama.cpp rounds the keys that it reads up to 256."""
    model = quantised_model(fmt, options.layers)
    cache = transformers.StaticCache(
        config=model.config, max_cache_len=(options.context + TOKENS + 255) & -256
    )
    token = torch.zeros((1, 1), dtype=torch.int64)
    model(token, past_key_values=cache)
    compiled = torch.compile(model, backend="zellige", fullgraph=True, dynamic=False)

    def run():
        for layer in cache.layers:
            layer.cumulative_length.fill_(options.context)
        for position in range(options.context, options.context + TOKENS):
            at = torch.tensor([[position]])
            logits = compiled(token.random_(VOCABULARY), position_ids=at, past_key_values=cache).logits
        return logits

    assert run().isfinite().all()
    return run


def ours_ms(run):
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3 / TOKENS


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-bench", nargs="+", default=["llama-bench"], help="one for each build")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for fmt in options.formats:
        with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
            write_gguf(file.name, FORMATS[fmt], options.layers)
            run = our_run(fmt, options)
            for command in options.llama_bench:
                turns = [(ours_ms(run), theirs_ms(command, file.name, options)) for _ in range(options.turns)]
                ours, theirs = map(statistics.median, zip(*turns, strict=True))
                ratios = " ".join(f"{b / a:.2f}x" for a, b in turns)
                print(f"{fmt}: {ours:.1f} ms a token, and {theirs:.1f} in {command}: {ratios}", flush=True)
            del run
            torch.compiler.reset()


if __name__ == "__main__":
    main()
