"""The host side of attention: check the arguments, allocate the results, choose a schedule and launch."""

import math
from typing import Any

import torch

from zellige.kernels._attention import programs
from zellige.kernels._attention.programs import Cache, Form, Mask
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, positive, reject, shape_of
from zellige.kernels._dispatch import compiled, empty, only_allocates, operator
from zellige.templates.attention_schedules import LARGEST_HEAD, choose, choose_for_gradient, choose_for_pages
from zellige.templates.machines import machine_of
from zellige.templates.scoring import LEAST_SURVEYED_KEYS
from zellige.templates.sequences import whole_lines

_LARGEST_CACHED_HEAD = 576
_WIDEST_WINDOW = 2**30
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2


def _form(layout: Any, tensors: dict[str, Any], causal: Any, scale: Any, window: Any, softcap: Any) -> Form:
    (_, q), (key_name, k), (value_name, v) = tensors.items()
    rank, head_axis = (3, 1) if layout == "packed" else (4, 1 if layout == "batch" else 2)
    of_q, of_k, of_v = (shape_of(tensor, name, rank) for name, tensor in tensors.items())
    heads, key_heads, size, value_size = of_q[head_axis], of_k[head_axis], of_q[-1], of_v[-1]
    dtype_among(q.dtype, "q", MATRIX_FLOATS)
    if not heads or not key_heads or heads % key_heads:
        reject(key_name, f"a number of heads that divides the {heads} of q", k)
    largest = _LARGEST_CACHED_HEAD if layout == "paged" else LARGEST_HEAD
    for name, tensor, channels in (("q", q, size), (value_name, v, value_size)):
        if not 1 <= channels <= largest:
            reject(name, f"1 to {largest} channels", tensor)
    if scale is None:
        scale = int(size) ** -0.5
    elif not isinstance(scale, int | float) or not math.isfinite(scale):
        reject("scale", "a finite number", scale)
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
        reject("softcap", "a positive number", softcap)
    if window is not None:
        positive(window, "window")
        window = min(window, _WIDEST_WINDOW)
    options = float(scale), bool(causal), window, softcap
    return Form(q.dtype, (heads, key_heads), (size, value_size), *options, layout)


def _open_mask(mask: Any, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    shape, full = shape_of(mask, "mask", 0, 1, 2, 3, 4), (*q.shape[:3], k.shape[2])
    if any(extent not in (1, wanted) for extent, wanted in zip(shape[::-1], full[::-1], strict=False)):
        reject("mask", f"a shape that broadcasts to {full}", mask)
    return mask[(None,) * (4 - len(shape))] if len(shape) < 4 else mask


def _with_mask(form: Form, mask: torch.Tensor | None, k: torch.Tensor) -> Form:
    if mask is None:
        return form
    repeats = tuple(extent == 1 for extent in mask.shape)
    is_surveyed = k.shape[2] >= LEAST_SURVEYED_KEYS and not machine_of(k).ascend
    has_dense_rows = mask.stride(2) == k.shape[2] and not repeats[3]
    # A kernel that loads pairs would be compiled in vain for odd rows.
    has_pairs = mask.stride(3) == 1 and (k.shape[2] % 2 == 0 or all(repeats[:3]))
    return form._replace(mask=Mask(mask.dtype, repeats, has_pairs, is_surveyed, has_dense_rows))


def _like(x: torch.Tensor, channels: int) -> torch.Tensor:
    """Where the heads of a position are neighbours in `x`, they are here too, ready for a projection."""
    shape = *x.shape[:-1], channels
    is_transposed = x.dim() == 4 and x.stride(1) < x.stride(2)
    strides = (shape[1] * shape[2] * channels, channels, shape[1] * channels, 1) if is_transposed else None
    return empty(x, shape, x.dtype, strides)


def _magnitude(count: int) -> int:
    """A schedule depends only on this much of a count that grows with every decoded token."""
    return 1 << count.bit_length() >> 1


def _widths(form: Form) -> tuple[int, ...]:
    """What schedules take: the channels of the tiles of keys and of values, and an element's bytes."""
    element_bytes, is_padded = form.dtype.itemsize, form.layout != "batch"
    return *(whole_lines(size, element_bytes) if is_padded else size for size in form.sizes), element_bytes


def _forward(form: Form, q: Any, k: Any, v: Any, mask: Any, starts: tuple[Any, Any], with_lse: bool) -> Any:
    wanted = with_lse, with_lse and mask is not None and mask.dtype != torch.bool
    statistics = [empty(q, q.shape[:-1], torch.float32) if each else None for each in wanted]
    results = _like(q, form.sizes[1]), *statistics
    if only_allocates():
        return results
    is_packed, (heads, key_heads) = form.layout == "packed", form.heads
    if is_packed:
        batch, queries, keys = len(starts[0]), _magnitude(len(q) // max(len(starts[0]) - 1, 1)), len(k)
    else:
        batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    shape = batch * key_heads, heads // key_heads, queries, _magnitude(keys), *_widths(form)
    tiles = choose(machine_of(q), *shape)
    tiles = tiles._replace(workers=0) if is_packed else tiles
    kernel = compiled(q, programs.compile_attention, tiles, _with_mask(form, mask, k), with_lse)
    kernel(q, k, v, mask, *starts, *results)
    return results


@operator()
def attention(q: Any, k: Any, v: Any, mask: Any, options: tuple[Any, ...], with_lse: bool) -> Any:
    """Gives the result, its log-sum-exp and that one's remainder, of which the last two may be None."""
    form = _form("batch", {"q": q, "k": k, "v": v}, *options)
    return _forward(form, q, k, v, None if mask is None else _open_mask(mask, q, k), (None, None), with_lse)


@operator()
def varlen_attention(q: Any, k: Any, v: Any, starts: Any, options: tuple[Any, ...], with_lse: bool) -> Any:
    form = _form("packed", {"q": q, "k": k, "v": v}, *options)
    for name, tensor in zip(("query_starts", "key_starts"), starts, strict=True):
        if not shape_of(tensor, name, 1)[0]:
            reject(name, "at least the 0 that begins it", tensor)
    return _forward(form, q, k, v, None, starts, with_lse)


@operator()
def attention_backward(saved: Any, out_grad: Any, lse_grad: Any, options: Any, in_order: bool) -> Any:
    q, k, v, mask, query_starts, *rest = saved
    form = _form("batch" if query_starts is None else "packed", {"q": q, "k": k, "v": v}, *options)
    gradients = tuple(_like(x, x.shape[-1]) for x in (q, k, v))
    if only_allocates():
        return gradients
    mask = None if mask is None else _open_mask(mask, q, k)
    tiles = choose_for_gradient(machine_of(q), form.heads[1], *_widths(form), in_order)
    form = _with_mask(form, mask, k)
    kernel = compiled(q, programs.compile_attention_backward, tiles, form, lse_grad is not None)
    kernel(q, k, v, mask, query_starts, *rest, out_grad, lse_grad, *gradients)
    return gradients


@operator()
def paged_attention(
    q: Any, caches: Any, page_table: Any, lengths: Any, scales: Any, options: tuple[Any, ...], with_lse: bool
) -> Any:
    k, v = caches
    form = _form("paged", {"q": q, "k_cache": k, "v_cache": v}, *options)
    (heads, key_heads), page, entries = form.heads, k.shape[1], shape_of(page_table, "page_table", 2)[1]
    if not page:
        reject("k_cache", "pages of at least one token", k)
    for name, cache, scale in zip("kv", caches, scales, strict=True):
        dtype_among(cache.dtype, f"{name}_cache", (q.dtype, *_FP8))
        if scale is not None and shape_of(scale, f"{name}_scale", 1)[0] not in (1, key_heads):
            reject(f"{name}_scale", f"1 or {key_heads} elements", scale)
    out = empty(q, (*q.shape[:-1], form.sizes[1]), q.dtype)
    lse = empty(q, q.shape[:-1], torch.float32) if with_lse else None
    if only_allocates():
        return out, lse
    is_same = k.data_ptr() == v.data_ptr() and (k.dtype, k.stride()) == (v.dtype, v.stride())
    shares_values = is_same and form.sizes[1] <= form.sizes[0]
    counts = tuple(0 if scale is None else len(scale) for scale in scales)
    cache, room = Cache(page, (k.dtype, v.dtype), counts, shares_values), _magnitude(entries * page)
    batch = _magnitude(q.shape[0])
    shape = batch * key_heads, heads // key_heads, q.shape[1], room, *_widths(form)
    tiles = choose_for_pages(machine_of(q), batch, shape, shares_values, min(k.itemsize, v.itemsize))
    kernel = compiled(q, programs.compile_paged_attention, tiles, form._replace(cache=cache), with_lse)
    kernel(q, k, v, page_table, lengths, *scales, out, lse)
    return out, lse
