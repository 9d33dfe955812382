"""Generate text from SmolLM2 with a static cache: under `torch.compile`, and from one exported file."""

import tempfile

import torch
import transformers

import zellige

NAME, ROOM, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 16


class Step(torch.nn.Module):
    """Takes tokens that follow `seen` others, writes their keys and values, and picks the next token."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, seen, *memory):
        cache = transformers.StaticCache(config=self.model.config, max_cache_len=ROOM)
        for layer, keys, values in zip(cache.layers, memory[::2], memory[1::2], strict=True):
            layer.keys, layer.values, layer.cumulative_length = keys, values, seen.clone()
            layer.is_initialized, layer.device, layer.batch_size = True, keys.device, len(keys)
        positions = seen + torch.arange(tokens.shape[1], device=tokens.device)[None]
        logits = self.model(tokens, position_ids=positions, past_key_values=cache, logits_to_keep=1).logits
        return (logits.argmax(-1),)


def empty_memory(config):
    shape = 1, config.num_key_value_heads, ROOM, config.head_dim
    return [torch.zeros(shape) for _ in range(2 * config.num_hidden_layers)]


def generate(step, tokens, memory):
    seen, new = torch.tensor(0), []
    for _ in range(NEW_TOKENS):
        tokens, seen = step(tokens, seen, *memory)[0], seen + tokens.shape[1]
        new.append(tokens.item())
    return new


@torch.no_grad()
def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    prompt, step = tokenizer("A mosaic is made of", return_tensors="pt").input_ids, Step(model)
    greedy = {"do_sample": False, "max_new_tokens": NEW_TOKENS}
    expected = model.generate(prompt, **greedy)[0, prompt.shape[1] :].tolist()

    memory = empty_memory(model.config)
    sizes = {1: torch.export.Dim.DYNAMIC}, None, (None,) * len(memory)
    program = torch.export.export(step, (prompt, torch.tensor(0), *memory), dynamic_shapes=sizes)
    built = zellige.graph.build(zellige.graph.from_exported_program(program))
    generate(built, prompt, memory)  # The file carries the kernels for the sizes that have run.
    with tempfile.TemporaryDirectory() as folder:
        zellige.export.save(built, f"{folder}/smollm2.zellige")
        loaded = zellige.export.load(f"{folder}/smollm2.zellige")

    for name, runnable in {"exported": loaded, "compiled": torch.compile(step, backend="zellige")}.items():
        found = generate(runnable, prompt, empty_memory(model.config))
        assert found == expected, f"{name} gave {found}, and eager mode {expected}"
        print(f"{name}: {tokenizer.decode([*prompt[0], *found])!r}")


if __name__ == "__main__":
    main()
