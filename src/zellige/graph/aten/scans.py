"""The converter of running sums. Graphs have no such operator, so it calls a tile kernel."""

from __future__ import annotations

import functools
from typing import Any

import zellige.language as T
from zellige.graph import dims, types
from zellige.graph import ops as R
from zellige.graph.aten.conversions import Output, cast, converts, reshape, shape_of, swap
from zellige.graph.nodes import Expr, as_expr
from zellige.graph.types import widened
from zellige.templates.integers import next_power_of_two

_TILE_ELEMS, _WIDEST_TILE = 512, 256


@functools.cache
def _running_sums(dtype: str, width: int) -> Expr:
    height, rows, length = _TILE_ELEMS // width, T.dynamic("rows"), T.dynamic("length")
    # A long row's total would lose each tile's low bits.
    total = "float64" if types.is_float(dtype) else dtype

    @T.prim_func
    def running_sums(x: T.Tensor((rows, length), dtype), out: T.Tensor((rows, length), dtype)):  # type: ignore[no-untyped-def, valid-type]
        with T.Kernel(T.ceildiv(rows, height), threads=128) as block:
            tile, carried = T.alloc_shared((height, width), dtype), T.alloc_shared((height,), total)
            T.clear(carried)
            for step in T.serial(T.ceildiv(length, width)):
                T.copy(x[block * height, step * width], tile)
                T.cumsum(tile, dim=1)
                for i, j in T.Parallel(height, width):
                    out[block * height + i, step * width + j] = T.cast(carried[i], dtype) + tile[i, j]
                for i in T.Parallel(height):
                    carried[i] += T.cast(tile[i, width - 1], total)

    return as_expr(running_sums)


@converts("cumsum")
def _cumsum(target: Output, x: Expr, dim: int, dtype: Any = None) -> Expr:
    wide = widened(target.dtype) if types.is_float(target.dtype) else "int64"
    x = swap(cast(cast(x, target.dtype), wide), dim, -1)
    *outer, length = shape_of(x) or (1,)
    rows = reshape(x, (dims.product(outer), length))
    kernel = _running_sums(wide, min(next_power_of_two(max(dims.bounds(length)[1], 4)), _WIDEST_TILE))
    return swap(reshape(R.call_tir(kernel, [rows], rows.struct_info), shape_of(x)), dim, -1)
