"""Products in fewer bits under `torch.compile`: tf32 beside eager mode, and both ways to fp8 weights.

python benchmarks/precision.py
"""

import copy
import functools

import torch
from contest import DEVICE, GPU, check, hardware, randn
from models import least_ms
from torch import nn

from zellige.torch_backend import quantise

SIDE, HIDDEN, LAYERS = (4096, 14336, 4) if GPU else (512, 1024, 2)
TOKENS = (1, 2048) if GPU else (1, 64)
PRODUCTS = {"a @ b": lambda a, b: a @ b, "a @ b.T": lambda a, b: a @ b.T, "a.T @ b": lambda a, b: a.T @ b}


def race(title, functions, arguments, tolerance):
    """Every result is checked against the first function's."""
    calls = {name: functools.partial(function, *arguments) for name, function in functions.items()}
    expected, *others = (call() for call in calls.values())
    for result in others:
        check(result, expected, tolerance)
    times = least_ms(calls, DEVICE, 9)
    print(f"{title:28}", *(f"{name} {ms:.3f} ms" for name, ms in times.items()), sep="   ", flush=True)


def float32_products():
    arguments = [randn(SIDE, SIDE, dtype=torch.float32) for _ in range(2)]
    for name, product in PRODUCTS.items():
        functions = {"eager": product, "zellige": torch.compile(product, backend="zellige")}
        for precision, tolerance in (("high", 2e-3), ("highest", 2e-5)):
            torch.set_float32_matmul_precision(precision)
            race(f"{name}, {precision}", functions, arguments, tolerance)


def fp8_layers():
    with torch.device(DEVICE):
        blocks = [(nn.Linear(SIDE, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, SIDE)) for _ in range(LAYERS)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).bfloat16()
    for tokens in TOKENS:
        torch.compiler.reset()
        build = functools.partial(torch.compile, backend="zellige")
        functions = {
            "bfloat16": build(model),
            "fp8=True": build(model, options={"fp8": True}),
            "quantise": build(quantise(copy.deepcopy(model))),
        }
        race(f"{2 * LAYERS} layers, {tokens} tokens", functions, [randn(tokens, SIDE)], 0.15)


if __name__ == "__main__":
    print(hardware())
    with torch.no_grad():
        float32_products()
        fp8_layers()
