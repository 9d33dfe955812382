"""Seeded random calls of the three attention functions, each checked against a float64 softmax.

python -m attention_calls TARGET FIRST END    # from this folder
"""

import itertools
import random
import sys

import torch

import zellige
from zellige import kernels

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCES = {BF16: 3e-2, F16: 4e-3, F32: 4e-5}


def reference(q, k, v, mask=None, causal=False, scale=None, window=None, softcap=None):
    """For `(..., heads, length, channels)`. Gives the result and the log-sum-exp."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    queries, keys = scores.shape[-2:]
    distance = (torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)).to(q.device)
    seen = ((distance >= 0) | (not causal)) & (distance.abs() < (window or torch.inf))
    if mask is not None and mask.dtype == torch.bool:
        seen = seen & mask
    elif mask is not None:
        scores, seen = scores + mask.clamp(min=torch.finfo(mask.dtype).min), seen & (mask > -torch.inf)
    is_blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & ~is_blind, -torch.inf)
    return (scores.softmax(-1) * ~is_blind) @ v, scores.logsumexp(-1).masked_fill(
        is_blind[..., 0], -torch.inf
    )


def assert_close(got, want, dtype):
    for mine, right in zip(got, want, strict=True):
        size = float(right.detach().nan_to_num(0, 0, 0).abs().clamp(max=8).max()) if right.numel() else 0
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(
            mine.double(), right.double(), rtol=tolerance, atol=tolerance * max(size / 2, 1)
        )


def assert_same_with_gradients(got, want, inputs):
    """Both are a result and, perhaps, its log-sum-exp."""
    assert_close(got, want, inputs[0].dtype)
    seeds = [torch.randn_like(each) for each in got]
    wanted = torch.autograd.grad(want, inputs, [seed.double() for seed in seeds])
    assert_close(torch.autograd.grad(got, inputs, seeds), wanted, inputs[0].dtype)


def check_batch(q, k, v, with_lse=True, **options):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    got = kernels.attention(*inputs, return_lse=with_lse, **options)
    assert_same_with_gradients(
        got if with_lse else [got], reference(*inputs, **options)[: 1 + with_lse], inputs
    )


def check_packed(device, queries, keys, heads, sizes, dtype, padding=5, **options):
    """The `padding` tokens after the last sequence hold NaN."""
    starts = [torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32) for each in (queries, keys)]
    shapes = (sum(queries), heads[0], sizes[0]), *((sum(keys), heads[1], size) for size in sizes)
    inputs = [torch.randn(tokens + padding, *rest).to(device, dtype) for tokens, *rest in shapes]
    for x in inputs:
        x[len(x) - padding :] = torch.nan
        x.requires_grad_()
    got = kernels.varlen_attention(*inputs, *(each.to(device) for each in starts), return_lse=True, **options)
    pieces = (
        x.transpose(0, 1).split([*n, padding], 1)[:-1]
        for x, n in zip(inputs, (queries, keys, keys), strict=True)
    )
    results = [reference(*sequence, **options) for sequence in zip(*pieces, strict=True)]
    want = []
    for parts, filler in zip(zip(*results, strict=True), (0, -torch.inf), strict=True):
        rest = parts[0].new_full((heads[0], padding, *parts[0].shape[2:]), filler)
        want.append(torch.cat([*parts, rest], 1).transpose(0, 1))
    assert_same_with_gradients(got, want, inputs)


def paged_inputs(device, lengths, queries, page, heads, sizes, dtype, cache_dtype=None, window=None):
    """Whatever no query sees holds NaN, or -1 in the table. Also gives each sequence's keys and values."""
    entries = max(lengths) // page + 2
    table = torch.randperm(len(lengths) * entries, dtype=torch.int32).view(-1, entries)
    whole = [
        [torch.randn(length, heads[1], size).to(cache_dtype or dtype).float() for length in lengths]
        for size in sizes
    ]
    caches = [torch.full((table.numel(), page, heads[1], size), torch.nan, device=device) for size in sizes]
    for number, length in enumerate(lengths):
        first = max(length - queries - window + 1, 0) if window else 0
        positions = torch.arange(first, length)
        for cache, tokens in zip(caches, whole, strict=True):
            cache[table[number, positions // page], positions % page] = tokens[number][first:].to(device)
        table[number, : first // page] = table[number, -(-length // page) :] = -1
    q = torch.randn(len(lengths), queries, heads[0], sizes[0]).to(dtype)
    tensors = q, *(cache.to(cache_dtype or dtype) for cache in caches), table, torch.tensor(lengths).int()
    return [x.to(device) for x in tensors], whole


def check_paged(device, lengths, *shape, cache_dtype=None, shares=False, scales=(None, None), **options):
    (q, k, v, *rest), (keys, values) = paged_inputs(
        device, lengths, *shape, cache_dtype, options.get("window")
    )
    if shares:
        v, values = k[..., : v.shape[-1]], [x[..., : v.shape[-1]] for x in keys]
    k_scale, v_scale = (each.to(device) if torch.is_tensor(each) else each for each in scales)
    options = {"causal": True, **options}
    got = kernels.paged_attention(
        q, k, v, *rest, k_scale=k_scale, v_scale=v_scale, return_lse=True, **options
    )
    keys, values = (
        [x * torch.as_tensor(s or 1 if not torch.is_tensor(s) else s)[..., None] for x in each]
        for each, s in zip((keys, values), scales, strict=True)
    )
    for number, own in enumerate(zip(q, keys, values, strict=True)):
        want = reference(*(x.to(device).transpose(0, 1) for x in own), **options)
        assert_close([x[number].transpose(0, 1) for x in got], want, q.dtype)


def check_random(kind, seed, device):
    draw = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    dtype, key_heads = draw.choice([BF16, BF16, F16, F32]), draw.choice([1, 1, 2])
    heads = key_heads * draw.choice([1, 2, 3]), key_heads
    sizes = draw.choice(
        [(64, 64), (64, 64), (128, 128), (128, 128), (20, 20), (80, 48), (192, 128), (256, 256)]
    )
    options = {
        "causal": draw.random() < 0.6,
        "scale": draw.choice([None, None, 0.2, -0.1]),
        "window": draw.choice([None, None, 1, 37, 150]),
        "softcap": draw.choice([None, None, 2.0, 50.0]),
    }

    def length():
        return draw.choice([0, 1, 64, 128, draw.randint(2, 70), draw.randint(70, 280), draw.randint(70, 280)])

    if kind == "packed":
        queries = [length() for _ in range(draw.randint(1, 3))]
        keys = draw.choice([queries, [length() for _ in queries]])
        check_packed(device, queries, keys, heads, sizes, dtype, draw.choice([0, 5, 140]), **options)
    elif kind == "paged":
        lengths = [length() + draw.choice([0, 0, 500]) for _ in range(draw.randint(1, 3))]
        queries, page = draw.choice([1, 1, 4, 30, 70]), draw.choice([1, 3, 8, 16, 16, 48, 64, 256])
        options["cache_dtype"] = draw.choice([None, None, torch.float8_e4m3fn, torch.float8_e5m2])
        options["scales"] = [draw.choice([None, 0.5, torch.rand(key_heads) + 0.5]) for _ in "kv"]
        options["shares"], sizes = draw.random() < 0.3, draw.choice([sizes, sizes, sizes, (576, 512)])
        check_paged(device, lengths, queries, page, heads, sizes, dtype, **options)
    else:
        batch, queries, keys = draw.randint(1, 2), length(), length() + draw.choice([0, 512])
        shapes = (queries, heads[0], sizes[0]), *((keys, key_heads, size) for size in sizes)
        inputs = [torch.randn(batch, *shape).to(device, dtype).transpose(1, 2) for shape in shapes]
        if draw.random() < 0.6:
            shape = [draw.choice([1, extent]) for extent in (batch, heads[0], queries)]
            seen = (torch.rand(*shape, keys) < draw.choice([0.7, 1])) & (torch.rand(*shape[:2], 1, 8) < 0.6)[
                ..., torch.arange(keys) // 150
            ]
            added = (torch.randn(seen.shape) * draw.choice([0, 1])).masked_fill(~seen, -torch.inf)
            options["mask"] = draw.choice([seen, seen, added, added.to(dtype)]).to(device)
        check_batch(*draw.choice([inputs, [x.contiguous() for x in inputs]]), draw.random() < 0.5, **options)


KINDS = "batch", "packed", "paged"

if __name__ == "__main__":
    target, first, end = sys.argv[1:]
    with zellige.target(target):
        for seed, kind in itertools.product(range(int(first), int(end)), KINDS):
            print(kind, seed, flush=True)
            check_random(kind, seed, "cuda" if target == "cuda" else "cpu")
