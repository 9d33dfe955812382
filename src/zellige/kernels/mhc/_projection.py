"""The steps around the projection of the streams: its weights before it, and its norm after it."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import not_empty, positive, shape_of
from zellige.kernels._dispatch import operator, program
from zellige.kernels._macros import column_sums, floats, write_each, zeros
from zellige.kernels._tile_sizes import Tiler


@program
def _merge_program(tiler: Tiler, width: int) -> Any:
    not_empty("fn", width)
    rows, tile = T.dynamic("rows"), tiler.stream(width, 8)

    @T.prim_func
    def merge(fn: floats(rows, width), normw: floats(width), out_fn: floats(rows, width)) -> None:
        write_each(tile, out_fn, lambda row, col: fn[row, col] * normw[col])

    return merge


@operator("out_fn")
def mhc_fn_normw_merge_fwd(fn: torch.Tensor, normw: torch.Tensor, out_fn: torch.Tensor) -> None:
    """`out_fn = fn * normw`."""
    _merge_program(fn, shape_of(fn, "fn", 2)[1])(fn, normw, out_fn)


@program
def _merge_backward_program(tiler: Tiler, rows: int, width: int) -> Any:
    not_empty("fn", width)
    tile = tiler.columns(width, rows)
    matrix: Any = floats(rows, width)

    @T.prim_func
    def merge_backward(
        fn: matrix, normw: floats(width), out_fn_grad: matrix, fn_grad: matrix, normw_grad: floats(width)
    ) -> None:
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

    return merge_backward


@operator("fn_grad", "normw_grad")
def mhc_fn_normw_merge_bwd(
    fn: torch.Tensor,
    normw: torch.Tensor,
    out_fn_grad: torch.Tensor,
    fn_grad: torch.Tensor,
    normw_grad: torch.Tensor,
) -> None:
    """Add the gradients of `mhc_fn_normw_merge_fwd` to `fn_grad` and `normw_grad`."""
    shape = shape_of(fn, "fn", 2)
    _merge_backward_program(fn, *shape)(fn, normw, out_fn_grad, fn_grad, normw_grad)


@T.macro
def sum_of_splits(splitted: Any, *at: Any) -> Any:
    result = T.alloc_var(T.float32, 0.0)
    for split in T.unroll(splitted.shape[0]):
        result += splitted[split, *at]
    return result


@program
def _reduce_program(tiler: Tiler, splits: int, groups: int, mixes: int) -> Any:
    not_empty("out_mul_splitted", splits, groups, mixes)
    tokens, tile = T.dynamic("tokens"), tiler.tokens(mixes, 2)

    @T.prim_func
    def reduce_partials(
        out_mul_splitted: floats(splits, tokens, groups, mixes),
        sqrsum_splitted: floats(splits, tokens, groups),
        out_mul: floats(tokens, groups, mixes),
        sqrsum: floats(tokens, groups),
        out: floats(tokens, mixes),
        rms_group_size: T.int32,
        rms_eps: T.float32,
    ) -> None:
        with T.Kernel(tile.down(tokens), threads=tile.threads) as block:
            row0 = block * tile.rows
            result, factors = zeros(*tile.shape), T.alloc_fragment((tile.rows,), T.float32)
            for g in T.serial(groups):
                for i in T.Parallel(tile.rows):
                    squares = sum_of_splits(sqrsum_splitted, row0 + i, g)
                    sqrsum[row0 + i, g] = squares
                    factors[i] = T.rsqrt(squares / T.float32(rms_group_size) + rms_eps)
                for i, c in T.Parallel(*tile.shape):
                    product = sum_of_splits(out_mul_splitted, row0 + i, g, c)
                    out_mul[row0 + i, g, c] = product
                    result[i, c] += product * factors[i]
            T.copy(result, out[row0, 0])

    return reduce_partials


@operator("out_mul", "sqrsum", "out")
def mhc_reduce_partials_and_rmsnorm_fwd(
    out_mul_splitted: torch.Tensor,
    sqrsum_splitted: torch.Tensor,
    out_mul: torch.Tensor,
    sqrsum: torch.Tensor,
    out: torch.Tensor,
    rms_group_size: int,
    rms_eps: float,
    n_splits: int,
) -> None:
    """Sum a split projection and its squares, and write to `out` the sum of the normalised groups."""
    _, _, groups, mixes = shape_of(out_mul_splitted, "out_mul_splitted", 4)
    positive(n_splits, "n_splits")
    positive(rms_group_size, "rms_group_size")
    kernel = _reduce_program(out_mul_splitted, n_splits, groups, mixes)
    kernel(out_mul_splitted, sqrsum_splitted, out_mul, sqrsum, out, rms_group_size, rms_eps)


@program
def _reduce_backward_program(tiler: Tiler, groups: int, mixes: int) -> Any:
    not_empty("out_mul", groups, mixes)
    tokens, tile = T.dynamic("tokens"), tiler.tokens(mixes)

    @T.prim_func
    def reduce_partials_backward(
        out_mul: floats(tokens, groups, mixes),
        out_grad: floats(tokens, mixes),
        sqrsum: floats(tokens, groups),
        out_mul_grad: floats(tokens, groups, mixes),
        sqrsum_grad: floats(tokens, groups),
        rms_group_size: T.int32,
        rms_eps: T.float32,
    ) -> None:
        with T.Kernel(tile.down(tokens) * groups, threads=tile.threads) as block:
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

    return reduce_partials_backward


@operator("out_mul_grad", "sqrsum_grad")
def mhc_reduce_partials_and_rmsnorm_bwd(
    out_grad: torch.Tensor,
    out_mul: torch.Tensor,
    sqrsum: torch.Tensor,
    out_mul_grad: torch.Tensor,
    sqrsum_grad: torch.Tensor,
    rms_group_size: int,
    rms_eps: float,
) -> None:
    """Write the gradients of `out_mul` and `sqrsum`."""
    _, groups, mixes = shape_of(out_mul, "out_mul", 3)
    positive(rms_group_size, "rms_group_size")
    kernel = _reduce_backward_program(out_mul, groups, mixes)
    kernel(out_mul, out_grad, sqrsum, out_mul_grad, sqrsum_grad, rms_group_size, rms_eps)
