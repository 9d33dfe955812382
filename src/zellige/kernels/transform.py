"""Rotary position embedding, in place."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import TOKENS, WIDTH, tile_function, tiler
from zellige.kernels._checks import PLAIN_FLOATS, reject, shape_of
from zellige.kernels._macros import strided
from zellige.kernels.utils import ceil_div

__all__ = ["apply_rotary"]


def _check_offset(offset: Any, tokens: int, cache: Any) -> None:
    """`cache` is given if the tokens take its rows in order."""
    if not isinstance(offset, int | torch.SymInt):
        reject("seqlen_offset", "an integer", offset)
    if cache is not None and tokens and not 0 <= offset <= shape_of(cache, "cos_sin_cache", 2)[0] - tokens:
        reject("cos_sin_cache", f"the rows from seqlen_offset = {offset} to {offset + tokens - 1}", cache)


@tile_function("query", "key")
def apply_rotary(
    query: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    key: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    interleaved: bool = False,
    conjugate: bool = False,
    seqlen_offset: T.int32 = 0,
) -> None:
    """Rotate pairs of channels of `query` and `key` by the angles of each token's row of the cache."""
    has_batch, size = calls.rank_of(query, 3, 4) == 4, calls.extent_of(query, -1)
    heads = [0 if x is None else calls.extent_of(x, -2, 3 + has_batch) for x in (query, key)]
    lead, half = (T.dynamic("batch"), TOKENS) if has_batch else (TOKENS,), size // 2
    query = calls.declare(query, strided((*lead, heads[0], WIDTH), PLAIN_FLOATS))
    if size % 2:
        reject("query", "an even head size", size)
    key = calls.declare(key, strided((*lead, heads[1], size), query.dtype))
    positions = calls.declare(positions, strided(lead, (torch.int32, torch.int64)))
    calls.decided(_check_offset, seqlen_offset, TOKENS, cos_sin_cache if positions is None else None)
    cos_sin_cache = calls.declare(cos_sin_cache, strided((T.dynamic("cache_rows"), size), T.float32))
    tile = tiler().heads(max(*heads, 1), size)
    query_parts, key_parts = (ceil_div(count, tile.cols) for count in heads)
    parts = query_parts + key_parts

    @T.macro
    def rotate(x: Any, at: tuple[Any, ...], row0: Any, head0: Any, angles: Any) -> None:
        """The heads are loaded first, so that they arrive while the positions lead to the angles."""
        shape = tile.rows, min(tile.cols, x.shape[-2]), half
        # Whole pairs move together if they are neighbours, which keeps every access contiguous.
        parts = [T.alloc_fragment((*shape, 1 + interleaved), x.dtype) for _ in range(2 - interleaved)]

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

    sequences = lead[0] if has_batch else 1
    with T.Kernel(tile.down(TOKENS) * parts, sequences, threads=tile.threads) as (block, sequence):
        row0, part, at = block // parts * tile.rows, block % parts, (sequence,) * has_batch

        def cache_row(i: Any) -> Any:
            return seqlen_offset + (row0 + i if positions is None else T.int64(positions[*at, row0 + i]))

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
        if positions is not None and part == 0:
            for i in T.Parallel(tile.rows):
                is_valid = row0 + i >= TOKENS or 0 <= cache_row(i) < cos_sin_cache.shape[0]
                T.device_assert(is_valid, msg="apply_rotary: a position is outside cos_sin_cache")
