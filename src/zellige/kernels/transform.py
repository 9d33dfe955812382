"""Rotary position embedding, in place."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import dtype_among, not_empty, reject, shape_of
from zellige.kernels._host import operator, program
from zellige.kernels._pieces import strided
from zellige.kernels._tiles import Tiler
from zellige.kernels.utils import ceil_div

__all__ = ["apply_rotary"]


@program
def _rotary_program(
    tiler: Tiler,
    dtype: torch.dtype,
    has_batch: bool,
    heads: tuple[int, int],
    size: int,
    position_dtype: torch.dtype | None,
    interleaved: bool,
    conjugate: bool,
) -> Any:
    dtype_among(dtype, "query")
    dtype_among(position_dtype or torch.int32, "positions", (torch.int32, torch.int64))
    not_empty("query", size)
    if size % 2:
        reject("query", "an even head size", size)
    half, tokens = size // 2, T.dynamic("tokens")
    lead = (T.dynamic("batch"), tokens) if has_batch else (tokens,)
    tile = tiler.heads(max(*heads, 1), size)
    query_parts, key_parts = (ceil_div(count, tile.cols) for count in heads)
    parts = query_parts + key_parts

    @T.macro
    def rotate(x: Any, at: tuple[Any, ...], row0: Any, head0: Any, cos: Any, sin: Any) -> None:
        for i, h, j in T.Parallel(tile.rows, min(tile.cols, x.shape[-2]), half):
            head = (*at, row0 + i, head0 + h)
            first, second = (2 * j, 2 * j + 1) if interleaved else (j, half + j)
            a, b = T.float32(x[*head, first]), T.float32(x[*head, second])
            x[*head, first] = T.ieee_fmaf(a, cos[i, j], -(b * sin[i, j]))
            x[*head, second] = T.ieee_fmaf(a, sin[i, j], b * cos[i, j])

    @T.prim_func
    def apply_rotary(
        query: strided("query", (*lead, heads[0], size), dtype),
        cos_sin_cache: strided("cos_sin_cache", (T.dynamic("cache_rows"), size), T.float32),
        key: strided("key", (*lead, heads[1], size), dtype),
        positions: strided("positions", lead, position_dtype or T.int32),
        seqlen_offset: T.int32,
    ) -> None:
        sequences = lead[0] if has_batch else 1
        with T.Kernel(tile.down(tokens) * parts, sequences, threads=tile.threads) as (block, sequence):
            row0, part, at = block // parts * tile.rows, block % parts, (sequence,) * has_batch
            for x, first_part, count in ((query, 0, query_parts), (key, query_parts, key_parts)):
                if count and first_part <= part < first_part + count:
                    cos, sin = (T.alloc_fragment((tile.rows, half), T.float32) for _ in "cs")
                    for i, j in T.Parallel(tile.rows, half):
                        row = seqlen_offset + (positions[*at, row0 + i] if position_dtype else row0 + i)
                        cos[i, j] = cos_sin_cache[row, j]
                        sin[i, j] = (
                            -cos_sin_cache[row, half + j] if conjugate else cos_sin_cache[row, half + j]
                        )
                    rotate(x, at, row0, (part - first_part) * tile.cols, cos, sin)

    return apply_rotary


@operator("query", "key")
def apply_rotary(
    query: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    key: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    interleaved: bool = False,
    conjugate: bool = False,
    seqlen_offset: int = 0,
) -> None:
    """Rotate pairs of channels of `query` and `key` by the angles of each token's row of the cache."""
    shape = shape_of(query, "query", 3, 4)
    heads = shape[-2], 0 if key is None else shape_of(key, "key", len(shape))[-2]
    if not isinstance(seqlen_offset, int | torch.SymInt):
        reject("seqlen_offset", "an integer", seqlen_offset)
    if positions is not None:
        shape_of(positions, "positions")
    elif shape[-3] and not 0 <= seqlen_offset <= shape_of(cos_sin_cache, "cos_sin_cache", 2)[0] - shape[-3]:
        expected = f"the rows from seqlen_offset = {seqlen_offset} to {seqlen_offset + shape[-3] - 1}"
        reject("cos_sin_cache", expected, cos_sin_cache)
    position_dtype = None if positions is None else positions.dtype
    options = position_dtype, bool(interleaved), bool(conjugate)
    kernel = _rotary_program(query, query.dtype, len(shape) == 4, heads, shape[-1], *options)
    kernel(query, cos_sin_cache, key, positions, seqlen_offset)
