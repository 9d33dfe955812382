"""Small models of real architectures with random weights. benchmarks/models.py checks the real weights."""

import runpy
from pathlib import Path

import pytest
import torch

from zellige.torch_backend import report

hf = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_pattern.py"


def padded_tokens(batch, length, device):
    mask = torch.ones(batch, length, dtype=torch.int64, device=device)
    mask[-1, : length // 3] = 0
    return {"input_ids": torch.randint(3, 90, mask.shape, device=device), "attention_mask": mask}


@pytest.mark.parametrize(
    ("kind", "config", "dtype"),
    [
        ("BertModel", {"vocab_size": 90, **SMALL}, torch.float32),
        ("GPT2LMHeadModel", {"vocab_size": 90, "n_embd": 32, "n_layer": 1, "n_head": 2}, torch.bfloat16),
        ("RobertaModel", {"vocab_size": 90, **SMALL}, torch.float32),
        ("ViTForImageClassification", {"image_size": 24, "patch_size": 8, **SMALL}, torch.float32),
    ],
)
@torch.no_grad()
def test_a_model_matches_eager_in_float64_and_leaves_nothing_to_torch(device, kind, config, dtype):
    kind = getattr(hf, kind)
    model = kind(kind.config_class(**config)).to(device, dtype).eval()
    is_for_images = model.main_input_name == "pixel_values"
    inputs = (
        {"pixel_values": torch.randn(2, 3, 24, 24, device=device)}
        if is_for_images
        else padded_tokens(3, 21, device)
    )
    with report() as seen:
        found = torch.compile(model, backend="zellige")(**inputs)[0]
    # Eager bfloat16 is no reference: for a query that sees no key, its GPU kernel does not give zeros.
    exact = model.double()(**{name: x.double() if is_for_images else x for name, x in inputs.items()})[0]
    tolerance = 1e-4 if dtype == torch.float32 else 5e-3
    torch.testing.assert_close(found.double(), exact, rtol=tolerance, atol=tolerance)
    assert found.dtype == dtype
    assert seen.zellige_share == 1, str(seen)


def test_greedy_generation_gives_eagers_tokens(device):
    config = hf.LlamaConfig(vocab_size=90, num_key_value_heads=2, initializer_range=0.3, **SMALL)
    model, prompts = hf.LlamaForCausalLM(config).to(device).eval(), padded_tokens(2, 7, device)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**prompts, **options)
    model.forward = torch.compile(model.forward, backend="zellige")
    with report() as seen:
        assert torch.equal(model.generate(**prompts, **options), expected)
    assert seen.zellige_share == 1, str(seen)


def test_the_example_adds_a_pattern_and_a_kernel_in_under_40_lines(capsys):
    runpy.run_path(str(EXAMPLE))
    assert "swiglu replaced 4 matches" in capsys.readouterr().out
    assert len(EXAMPLE.read_text().splitlines()) < 40


def test_the_example_generates_eagers_tokens_compiled_and_exported(capsys):
    runpy.run_path(str(EXAMPLE.with_name("generate.py")), run_name="__main__")
    assert capsys.readouterr().out.count("A mosaic is made of a combination of different materials") == 2
