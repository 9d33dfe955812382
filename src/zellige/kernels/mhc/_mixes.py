"""The steps of hyper-connections which turn the normalised projection into mixing weights."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels import config
from zellige.kernels._checks import not_empty, positive, reject, shape_of
from zellige.kernels._dispatch import empty, operator, program
from zellige.kernels._macros import column_sums, floats, fold_rows, sigmoid, strided, write_each, zeros
from zellige.kernels._tile_sizes import Tile, Tiler

SECTIONS = 3


def mix_count(streams: int) -> int:
    return streams * (streams + 2)


def sections(streams: int) -> list[tuple[int, int, int]]:
    """The number, first column and width of the mixes before a layer, after it, and among the streams."""
    return [(0, 0, streams), (1, streams, streams), (2, 2 * streams, streams * streams)]


def activate(section: int, z: Any, pre_eps: Any, post_mult: Any) -> Any:
    return sigmoid(z) + pre_eps if section == 0 else sigmoid(z) * post_mult if section == 1 else z


@program
def _split_program(tiler: Tiler, streams: int) -> Any:
    not_empty("pre_layer_mix", streams)
    tokens, mixes = T.dynamic("tokens"), mix_count(streams)
    tile = tiler.tokens(streams * streams, 8)

    @T.prim_func
    def split_mixes(
        input_mixes: strided("input_mixes", (tokens, mixes), T.float32),
        mhc_scale: floats(SECTIONS),
        mhc_base: floats(mixes),
        pre_layer_mix: floats(tokens, streams),
        post_layer_mix: floats(tokens, streams),
        comb_res_mix: floats(tokens, streams * streams),
        mhc_post_mult_value: T.float32,
        mhc_pre_eps: T.float32,
    ) -> None:
        with T.Kernel(tile.down(tokens), SECTIONS, threads=tile.threads) as (block, part):
            for section, start, width in sections(streams):
                if part == section:
                    out = (pre_layer_mix, post_layer_mix, comb_res_mix)[section]
                    for i, c in T.Parallel(tile.rows, width):
                        row = block * tile.rows + i
                        z = input_mixes[row, start + c] * mhc_scale[section] + mhc_base[start + c]
                        out[row, c] = activate(section, z, mhc_pre_eps, mhc_post_mult_value)

    return split_mixes


@operator("pre_layer_mix", "post_layer_mix", "comb_res_mix")
def mhc_pre_split_mixes_fwd(
    input_mixes: torch.Tensor,
    mhc_scale: torch.Tensor,
    mhc_base: torch.Tensor,
    pre_layer_mix: torch.Tensor,
    post_layer_mix: torch.Tensor,
    comb_res_mix: torch.Tensor,
    mhc_post_mult_value: float,
    mhc_pre_eps: float,
) -> None:
    """Scale, shift and activate the three sections of `input_mixes`, each into its own tensor."""
    kernel = _split_program(pre_layer_mix, shape_of(pre_layer_mix, "pre_layer_mix", 2)[1])
    outs = pre_layer_mix, post_layer_mix, comb_res_mix
    kernel(input_mixes, mhc_scale, mhc_base, *outs, mhc_post_mult_value, mhc_pre_eps)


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


@program
def _split_backward_program(tiler: Tiler, streams: int) -> Any:
    not_empty("pre_layer_mix_grad", streams)
    tokens, workers, mixes = T.dynamic("tokens"), T.dynamic("workers"), mix_count(streams)
    strip = tiler.columns(mixes + SECTIONS, config.get_num_sms())

    @T.prim_func
    def split_mixes_backward(
        pre_layer_mix_grad: floats(tokens, streams),
        post_layer_mix_grad: floats(tokens, streams),
        comb_res_mix_grad: floats(tokens, streams * streams),
        input_mixes: floats(tokens, mixes),
        post_layer_mix: floats(tokens, streams),
        mhc_scale: floats(SECTIONS),
        mhc_base: floats(mixes),
        input_mixes_grad: floats(tokens, mixes),
        mhc_scale_grad: floats(SECTIONS),
        mhc_base_grad: floats(mixes),
        mhc_post_mult_value: T.float32,
        partial: floats(workers, mixes + SECTIONS),
    ) -> None:
        def before(row: Any, c: Any) -> Any:
            z = input_mixes[row, c] * mhc_scale[0] + mhc_base[c]
            return pre_layer_mix_grad[row, c] * _sigmoid_slope(z)

        def after(row: Any, c: Any) -> Any:
            mix = post_layer_mix[row, c]
            return post_layer_mix_grad[row, c] * mix * (1 - mix / mhc_post_mult_value)

        z_grads = before, after, lambda row, c: comb_res_mix_grad[row, c]
        with T.Kernel(workers, SECTIONS, threads=tiler.threads) as (worker, part):
            for section, start, width in sections(streams):
                if part == section:
                    tile = tiler.tokens(width, 4 if section == 2 else 1)
                    operands = input_mixes, input_mixes_grad, start, mhc_scale[section], z_grads[section]
                    by_scale, by_base = _affine_backward(tile, worker, workers, *operands)
                    T.copy(by_base, partial[worker, start])
                    T.copy(by_scale, partial[worker, mixes + section])
        with T.Kernel(strip.chunks, threads=strip.threads) as block:
            col0 = block * strip.cols
            sums = column_sums(strip, workers, lambda row, j: partial[row, col0 + j])
            for j in T.Parallel(strip.cols):
                # A store outside a tensor is dropped, so each sum lands in one of the two.
                mhc_base_grad[col0 + j] = sums[j]
                mhc_scale_grad[col0 + j - mixes] = sums[j]

    return split_mixes_backward


@operator("input_mixes_grad", "mhc_scale_grad", "mhc_base_grad")
def mhc_pre_split_mixes_bwd(
    pre_layer_mix_grad: torch.Tensor,
    post_layer_mix_grad: torch.Tensor,
    comb_res_mix_grad: torch.Tensor,
    input_mixes: torch.Tensor,
    post_layer_mix: torch.Tensor,
    mhc_scale: torch.Tensor,
    mhc_base: torch.Tensor,
    input_mixes_grad: torch.Tensor,
    mhc_scale_grad: torch.Tensor,
    mhc_base_grad: torch.Tensor,
    mhc_post_mult_value: float,
) -> None:
    """Write the gradients of `input_mixes`, `mhc_scale` and `mhc_base`."""
    _, streams = shape_of(pre_layer_mix_grad, "pre_layer_mix_grad", 2)
    partial = empty(pre_layer_mix_grad, (config.get_num_sms(), mix_count(streams) + SECTIONS), torch.float32)
    given = pre_layer_mix_grad, post_layer_mix_grad, comb_res_mix_grad, input_mixes, post_layer_mix
    grads = input_mixes_grad, mhc_scale_grad, mhc_base_grad
    kernel = _split_backward_program(partial, streams)
    kernel(*given, mhc_scale, mhc_base, *grads, mhc_post_mult_value, partial)


@program
def _head_program(tiler: Tiler, streams: int) -> Any:
    not_empty("input_mix", streams)
    tokens, tile = T.dynamic("tokens"), tiler.tokens(streams, 1)

    @T.prim_func
    def head_mix(
        input_mix: floats(tokens, streams),
        mhc_scale: floats(1),
        mhc_base: floats(streams),
        output_mix: floats(tokens, streams),
        mhc_pre_eps: T.float32,
    ) -> None:
        def mix(row: Any, c: Any) -> Any:
            return sigmoid(input_mix[row, c] * mhc_scale[0] + mhc_base[c]) + mhc_pre_eps

        write_each(tile, output_mix, mix)

    return head_mix


@operator("output_mix")
def mhc_head_compute_mix_fwd(
    input_mix: torch.Tensor,
    mhc_scale: torch.Tensor,
    mhc_base: torch.Tensor,
    output_mix: torch.Tensor,
    mhc_pre_eps: float,
    token_block_size: int = 0,
) -> None:
    """`output_mix = sigmoid(input_mix * mhc_scale + mhc_base) + mhc_pre_eps`. The block size is ignored."""
    kernel = _head_program(input_mix, shape_of(input_mix, "input_mix", 2)[1])
    kernel(input_mix, mhc_scale, mhc_base, output_mix, mhc_pre_eps)


@program
def _head_backward_program(tiler: Tiler, streams: int) -> Any:
    not_empty("input_mix", streams)
    tokens, workers, tile = T.dynamic("tokens"), T.dynamic("workers"), tiler.tokens(streams, 2)

    @T.prim_func
    def head_mix_backward(
        input_mix: floats(tokens, streams),
        output_mix_grad: floats(tokens, streams),
        mhc_scale: floats(1),
        mhc_base: floats(streams),
        input_mix_grad: floats(tokens, streams),
        mhc_scale_grad_partial: floats(workers, 1),
        mhc_base_grad_partial: floats(workers, streams),
    ) -> None:
        def z_grad(row: Any, c: Any) -> Any:
            return output_mix_grad[row, c] * _sigmoid_slope(input_mix[row, c] * mhc_scale[0] + mhc_base[c])

        with T.Kernel(workers, threads=tile.threads) as worker:
            operands = input_mix, input_mix_grad, 0, mhc_scale[0], z_grad
            by_scale, by_base = _affine_backward(tile, worker, workers, *operands)
            T.copy(by_scale, mhc_scale_grad_partial[worker, :])
            T.copy(by_base, mhc_base_grad_partial[worker, :])

    return head_mix_backward


@operator("input_mix_grad", "mhc_scale_grad_partial", "mhc_base_grad_partial")
def mhc_head_compute_mix_bwd(
    output_mix_grad: torch.Tensor,
    input_mix: torch.Tensor,
    mhc_scale: torch.Tensor,
    mhc_base: torch.Tensor,
    input_mix_grad: torch.Tensor,
    mhc_scale_grad_partial: torch.Tensor,
    mhc_base_grad_partial: torch.Tensor,
    num_sms: int,
    token_block_size: int = 0,
) -> None:
    """Write the gradient of `input_mix`, and `num_sms` rows that sum to those of the scale and the base."""
    positive(num_sms, "num_sms")
    if shape_of(mhc_scale_grad_partial, "mhc_scale_grad_partial", 2)[0] != num_sms:
        reject("mhc_scale_grad_partial", f"num_sms = {num_sms} rows", mhc_scale_grad_partial)
    kernel = _head_backward_program(input_mix, shape_of(input_mix, "input_mix", 2)[1])
    partials = mhc_scale_grad_partial, mhc_base_grad_partial
    kernel(input_mix, output_mix_grad, mhc_scale, mhc_base, input_mix_grad, *partials)
