"""Matrix products: plain, by experts, with packed weights, and as convolutions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.errors import ArgumentError
from zellige.graph import dims, types
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Expr, Op
from zellige.graph.ops import checks, rules, shapes, slices
from zellige.graph.ops import composing as c
from zellige.graph.ops import elementwise as e
from zellige.graph.ops.deferred import factors, indices, row_kernels, t
from zellige.graph.ops.reductions import reduce
from zellige.graph.ops.registry import offer, typed
from zellige.graph.ops.rules import Mismatch, demand, shaped

_MOST_TAPS = 64
AXES = "DHW"
"""In layouts, the letters of a volume's axes. An image has the last two."""


def _numpy_matmul(a: np.ndarray, b: np.ndarray, out_dtype: str) -> np.ndarray:
    wide = dtypes.parse(types.dtype_name(out_dtype) or a.dtype)
    exact = np.float64 if wide.is_float else wide.as_numpy()
    return a.astype(exact) @ b.astype(exact)


def matrix_product(a: t.Tensor, b: t.Tensor, dtype: str, routing: str = "", *route: t.Tensor) -> t.Tensor:
    """A matrix times a matrix, or with a `routing` one of several. Packed weights stay packed."""
    weights, (*_, k, n), bits, right = t.storage_of(t.transposed(b)), b.shape, 0, [b]
    if isinstance(weights, t.Unpacked) and weights.shape[1] == k and not (routing and n % 16):
        bits, right = 32 * weights.words.shape[1] // k, [weights.words, weights.scales]
    return t.Matmul([a, *right, *route], (a.shape[0], n), dtype, bits=bits, routing=routing)


def _picked_product(a: t.Tensor, b: t.Tensor, dtype: str) -> t.Tensor | None:
    """`a @ b` for batches of one row, if `b` is matrices that were taken from a stack. None is copied."""
    for turn in (lambda x: x, t.transposed):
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
        columns = t.reshape(t.transposed(t.cast(b, wide)), (*b.shape[:-2], 1, n, k))
        return t.cast(reduce("sum", t.apply("multiply", rows, columns, shape=(*batch, m, n, k)), [-1]), dtype)
    if a.dtype != b.dtype:
        a, b = t.cast(a, "float32"), t.cast(b, "float32")
    if dims.product(b.shape[:-2]) == 1:
        rows = dims.product((*batch, m))
        if dtype == b.dtype and factors.can_pack(matrix := t.reshape(b, (b.shape[-2], n)), b.shape[-2]):
            return factors.product(t.reshape(a, (rows, b.shape[-2])), 1, matrix)
        return matrix_product(t.reshape(a, (rows, k)), t.reshape(b, (b.shape[-2], n)), dtype)
    if picked := _picked_product(a, b, dtype) or _picked_product(t.transposed(b), t.transposed(a), dtype):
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


@typed("matmul", _numpy_matmul, _lower_matmul, spell_out=_spell_dtype)
def matmul(x1: rules.Tensor, x2: rules.Tensor, out_dtype: Any = None) -> types.StructInfo:
    dtype = types.dtype_name(out_dtype) or rules.common_dtype(x1, x2)
    a, b, ranks = x1.dims, x2.dims, (x1.ndim, x2.ndim)
    demand(0 not in ranks and dtype != "bool", "expected numeric tensors of at least one axis")
    ndim = -1 if -1 in ranks else max(*ranks, 2) - ranks.count(1)
    if a is None or b is None:
        return shaped(None, dtype, ndim)
    rules.require_equal(a[-1], b[-2 if len(b) > 1 else 0], "the contracted dimensions")
    batch = rules.broadcast(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    return shaped(None if batch is None else batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ()), dtype, ndim)


def linear(data: Any, weight: Any, bias: Any = None, out_dtype: Any = None) -> Call:
    """`data @ weight.T + bias`."""
    result = matmul(data, shapes.permute_dims(weight), out_dtype)
    return result if bias is None else result + bias


offer("linear", linear)


def _numpy_grouped(x: np.ndarray, weights: np.ndarray, ends: np.ndarray) -> np.ndarray:
    if np.diff([0, *ends, len(x)]).min() < 0:
        raise ArgumentError("the experts' ends fall, or pass the last row")
    *parts, rest = np.split(x.astype(np.float64), ends)
    return np.concatenate([*map(np.matmul, parts, weights), np.zeros((len(rest), weights.shape[2]))])


@typed("grouped_matmul", _numpy_grouped, lambda call, x, w, ends: matrix_product(x, w, x.dtype, "ends", ends))
def grouped_matmul(x: rules.Tensor, weights: rules.Tensor, ends: rules.Tensor) -> types.StructInfo:
    """`x[ends[e - 1] : ends[e]] @ weights[e]` for each `e`, one below the other, and then zeros."""
    given: Any = [each.dims or () for each in (x, weights, ends)]
    demand([*map(len, given)] == [2, 3, 1], "expected declared shapes of two, three and one axes")
    (m, depth), (experts, k, n), (count,) = given
    demand(all(type(size) is int and size for size in given[1]), "the weights need constant sizes above 0")
    demand(rules.common_dtype(x, weights) in types.MATRIX_DTYPES, "expected floats of 16 or 32 bits")
    demand(ends.dtype == "int32", "the ends must be int32")
    rules.require_equal(depth, k, "the contracted dimensions")
    rules.require_equal(count, experts, "the numbers of ends and of weights")
    return shaped((m, n), x.dtype)


def _numpy_sums(a: np.ndarray, b: np.ndarray, ends: np.ndarray) -> np.ndarray:
    parts = (np.split(x.astype(np.float64), ends)[:-1] for x in (a, b))
    return np.stack([left.T @ right for left, right in zip(*parts, strict=True)])


def _lower_sums(call: Call, a: Any, b: Any, ends: Any) -> Any:
    program = t.Tailored(row_kernels.grouped_sums, a.shape[0], (*call.struct_info.dims, a.dtype))
    return t.call_kernel(program, (a, b, ends, None), [(call.struct_info.dims, a.dtype)])[0]


@typed("grouped_sums", _numpy_sums, _lower_sums)
def grouped_sums(a: rules.Tensor, b: rules.Tensor, ends: rules.Tensor) -> types.StructInfo:
    """`a[rows].T @ b[rows]` for the rows of each expert: the gradient of `grouped_matmul`'s weights."""
    (m, k), (rows, n), (experts,) = (each.dims or () for each in (a, b, ends))
    demand(all(type(size) is int and size for size in (experts, k, n)), "only the rows may vary or be none")
    demand(rules.common_dtype(a, b) in types.MATRIX_DTYPES and ends.dtype == "int32", "it has other dtypes")
    rules.require_equal(m, rows, "the numbers of rows")
    return shaped((experts, k, n), a.dtype)


@c.composite("unpack_weight", 2, then=lambda x, *parts: t.Unpacked([x], x.shape, x.dtype, "copy", *parts))
def unpack_weight(words: Any, scales: Any, n: int, k: int, dtype: Any = "float32") -> Expr:
    """The weight `(n, k)` that `zellige.kernels.pack_weight` packed. A product with it reads the words."""
    sizes: Any = (*c.shape_of(words), *c.shape_of(scales), n := rules.integer(n), k := rules.integer(k))
    are_constant = all(type(size) is int and size > 0 for size in sizes)
    demand(len(sizes) == 8 and are_constant, "expected constant sizes")
    panels, length, groups = -(-n // 16), sizes[1], sizes[4]
    fits = sizes[:6] == (panels, length, 16, panels, groups, 16) and k in (4 * length, 8 * length)
    demand(fits and k % (32 * groups) == 0 and c.dtype_of(words) == "int32", "it is no packed weight")
    bits = 32 * length // k
    shape = panels, 16, length // 4, 16 // bits, 4, 2
    shifts = c.positions(shape, 3) * c.cast(bits, "int64") + c.positions(shape, 5) * c.cast(16, "int64")
    fields = e.right_shift(c.reshape(c.swap(words, 1, 2), (*shape[:3], 1, 4, 1)), c.like(shifts, words))
    steps = e.bitwise_and(fields, c.like(2**bits - 1, words)) - c.like(2 ** (bits - 1), words)
    units = c.cast(c.reshape(c.swap(scales, 1, 2), (panels * 16, groups, 1)), "float32")
    whole = c.like(c.reshape(steps, (panels * 16, groups, k // groups)), units) * units
    return c.cast(c.window(c.reshape(whole, (panels * 16, k)), 0, 0, n), dtype)


def spell_window(rank: int, attrs: dict[str, Any]) -> dict[str, Any]:
    """One number for each axis, and for `padding` those before the axes and then those after."""
    for key in {"pool_size", "strides", "padding", "output_padding", "dilation", "output_size"} & set(attrs):
        given, length = attrs[key], rank * (2 if key == "padding" else 1)
        if given is not None:
            given = tuple(map(dims.as_dim, given if isinstance(given, Iterable) else [given]))
            attrs[key] = given * (length // len(given)) if given and length % len(given) == 0 else given
    return {**attrs, "out_layout": attrs["out_layout"] or attrs.get("layout") or attrs["data_layout"]}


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
    return sum(terms[1:], terms[0])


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
    if x.dtype == w.dtype == result.dtype and factors.can_pack(w, depth) and (groups == 1 or is_depthwise):
        # With the channels last, a patch is a few runs of memory, which a kernel reads in place.
        patches = _patches(laid(x, attrs.data_layout, f"N{names}C"), attrs, 1, taps, image)
        patches = t.permute(patches, [0, *range(rank + 2, 2 * rank + 2), *range(1, rank + 2)])
        filters = t.reshape(laid(w, attrs.kernel_layout, f"{names}IO"), (depth, outputs))
        if is_depthwise:
            flat = _sum_of_taps(patches, factors.in_panels(filters, outputs), taps)
        else:
            runs = *patches.shape[:-2], dims.product(patches.shape[-2:])
            patches = t.reshape(patches, runs) if attrs.dilation[-1] == 1 else patches
            flat = factors.product(patches, rank + 1, filters)
        t.base_of(flat).keeps_layout = True
        return laid(t.reshape(flat, (batch, *image, outputs)), f"N{names}C", attrs.out_layout)
    patches = _patches(laid(x, attrs.data_layout, f"NC{names}"), attrs, 2, taps, image)
    filters = t.reshape(laid(w, attrs.kernel_layout, f"OI{names}"), (groups, outputs // groups, depth))
    columns = t.reshape(patches, (batch, groups, depth, dims.product(image)))
    flat = product(filters, columns, (batch, groups), result.dtype)
    return laid(t.reshape(flat, (batch, outputs, *image)), f"NC{names}", attrs.out_layout)


def _declare_convolution(rank: int) -> None:
    names, spell = AXES[-rank:], functools.partial(spell_window, rank)

    @typed(f"nn.conv{rank}d", _numpy_conv, _lower_conv, spell, spell_out=_spell_dtype)
    def convolve(
        data: rules.Tensor, weight: rules.Tensor, strides: Any = 1, padding: Any = 0, dilation: Any = 1,
        groups: int = 1, data_layout: str = f"NC{names}", kernel_layout: str = f"OI{names}",
        out_layout: Any = None, out_dtype: Any = None,
    ) -> types.StructInfo:  # fmt: skip
        """`padding` is one amount, one for each axis, or those before the axes and then those after."""
        dtype = types.dtype_name(out_dtype) or rules.common_dtype(data, weight)
        layouts = [sorted(each) for each in (data_layout, out_layout, kernel_layout)]
        fits = layouts == [sorted(each + names) for each in ("NC", "NC", "OI")]
        fits &= {data.ndim, weight.ndim} <= {rank + 2, -1}
        demand(fits, f"expected tensors of rank {rank + 2}, in layouts that order NC{names} and OI{names}")
        fits = len(strides) == len(dilation) == rank == len(padding) / 2
        fits &= min(*strides, *dilation, groups) > 0
        demand(fits, f"strides and dilation are {rank} positive numbers; padding is up to {2 * rank}")
        least = min(dims.bounds(amount)[0] for amount in padding)
        demand(least >= 0, "padding cannot be negative; cut the image with R.strided_slice")
        if data.dims is None or weight.dims is None:
            return shaped(None, dtype, rank + 2)
        image = dict(zip(data_layout, data.dims, strict=True))
        kernel = dict(zip(kernel_layout, weight.dims, strict=True))
        rules.require_equal(image["C"], kernel["I"] * groups, "the channels of data and weight")
        if not dims.may_equal(kernel["O"] % groups, 0):
            raise Mismatch(f"{kernel['O']} output channels do not divide into {groups} groups")
        result = {"N": image["N"], "C": kernel["O"]}
        for axis, name in enumerate(names):
            reach = dilation[axis] * (kernel[name] - 1) + 1
            result[name] = (image[name] + padding[axis] + padding[axis + rank] - reach) // strides[axis] + 1
        return shaped([result[name] for name in out_layout], dtype)


for _rank in 1, 2, 3:
    _declare_convolution(_rank)

# Patterns written for Relay name this operator without the prefix. Nothing can type or run it.
Op.registry["nn.conv2d"] = Op("nn.conv2d", None, {})
