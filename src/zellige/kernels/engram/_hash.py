"""The rows of the embedding tables that each n-gram falls on."""

import torch

import zellige.language as T
from zellige.kernels._calls import TOKENS, Form, fixed, tile_function, tiler
from zellige.kernels._macros import TOKEN_MASK, like

_LAYERS, _ORDERS, _TABLES = T.dynamic("layers"), fixed("orders"), fixed("tables")


@tile_function()
def engram_hash(
    ngram_token_ids: Form((TOKENS, _ORDERS + 1), T.int32),
    multipliers: Form((_LAYERS, _ORDERS + 1), T.int64),
    vocab_sizes: Form((_LAYERS, _ORDERS, _TABLES), T.int32),
    offsets: Form((_LAYERS, _ORDERS * _TABLES), T.int32),
    image_token_mask: TOKEN_MASK = None,
) -> torch.Tensor:
    """For each layer and token, one row in each table of each n-gram length; -1 for image tokens."""
    (layers, orders, tables), cols = vocab_sizes.shape, offsets.shape[1]
    tile, places = tiler().tokens(cols, 2), list(range(1, orders + 1))
    out, mask = like(Form((layers, TOKENS, cols), T.int32)), image_token_mask
    with T.Kernel(tile.down(TOKENS), layers, threads=tile.threads) as (block, layer):
        for i, c in T.Parallel(*tile.shape):
            row = block * tile.rows + i
            mixed = T.int64(ngram_token_ids[row, 0]) * multipliers[layer, 0]
            for place in places:
                product = T.int64(ngram_token_ids[row, place]) * multipliers[layer, place]
                mixed = mixed ^ T.Select(c >= (place - 1) * tables, product, 0)
            slot = T.int32(mixed % T.int64(vocab_sizes[layer, c // tables, c % tables])) + offsets[layer, c]
            out[layer, row, c] = slot if mask is None else T.Select(mask[row], -1, slot)
        if block == 0:
            for c in T.Parallel(cols):
                size, first = T.int64(vocab_sizes[layer, c // tables, c % tables]), offsets[layer, c]
                is_valid = size > 0 and first + size <= 2**31
                T.device_assert(is_valid, msg="engram_hash: a table is empty, or its rows exceed int32")
    return out
