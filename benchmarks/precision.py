"""Products in fewer bits under `torch.compile`: tf32 beside eager mode, and both ways to fp8 weights.

The clock is `called`.
"""

import copy
from functools import partial

import torch
from harness import CLOCKS, DEVICE, GPU, OURS, Case, Entry, Rules, randn
from torch import nn

from zellige.bench.comparison import check
from zellige.torch_backend import quantise

RULES = Rules()
SIDE, HIDDEN, LAYERS = (4096, 14336, 4) if GPU else (512, 1024, 2)
TOKENS = (1, 2048) if GPU else (1, 64)
PRODUCTS = {
    "mm(a, b)": lambda a, b: a @ b,
    "mm(a, b.T)": lambda a, b: a @ b.T,
    "mm(a.T, b)": lambda a, b: a.T @ b,
}


def race(title, functions, arguments, tolerance):
    """Every result is checked against the first function's."""
    calls = {side: partial(function, *arguments) for side, function in functions.items()}
    expected = next(iter(calls.values()))()
    for side, call in calls.items():
        check(call(), expected, tolerance)
        yield Entry(title, side, partial(CLOCKS.called, call, 4))


def tf32_product(title, product):
    torch.set_float32_matmul_precision("high")
    functions = {"PyTorch": product, OURS: torch.compile(product, backend="zellige")}
    return race(title, functions, [randn(SIDE, SIDE, dtype=torch.float32) for _ in range(2)], 2e-3)


def fp8_layers(title, tokens):
    torch.set_grad_enabled(False)
    with torch.device(DEVICE):
        blocks = [(nn.Linear(SIDE, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, SIDE)) for _ in range(LAYERS)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).bfloat16()
    build = partial(torch.compile, backend="zellige")
    functions = {
        "in bfloat16": build(model),
        f"{OURS} with fp8=True": build(model, options={"fp8": True}),
        OURS: build(quantise(copy.deepcopy(model))),
    }
    return race(title, functions, [randn(tokens, SIDE)], 0.15)


def cases(options):
    for name, product in PRODUCTS.items():
        yield Case(title := f"tf32 {name}", [partial(tf32_product, title, product)])
    for tokens in TOKENS:
        yield Case(title := f"fp8 layers, M={tokens}", [partial(fp8_layers, title, tokens)], gib=5)
