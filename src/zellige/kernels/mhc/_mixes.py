"""The steps of hyper-connections which turn the normalised projection into mixing weights."""

from typing import Any

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import STREAMS, TOKENS, count, tile_function, tiler
from zellige.kernels._macros import column_sums, floats, fold_rows, sigmoid, strided, write_each, zeros
from zellige.kernels._tile_sizes import Tile

SECTIONS = 3
MIXES = STREAMS * (STREAMS + 2)
_WORKERS: Any = count("num_sms")


def _sections(streams: int) -> list[tuple[int, int, int]]:
    """The number, first column and width of the mixes before a layer, after it, and among the streams."""
    return [(0, 0, streams), (1, streams, streams), (2, 2 * streams, streams * streams)]


def activate(section: int, z: Any, pre_eps: Any, post_mult: Any) -> Any:
    return sigmoid(z) + pre_eps if section == 0 else sigmoid(z) * post_mult if section == 1 else z


@tile_function("pre_layer_mix", "post_layer_mix", "comb_res_mix")
def mhc_pre_split_mixes_fwd(
    input_mixes: strided((TOKENS, MIXES), T.float32),
    mhc_scale: floats(SECTIONS),
    mhc_base: floats(MIXES),
    pre_layer_mix: floats(TOKENS, STREAMS),
    post_layer_mix: floats(TOKENS, STREAMS),
    comb_res_mix: floats(TOKENS, STREAMS * STREAMS),
    mhc_post_mult_value: T.float32,
    mhc_pre_eps: T.float32,
) -> None:
    """Scale, shift and activate the three sections of `input_mixes`, each into its own tensor."""
    tile = tiler().tokens(comb_res_mix.shape[1], 8)
    with T.Kernel(tile.down(TOKENS), SECTIONS, threads=tile.threads) as (block, part):
        for section, start, width in _sections(pre_layer_mix.shape[1]):
            if part == section:
                out = (pre_layer_mix, post_layer_mix, comb_res_mix)[section]
                for i, c in T.Parallel(tile.rows, width):
                    row = block * tile.rows + i
                    z = input_mixes[row, start + c] * mhc_scale[section] + mhc_base[start + c]
                    out[row, c] = activate(section, z, mhc_pre_eps, mhc_post_mult_value)


@T.macro
def _affine_backward(
    tile: Tile, worker: Any, workers: Any, x: Any, x_grad: Any, start: int, scale: Any, z_grad: Any
) -> tuple[Any, Any]:
    """One worker's part of the gradients of `z[:, c] = x[:, start + c] * scale + base[c]`, given `z_grad`.

    Writes `x_grad`, and returns fragments of the gradients of the scale and of the base.
    """
    by_scale, by_base = zeros(*tile.shape), zeros(*tile.shape)
    for step in T.serial(tile.steps(x.shape[0], worker, workers)):
        for i, c in T.Parallel(*tile.shape):
            row = tile.first_row(step, worker, workers) + i
            value, grad = x[row, start + c], z_grad(row, c)
            by_scale[i, c] += T.Select(row < x.shape[0], grad * value, 0.0)
            by_base[i, c] += T.Select(row < x.shape[0], grad, 0.0)
            x_grad[row, start + c] = grad * scale
    whole = T.alloc_fragment((1,), T.float32)
    T.reduce_sum(fold_rows(by_scale), whole, dim=0)
    return whole, fold_rows(by_base)


def _sigmoid_slope(z: Any) -> Any:
    s = sigmoid(z)
    return s * (1 - s)


@tile_function("input_mixes_grad", "mhc_scale_grad", "mhc_base_grad")
def mhc_pre_split_mixes_bwd(
    pre_layer_mix_grad: floats(TOKENS, STREAMS),
    post_layer_mix_grad: floats(TOKENS, STREAMS),
    comb_res_mix_grad: floats(TOKENS, STREAMS * STREAMS),
    input_mixes: floats(TOKENS, MIXES),
    post_layer_mix: floats(TOKENS, STREAMS),
    mhc_scale: floats(SECTIONS),
    mhc_base: floats(MIXES),
    input_mixes_grad: floats(TOKENS, MIXES),
    mhc_scale_grad: floats(SECTIONS),
    mhc_base_grad: floats(MIXES),
    mhc_post_mult_value: T.float32,
) -> None:
    """Write the gradients of `input_mixes`, `mhc_scale` and `mhc_base`."""
    workers, (mixes,) = calls.num_sms(), mhc_base.shape
    partial = T.alloc_global((workers, mixes + SECTIONS), T.float32)

    def before(row: Any, c: Any) -> Any:
        z = input_mixes[row, c] * mhc_scale[0] + mhc_base[c]
        return pre_layer_mix_grad[row, c] * _sigmoid_slope(z)

    def after(row: Any, c: Any) -> Any:
        mix = post_layer_mix[row, c]
        return post_layer_mix_grad[row, c] * mix * (1 - mix / mhc_post_mult_value)

    z_grads = before, after, lambda row, c: comb_res_mix_grad[row, c]
    with T.Kernel(workers, SECTIONS, threads=tiler().threads) as (worker, part):
        for section, start, width in _sections(post_layer_mix.shape[1]):
            if part == section:
                tile = tiler().tokens(width, 4 if section == 2 else 1)
                operands = input_mixes, input_mixes_grad, start, mhc_scale[section], z_grads[section]
                by_scale, by_base = _affine_backward(tile, worker, workers, *operands)
                T.copy(by_base, partial[worker, start])
                T.copy(by_scale, partial[worker, mixes + section])
    strip = tiler().columns(mixes + SECTIONS, workers)
    with T.Kernel(strip.chunks, threads=strip.threads) as block:
        col0 = block * strip.cols
        sums = column_sums(strip, workers, lambda row, j: partial[row, col0 + j])
        for j in T.Parallel(strip.cols):
            # A store outside a tensor is dropped, so each sum lands in one of the two.
            mhc_base_grad[col0 + j] = sums[j]
            mhc_scale_grad[col0 + j - mixes] = sums[j]


@tile_function("output_mix")
def mhc_head_compute_mix_fwd(
    input_mix: floats(TOKENS, STREAMS),
    mhc_scale: floats(1),
    mhc_base: floats(STREAMS),
    output_mix: floats(TOKENS, STREAMS),
    mhc_pre_eps: T.float32,
    token_block_size: object = 0,
) -> None:
    """`output_mix = sigmoid(input_mix * mhc_scale + mhc_base) + mhc_pre_eps`. The block size is ignored."""
    tile, eps = tiler().tokens(input_mix.shape[1], 1), mhc_pre_eps
    write_each(tile, output_mix, lambda t, c: sigmoid(input_mix[t, c] * mhc_scale[0] + mhc_base[c]) + eps)


@tile_function("input_mix_grad", "mhc_scale_grad_partial", "mhc_base_grad_partial")
def mhc_head_compute_mix_bwd(
    output_mix_grad: floats(TOKENS, STREAMS),
    input_mix: floats(TOKENS, STREAMS),
    mhc_scale: floats(1),
    mhc_base: floats(STREAMS),
    input_mix_grad: floats(TOKENS, STREAMS),
    mhc_scale_grad_partial: floats(_WORKERS, 1),
    mhc_base_grad_partial: floats(_WORKERS, STREAMS),
    num_sms: _WORKERS,
    token_block_size: object = 0,
) -> None:
    """Write the gradient of `input_mix`, and `num_sms` rows that sum to those of the scale and the base."""
    tile = tiler().tokens(input_mix.shape[1], 2)

    def z_grad(row: Any, c: Any) -> Any:
        return output_mix_grad[row, c] * _sigmoid_slope(input_mix[row, c] * mhc_scale[0] + mhc_base[c])

    with T.Kernel(num_sms, threads=tile.threads) as worker:
        operands = input_mix, input_mix_grad, 0, mhc_scale[0], z_grad
        by_scale, by_base = _affine_backward(tile, worker, num_sms, *operands)
        T.copy(by_scale, mhc_scale_grad_partial[worker, :])
        T.copy(by_base, mhc_base_grad_partial[worker, :])
