"""FlexAttention under `torch.compile`, beside Inductor's. On the CPU torch has only its forward pass.

The clock is `flushed`, by reading, which takes long enough to hide the host's work on either side.
The two results must agree.
"""

import functools

import torch
import torch._functorch.config
from harness import CLOCKS, DEVICE, GPU, OURS, Case, Entry, Rules, randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from zellige.bench.comparison import check

RULES = Rules()
# Batch, query heads, key heads, tokens, channels.
SHAPES = [(4, 16, 16, 4096, 64), (2, 32, 8, 8192, 128)] if GPU else [(1, 4, 2, 1024, 64)]


def causal(b, h, q, k):
    return k <= q


def variants(batch, heads, tokens):
    """By name: a mask, whether it differs between sequences, and a function of the scores."""
    starts = torch.rand(batch, tokens, generator=torch.Generator().manual_seed(0)) < 6 / tokens
    documents, slopes = starts.cumsum(1).to(DEVICE), 0.5 ** torch.linspace(1, 8, heads, device=DEVICE)
    return {
        "causal": (causal, False, None),
        "window": (lambda b, h, q, k: (k <= q) & (q - k < tokens // 8), False, None),
        "documents": (lambda b, h, q, k: (k <= q) & (documents[b, q] == documents[b, k]), True, None),
        "alibi": (causal, False, lambda score, b, h, q, k: score + slopes[h] * (k - q)),
        "softcap": (causal, False, lambda score, *place: 20 * torch.tanh(score / 20)),
    }


def passes(name, shape, backend):
    """The forward and the backward pass, as calls."""
    batch, heads, key_heads, tokens, size = shape
    visible, is_batched, score_mod = variants(batch, heads, tokens)[name]
    mask = create_block_mask(visible, batch if is_batched else None, None, tokens, tokens, DEVICE)
    torch.manual_seed(0)
    inputs = [randn(batch, n, tokens, size).requires_grad_(GPU) for n in (heads, key_heads, key_heads)]
    compiled = torch.compile(flex_attention, backend=backend, dynamic=False)
    forward = functools.partial(compiled, *inputs, score_mod, mask, enable_gqa=heads != key_heads)
    result, grad = forward(), randn(batch, heads, tokens, size)
    backward = functools.partial(torch.autograd.grad, result, inputs, grad, retain_graph=True)
    return {"forward": forward, "backward": backward} if GPU else {"forward": forward}


def entries(title, name, shape):
    torch._functorch.config.donated_buffer = False  # It rules out a second backward pass.
    sides = {side: passes(name, shape, side.lower()) for side in (OURS, "Inductor")}
    for direction in sides[OURS]:
        check(*(calls[direction]() for calls in sides.values()))
        for side, calls in sides.items():
            clock = functools.partial(CLOCKS.flushed, calls[direction], by_reading=True)
            yield Entry(f"{title} @ {direction}", side, clock)


def cases(options):
    for shape in SHAPES:
        for name in ("causal", "window", "documents", "alibi", "softcap"):
            title = "{} {}x{}/{}x{}x{}".format(name, *shape)
            yield Case(title, [functools.partial(entries, title, name, shape)])
