"""The wide bfloat16 steps of hyper-connections, which mix residual streams.

Loops over the streams run while tracing, so one iteration of a parallel loop has a column of each.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels import _macros as macros
from zellige.kernels._calls import HIDDEN, STREAMS, TOKENS, tile_function, tiler
from zellige.kernels._macros import by_token, floats, halves, like, total

NARROW: Any = halves(TOKENS, HIDDEN)
WIDE: Any = halves(TOKENS, STREAMS, HIDDEN)
MIX: Any = floats(TOKENS, STREAMS)
# The steps after a layer count tokens on two axes.
_LEAD = macros.leading_axes(2)
_OUTPUT: Any = halves(*_LEAD, HIDDEN)
_RESIDUAL: Any = halves(*_LEAD, STREAMS, HIDDEN)
_POSTS: Any = floats(*_LEAD, STREAMS, 1)
_COMBS: Any = floats(*_LEAD, STREAMS, STREAMS)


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


@tile_function("o")
def expand_to_mhc_fwd(x: NARROW, o: WIDE) -> None:
    """Copy `x` to every stream of `o`."""
    tile, streams = tiler().stream(x.shape[1], 8), o.shape[1]
    macros.for_each(tile, TOKENS, lambda row, col: store_column(o, row, col, [x[row, col]] * streams))


@tile_function("x_grad")
def expand_to_mhc_bwd(o_grad: WIDE, x_grad: NARROW) -> None:
    """Write the sum over the streams of `o_grad`."""
    tile = tiler().stream(x_grad.shape[1], 8)
    macros.write_each(tile, x_grad, lambda row, col: total(column_of(o_grad, row, col)))


@tile_function("o")
def mhc_pre_apply_mix_fwd(x: WIDE, mix: MIX, o: NARROW) -> None:
    """Write a layer's input: the sum of the streams of `x`, weighted by `mix`."""
    tile = tiler().stream(o.shape[1], 8)
    macros.write_each(tile, o, lambda row, col: weigh(mix, row, column_of(x, row, col)))


@tile_function("x_grad")
def mhc_pre_apply_mix_bwd(o_grad: NARROW, x: WIDE, mix: MIX, x_grad: WIDE) -> torch.Tensor:
    """Add to `x_grad`, and return the gradient of `mix`."""
    _, streams, hidden = x.shape
    tile, mix_grad = tiler().lanes(hidden, 512), like(mix)
    with T.Kernel(TOKENS, threads=tile.threads) as row:

        @T.macro
        def visit(col: Any) -> list[Any]:
            grad = T.float32(o_grad[row, col])
            values, old = column_of(x, row, col), column_of(x_grad, row, col)
            store_column(x_grad, row, col, [value + mix[row, s] * grad for s, value in enumerate(old)])
            return [value * grad for value in values]

        T.copy(macros.sum_along_row(tile, streams, visit), mix_grad[row, :])
    return mix_grad


def _as_streams(tensor: Any) -> Any:
    """It is copied first if it is not contiguous."""
    calls.rank_of(tensor)
    return calls.declare(calls.derived(tensor.name, torch.Tensor.contiguous, tensor), _RESIDUAL)


@tile_function("out")
def mhc_post_fwd(
    x: _OUTPUT, residual: torch.Tensor, post_layer_mix: _POSTS, comb_res_mix: _COMBS, out: _RESIDUAL = None
) -> torch.Tensor:
    """The streams after a layer: `out[j] = post[j] * x + sum(comb[i, j] * residual[i])`."""
    streams, hidden, residual = post_layer_mix.shape[2], x.shape[2], _as_streams(residual)
    tile, out = tiler().stream(hidden, 8), like(residual) if out is None else out
    before, after = (by_token(tensor, _LEAD, streams, hidden) for tensor in (residual, out))
    mixes = by_token(post_layer_mix, _LEAD, streams), by_token(comb_res_mix, _LEAD, streams, streams)

    def visit(row: Any, col: Any) -> None:
        value = T.float32(by_token(x, _LEAD, hidden)[row, col])
        store_column(after, row, col, after_layer(*mixes, row, value, column_of(before, row, col)))

    macros.for_each(tile, math.prod(_LEAD), visit)
    return out


@tile_function()
def mhc_post_bwd(
    x: _OUTPUT, residual: torch.Tensor, post_layer_mix: _POSTS, comb_res_mix: _COMBS, d_o: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The gradients of the four inputs of `mhc_post_fwd`."""
    streams, hidden, (residual, d_o) = post_layer_mix.shape[2], x.shape[2], map(_as_streams, (residual, d_o))
    tile, each = tiler().lanes(hidden, 256), list(range(streams))
    d_x, d_residual, d_post, d_comb = map(like, (x, residual, post_layer_mix, comb_res_mix))
    before, grads, d_before = (by_token(wide, _LEAD, streams, hidden) for wide in (residual, d_o, d_residual))
    post, comb = by_token(post_layer_mix, _LEAD, streams), by_token(comb_res_mix, _LEAD, streams, streams)
    with T.Kernel(math.prod(_LEAD), threads=tile.threads) as row:

        @T.macro
        def visit(col: Any) -> list[Any]:
            grad = column_of(grads, row, col)
            values = [T.float32(by_token(x, _LEAD, hidden)[row, col]), *column_of(before, row, col)]
            by_token(d_x, _LEAD, hidden)[row, col] = weigh(post, row, grad)
            mixed = [total([comb[row, i, j] * grad[j] for j in each]) for i in each]
            store_column(d_before, row, col, mixed)
            return [value * g for value in values for g in grad]

        dots = macros.sum_along_row(tile, (streams + 1) * streams, visit)
        for k in T.Parallel(*dots.shape):
            # A store outside a tensor is dropped, so each sum lands in one of the two.
            by_token(d_post, _LEAD, streams)[row, k] = dots[k]
            by_token(d_comb, _LEAD, streams * streams)[row, k - streams] = dots[k]
    return d_x, d_residual, d_post, d_comb
