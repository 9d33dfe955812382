"""Matrix products and convolutions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.graph import dims, types
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Op
from zellige.graph.ops import checks, rules, slices
from zellige.graph.ops.deferred import indices, packing, t
from zellige.graph.ops.reductions import reduce
from zellige.graph.ops.registry import call, offer, operator
from zellige.graph.ops.rules import Mismatch, demand, shaped, tensor

_MOST_TAPS = 64
AXES = "DHW"
"""In layouts, the letters of a volume's axes. An image has the last two."""


def _matmul_type(x1: types.StructInfo, x2: types.StructInfo, out_dtype: str = "void") -> types.StructInfo:
    a, b = tensor(x1), tensor(x2)
    dtype = types.dtype_name(out_dtype) or rules.common_dtype(a, b)
    demand(0 not in (a.ndim, b.ndim) and dtype != "bool", "expected numeric tensors of at least one axis")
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


def matrix_product(a: t.Tensor, b: t.Tensor, dtype: str, routing: str = "", *route: t.Tensor) -> t.Tensor:
    """A matrix times a matrix, or with a `routing` one of several. Packed weights stay packed."""
    weights, (*_, k, n), bits, right = t.storage_of(transposed(b)), b.shape, 0, [b]
    if isinstance(weights, t.Unpacked) and weights.shape[1] == k and not (routing and n % 16):
        bits, right = 32 * weights.words.shape[1] // k, [weights.words, weights.scales]
    return t.Matmul([a, *right, *route], (a.shape[0], n), dtype, bits=bits, routing=routing)


def _picked_product(a: t.Tensor, b: t.Tensor, dtype: str) -> t.Tensor | None:
    """`a @ b` for batches of one row, if `b` is matrices that were taken from a stack. None is copied."""
    for turn in (lambda x: x, transposed):
        taken = t.storage_of(turn(b))
        is_taken = isinstance(taken, t.Gather) and (taken.axis, taken.shape) == (0, turn(b).shape)
        if is_taken and a.shape[:-1] == (b.shape[0], 1) and b.rank == taken.inputs[0].rank == 3:
            stack, picks = taken.inputs
            if all(isinstance(extent, int) for extent in stack.shape):
                picks = indices.checked(picks, stack.shape[0], True, checks.OUT_OF_RANGE)
                return matrix_product(t.reshape(a, a.shape[::2]), turn(stack), dtype, "picks", picks)
    return None


def product(a: t.Tensor, b: t.Tensor, batch: Sequence[Dim], dtype: str) -> t.Tensor:
    """`a @ b` for operands of two or more axes, whose batch axes broadcast to `batch`."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    a, b = (t.cast(x, "bfloat16") if x.dtype.startswith("float8") else x for x in (a, b))
    is_narrower = all(dtypes.parse(x.dtype).bits <= 32 and types.is_float(x.dtype) for x in (a, b))
    if k in (0, 1) or not is_narrower or dtype not in types.MATRIX_DTYPES:
        wide = types.widened(dtype)
        rows = t.reshape(t.cast(a, wide), (*a.shape[:-1], 1, k))
        columns = t.reshape(transposed(t.cast(b, wide)), (*b.shape[:-2], 1, n, k))
        return t.cast(reduce("sum", t.apply("multiply", rows, columns, shape=(*batch, m, n, k)), [-1]), dtype)
    if a.dtype != b.dtype:
        a, b = t.cast(a, "float32"), t.cast(b, "float32")
    if dims.product(b.shape[:-2]) == 1:
        rows = dims.product((*batch, m))
        if dtype == b.dtype and packing.can_pack(matrix := t.reshape(b, (b.shape[-2], n)), b.shape[-2]):
            return packing.product(t.reshape(a, (rows, b.shape[-2])), 1, matrix)
        return matrix_product(t.reshape(a, (rows, k)), t.reshape(b, (b.shape[-2], n)), dtype)
    if picked := _picked_product(a, b, dtype) or _picked_product(transposed(b), transposed(a), dtype):
        return t.reshape(picked, (*batch, m, n))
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


def spell_window(rank: int, attrs: dict[str, Any]) -> dict[str, Any]:
    """One number for each axis, and for `padding` those before the axes and then those after."""
    for key in {"pool_size", "strides", "padding", "output_padding", "dilation", "output_size"} & set(attrs):
        given, length = attrs[key], rank * (2 if key == "padding" else 1)
        if given is not None:
            given = tuple(map(dims.as_dim, given if isinstance(given, Iterable) else [given]))
            attrs[key] = given * (length // len(given)) if given and length % len(given) == 0 else given
    return {**attrs, "out_layout": attrs["out_layout"] or attrs.get("layout") or attrs["data_layout"]}


def _conv_type(rank: int, data: types.StructInfo, weight: types.StructInfo, **attrs: Any) -> types.StructInfo:
    x, w, names = tensor(data), tensor(weight), AXES[-rank:]
    dtype = types.dtype_name(attrs["out_dtype"]) or rules.common_dtype(x, w)
    layouts = [sorted(attrs[name]) for name in ("data_layout", "out_layout", "kernel_layout")]
    if layouts != [sorted(each + names) for each in ("NC", "NC", "OI")] or {x.ndim, w.ndim} - {rank + 2, -1}:
        raise Mismatch(f"expected tensors of rank {rank + 2}, in layouts that order NC{names} and OI{names}")
    strides, padding, dilation, groups = map(attrs.__getitem__, ("strides", "padding", "dilation", "groups"))
    if not len(strides) == len(dilation) == rank == len(padding) / 2 or min(*strides, *dilation, groups) < 1:
        raise Mismatch(f"strides and dilation are {rank} positive numbers; padding is up to {2 * rank}")
    least = min(dims.bounds(amount)[0] for amount in padding)
    demand(least >= 0, "padding cannot be negative; cut the image with R.strided_slice")
    if x.dims is None or w.dims is None:
        return shaped(None, dtype, rank + 2)
    image = dict(zip(attrs["data_layout"], x.dims, strict=True))
    kernel = dict(zip(attrs["kernel_layout"], w.dims, strict=True))
    rules.require_equal(image["C"], kernel["I"] * groups, "the channels of data and weight")
    if not dims.may_equal(kernel["O"] % groups, 0):
        raise Mismatch(f"{kernel['O']} output channels do not divide into {groups} groups")
    result = {"N": image["N"], "C": kernel["O"]}
    for axis, name in enumerate(names):
        reach = dilation[axis] * (kernel[name] - 1) + 1
        result[name] = (image[name] + padding[axis] + padding[axis + rank] - reach) // strides[axis] + 1
    return shaped([result[name] for name in attrs["out_layout"]], dtype)


def _numpy_conv(
    x: np.ndarray, w: np.ndarray, strides: Any, padding: Any, dilation: Any, groups: int, **layouts: str
) -> np.ndarray:
    names, taps = AXES[-(rank := len(strides)) :], "ijk"[:rank]
    x = np.einsum(f"{layouts['data_layout']}->NC{names}", x)
    w = np.einsum(f"{layouts['kernel_layout']}->OI{names}", w)
    padded = np.pad(x, ((0, 0), (0, 0), *(padding[axis::rank] for axis in range(rank))))
    reach = [step * (size - 1) + 1 for step, size in zip(dilation, w.shape[2:], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, tuple(range(2, 2 + rank)))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilation))]
    exact = np.float64 if x.dtype.kind == "f" else np.int64
    parts = zip(np.split(windows, groups, 1), np.split(w.astype(exact), groups), strict=True)
    result = np.concatenate([np.einsum(f"nc{names}{taps},oc{taps}->no{names}", *part) for part in parts], 1)
    return np.einsum(f"NC{names}->{layouts['out_layout']}", result)


def _patches(x: t.Tensor, attrs: Any, first: int, taps: Sequence[Dim], image: Sequence[Dim]) -> t.Tensor:
    """The image's axes start at `first`. There they become the taps, and the positions follow all axes."""
    rank, moves = len(taps), [{axis: 1} for axis in range(x.rank)]
    for n, axis in enumerate(range(first, first + rank)):
        margins = (t.literal(0, rules.with_axis(x.shape, axis, p), x.dtype) for p in attrs.padding[n::rank])
        x = slices.joined([next(margins), x, next(margins)], axis)
        moves[axis] = {axis: attrs.dilation[n], x.rank + n: attrs.strides[n]}
    shape = (*x.shape[:first], *taps, *x.shape[first + rank :], *image)
    return t.affine(x, shape, [(0, move) for move in moves])


def _sum_of_taps(patches: t.Tensor, filters: t.Tensor, taps: Sequence[int]) -> t.Tensor:
    """Each channel by its own filter. The patches' last axes are the taps and the channels."""
    terms, filters = [], t.reshape(filters, (*taps, patches.shape[-1]))
    for tap in itertools.product(*map(range, taps)):
        own = ({a: (n, 1, 1) for a, n in enumerate(tap, x.rank - 1 - len(tap))} for x in (patches, filters))
        terms.append(t.apply("multiply", *map(t.window, (patches, filters), own)))
    return functools.reduce(functools.partial(t.apply, "add"), terms)


def _lower_conv(call: Call, x: t.Tensor, w: t.Tensor) -> t.Tensor:
    """A matrix product of the weights with the image's patches."""
    attrs, result, rank = call.attrs, call.struct_info, x.rank - 2
    names, groups = AXES[-rank:], attrs.groups
    batch, outputs, *image = (result.dims[attrs.out_layout.index(name)] for name in f"NC{names}")
    inputs, *taps = (w.shape[attrs.kernel_layout.index(name)] for name in f"I{names}")
    depth = dims.product((inputs, *taps))

    def laid(x: t.Tensor, layout: str, wanted: str) -> t.Tensor:
        return t.permute(x, list(map(layout.index, wanted)))

    is_depthwise = (groups, inputs) == (outputs, 1) and groups > 1 and dims.bounds(depth)[1] <= _MOST_TAPS
    if x.dtype == w.dtype == result.dtype and packing.can_pack(w, depth) and (groups == 1 or is_depthwise):
        # With the channels last, a patch is a few runs of memory, which a kernel reads in place.
        patches = _patches(laid(x, attrs.data_layout, f"N{names}C"), attrs, 1, taps, image)
        patches = t.permute(patches, [0, *range(rank + 2, 2 * rank + 2), *range(1, rank + 2)])
        filters = t.reshape(laid(w, attrs.kernel_layout, f"{names}IO"), (depth, outputs))
        if is_depthwise:
            flat = _sum_of_taps(patches, packing.in_panels(filters, outputs), taps)
        else:
            runs = *patches.shape[:-2], dims.product(patches.shape[-2:])
            patches = t.reshape(patches, runs) if attrs.dilation[-1] == 1 else patches
            flat = packing.product(patches, rank + 1, filters)
        t.base_of(flat).keeps_layout = True
        return laid(t.reshape(flat, (batch, *image, outputs)), f"N{names}C", attrs.out_layout)
    patches = _patches(laid(x, attrs.data_layout, f"NC{names}"), attrs, 2, taps, image)
    filters = t.reshape(laid(w, attrs.kernel_layout, f"OI{names}"), (groups, outputs // groups, depth))
    columns = t.reshape(patches, (batch, groups, depth, dims.product(image)))
    flat = product(filters, columns, (batch, groups), result.dtype)
    return laid(t.reshape(flat, (batch, outputs, *image)), f"NC{names}", attrs.out_layout)


def _declare_convolution(rank: int) -> Callable[..., Call]:
    name, names, rule = f"nn.conv{rank}d", AXES[-rank:], functools.partial(_conv_type, rank)

    @operator(name, rule, reference=_numpy_conv, lower=_lower_conv, spell_out=_spell_dtype)
    def convolve(
        data: Any, weight: Any, strides: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
        data_layout: str = f"NC{names}", kernel_layout: str = f"OI{names}", out_layout: str | None = None,
        out_dtype: Any = None,
    ) -> Call:  # fmt: skip
        """`padding` is one amount, one for each axis, or those before the axes and then those after."""
        window = {"strides": strides, "padding": padding, "dilation": dilation}
        layouts = {"data_layout": data_layout, "kernel_layout": kernel_layout, "out_layout": out_layout}
        attrs = spell_window(rank, {**window, "groups": rules.integer(groups), **layouts})
        return call(name, data, weight, **attrs, out_dtype=types.dtype_name(out_dtype) or "void")

    return convolve


conv1d, conv2d, conv3d = map(_declare_convolution, (1, 2, 3))

# Patterns written for Relay name this operator without the prefix. Nothing can type or run it.
Op.registry["nn.conv2d"] = Op("nn.conv2d", None, {})
