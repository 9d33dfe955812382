"""`attention`: scaled dot-product attention, for prefill and for decoding."""

import math
from typing import Any

import torch

import zellige
import zellige.language as T
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, reject, shape_of
from zellige.kernels._dispatch import empty, only_allocates, operator, program
from zellige.kernels._macros import strided
from zellige.templates.attention import Bias, attend
from zellige.templates.attention_schedules import LARGEST_HEAD, Tiles, choose
from zellige.templates.grids import launch
from zellige.templates.machines import machine_of

MaskLayout = tuple[torch.dtype, tuple[bool, ...], bool]
"""A mask's dtype, the axes along which it repeats, and whether its last stride is 1."""


def _mask_bias(mask: Any, layout: MaskLayout) -> Bias:
    dtype, repeats, _ = layout

    def bias(*indices: Any) -> Any:
        entry = mask[tuple(0 if repeat else index for index, repeat in zip(indices, repeats, strict=True))]
        return T.Select(entry, 0.0, -T.infinity(T.float32)) if dtype == torch.bool else T.float32(entry)

    return bias


def compile_attention(
    tiles: Tiles,
    dtype: torch.dtype,
    heads: tuple[int, int],
    sizes: tuple[int, int],
    scale: float,
    causal: bool,
    mask_layout: MaskLayout | None = None,
) -> zellige.JITKernel:
    """`heads` counts those of the queries and of the keys; `sizes` are the channels of keys and of values."""
    mask_dtype, repeats, has_unit_stride = mask_layout or (dtype, (True,) * 4, True)
    dtype_among(mask_dtype, "mask", (torch.bool, *MATRIX_FLOATS))
    batch, queries, keys = T.dynamic("batch"), T.dynamic("queries"), T.dynamic("keys")
    full = batch, heads[0], queries, keys
    mask_shape = [1 if repeat else extent for extent, repeat in zip(full, repeats, strict=True)]
    mask_strides: list[Any] = [T.dynamic(f"mask_stride{axis}", "int64") for axis in range(4)]
    if has_unit_stride:
        mask_strides[-1] = 1

    @T.prim_func
    def attention(
        q: strided("q", (batch, heads[0], queries, sizes[0]), dtype),
        k: strided("k", (batch, heads[1], keys, sizes[0]), dtype),
        v: strided("v", (batch, heads[1], keys, sizes[1]), dtype),
        mask: T.StridedTensor(mask_shape, mask_strides, T.dtype(mask_dtype)),
        out: strided("out", (batch, heads[0], queries, sizes[1]), dtype),
    ) -> None:
        bias = None if mask_layout is None else _mask_bias(mask, mask_layout)
        diagonal = keys - queries if causal else None
        launch(*attend(q, k, v, out, tiles, scale=scale, diagonal=diagonal, bias=bias))

    return zellige.compile(attention, pass_configs={zellige.PassConfigKey.TL_ENABLE_FAST_MATH: True})


@program
def _attention_program(tiler: object, *constants: Any) -> zellige.JITKernel:
    return compile_attention(*constants)


def _open_mask(mask: Any, full: tuple[int, ...]) -> tuple[torch.Tensor, MaskLayout]:
    shape = shape_of(mask, "mask", 1, 2, 3, 4)
    if any(extent not in (1, wanted) for extent, wanted in zip(shape[::-1], full[::-1], strict=False)):
        reject("mask", f"a shape that broadcasts to {full}", mask)
    mask = mask[(None,) * (4 - len(shape))] if len(shape) < 4 else mask
    return mask, (mask.dtype, tuple(bool(extent == 1) for extent in mask.shape), bool(mask.stride(3) == 1))


@operator()
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """`softmax(scale * q @ k.mT + mask) @ v` for tensors `(batch, heads, length, channels)`.

    `k` and `v` may have fewer heads, each serving neighbouring heads of `q`. A boolean `mask` is true
    where a key is seen. With `causal`, the queries are the last positions of the keys' sequence.
    """
    batch, heads, queries, size = shape_of(q, "q", 4)
    (_, key_heads, keys, _), value_size = shape_of(k, "k", 4), shape_of(v, "v", 4)[3]
    dtype_among(q.dtype, "q", MATRIX_FLOATS)
    if not heads or not key_heads or heads % key_heads:
        reject("k", f"a number of heads that divides the {heads} of q", k)
    for name, tensor, channels in (("q", q, size), ("v", v, value_size)):
        if not 1 <= channels <= LARGEST_HEAD:
            reject(name, f"1 to {LARGEST_HEAD} channels", tensor)
    if scale is None:
        scale = int(size) ** -0.5
    elif not isinstance(scale, int | float) or not math.isfinite(scale):
        reject("scale", "a finite number", scale)
    mask_layout = None
    if mask is not None:
        mask, mask_layout = _open_mask(mask, (batch, heads, queries, keys))
    # Where the heads of a position are neighbours in q, they are in the result too, ready for a projection.
    strides = (queries * heads * value_size, value_size, heads * value_size, 1)
    out = empty(
        q, (batch, heads, queries, value_size), q.dtype, strides if q.stride(1) < q.stride(2) else None
    )
    if only_allocates():
        return out
    # The choice depends only on the magnitude of the key count, which grows with every decoded token.
    lengths = queries, 1 << keys.bit_length() >> 1
    tiles = choose(
        machine_of(q), batch * key_heads, heads // key_heads, *lengths, size, value_size, q.itemsize
    )
    sizes = (heads, key_heads), (size, value_size)
    constants = tiles, q.dtype, *sizes, float(scale), bool(causal), mask_layout
    _attention_program(q, *constants)(q, k, v, mask, out)
    return out
