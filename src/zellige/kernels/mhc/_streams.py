"""The wide bfloat16 steps of hyper-connections, which mix residual streams.

Loops over the streams run while tracing, so one iteration of a parallel loop has a column of each.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import not_empty, positive, reject, shape_of
from zellige.kernels._host import empty, operator, program
from zellige.kernels._pieces import (
    by_token,
    floats,
    halves,
    leading_axes,
    sum_along_row,
    total,
)
from zellige.kernels._tiles import Tiler
from zellige.kernels.mhc._mixes import SECTIONS, activate, mix_count, sections, sum_of_splits
from zellige.kernels.mhc._sinkhorn import balance, softmax

_LAYERS_PER_LAUNCH = 8


def _column(x: Any, row: Any, col: Any) -> list[Any]:
    """One value of each stream."""
    return [T.float32(x[row, stream, col]) for stream in range(x.shape[1])]


def _weigh(mix: Any, row: Any, column: Sequence[Any]) -> Any:
    return total([mix[row, stream] * value for stream, value in enumerate(column)])


def _post(post: Any, comb: Any, row: Any, x: Any, column: Sequence[Any]) -> list[Any]:
    """The streams after a layer whose output is `x`."""
    return [
        total([post[row, out] * x, *(comb[row, stream, out] * value for stream, value in enumerate(column))])
        for out in range(len(column))
    ]


@T.macro
def _store_column(x: Any, row: Any, col: Any, column: Sequence[Any]) -> None:
    for stream, value in enumerate(column):
        x[row, stream, col] = value


@T.macro
def _for_each_column(tiler: Tiler, tokens: Any, hidden: int, visit: Callable[[Any, Any], None]) -> None:
    tile = tiler.stream(hidden, 8)
    with T.Kernel(tile.count(tokens), threads=tile.threads) as block:
        row0, col0 = tile.origin(block)
        for i, j in T.Parallel(*tile.shape):
            visit(row0 + i, col0 + j)


@T.macro
def _apply_mix(tiler: Tiler, x: Any, mix: Any, out: Any) -> None:
    @T.macro
    def visit(row: Any, col: Any) -> None:
        out[row, col] = _weigh(mix, row, _column(x, row, col))

    _for_each_column(tiler, out.shape[0], out.shape[1], visit)


def _streams_and_hidden(x: Any, name: str, *ranks: int) -> tuple[int, int]:
    streams, hidden = shape_of(x, name, *ranks)[-2:]
    not_empty(name, streams, hidden)
    return streams, hidden


@program
def _expand_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    tokens = T.dynamic("tokens")

    @T.prim_func
    def expand(o: halves(tokens, streams, hidden), x: halves(tokens, hidden)) -> None:
        _for_each_column(
            tiler, tokens, hidden, lambda row, col: _store_column(o, row, col, [x[row, col]] * streams)
        )

    return expand


@operator("o")
def expand_to_mhc_fwd(x: torch.Tensor, o: torch.Tensor) -> None:
    """Copy `x` to every stream of `o`."""
    _expand_program(o, *_streams_and_hidden(o, "o", 3))(o, x)


@program
def _expand_backward_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    tokens = T.dynamic("tokens")

    @T.prim_func
    def expand_backward(o_grad: halves(tokens, streams, hidden), x_grad: halves(tokens, hidden)) -> None:
        @T.macro
        def visit(row: Any, col: Any) -> None:
            x_grad[row, col] = total(_column(o_grad, row, col))

        _for_each_column(tiler, tokens, hidden, visit)

    return expand_backward


@operator("x_grad")
def expand_to_mhc_bwd(o_grad: torch.Tensor, x_grad: torch.Tensor) -> None:
    """Write the sum over the streams of `o_grad`."""
    _expand_backward_program(o_grad, *_streams_and_hidden(o_grad, "o_grad", 3))(o_grad, x_grad)


@program
def _pre_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    tokens = T.dynamic("tokens")

    @T.prim_func
    def pre_apply(
        x: halves(tokens, streams, hidden), mix: floats(tokens, streams), o: halves(tokens, hidden)
    ) -> None:
        _apply_mix(tiler, x, mix, o)

    return pre_apply


@operator("o")
def mhc_pre_apply_mix_fwd(x: torch.Tensor, mix: torch.Tensor, o: torch.Tensor) -> None:
    """Write a layer's input: the sum of the streams of `x`, weighted by `mix`."""
    _pre_program(x, *_streams_and_hidden(x, "x", 3))(x, mix, o)


@program
def _pre_backward_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    tokens, tile = T.dynamic("tokens"), tiler.lanes(hidden, 512)

    @T.prim_func
    def pre_apply_backward(
        x: halves(tokens, streams, hidden),
        o_grad: halves(tokens, hidden),
        mix: floats(tokens, streams),
        x_grad: halves(tokens, streams, hidden),
        mix_grad: floats(tokens, streams),
    ) -> None:
        with T.Kernel(tokens, threads=tile.threads) as row:

            @T.macro
            def visit(col: Any) -> list[Any]:
                grad, values, old = (
                    T.float32(o_grad[row, col]),
                    _column(x, row, col),
                    _column(x_grad, row, col),
                )
                _store_column(x_grad, row, col, [value + mix[row, s] * grad for s, value in enumerate(old)])
                return [value * grad for value in values]

            T.copy(sum_along_row(tile, streams, visit), mix_grad[row, :])

    return pre_apply_backward


@operator("x_grad")
def mhc_pre_apply_mix_bwd(
    o_grad: torch.Tensor, x: torch.Tensor, mix: torch.Tensor, x_grad: torch.Tensor
) -> torch.Tensor:
    """Add to `x_grad`, and return the gradient of `mix`."""
    streams, hidden = _streams_and_hidden(x, "x", 3)
    mix_grad = empty(x, (x.shape[0], streams), torch.float32)
    _pre_backward_program(x, streams, hidden)(x, o_grad, mix, x_grad, mix_grad)
    return mix_grad


@program
def _post_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    lead = leading_axes(2)

    @T.prim_func
    def post(
        residual: halves(*lead, streams, hidden),
        x: halves(*lead, hidden),
        post_layer_mix: floats(*lead, streams, 1),
        comb_res_mix: floats(*lead, streams, streams),
        out: halves(*lead, streams, hidden),
    ) -> None:
        before, after = (by_token(tensor, lead, streams, hidden) for tensor in (residual, out))
        mixes = by_token(post_layer_mix, lead, streams), by_token(comb_res_mix, lead, streams, streams)

        def visit(row: Any, col: Any) -> None:
            value = T.float32(by_token(x, lead, hidden)[row, col])
            _store_column(after, row, col, _post(*mixes, row, value, _column(before, row, col)))

        _for_each_column(tiler, math.prod(lead), hidden, visit)

    return post


@operator("out")
def mhc_post_fwd(
    x: torch.Tensor,
    residual: torch.Tensor,
    post_layer_mix: torch.Tensor,
    comb_res_mix: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The streams after a layer: `out[j] = post[j] * x + sum(comb[i, j] * residual[i])`."""
    kernel = _post_program(residual, *_streams_and_hidden(residual, "residual", 4))
    if out is None:
        out = empty(residual, residual.shape, torch.bfloat16)
    kernel(residual.contiguous(), x, post_layer_mix, comb_res_mix, out)
    return out


@program
def _post_backward_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    lead, tile, each = leading_axes(2), tiler.lanes(hidden, 128), list(range(streams))
    narrow, wide = halves(*lead, hidden), halves(*lead, streams, hidden)
    posts, combs = floats(*lead, streams, 1), floats(*lead, streams, streams)

    @T.prim_func
    def post_backward(
        residual: wide,
        x: narrow,
        post_layer_mix: posts,
        comb_res_mix: combs,
        d_o: wide,
        d_x: narrow,
        d_residual: wide,
        d_post: posts,
        d_comb: combs,
    ) -> None:
        before, grads, d_before = (
            by_token(tensor, lead, streams, hidden) for tensor in (residual, d_o, d_residual)
        )
        post, comb = by_token(post_layer_mix, lead, streams), by_token(comb_res_mix, lead, streams, streams)
        with T.Kernel(math.prod(lead), threads=tile.threads) as row:

            @T.macro
            def visit(col: Any) -> list[Any]:
                grad = _column(grads, row, col)
                values = [T.float32(by_token(x, lead, hidden)[row, col]), *_column(before, row, col)]
                by_token(d_x, lead, hidden)[row, col] = _weigh(post, row, grad)
                _store_column(
                    d_before, row, col, [total([comb[row, i, j] * grad[j] for j in each]) for i in each]
                )
                return [value * g for value in values for g in grad]

            dots = sum_along_row(tile, (streams + 1) * streams, visit)
            for k in T.Parallel(*dots.shape):
                # A store outside a tensor is dropped, so each sum lands in one of the two.
                by_token(d_post, lead, streams)[row, k] = dots[k]
                by_token(d_comb, lead, streams * streams)[row, k - streams] = dots[k]

    return post_backward


@operator()
def mhc_post_bwd(
    x: torch.Tensor,
    residual: torch.Tensor,
    post_layer_mix: torch.Tensor,
    comb_res_mix: torch.Tensor,
    d_o: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """The gradients of the four inputs of `mhc_post_fwd`."""
    streams, hidden = _streams_and_hidden(residual, "residual", 4)
    shape_of(d_o, "d_o")
    batch, length, _, _ = shape = residual.shape
    grads = (
        empty(residual, (batch, length, hidden), torch.bfloat16),
        empty(residual, shape, torch.bfloat16),
        empty(residual, (batch, length, streams, 1), torch.float32),
        empty(residual, (batch, length, streams, streams), torch.float32),
    )
    kernel = _post_backward_program(residual, streams, hidden)
    kernel(residual.contiguous(), x, post_layer_mix, comb_res_mix, d_o.contiguous(), *grads)
    return grads


@program
def _fused_program(tiler: Tiler, streams: int, hidden: int, splits: int, repeat: int) -> Any:
    tokens, mixes, tile = T.dynamic("tokens"), mix_count(streams), tiler.tokens(streams * streams, 1)

    @T.prim_func
    def pre_big_fuse(
        residual: halves(tokens, streams, hidden),
        gemm_out_mul: floats(splits, tokens, mixes),
        gemm_out_sqrsum: floats(splits, tokens),
        mhc_scale: floats(SECTIONS),
        mhc_base: floats(mixes),
        pre_mix: floats(tokens, streams),
        post_mix: floats(tokens, streams),
        comb_mix: floats(tokens, streams * streams),
        layer_input: halves(tokens, hidden),
        rms_eps: T.float32,
        mhc_pre_eps: T.float32,
        mhc_sinkhorn_eps: T.float32,
        mhc_post_mult_value: T.float32,
    ) -> None:
        with T.Kernel(tile.down(tokens), threads=tile.threads) as block:
            row0, factors = block * tile.rows, T.alloc_fragment((tile.rows,), T.float32)
            normalized = T.alloc_shared((tile.rows, mixes), T.float32)
            for i in T.Parallel(tile.rows):
                factors[i] = T.rsqrt(sum_of_splits(gemm_out_sqrsum, row0 + i) / (streams * hidden) + rms_eps)
            for i, c in T.Parallel(tile.rows, mixes):
                normalized[i, c] = sum_of_splits(gemm_out_mul, row0 + i, c) * factors[i]

            def logit(i: Any, section: int, c: Any) -> Any:
                return normalized[i, c] * mhc_scale[section] + mhc_base[c]

            for (section, start, width), out in zip(sections(streams), (pre_mix, post_mix), strict=False):
                for i, c in T.Parallel(tile.rows, width):
                    out[row0 + i, c] = activate(
                        section, logit(i, section, start + c), mhc_pre_eps, mhc_post_mult_value
                    )
            first = softmax(streams, tile.rows, lambda t, a, b: logit(t, 2, (2 + a) * streams + b))
            matrix = balance(first, repeat, mhc_sinkhorn_eps)
            for a, b, t in T.Parallel(*matrix.shape):
                comb_mix[row0 + t, a * streams + b] = matrix[a, b, t]
        _apply_mix(tiler, residual, pre_mix, layer_input)

    return pre_big_fuse


@operator("post_mix", "comb_mix", "layer_input")
def mhc_pre_big_fuse_fwd(
    gemm_out_mul: torch.Tensor,
    gemm_out_sqrsum: torch.Tensor,
    mhc_scale: torch.Tensor,
    mhc_base: torch.Tensor,
    residual: torch.Tensor,
    post_mix: torch.Tensor,
    comb_mix: torch.Tensor,
    layer_input: torch.Tensor,
    rms_eps: float,
    mhc_pre_eps: float,
    mhc_sinkhorn_eps: float,
    mhc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int = 16,
) -> None:
    """Everything before a layer: reduce the partials, split the mixes, run Sinkhorn, apply the first mix."""
    streams, hidden = _streams_and_hidden(residual, "residual", 3)
    positive(sinkhorn_repeat, "sinkhorn_repeat")
    positive(n_splits, "n_splits")
    outs = empty(residual, (residual.shape[0], streams), torch.float32), post_mix, comb_mix, layer_input
    numbers = rms_eps, mhc_pre_eps, mhc_sinkhorn_eps, mhc_post_mult_value
    kernel = _fused_program(residual, streams, hidden, n_splits, sinkhorn_repeat)
    kernel(residual, gemm_out_mul, gemm_out_sqrsum, mhc_scale, mhc_base, *outs, *numbers)


@program
def _recompute_program(tiler: Tiler, rank: int, streams: int, hidden: int, pres: int, posts: int) -> Any:
    lead = leading_axes(rank)

    @T.prim_func
    def recompute(
        initial_residual: halves(*lead, streams, hidden),
        pre_mix_list: [floats(*lead, streams, 1)] * pres,
        layer_output_list: [halves(*lead, hidden)] * posts,
        post_mix_list: [floats(*lead, streams, 1)] * posts,
        comb_mix_list: [floats(*lead, streams, streams)] * posts,
        layer_input_list: [halves(*lead, hidden)] * pres,
        residual_list: [halves(*lead, streams, hidden)] * posts,
    ) -> None:
        @T.macro
        def visit(row: Any, col: Any) -> None:
            column = _column(by_token(initial_residual, lead, streams, hidden), row, col)
            for layer, pre_mix in enumerate(pre_mix_list):
                layer_input = by_token(layer_input_list[layer], lead, hidden)
                layer_input[row, col] = _weigh(by_token(pre_mix, lead, streams), row, column)
                if layer < posts:
                    post = by_token(post_mix_list[layer], lead, streams)
                    comb = by_token(comb_mix_list[layer], lead, streams, streams)
                    value = T.float32(by_token(layer_output_list[layer], lead, hidden)[row, col])
                    rounded = [T.bfloat16(value) for value in _post(post, comb, row, value, column)]
                    _store_column(by_token(residual_list[layer], lead, streams, hidden), row, col, rounded)
                    column = [T.float32(value) for value in rounded]

        _for_each_column(tiler, math.prod(lead), hidden, visit)

    return recompute


def _dense_entries(
    entries: Any, name: str, count: int, like: Any, shape: Any, dtype: torch.dtype
) -> list[Any]:
    """The tensors of a list, each viewed with `shape`."""
    if not isinstance(entries, tuple | list) or len(entries) != count:
        reject(name, f"a list of {count} tensors", entries)
    views: list[torch.Tensor] = []
    size, device = math.prod(shape), like.device
    for entry in entries:
        is_shaped = shape_of(entry, name) == shape
        if (
            entry.dtype is not dtype
            or entry.device != device
            or not entry.is_contiguous()
            or entry.numel() != size
        ):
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
    streams, hidden = _streams_and_hidden(residual, "initial_residual")
    if not isinstance(pre_mix_list, tuple | list) or not pre_mix_list:
        reject("pre_mix_list", "a list of at least one tensor", pre_mix_list)
    lead, pres = residual.shape[:-2], len(pre_mix_list)
    posts = pres - (isinstance(layer_output_list, tuple | list) and len(layer_output_list) < pres)
    mix, row = ((*lead, streams, 1), torch.float32), ((*lead, hidden), torch.bfloat16)
    # More layers take several launches, so every tensor is checked before the first.
    lists = [
        _dense_entries(pre_mix_list, "pre_mix_list", pres, residual, *mix),
        _dense_entries(layer_output_list, "layer_output_list", posts, residual, *row),
        _dense_entries(post_mix_list, "post_mix_list", posts, residual, *mix),
        _dense_entries(
            comb_mix_list, "comb_mix_list", posts, residual, (*lead, streams, streams), torch.float32
        ),
        _dense_entries(layer_input_list, "layer_input_list", pres, residual, *row),
        _dense_entries(residual_list, "residual_list", posts, residual, residual.shape, torch.bfloat16),
    ]
    for start in range(0, pres, _LAYERS_PER_LAUNCH):
        parts = [entries[start : start + _LAYERS_PER_LAUNCH] for entries in lists]
        kernel = _recompute_program(residual, len(lead), streams, hidden, len(parts[0]), len(parts[1]))
        kernel(lists[-1][start - 1] if start else residual, *[entry for part in parts for entry in part])
