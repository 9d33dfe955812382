"""The steps around the projection of the streams: its weights before it, and its norm after it."""

from typing import Any

import zellige.language as T
from zellige.kernels._calls import TOKENS, WIDTH, count, fixed, tile_function, tiler
from zellige.kernels._macros import column_sums, floats, write_each, zeros

SPLITS, _GROUPS, _MIXES = fixed("n_splits"), fixed("groups"), fixed("mixes")
_ANY_FN: Any = floats(T.dynamic("rows"), WIDTH)
_FN: Any = floats(fixed("height", least=0), WIDTH)


@tile_function("out_fn")
def mhc_fn_normw_merge_fwd(fn: _ANY_FN, normw: floats(WIDTH), out_fn: _ANY_FN) -> None:
    """`out_fn = fn * normw`."""
    write_each(tiler().stream(fn.shape[1], 8), out_fn, lambda row, col: fn[row, col] * normw[col])


@tile_function("fn_grad", "normw_grad")
def mhc_fn_normw_merge_bwd(
    fn: _FN, normw: floats(WIDTH), out_fn_grad: _FN, fn_grad: _FN, normw_grad: floats(WIDTH)
) -> None:
    """Add the gradients of `mhc_fn_normw_merge_fwd` to `fn_grad` and `normw_grad`."""
    rows, width = fn.shape
    tile = tiler().columns(width, rows)
    with T.Kernel(tile.chunks, threads=tile.threads) as block:
        col0 = block * tile.cols

        @T.macro
        def visit(row: Any, j: Any) -> Any:
            grad, weight = out_fn_grad[row, col0 + j], fn[row, col0 + j]
            fn_grad[row, col0 + j] += grad * normw[col0 + j]
            return grad * weight

        sums = column_sums(tile, rows, visit)
        for j in T.Parallel(tile.cols):
            normw_grad[col0 + j] += sums[j]


@T.macro
def sum_of_splits(splitted: Any, *at: Any) -> Any:
    result = T.alloc_var(T.float32, 0.0)
    for split in T.unroll(splitted.shape[0]):
        result += splitted[split, *at]
    return result


@tile_function("out_mul", "sqrsum", "out")
def mhc_reduce_partials_and_rmsnorm_fwd(
    out_mul_splitted: floats(SPLITS, TOKENS, _GROUPS, _MIXES),
    sqrsum_splitted: floats(SPLITS, TOKENS, _GROUPS),
    out_mul: floats(TOKENS, _GROUPS, _MIXES),
    sqrsum: floats(TOKENS, _GROUPS),
    out: floats(TOKENS, _MIXES),
    rms_group_size: count("rms_group_size"),
    rms_eps: T.float32,
    n_splits: int,
) -> None:
    """Sum a split projection and its squares, and write to `out` the sum of the normalised groups."""
    tile = tiler().tokens(out.shape[1], 2)
    with T.Kernel(tile.down(TOKENS), threads=tile.threads) as block:
        row0 = block * tile.rows
        result, factors = zeros(*tile.shape), T.alloc_fragment((tile.rows,), T.float32)
        for g in T.serial(sqrsum.shape[1]):
            for i in T.Parallel(tile.rows):
                squares = sum_of_splits(sqrsum_splitted, row0 + i, g)
                sqrsum[row0 + i, g] = squares
                factors[i] = T.rsqrt(squares / T.float32(rms_group_size) + rms_eps)
            for i, c in T.Parallel(*tile.shape):
                product = sum_of_splits(out_mul_splitted, row0 + i, g, c)
                out_mul[row0 + i, g, c] = product
                result[i, c] += product * factors[i]
        T.copy(result, out[row0, 0])


@tile_function("out_mul_grad", "sqrsum_grad")
def mhc_reduce_partials_and_rmsnorm_bwd(
    out_grad: floats(TOKENS, _MIXES),
    out_mul: floats(TOKENS, _GROUPS, _MIXES),
    sqrsum: floats(TOKENS, _GROUPS),
    out_mul_grad: floats(TOKENS, _GROUPS, _MIXES),
    sqrsum_grad: floats(TOKENS, _GROUPS),
    rms_group_size: count("rms_group_size"),
    rms_eps: T.float32,
) -> None:
    """Write the gradients of `out_mul` and `sqrsum`."""
    groups, tile = sqrsum.shape[1], tiler().tokens(out_grad.shape[1])
    with T.Kernel(tile.down(TOKENS) * groups, threads=tile.threads) as block:
        row0, g, size = block // groups * tile.rows, block % groups, T.float32(rms_group_size)
        factors, dots = (T.alloc_fragment((tile.rows,), T.float32) for _ in "ab")
        products = T.alloc_fragment((tile.rows, tile.cols), T.float32)
        for i in T.Parallel(tile.rows):
            factors[i] = T.rsqrt(sqrsum[row0 + i, g] / size + rms_eps)
        for i, c in T.Parallel(*tile.shape):
            products[i, c] = out_grad[row0 + i, c] * out_mul[row0 + i, g, c]
            out_mul_grad[row0 + i, g, c] = out_grad[row0 + i, c] * factors[i]
        T.reduce_sum(products, dots, dim=1)
        for i in T.Parallel(tile.rows):
            sqrsum_grad[row0 + i, g] = dots[i] * factors[i] / (sqrsum[row0 + i, g] + rms_eps * size) / -2
