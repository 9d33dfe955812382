"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.graph import dims, types
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Op
from zellige.graph.ops import rules
from zellige.graph.ops.deferred import t
from zellige.graph.ops.reductions import reduce
from zellige.graph.ops.registry import call, offer, operator
from zellige.graph.ops.rules import Mismatch, shaped, tensor
from zellige.graph.ops.slices import joined
from zellige.graph.types import StructInfo


def _matmul_type(x1: StructInfo, x2: StructInfo, out_dtype: str = "void") -> StructInfo:
    a, b = tensor(x1), tensor(x2)
    dtype = types.dtype_name(out_dtype) or rules.common_dtype(a, b)
    if 0 in (a.ndim, b.ndim) or dtype == "bool":
        raise Mismatch("expected numeric tensors of at least one axis")
    if -1 in (a.ndim, b.ndim):
        return shaped(None, dtype)
    ndim = max(a.ndim, b.ndim, 2) - (a.ndim == 1) - (b.ndim == 1)
    if a.dims is None or b.dims is None:
        return shaped(None, dtype, ndim)
    rules.require_equal(a.dims[-1], b.dims[-2 if b.ndim > 1 else 0], "the contracted dimensions")
    batch = rules.broadcast(a.dims[:-2], b.dims[:-2]) if b.ndim > 2 else a.dims[:-2]
    shape = None if batch is None else batch + a.dims[-2:-1] + (b.dims[-1:] if b.ndim > 1 else ())
    return shaped(shape, dtype, ndim)


def _numpy_matmul(a: np.ndarray, b: np.ndarray, out_dtype: str) -> np.ndarray:
    wide = dtypes.parse(types.dtype_name(out_dtype) or a.dtype)
    exact = np.float64 if wide.is_float else wide.as_numpy()
    return a.astype(exact) @ b.astype(exact)


def transposed(x: t.Tensor) -> t.Tensor:
    return t.permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def product(a: t.Tensor, b: t.Tensor, batch: Sequence[Dim], dtype: str) -> t.Tensor:
    """`a @ b` for operands of two or more axes, whose batch axes broadcast to `batch`."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    a, b = (t.cast(x, "bfloat16") if x.dtype.startswith("float8") else x for x in (a, b))
    is_narrower = all(dtypes.parse(x.dtype).bits <= 32 and types.is_float(x.dtype) for x in (a, b))
    if k == 0 or not is_narrower or dtype not in types.MATRIX_DTYPES:
        wide = types.widened(dtype)
        rows = t.reshape(t.cast(a, wide), (*a.shape[:-1], 1, k))
        columns = t.reshape(transposed(t.cast(b, wide)), (*b.shape[:-2], 1, n, k))
        return t.cast(reduce("sum", t.apply("multiply", rows, columns, shape=(*batch, m, n, k)), [-1]), dtype)
    if a.dtype != b.dtype:
        a, b = t.cast(a, "float32"), t.cast(b, "float32")
    if dims.product(b.shape[:-2]) == 1:
        rows = dims.product((*batch, m))
        return t.Matmul([t.reshape(a, (rows, k)), t.reshape(b, (b.shape[-2], n))], (rows, n), dtype)
    a, b = (t.broadcast(x, (*batch[len(batch) + 2 - x.rank :], *x.shape[-2:])) for x in (a, b))
    return t.Matmul([a, b], (*batch, m, n), dtype)


def _lower_matmul(call: Call, a: t.Tensor, b: t.Tensor) -> t.Tensor:
    batch = call.struct_info.dims[: max(a.rank, b.rank, 2) - 2]
    a = t.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    return product(a, t.reshape(b, (*b.shape, 1)) if b.rank == 1 else b, batch, call.struct_info.dtype)


def _spell_dtype(attrs: Mapping[str, Any], call: Call) -> dict[str, Any]:
    dtype = getattr(call.args[0].struct_info, "dtype", "")
    return {"out_dtype": dtype} if attrs["out_dtype"] == "void" else {}


@operator("matmul", _matmul_type, reference=_numpy_matmul, lower=_lower_matmul, spell_out=_spell_dtype)
def matmul(x1: Any, x2: Any, out_dtype: Any = None) -> Call:
    return call("matmul", x1, x2, out_dtype=types.dtype_name(out_dtype) or "void")


def linear(data: Any, weight: Any, bias: Any = None, out_dtype: Any = None) -> Call:
    """`data @ weight.T + bias`."""
    result = matmul(data, call("permute_dims", weight, axes=None), out_dtype)
    return result if bias is None else result + bias


offer("linear", linear)


def _conv2d_type(data: StructInfo, weight: StructInfo, **attrs: Any) -> StructInfo:
    x, w = tensor(data), tensor(weight)
    dtype = types.dtype_name(attrs["out_dtype"]) or rules.common_dtype(x, w)
    layouts = [sorted(attrs[name]) for name in ("data_layout", "out_layout", "kernel_layout")]
    if layouts != [list("CHNW"), list("CHNW"), list("HIOW")] or {x.ndim, w.ndim} - {4, -1}:
        raise Mismatch("expected tensors of rank 4, in layouts that order NCHW and OIHW")
    strides, padding, dilation, groups = map(attrs.__getitem__, ("strides", "padding", "dilation", "groups"))
    if (len(strides), len(padding), len(dilation)) != (2, 4, 2) or min(*strides, *dilation, groups) < 1:
        raise Mismatch("strides and dilation are two positive numbers, and padding is one, two or four")
    if min(padding) < 0:
        raise Mismatch("padding cannot be negative; cut the image with R.strided_slice")
    if x.dims is None or w.dims is None:
        return shaped(None, dtype, 4)
    image = dict(zip(attrs["data_layout"], x.dims, strict=True))
    kernel = dict(zip(attrs["kernel_layout"], w.dims, strict=True))
    rules.require_equal(image["C"], kernel["I"] * groups, "the channels of data and weight")
    if not dims.may_equal(kernel["O"] % groups, 0):
        raise Mismatch(f"{kernel['O']} output channels do not divide into {groups} groups")
    result = {"N": image["N"], "C": kernel["O"]}
    for axis, name in enumerate("HW"):
        reach = dilation[axis] * (kernel[name] - 1) + 1
        result[name] = (image[name] + padding[axis] + padding[axis + 2] - reach) // strides[axis] + 1
    return shaped([result[name] for name in attrs["out_layout"]], dtype)


def _numpy_conv2d(
    x: np.ndarray, w: np.ndarray, strides: Any, padding: Any, dilation: Any, groups: int, **layouts: str
) -> np.ndarray:
    x, w = np.einsum(f"{layouts['data_layout']}->NCHW", x), np.einsum(f"{layouts['kernel_layout']}->OIHW", w)
    padded = np.pad(x, ((0, 0), (0, 0), padding[::2], padding[1::2]))
    reach = [step * (size - 1) + 1 for step, size in zip(dilation, w.shape[2:], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilation[0], :: dilation[1]]
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    result = np.concatenate([np.einsum("nchwij,ocij->nohw", *part) for part in parts], 1)
    return np.einsum(f"NCHW->{layouts['out_layout']}", result)


def _lower_conv2d(call: Call, x: t.Tensor, w: t.Tensor) -> t.Tensor:
    """A matrix product of the weights with the image's patches."""
    attrs, result = call.attrs, call.struct_info
    strides, dilation, groups = attrs.strides, attrs.dilation, attrs.groups
    x = t.permute(x, [attrs.data_layout.index(name) for name in "NCHW"])
    w = t.permute(w, [attrs.kernel_layout.index(name) for name in "OIHW"])
    batch, outputs, height, width = (result.dims[attrs.out_layout.index(name)] for name in "NCHW")
    for axis in (2, 3):
        margins = (
            t.literal(0, rules.with_axis(x.shape, axis, p), x.dtype) for p in attrs.padding[axis - 2 :: 2]
        )
        x = joined([next(margins), x, next(margins)], axis)
    moves = [{0: 1}, {1: 1}, {2: dilation[0], 4: strides[0]}, {3: dilation[1], 5: strides[1]}]
    patches = t.affine(x, (*x.shape[:2], *w.shape[2:], height, width), [(0, move) for move in moves])
    depth = dims.product(w.shape[1:])
    filters = t.reshape(w, (groups, outputs // groups, depth))
    columns = t.reshape(patches, (batch, groups, depth, height * width))
    flat = product(filters, columns, (batch, groups), result.dtype)
    image = t.reshape(flat, (batch, outputs, height, width))
    return t.permute(image, ["NCHW".index(name) for name in attrs.out_layout])


@operator("nn.conv2d", _conv2d_type, reference=_numpy_conv2d, lower=_lower_conv2d, spell_out=_spell_dtype)
def conv2d(
    data: Any,
    weight: Any,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str | None = None,
    out_dtype: Any = None,
) -> Call:
    """`padding` is one amount, (height, width) or (top, left, bottom, right)."""

    def widen(value: Any, length: int) -> tuple[int, ...]:
        given = rules.integers(value) or ()
        return given * (length // len(given)) if given and length % len(given) == 0 else given

    return call(
        "nn.conv2d",
        data,
        weight,
        strides=widen(strides, 2),
        padding=widen(padding, 4),
        dilation=widen(dilation, 2),
        groups=rules.integer(groups),
        data_layout=data_layout,
        kernel_layout=kernel_layout,
        out_layout=out_layout or data_layout,
        out_dtype=types.dtype_name(out_dtype) or "void",
    )


# Patterns written for Relay name this operator without the prefix. Nothing can type or run it.
Op.registry["nn.conv2d"] = Op("nn.conv2d", None, {})
