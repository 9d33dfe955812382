"""Chains of several steps of hyper-connections."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels import _macros as macros
from zellige.kernels._calls import STREAMS, TOKENS, tile_function, tiler
from zellige.kernels._checks import not_empty, positive, reject, shape_of
from zellige.kernels._dispatch import operator
from zellige.kernels._macros import by_token, floats, halves
from zellige.kernels.mhc._mixes import MIXES, SECTIONS, activate
from zellige.kernels.mhc._projection import SPLITS, sum_of_splits
from zellige.kernels.mhc._sinkhorn import balance, softmax
from zellige.kernels.mhc._streams import MIX, NARROW, WIDE, after_layer, column_of, store_column, weigh

_LAYERS_PER_LAUNCH = 8


@tile_function("post_mix", "comb_mix", "layer_input")
def mhc_pre_big_fuse_fwd(
    gemm_out_mul: floats(SPLITS, TOKENS, MIXES),
    gemm_out_sqrsum: floats(SPLITS, TOKENS),
    mhc_scale: floats(SECTIONS),
    mhc_base: floats(MIXES),
    residual: WIDE,
    post_mix: MIX,
    comb_mix: floats(TOKENS, STREAMS * STREAMS),
    layer_input: NARROW,
    rms_eps: T.float32,
    mhc_pre_eps: T.float32,
    mhc_sinkhorn_eps: T.float32,
    mhc_post_mult_value: T.float32,
    sinkhorn_repeat: int,
    n_splits: int = 16,
) -> None:
    """Everything before a layer: reduce the partials, split the mixes, run Sinkhorn, apply the first mix."""
    positive(sinkhorn_repeat, "sinkhorn_repeat")
    _, streams, hidden = residual.shape
    pre_mix, logits = T.alloc_global(post_mix.shape, T.float32), T.alloc_global(comb_mix.shape, T.float32)
    few, wide = tiler().tokens(streams * streams, 2), tiler().stream(hidden, 16)

    @T.macro
    def split(row: Any, c: Any) -> None:
        T.annotate_min_blocks_per_sm(1)  # With registers to spare, all the splits load at once.
        factor = T.rsqrt(sum_of_splits(gemm_out_sqrsum, row) / (streams * hidden) + rms_eps)
        z = sum_of_splits(gemm_out_mul, row, c) * factor * mhc_scale[T.min(c // streams, 2)] + mhc_base[c]
        if c < streams:
            pre_mix[row, c] = activate(0, z, mhc_pre_eps, mhc_post_mult_value)
        elif c < 2 * streams:
            post_mix[row, c - streams] = activate(1, z, mhc_pre_eps, mhc_post_mult_value)
        else:
            logits[row, c - 2 * streams] = z

    macros.for_each(tiler().tokens(mhc_base.shape[0], 1), TOKENS, split)
    # The first blocks run Sinkhorn's long chain of steps, while the others stream through memory.
    with T.Kernel(few.down(TOKENS) + wide.count(TOKENS), threads=wide.threads) as block:
        if block < few.down(TOKENS):
            row0 = block * few.rows
            first = softmax(streams, few.rows, lambda t, a, b: logits[row0 + t, a * streams + b])
            matrix = balance(first, sinkhorn_repeat, mhc_sinkhorn_eps)
            for a, b, t in T.Parallel(*matrix.shape):
                comb_mix[row0 + t, a * streams + b] = matrix[a, b, t]
        else:
            row0, col0 = wide.origin(block - few.down(TOKENS))
            for i, j in T.Parallel(*wide.shape):
                row, col = row0 + i, col0 + j
                layer_input[row, col] = weigh(pre_mix, row, column_of(residual, row, col))


@calls.Program
def _recompute(initial_residual: torch.Tensor, lists: Sequence[Sequence[torch.Tensor]]) -> None:
    """`lists` are the other arguments of `mhc_multilayer_recompute`."""
    lead = macros.leading_axes(calls.rank_of(initial_residual) - 2)
    streams, hidden = (calls.extent_of(initial_residual, axis) for axis in (-2, -1))
    mix, narrow, wide = floats(*lead, streams, 1), halves(*lead, hidden), halves(*lead, streams, hidden)
    first, forms = calls.declare(initial_residual, wide), (mix, narrow, mix, floats(*lead, streams, streams))
    pre_mixes, outputs, post_mixes, comb_mixes, inputs, residuals = (
        [calls.declare(entry, form) for entry in calls.items_of(entries)]
        for entries, form in zip(calls.items_of(lists), (*forms, narrow, wide), strict=True)
    )

    @T.macro
    def visit(row: Any, col: Any) -> None:
        column = column_of(by_token(first, lead, streams, hidden), row, col)
        for layer, pre_mix in enumerate(pre_mixes):
            layer_input = by_token(inputs[layer], lead, hidden)
            layer_input[row, col] = weigh(by_token(pre_mix, lead, streams), row, column)
            if layer < len(outputs):
                post = by_token(post_mixes[layer], lead, streams)
                comb = by_token(comb_mixes[layer], lead, streams, streams)
                value = T.float32(by_token(outputs[layer], lead, hidden)[row, col])
                rounded = [T.bfloat16(value) for value in after_layer(post, comb, row, value, column)]
                store_column(by_token(residuals[layer], lead, streams, hidden), row, col, rounded)
                column = [T.float32(value) for value in rounded]

    macros.for_each(tiler().stream(hidden, 8), math.prod(lead), visit)


def _dense_entries(entries: Any, name: str, count: int, like: Any, shape: Any, dtype: Any) -> list[Any]:
    """The tensors of a list, each viewed with `shape`."""
    if not isinstance(entries, tuple | list) or len(entries) != count:
        reject(name, f"a list of {count} tensors", entries)
    views: list[torch.Tensor] = []
    size, device = math.prod(shape), like.device
    for entry in entries:
        is_shaped = shape_of(entry, name) == shape
        is_alike = entry.dtype is dtype and entry.device == device
        if not (is_alike and entry.is_contiguous() and entry.numel() == size):
            reject(f"{name}[{len(views)}]", f"{size} contiguous values of {dtype} on {device}", entry)
        views.append(entry if is_shaped else entry.view(shape))
    return views


@operator("layer_input_list", "residual_list")
def mhc_multilayer_recompute(
    initial_residual: torch.Tensor,
    pre_mix_list: Sequence[torch.Tensor],
    layer_output_list: Sequence[torch.Tensor],
    post_mix_list: Sequence[torch.Tensor],
    comb_mix_list: Sequence[torch.Tensor],
    layer_input_list: Sequence[torch.Tensor],
    residual_list: Sequence[torch.Tensor],
) -> None:
    """Replay the mixing of consecutive layers, writing each layer's input and the streams after it."""
    residual = initial_residual
    if len(shape_of(residual, "initial_residual")) < 2:
        reject("initial_residual", "a shape (..., streams, hidden)", residual)
    streams, hidden = residual.shape[-2:]
    not_empty("initial_residual", streams, hidden)
    if not isinstance(pre_mix_list, tuple | list) or not pre_mix_list:
        reject("pre_mix_list", "a list of at least one tensor", pre_mix_list)
    lead, pres = residual.shape[:-2], len(pre_mix_list)
    posts = pres - (isinstance(layer_output_list, tuple | list) and len(layer_output_list) < pres)
    mix, row = ((*lead, streams, 1), torch.float32), ((*lead, hidden), torch.bfloat16)
    comb = (*lead, streams, streams), torch.float32
    # More layers take several launches, so every tensor is checked before the first.
    lists = [
        _dense_entries(pre_mix_list, "pre_mix_list", pres, residual, *mix),
        _dense_entries(layer_output_list, "layer_output_list", posts, residual, *row),
        _dense_entries(post_mix_list, "post_mix_list", posts, residual, *mix),
        _dense_entries(comb_mix_list, "comb_mix_list", posts, residual, *comb),
        _dense_entries(layer_input_list, "layer_input_list", pres, residual, *row),
        _dense_entries(residual_list, "residual_list", posts, residual, residual.shape, torch.bfloat16),
    ]
    for start in range(0, pres, _LAYERS_PER_LAUNCH):
        parts = [entries[start : start + _LAYERS_PER_LAUNCH] for entries in lists]
        _recompute(lists[-1][start - 1] if start else residual, parts)
