"""The wide bfloat16 steps of hyper-connections, which mix residual streams.

Loops over the streams run while tracing, so one iteration of a parallel loop has a column of each.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _macros as macros
from zellige.kernels._checks import not_empty, shape_of
from zellige.kernels._dispatch import empty, operator, program
from zellige.kernels._macros import by_token, floats, halves, total
from zellige.kernels._tile_sizes import Tiler


def column_of(x: Any, row: Any, col: Any) -> list[Any]:
    """One value of each stream."""
    return [T.float32(x[row, stream, col]) for stream in range(x.shape[1])]


def weigh(mix: Any, row: Any, column: Sequence[Any]) -> Any:
    return total([mix[row, stream] * value for stream, value in enumerate(column)])


def after_layer(post: Any, comb: Any, row: Any, x: Any, column: Sequence[Any]) -> list[Any]:
    """The streams after a layer whose output is `x`."""
    return [
        total([post[row, out] * x, *(comb[row, stream, out] * value for stream, value in enumerate(column))])
        for out in range(len(column))
    ]


@T.macro
def store_column(x: Any, row: Any, col: Any, column: Sequence[Any]) -> None:
    for stream, value in enumerate(column):
        x[row, stream, col] = value


def streams_and_hidden(x: Any, name: str, *ranks: int) -> tuple[int, int]:
    streams, hidden = shape_of(x, name, *ranks)[-2:]
    not_empty(name, streams, hidden)
    return streams, hidden


@program
def _expand_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    tokens, tile = T.dynamic("tokens"), tiler.stream(hidden, 8)

    @T.prim_func
    def expand(o: halves(tokens, streams, hidden), x: halves(tokens, hidden)) -> None:
        macros.for_each(tile, tokens, lambda row, col: store_column(o, row, col, [x[row, col]] * streams))

    return expand


@operator("o")
def expand_to_mhc_fwd(x: torch.Tensor, o: torch.Tensor) -> None:
    """Copy `x` to every stream of `o`."""
    _expand_program(o, *streams_and_hidden(o, "o", 3))(o, x)


@program
def _expand_backward_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    tokens, tile = T.dynamic("tokens"), tiler.stream(hidden, 8)

    @T.prim_func
    def expand_backward(o_grad: halves(tokens, streams, hidden), x_grad: halves(tokens, hidden)) -> None:
        macros.write_each(tile, x_grad, lambda row, col: total(column_of(o_grad, row, col)))

    return expand_backward


@operator("x_grad")
def expand_to_mhc_bwd(o_grad: torch.Tensor, x_grad: torch.Tensor) -> None:
    """Write the sum over the streams of `o_grad`."""
    _expand_backward_program(o_grad, *streams_and_hidden(o_grad, "o_grad", 3))(o_grad, x_grad)


@program
def _pre_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    tokens, tile = T.dynamic("tokens"), tiler.stream(hidden, 8)

    @T.prim_func
    def pre_apply(
        x: halves(tokens, streams, hidden), mix: floats(tokens, streams), o: halves(tokens, hidden)
    ) -> None:
        macros.write_each(tile, o, lambda row, col: weigh(mix, row, column_of(x, row, col)))

    return pre_apply


@operator("o")
def mhc_pre_apply_mix_fwd(x: torch.Tensor, mix: torch.Tensor, o: torch.Tensor) -> None:
    """Write a layer's input: the sum of the streams of `x`, weighted by `mix`."""
    _pre_program(x, *streams_and_hidden(x, "x", 3))(x, mix, o)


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
                grad = T.float32(o_grad[row, col])
                values, old = column_of(x, row, col), column_of(x_grad, row, col)
                store_column(x_grad, row, col, [value + mix[row, s] * grad for s, value in enumerate(old)])
                return [value * grad for value in values]

            T.copy(macros.sum_along_row(tile, streams, visit), mix_grad[row, :])

    return pre_apply_backward


@operator("x_grad")
def mhc_pre_apply_mix_bwd(
    o_grad: torch.Tensor, x: torch.Tensor, mix: torch.Tensor, x_grad: torch.Tensor
) -> torch.Tensor:
    """Add to `x_grad`, and return the gradient of `mix`."""
    streams, hidden = streams_and_hidden(x, "x", 3)
    mix_grad = empty(x, (x.shape[0], streams), torch.float32)
    _pre_backward_program(x, streams, hidden)(x, o_grad, mix, x_grad, mix_grad)
    return mix_grad


@program
def _post_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    lead, tile = macros.leading_axes(2), tiler.stream(hidden, 8)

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
            store_column(after, row, col, after_layer(*mixes, row, value, column_of(before, row, col)))

        macros.for_each(tile, math.prod(lead), visit)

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
    kernel = _post_program(residual, *streams_and_hidden(residual, "residual", 4))
    if out is None:
        out = empty(residual, residual.shape, torch.bfloat16)
    kernel(residual.contiguous(), x, post_layer_mix, comb_res_mix, out)
    return out


@program
def _post_backward_program(tiler: Tiler, streams: int, hidden: int) -> Any:
    lead, tile, each = macros.leading_axes(2), tiler.lanes(hidden, 256), list(range(streams))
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
                grad = column_of(grads, row, col)
                values = [T.float32(by_token(x, lead, hidden)[row, col]), *column_of(before, row, col)]
                by_token(d_x, lead, hidden)[row, col] = weigh(post, row, grad)
                mixed = [total([comb[row, i, j] * grad[j] for j in each]) for i in each]
                store_column(d_before, row, col, mixed)
                return [value * g for value in values for g in grad]

            dots = macros.sum_along_row(tile, (streams + 1) * streams, visit)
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
    streams, hidden = streams_and_hidden(residual, "residual", 4)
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
