"""The rows of the embedding tables that each n-gram falls on."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import not_empty, shape_of
from zellige.kernels._dispatch import operator, program, with_new_results
from zellige.kernels._tile_sizes import Tiler


@program
def _hash_program(tiler: Tiler, length: int, tables: int, has_mask: bool) -> Any:
    not_empty("vocab_sizes", length - 1, tables)
    tokens, layers, cols = T.dynamic("tokens"), T.dynamic("layers"), (length - 1) * tables
    tile, places = tiler.tokens(cols, 2), list(range(1, length))

    @T.prim_func
    def engram_hash(
        ngram_token_ids: T.Tensor((tokens, length), T.int32),
        vocab_sizes: T.Tensor((layers, length - 1, tables), T.int32),
        multipliers: T.Tensor((layers, length), T.int64),
        offsets: T.Tensor((layers, cols), T.int32),
        image_token_mask: T.Tensor((tokens,), T.bool),
        out: T.Tensor((layers, tokens, cols), T.int32),
    ) -> None:
        with T.Kernel(tile.down(tokens), layers, threads=tile.threads) as (block, layer):
            for i, c in T.Parallel(*tile.shape):
                row = block * tile.rows + i
                mixed = T.int64(ngram_token_ids[row, 0]) * multipliers[layer, 0]
                for place in places:
                    product = T.int64(ngram_token_ids[row, place]) * multipliers[layer, place]
                    mixed = mixed ^ T.Select(c >= (place - 1) * tables, product, 0)
                slot = (
                    T.int32(mixed % T.int64(vocab_sizes[layer, c // tables, c % tables])) + offsets[layer, c]
                )
                out[layer, row, c] = T.Select(image_token_mask[row], -1, slot) if has_mask else slot
            if block == 0:
                for c in T.Parallel(cols):
                    size, first = T.int64(vocab_sizes[layer, c // tables, c % tables]), offsets[layer, c]
                    is_valid = size > 0 and first + size <= 2**31
                    T.device_assert(is_valid, msg="engram_hash: a table is empty, or its rows exceed int32")

    return engram_hash


@operator()
def engram_hash(
    ngram_token_ids: torch.Tensor,
    multipliers: torch.Tensor,
    vocab_sizes: torch.Tensor,
    offsets: torch.Tensor,
    image_token_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each layer and token, one row in each table of each n-gram length; -1 for image tokens."""
    tokens, length = shape_of(ngram_token_ids, "ngram_token_ids", 2)
    layers, _, tables = shape_of(vocab_sizes, "vocab_sizes", 3)
    not_empty("ngram_token_ids", length)
    constants = length, tables, image_token_mask is not None
    inputs = ngram_token_ids, vocab_sizes, multipliers, offsets, image_token_mask
    result = (layers, tokens, (length - 1) * tables), torch.int32
    return with_new_results(_hash_program, ngram_token_ids, constants, inputs, result)
