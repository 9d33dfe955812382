"""A small GPT-2 learns a Markov chain, in eager mode and compiled, with AdamW compiled too.

python benchmarks/loss_curves.py [--steps 200] [--dropout 0 0.1]

It trains under autocast. A second eager run, with other draws and a rounding's difference in its weights,
shows how far two right runs drift apart.
"""

import argparse

import torch
import transformers
from harness import DEVICE

import zellige
from zellige.bench.comparison import hardware

VOCABULARY, BATCH, TOKENS = 64, 8, 64


def batches(steps):
    torch.manual_seed(0)
    chances = (3 * torch.randn(VOCABULARY, VOCABULARY)).softmax(1)
    tokens = [torch.randint(VOCABULARY, (steps * BATCH, 1))]
    while len(tokens) < TOKENS:
        tokens.append(chances[tokens[-1][:, 0]].multinomial(1))
    return torch.cat(tokens, 1).to(DEVICE).split(BATCH)


def losses(data, dropout, backend=None, seed=1):
    torch.manual_seed(0)
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=2, **rates)
    model = transformers.GPT2LMHeadModel(config).to(DEVICE).train()
    model.lm_head.weight.data *= 1 + 1e-6 * (seed - 1)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    forward, step = (torch.compile(f, backend=backend) if backend else f for f in (model, optimiser.step))
    torch.manual_seed(seed)
    for ids in data:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = forward(ids, labels=ids, use_cache=False).loss
        loss.backward()
        step()
        optimiser.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--dropout", type=float, nargs="+", default=[0.1, 0])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(hardware(DEVICE))
    data = batches(options.steps)
    for dropout in options.dropout:
        eager, again = (torch.tensor([*losses(data, dropout, seed=seed)]) for seed in (1, 2))
        with zellige.torch_backend.report() as report:
            ours = torch.tensor([*losses(data, dropout, "zellige")])
        print(f"dropout {dropout}: eager falls from {eager[0]:.4f} to {eager[-10:].mean():.4f}")
        for name, curve in (("eager again", again), ("zellige", ours)):
            distance = (curve - eager).abs().max()
            print(f"  {name:12} ends at {curve[-10:].mean():.4f}, at most {distance:.4f} away")
        print(f"  with torch: {[each.operator for each in report.fallbacks]}", flush=True)
