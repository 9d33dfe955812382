"""The attention templates as library functions. `options` are `causal`, `scale`, `window` and `softcap`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import zellige
import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import Form, fixed, known, tile_function
from zellige.kernels._checks import MATRIX_FLOATS, positive, positive_number, reject, shape_of
from zellige.kernels._dispatch import operator
from zellige.kernels._macros import floats, like, strided
from zellige.templates.attention import attend
from zellige.templates.attention_gradient import Forward, differentiate
from zellige.templates.attention_schedules import LARGEST_HEAD, choose, choose_for_gradient, choose_for_pages
from zellige.templates.grids import launch
from zellige.templates.machines import Machine, machine_of
from zellige.templates.scoring import LEAST_SURVEYED_KEYS, soft_cap
from zellige.templates.sequences import Batch, Packed, Paged, whole_lines

_LARGEST_CACHED_HEAD = 576
_WIDEST_WINDOW = 2**30
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_MASKS = torch.bool, *MATRIX_FLOATS
_BATCH, _QUERIES, _KEYS, _PAGES = T.dynamic("batch, queries, keys, pages")
_HEADS, _KEY_HEADS, _SIZE, _VALUE_SIZE, _PAGE = (
    fixed(name, least=0) for name in ("heads", "key_heads", "size", "value_size", "page")
)
_AXES = {
    "batch": ((_BATCH, _HEADS, _QUERIES), (_BATCH, _KEY_HEADS, _KEYS)),
    "packed": ((_QUERIES, _HEADS), (_KEYS, _KEY_HEADS)),
    "paged": ((_BATCH, _QUERIES, _HEADS), (_PAGES, _PAGE, _KEY_HEADS)),
}
"""In each layout, those of the queries and of the keys, before the channels."""
_PER_SEQUENCE: Any = Form((_BATCH,), T.int32)
_Starts = tuple[Tensor, Tensor] | None


class _Heads(NamedTuple):
    """What schedules take. `widths` are those of the tiles of keys and of values, and an element's bytes."""

    machine: Machine
    key_heads: int
    group: int
    widths: tuple[int, ...]

    def shape(self, batch: int, queries: int, keys: int) -> tuple[int, ...]:
        return batch * self.key_heads, self.group, queries, _magnitude(keys), *self.widths


def _magnitude(count: int) -> int:
    """A schedule depends only on this much of a count that grows with every decoded token."""
    return 1 << count.bit_length() >> 1


def _open(layout: str, *given: Any) -> tuple[Any, Any, Any, _Heads]:
    """Declare the queries, the keys and the values."""
    T.annotate_pass_configs({zellige.PassConfigKey.TL_ENABLE_FAST_MATH: True})
    (by_query, by_key), is_paged = _AXES[layout], layout == "paged"
    q = calls.declare(given[0], strided((*by_query, _SIZE), MATRIX_FLOATS))
    dtypes = (q.dtype.as_torch(), *_FP8) if is_paged else q.dtype
    k = calls.declare(given[1], strided((*by_key, _SIZE), dtypes))
    v = calls.declare(given[2], strided((*by_key, _VALUE_SIZE), dtypes))
    heads, key_heads, *sizes = map(known, (_HEADS, _KEY_HEADS, _SIZE, _VALUE_SIZE))
    if not heads or not key_heads or heads % key_heads:
        reject(given[1].name, f"a number of heads that divides the {heads} of q", calls.example(given[1]))
    largest = _LARGEST_CACHED_HEAD if is_paged else LARGEST_HEAD
    for tensor, size in zip(given[::2], sizes, strict=True):
        if not 1 <= size <= largest:
            reject(tensor.name, f"1 to {largest} channels", calls.example(tensor))
    widths = [size if layout == "batch" else whole_lines(size, q.dtype.bytes) for size in sizes]
    return q, k, v, _Heads(calls.machine(), key_heads, heads // key_heads, (*widths, q.dtype.bytes))


def _rules(
    q: Any, sequences: Batch | None, causal: bool, scale: Any, window: Any, softcap: Any
) -> dict[str, Any]:
    """The templates' keywords."""
    if scale is None:
        scale = q.shape[-1] ** -0.5
    elif not isinstance(scale, int | float) or not math.isfinite(scale):
        reject("scale", "a finite number", scale)
    rules: Any = {"scale": float(scale), "sequences": sequences, "positions_first": sequences is not None}
    own = 0 if sequences else _KEYS - _QUERIES
    if window is not None:
        positive(window, "window")
        reach = min(window, _WIDEST_WINDOW) - 1
        rules |= {"diagonal": own + reach, "horizon": own - reach}
    if causal:
        rules["diagonal"] = own
    if softcap is not None:
        positive_number(softcap, "softcap")
        rules |= soft_cap(softcap, is_exact=q.dtype == T.float32)
    return rules


def _layout_of(mask: Tensor, q: Tensor, keys: int) -> tuple[Any, ...]:
    """Along which axes it repeats, whether its rows are dense, it is loaded in pairs, and it is surveyed."""
    shape, full = (1, 1, 1, 1, *mask.shape)[-4:], (*q.shape[:3], keys)
    if any(extent not in (1, wanted) for extent, wanted in zip(shape, full, strict=True)):
        reject("mask", f"a shape that broadcasts to {full}", mask)
    repeats, (*outer, step) = tuple([extent == 1 for extent in shape]), mask.stride() or (1,)
    # Aligned rows that are dense have no ragged end, and are loaded without branches.
    has_dense_rows = (outer[-1] if outer else step * keys) == keys and not repeats[3]
    # A kernel that loads pairs would be compiled in vain for odd rows.
    has_pairs = step == 1 and (keys % 2 == 0 or all(repeats[:3]))
    return repeats, has_dense_rows, has_pairs, keys >= LEAST_SURVEYED_KEYS and not machine_of(mask).ascend


def _mask_rules(given: Any, q: Any) -> dict[str, Any]:
    if given is None:
        return {}
    dtype, missing = calls.dtype_of(given, _MASKS), 4 - calls.rank_of(given, 0, 1, 2, 3, 4)
    view = calls.derived("mask", Tensor.__getitem__, given, (None,) * missing) if missing else given
    repeats, has_dense_rows, has_pairs, is_surveyed = calls.decided(_layout_of, given, q, _KEYS)
    shape = [1 if repeat else extent for extent, repeat in zip((*q.shape[:3], _KEYS), repeats, strict=True)]
    strides = None, None, _KEYS if has_dense_rows else None, 1 if has_pairs else None
    mask = calls.declare(view, Form(shape, dtype, strides))

    def entry(*place: Any) -> Any:
        value = mask[tuple(0 if repeat else index for index, repeat in zip(place, repeats, strict=True))]
        return value if dtype == torch.bool else T.float32(value)

    skips = (not repeats[0], not repeats[1]) if is_surveyed else None
    return {"visible" if dtype == torch.bool else "bias": entry, "skips": skips}


def _check_starts(*starts: Any) -> None:
    for name, tensor in zip(("query_starts", "key_starts"), starts, strict=True):
        if not shape_of(tensor, name, 1)[0]:
            reject(name, "at least the 0 that begins it", tensor)


def _packed(given: Any) -> Packed | None:
    if given is None:
        return None
    calls.decided(_check_starts, *(starts := calls.items_of(given, "query_starts", "key_starts")))
    query_starts, key_starts = (calls.declare(each, _PER_SEQUENCE) for each in starts)
    return Packed(query_starts, key_starts, _QUERIES, _KEYS)


def _has_heads_together(x: Tensor) -> bool:
    return bool(x.stride(1) < x.stride(2))


def _result_like(name: str, x: Any, channels: int) -> Any:
    """Where the heads of a position are neighbours in `x`, they are here too, ready for a projection."""
    shape, strides = (*x.shape[:-1], channels), None
    if len(shape) == 4 and calls.decided(_has_heads_together, x):
        strides = shape[1] * shape[2] * channels, channels, shape[1] * channels, 1
    return calls.result(name, strided(shape, x.dtype), layout=(shape, x.dtype.as_torch(), strides))


def _tiles(heads: _Heads, batch: int, queries: int, keys: int, is_packed: bool) -> Any:
    each = _magnitude(queries // max(batch - 1, 1)) if is_packed else queries
    tiles = choose(heads.machine, *heads.shape(batch, each, keys))
    return tiles._replace(workers=0) if is_packed else tiles


@calls.Program
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, starts: _Starts, options: Any, with_lse: bool
) -> Any:
    """Gives the result, its log-sum-exp and that one's remainder, of which the last two may be None."""
    q, k, v, heads = _open("packed" if starts else "batch", q, k, v)
    rules = _rules(q, _packed(starts), *options)
    # An added mask can dwarf the logarithm of a query's sum, which the gradient needs.
    wanted = with_lse, with_lse and mask and calls.dtype_of(mask, _MASKS) != torch.bool
    lse, remainder = (like(floats(*q.shape[:-1])) if each else None for each in wanted)
    out = _result_like("out", q, v.shape[-1])
    if calls.launches():
        tiles = calls.scheduled(_tiles, heads, _BATCH, _QUERIES, _KEYS, bool(starts))
        launch(*attend(q, k, v, out, tiles, lse=lse, remainder=remainder, **rules, **_mask_rules(mask, q)))
    return out, lse, remainder


attention = operator(serves="attention")(_attention)
varlen_attention = operator(serves="varlen_attention")(_attention)


def _gradient_tiles(heads: _Heads, in_order: bool) -> Any:
    return choose_for_gradient(heads.machine, heads.key_heads, *heads.widths, in_order)


@tile_function()
def attention_backward(
    inputs: tuple[Tensor, ...],
    mask: Tensor | None,
    starts: _Starts,
    results: tuple[Tensor | None, ...],
    options: Any,
    in_order: bool,
) -> Any:
    """`results` are those of `attention`, and then the gradients of the first two."""
    q, k, v, heads = _open("packed" if starts else "batch", *calls.items_of(inputs, "q", "k", "v"))
    rules = _rules(q, _packed(starts), *options)
    gradients: Any = tuple(_result_like(f"{x.name}_grad", x, x.shape[-1]) for x in (q, k, v))
    if calls.launches():
        rows, sums = strided((*q.shape[:-1], _VALUE_SIZE), q.dtype), floats(*q.shape[:-1])
        given = calls.items_of(results, "out", "lse", "remainder", "out_grad", "lse_grad")
        rest = [*map(calls.declare, map(calls.optional, given), (rows, sums, sums, rows, sums))]
        tiles, rules = calls.scheduled(_gradient_tiles, heads, in_order), rules | _mask_rules(mask, q)
        launch(*differentiate(Forward(q, k, v, *rest[:3]), Forward(*gradients, *rest[3:]), tiles, **rules))
    return gradients


def _scale_of_head(given: Any, key_heads: int) -> Any:
    """The function from a query's head to the factor of its keys or values; None if none is given."""
    if given is None:
        return None
    if (count := calls.extent_of(given, 0, 1)) not in (1, key_heads):
        reject(given.name, f"1 or {key_heads} elements", calls.example(given))
    scales, heads = calls.declare(given, floats(count)), known(_HEADS)
    return lambda head: scales[head * count // heads]


def _is_same_memory(k: Tensor, v: Tensor) -> bool:
    return k.data_ptr() == v.data_ptr() and (k.dtype, k.stride()) == (v.dtype, v.stride())


def _paged_tiles(heads: _Heads, batch: int, queries: int, entries: int, page: int, *cache: Any) -> Any:
    batch = _magnitude(batch)
    return choose_for_pages(heads.machine, batch, heads.shape(batch, queries, entries * page), *cache)


@tile_function()
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    options: Any,
    with_lse: bool,
) -> Any:
    q, k, v, heads = _open("paged", q, k_cache, v_cache)
    if not (page := known(_PAGE)):
        reject("k_cache", "pages of at least one token", calls.example(k_cache))
    table = calls.declare(page_table, strided((_BATCH, entries := T.dynamic("entries")), T.int32))
    rules = _rules(q, Paged(table, calls.declare(lengths, _PER_SEQUENCE), _QUERIES, _PAGES, page), *options)
    if of_keys := _scale_of_head(k_scale, heads.key_heads):
        cap = rules.get("modify", lambda score, *_: score)
        rules["modify"] = lambda score, _, head, *__: cap(score * of_keys(head))
    gain = _scale_of_head(v_scale, heads.key_heads)
    out = calls.result("out", strided((*q.shape[:-1], _VALUE_SIZE), q.dtype))
    lse = like(floats(*q.shape[:-1])) if with_lse else None
    if calls.launches():
        # Shared values are the keys' first channels.
        shares_values = calls.decided(_is_same_memory, k, v) and v.shape[-1] <= k.shape[-1]
        cache = page, shares_values, min(k.dtype.bytes, v.dtype.bytes)
        tiles = calls.scheduled(_paged_tiles, heads, _BATCH, _QUERIES, entries, *cache)
        launch(*attend(q, k, None if shares_values else v, out, tiles, lse=lse, gain=gain, **rules))
    return out, lse
