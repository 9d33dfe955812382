"""The attention templates, given signatures. A tensor that a `Form` does not use is passed as None."""

from typing import Any, Literal, NamedTuple

import torch

import zellige
import zellige.language as T
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among
from zellige.kernels._macros import strided
from zellige.templates.attention import attend
from zellige.templates.attention_gradient import Forward, differentiate
from zellige.templates.attention_schedules import GradientTiles, Tiles
from zellige.templates.grids import launch
from zellige.templates.scoring import soft_cap
from zellige.templates.sequences import Batch, Packed, Paged

_FAST_MATH = {zellige.PassConfigKey.TL_ENABLE_FAST_MATH: True}


class Mask(NamedTuple):
    dtype: torch.dtype
    repeats: tuple[bool, ...] = (True,) * 4
    has_unit_stride: bool = True
    is_surveyed: bool = False
    has_dense_rows: bool = False
    """Then aligned rows have no ragged end, and are loaded without branches."""


class Cache(NamedTuple):
    """`scales` counts those of the keys and of the values. Shared values are the keys' first channels."""

    page: int
    dtypes: tuple[torch.dtype, torch.dtype]
    scales: tuple[int, ...] = (0, 0)
    shares_values: bool = False


class Form(NamedTuple):
    """All that is compiled in. `heads` counts queries' and keys'; `sizes` are keys' and values' channels."""

    dtype: torch.dtype
    heads: tuple[int, int]
    sizes: tuple[int, int]
    scale: float
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    layout: Literal["batch", "packed", "paged"] = "batch"
    mask: Mask | None = None
    cache: Cache | None = None

    @property
    def has_remainder(self) -> bool:
        """An added mask can dwarf the logarithm of a query's sum, which the gradient needs."""
        return self.mask is not None and self.mask.dtype != torch.bool


class _Signature:
    """The annotations of a form's tensors, and the templates' keywords for them."""

    def __init__(self, form: Form) -> None:
        self.form, self.mask_form = form, form.mask or Mask(form.dtype)
        self.batch, self.queries, self.keys, self.pages = T.dynamic("batch, queries, keys, pages")
        dtype_among(self.mask_form.dtype, "mask", (torch.bool, *MATRIX_FLOATS))

    def _axes(self, batch: Any, heads: int, length: Any) -> tuple[Any, ...]:
        orders = {"batch": (batch, heads, length), "packed": (length, heads), "paged": (batch, length, heads)}
        return orders[self.form.layout]

    def by_query(self, name: str, side: int) -> Any:
        """`side` is 0 for the channels of keys, and 1 for those of values."""
        axes = self._axes(self.batch, self.form.heads[0], self.queries)
        return strided(name, (*axes, self.form.sizes[side]), self.form.dtype)

    def by_key(self, name: str, side: int) -> Any:
        form, cache = self.form, self.form.cache
        outer, length, dtype = (
            (self.pages, cache.page, cache.dtypes[side]) if cache else (self.batch, self.keys, form.dtype)
        )
        return strided(name, (*self._axes(outer, form.heads[1], length), form.sizes[side]), dtype)

    def statistic(self) -> Any:
        return T.Tensor(self._axes(self.batch, self.form.heads[0], self.queries), T.float32)

    def mask(self) -> Any:
        dtype, repeats, has_unit_stride, _, has_dense_rows = self.mask_form
        full = self.batch, self.form.heads[0], self.queries, self.keys
        strides: list[Any] = [T.dynamic(f"mask_stride{axis}", "int64") for axis in range(4)]
        strides[2] = self.keys if has_dense_rows else strides[2]
        shape = [1 if repeat else extent for extent, repeat in zip(full, repeats, strict=True)]
        return T.StridedTensor(shape, [*strides[:3], 1 if has_unit_stride else strides[3]], T.dtype(dtype))

    def starts(self) -> Any:
        return T.Tensor((self.batch,), T.int32)

    def keywords(self, mask: Any, sequences: Batch | None) -> dict[str, Any]:
        form, (dtype, repeats, _, is_surveyed, _) = self.form, self.mask_form
        own = 0 if sequences else self.keys - self.queries
        rules: dict[str, Any] = {"scale": form.scale, "sequences": sequences}
        rules["positions_first"] = form.layout != "batch"
        if form.causal or form.window:
            rules["diagonal"] = own if form.causal or not form.window else own + form.window - 1
        if form.window:
            rules["horizon"] = own - form.window + 1
        if form.softcap:
            rules |= soft_cap(form.softcap, is_exact=form.dtype == torch.float32)

        def entry(*place: Any) -> Any:
            value = mask[tuple(0 if repeat else index for index, repeat in zip(place, repeats, strict=True))]
            return value if dtype == torch.bool else T.float32(value)

        if form.mask:
            rules["visible" if dtype == torch.bool else "bias"] = entry
        return rules | {"skips": (not repeats[0], not repeats[1]) if is_surveyed else None}


def compile_attention(tiles: Tiles, form: Form, with_lse: bool = False) -> zellige.JITKernel:
    """For batches and packed sequences."""
    s = _Signature(form)

    @T.prim_func
    def attention(
        q: s.by_query("q", 0),
        k: s.by_key("k", 0),
        v: s.by_key("v", 1),
        mask: s.mask(),
        query_starts: s.starts(),
        key_starts: s.starts(),
        out: s.by_query("out", 1),
        lse: s.statistic(),
        remainder: s.statistic(),
    ) -> None:
        sequences = Packed(query_starts, key_starts, s.queries, s.keys) if form.layout == "packed" else None
        results = {"lse": lse, "remainder": remainder if form.has_remainder else None} if with_lse else {}
        launch(*attend(q, k, v, out, tiles, **results, **s.keywords(mask, sequences)))

    return zellige.compile(attention, pass_configs=_FAST_MATH)


def compile_paged_attention(tiles: Tiles, form: Form, with_lse: bool = False) -> zellige.JITKernel:
    s, cache = _Signature(form), form.cache
    assert cache

    @T.prim_func
    def paged_attention(
        q: s.by_query("q", 0),
        k_cache: s.by_key("k_cache", 0),
        v_cache: s.by_key("v_cache", 1),
        page_table: strided("page_table", (s.batch, T.dynamic("entries")), T.int32),
        lengths: s.starts(),
        k_scale: T.Tensor((max(cache.scales[0], 1),), T.float32),
        v_scale: T.Tensor((max(cache.scales[1], 1),), T.float32),
        out: s.by_query("out", 1),
        lse: s.statistic(),
    ) -> None:
        rules = s.keywords(None, Paged(page_table, lengths, s.queries, s.pages, cache.page))
        cap = rules.get("modify", lambda score, *_: score)
        if cache.scales[0]:
            rules["modify"] = lambda score, _, head, *__: cap(
                score * k_scale[head * cache.scales[0] // form.heads[0]]
            )
        if cache.scales[1]:
            rules["gain"] = lambda head: v_scale[head * cache.scales[1] // form.heads[0]]
        values = None if cache.shares_values else v_cache
        launch(*attend(q, k_cache, values, out, tiles, lse=lse if with_lse else None, **rules))

    return zellige.compile(paged_attention, pass_configs=_FAST_MATH)


def compile_attention_backward(tiles: GradientTiles, form: Form, with_lse: bool = False) -> zellige.JITKernel:
    """`with_lse` says whether the log-sum-exp has a gradient too."""
    s = _Signature(form)

    @T.prim_func
    def attention_backward(
        q: s.by_query("q", 0),
        k: s.by_key("k", 0),
        v: s.by_key("v", 1),
        mask: s.mask(),
        query_starts: s.starts(),
        key_starts: s.starts(),
        out: s.by_query("out", 1),
        lse: s.statistic(),
        remainder: s.statistic(),
        out_grad: s.by_query("out_grad", 1),
        lse_grad: s.statistic(),
        q_grad: s.by_query("q_grad", 0),
        k_grad: s.by_key("k_grad", 0),
        v_grad: s.by_key("v_grad", 1),
    ) -> None:
        sequences = Packed(query_starts, key_starts, s.queries, s.keys) if form.layout == "packed" else None
        tensors = Forward(q, k, v, out, lse, remainder if form.has_remainder else None)
        gradients = Forward(q_grad, k_grad, v_grad, out_grad, lse_grad if with_lse else None)
        launch(*differentiate(tensors, gradients, tiles, **s.keywords(mask, sequences)))

    return zellige.compile(attention_backward, pass_configs=_FAST_MATH)
