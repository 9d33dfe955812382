"""Paged decoding and ragged prefill beside FlashInfer, and the gradient of attention beside cuDNN."""

import itertools
from functools import partial

import torch
from harness import DEVICE, GPU, randn
from specialist_rows import Row, ints, rescheduled
from torch.nn.attention import SDPBackend, sdpa_kernel

from zellige import kernels
from zellige.kernels._attention import operators

HEADS, KEY_HEADS, SIZE, PAGE = 32, 8, 128, 16
SHRINK = 1 if GPU else 32
"""Without a GPU only our side runs, as a check of this file."""


def workspace():
    return torch.empty(1 << 28, dtype=torch.uint8, device=DEVICE)


def paged_decode(batch, length, dtype=torch.bfloat16):
    length //= SHRINK
    pages = batch * length // PAGE
    table, lengths = torch.randperm(pages, device=DEVICE).int(), ints([length] * batch)
    q, cache = randn(batch, HEADS, SIZE), randn(pages, 2, PAGE, KEY_HEADS, SIZE).to(dtype)
    ours = partial(kernels.paged_attention, q, cache[:, 0], cache[:, 1], table.view(batch, -1), lengths)

    def peer():
        import flashinfer

        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), use_tensor_cores=True)
        layout = ints(range(0, pages + 1, length // PAGE)), table, ints([PAGE] * batch)
        wrapper.plan(*layout, HEADS, KEY_HEADS, SIZE, PAGE, q_data_type=q.dtype, kv_data_type=dtype)
        return partial(wrapper.run, q, cache)

    changes = [{"workers": workers} for workers in (132, 528, 1056)]
    changes += [{"keys": 32, "stages": 4}, {"keys": 128, "workers": 132}, {"stages": 6, "workers": 132}]
    changes += [{"rows": 16, "stages": 3}, {"rows": 8, "swapped": True}, {"is_planned": True}]
    variants = rescheduled(ours, operators, "choose_for_pages", changes)
    return Row(ours, "FlashInfer", peer, 4 * batch * length * HEADS * SIZE, cache.nbytes, variants)


def ragged_prefill():
    lengths = [length // SHRINK for length in (4096, 3000, 2500, 2048, 1700, 1200, 900, 512, 300, 128)]
    starts = ints([0, *itertools.accumulate(lengths)])
    q, k, v = (randn(sum(lengths), heads, SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    ours = partial(kernels.varlen_attention, q, k, v, starts, causal=True)

    def peer():
        import flashinfer

        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace())
        wrapper.plan(starts, starts, HEADS, KEY_HEADS, SIZE, causal=True, q_data_type=q.dtype)
        return partial(wrapper.run, q, k, v)

    changes = [
        {"keys": 64, "stages": 3},
        {"keys": 96},
        {"packed": True},
        {"rows": 64, "keys": 64, "threads": 128},
    ]
    flops, size = sum(2 * n * n * HEADS * SIZE for n in lengths), 2 * q.nbytes + 2 * k.nbytes
    return Row(ours, "FlashInfer", peer, flops, size, rescheduled(ours, operators, "choose", changes))


def attention_backward(batch, length, size):
    length //= SHRINK
    *inputs, seed = (randn(batch, HEADS, length, size).requires_grad_() for _ in range(4))

    def backward(out):
        return partial(torch.autograd.grad, out, inputs, seed, retain_graph=True)

    def peer():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if GPU else SDPBackend.MATH):
            return backward(torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True))

    ours = backward(kernels.attention(*inputs, causal=True))
    changes = [*({"together": count} for count in (1, 4, 16)), {"rows": 64, "stages": 3}]
    changes += [{"stays": True, "together": 4}, {"rows": 64, "keys": 64, "threads": 128}]
    variants = rescheduled(ours, operators, "choose_for_gradient", changes)
    return Row(ours, "cuDNN", peer, 5 * batch * HEADS * length**2 * size, 8 * seed.nbytes, variants)


ROWS = {
    "paged decode 64x4096": partial(paged_decode, 64, 4096),
    "paged decode 1x32768": partial(paged_decode, 1, 32768),
    "paged decode 64x4096, fp8": partial(paged_decode, 64, 4096, torch.float8_e4m3fn),
    "ragged prefill": ragged_prefill,
    "attention backward 4x4096x128": partial(attention_backward, 4, 4096, 128),
    "attention backward 4x2048x64": partial(attention_backward, 4, 2048, 64),
}
