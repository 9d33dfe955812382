"""Rotary position embedding, in place."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import dtype_among, not_empty, reject, shape_of
from zellige.kernels._dispatch import operator, program
from zellige.kernels._macros import strided
from zellige.kernels._tile_sizes import Tiler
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
    def rotate(x: Any, at: tuple[Any, ...], row0: Any, head0: Any, angles: Any) -> None:
        """The heads are loaded first, so that they arrive while the positions lead to the angles."""
        shape = tile.rows, min(tile.cols, x.shape[-2]), half
        # Whole pairs move together if they are neighbours, which keeps every access contiguous.
        parts = [T.alloc_fragment((*shape, 1 + interleaved), dtype) for _ in range(2 - interleaved)]

        def place(part: int, i: Any, h: Any, j: Any, k: Any) -> tuple[Any, ...]:
            return *at, row0 + i, head0 + h, 2 * j + k if interleaved else part * half + j

        for part, values in enumerate(parts):
            for i, h, j, k in T.Parallel(*values.shape):
                values[i, h, j, k] = x[place(part, i, h, j, k)]
        cos, sin = angles()
        for i, h, j in T.Parallel(*shape):
            first, second = (i, h, j, 0), (i, h, j, int(interleaved))
            a, b = T.float32(parts[0][first]), T.float32(parts[-1][second])
            parts[0][first] = T.ieee_fmaf(a, cos[i, j], -(b * sin[i, j]))
            parts[-1][second] = T.ieee_fmaf(a, sin[i, j], b * cos[i, j])
        for part, values in enumerate(parts):
            for i, h, j, k in T.Parallel(*values.shape):
                x[place(part, i, h, j, k)] = values[i, h, j, k]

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

            def cache_row(i: Any) -> Any:
                return seqlen_offset + (T.int64(positions[*at, row0 + i]) if position_dtype else row0 + i)

            @T.macro
            def angles() -> tuple[Any, Any]:
                cos, sin = (T.alloc_fragment((tile.rows, half), T.float32) for _ in range(2))
                for i, j in T.Parallel(tile.rows, half):
                    row = cache_row(i)
                    cos[i, j] = cos_sin_cache[row, j]
                    sin[i, j] = -cos_sin_cache[row, half + j] if conjugate else cos_sin_cache[row, half + j]
                return cos, sin

            for x, first_part, count in ((query, 0, query_parts), (key, query_parts, key_parts)):
                if count and first_part <= part < first_part + count:
                    rotate(x, at, row0, (part - first_part) * tile.cols, angles)
            # Last, and once for each token, so that no load of a head waits for it.
            if position_dtype and part == 0:
                for i in T.Parallel(tile.rows):
                    is_valid = row0 + i >= tokens or 0 <= cache_row(i) < cos_sin_cache.shape[0]
                    T.device_assert(is_valid, msg="apply_rotary: a position is outside cos_sin_cache")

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
