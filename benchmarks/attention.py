"""`kernels.attention` beside PyTorch's, which is cuDNN's on a GPU.

python benchmarks/attention.py            # prefill and decoding
python benchmarks/attention.py --sweep    # other tiles for each shape; * marks the chosen ones
"""

import contextlib
import functools

import torch
from contest import DEVICE, GPU, check, compile_all, main, microseconds, race, randn, rotation
from torch.nn.attention import SDPBackend, sdpa_kernel

from zellige.kernels import attention
from zellige.kernels._attention.programs import Form, compile_attention
from zellige.templates import attention_schedules as schedules
from zellige.templates.machines import machine_for

# Batch, query heads, key heads, queries, keys, channels, causal.
ON_GPU = [
    (4, 32, 32, 4096, 4096, 128, True),
    (4, 32, 32, 4096, 4096, 128, False),
    (1, 32, 8, 2048, 2048, 128, True),
    (4, 32, 32, 2048, 2048, 64, True),
    (1, 32, 8, 1, 4096, 128, False),
    (1, 32, 8, 1, 32768, 128, False),
    (32, 32, 8, 1, 2048, 128, False),
]
ON_CPU = [(1, 8, 8, 1024, 1024, 64, True), (1, 32, 8, 512, 512, 128, True), (1, 32, 8, 1, 4096, 128, False)]
CASES = ON_GPU if GPU else ON_CPU


def prepare(batch, heads, key_heads, queries, keys, size, causal):
    """The inputs, the expected result for the first set, and PyTorch's time."""
    shapes = [(batch, heads, queries, size), *[(batch, key_heads, keys, size)] * 2]
    inputs = rotation(lambda: tuple(randn(*shape) for shape in shapes))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    baseline = functools.partial(sdpa, is_causal=causal, enable_gqa=heads != key_heads)
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(order, set_priority=True) if GPU else contextlib.nullcontext():
        return inputs, baseline(*inputs[0]), microseconds(baseline, inputs)


def title(batch, heads, key_heads, queries, keys, size, causal):
    return f"{batch} x {heads}/{key_heads} x {queries}/{keys} x {size}{' causal' * causal}"


def compare():
    for case in CASES:
        inputs, expected, baseline_us = prepare(*case)
        ours = functools.partial(attention, causal=case[-1])
        check(ours(*inputs[0]), expected)
        ours_us = microseconds(ours, inputs)
        print(
            f"{title(*case):38} {ours_us:9.1f} us  torch {baseline_us:9.1f} us {baseline_us / ours_us:6.2f}x",
            flush=True,
        )


def kernel_for(tiles, batch, heads, key_heads, queries, keys, size, causal):
    return compile_attention(
        tiles, Form(torch.bfloat16, (heads, key_heads), (size, size), size**-0.5, causal)
    )


def field_for(batch, heads, key_heads, queries, keys, size, causal):
    machine = machine_for(DEVICE)
    chosen = schedules.choose(machine, batch * key_heads, heads // key_heads, queries, keys, size, size, 2)
    if queries > 1:
        shapes = [
            (128, 128, 3, 256),
            (128, 64, 3, 256),
            (128, 192, 2, 256),
            (64, 128, 2, 128),
        ]
        others = [schedules.Tiles(*shape) for shape in shapes]
    else:
        shapes = [(64, 128, 2), (64, 128, 3), (64, 64, 2), (64, 64, 6), (16, 64, 3), (16, 128, 3)]
        others = [schedules.Tiles(*shape, 128, True, n * chosen.workers) for shape in shapes for n in (1, 2)]
    fitting = [
        tiles for tiles in others if schedules.shared_bytes(tiles, size, size, 2) <= machine.shared_bytes
    ]
    return list(dict.fromkeys([chosen, *fitting]))


def sweep():
    fields = {case: field_for(*case) for case in CASES}
    compile_all([(kernel_for, tiles, *case) for case, field in fields.items() for tiles in field])

    def run(case, inputs, expected, tiles):
        kernel, out = kernel_for(tiles, *case), torch.full_like(expected, torch.nan)
        rest = None, None, None, out, None, None
        kernel(*inputs[0], *rest)
        check(out, expected)
        return microseconds(lambda *tensors: kernel(*tensors, *rest), inputs, repeats=5)

    for case, field in fields.items():
        inputs, expected, baseline_us = prepare(*case)
        race(title(*case), baseline_us, field, field[0], functools.partial(run, case, inputs, expected))


if __name__ == "__main__":
    main(__doc__, compare, sweep)
