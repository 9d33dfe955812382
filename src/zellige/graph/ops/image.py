"""Operators that move a window over a signal, an image or a volume: padding, pooling and resizing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zellige.graph import dims, types
from zellige.graph.dims import Dim
from zellige.graph.nodes import Expr
from zellige.graph.ops import composing as c
from zellige.graph.ops import elementwise as e
from zellige.graph.ops import reductions, registry, rules
from zellige.graph.ops.composing import composite, dtype_of, like, shape_of
from zellige.graph.ops.creation import arange
from zellige.graph.ops.products import AXES, matmul, spell_window
from zellige.graph.ops.rules import demand
from zellige.graph.ops.slices import take

_MOST_TAPS = 25


def _clamped(places: Expr, length: Dim) -> Expr:
    return e.minimum(e.maximum(places, like(0, places)), like(length - 1, places))


def pad_axis(x: Expr, axis: int, before: Dim, after: Dim, mode: str, value: Any = 0) -> Expr:
    if mode == "constant" or before == after == 0:
        return c.padded(x, axis, before, after, value)
    demand(mode in ("reflect", "replicate", "circular"), f"there is no padding mode {mode!r}")
    length = shape_of(x)[axis]
    places, period = arange(-before, length + after), 2 * length - 2 if mode == "reflect" else length
    if mode != "replicate":
        places = e.floor_mod(places, like(dims.maximum(period, 1), places))
    if mode == "reflect":
        places = e.minimum(places, like(period, places) - places)
    return take(x, _clamped(places, length), axis)


def _spell_pad(attrs: dict[str, Any]) -> dict[str, Any]:
    mode, value = attrs["pad_mode"], attrs["pad_value"]
    if isinstance(value, str) or not isinstance(mode, str):  # Older releases of Relax take the value first.
        mode, value = value if isinstance(value, str) else "constant", 0 if isinstance(mode, str) else mode
    value = value.array.item() if hasattr(value, "array") else value
    return {**attrs, "pad_mode": mode, "pad_value": value}


@composite("nn.pad", spell=_spell_pad)
def pad(data: Any, pad_width: Any, pad_mode: Any = "constant", pad_value: Any = 0.0) -> Expr:
    """`pad_width` has the amounts before and after the first axis, then the second, and so on."""
    demand(len(pad_width) == 2 * len(shape_of(data)), "expected two amounts for each axis")
    for axis in reversed(range(len(shape_of(data)))):
        data = pad_axis(data, axis, pad_width[2 * axis], pad_width[2 * axis + 1], pad_mode, pad_value)
    return data


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    before: Dim
    after: Dim
    dilation: int
    ceil_mode: bool

    def pooled(self, x: Expr, axis: int, is_max: bool, filler: Any) -> Expr:
        size, stride, before, after, dilation, ceil_mode = self
        demand(min(size, stride, dilation) > 0, "sizes, strides and dilations must be positive")
        length, reach = shape_of(x)[axis] + before + after, dilation * (size - 1) + 1
        count = dims.maximum((length - reach) // stride + 1, 0)
        if ceil_mode:  # The last window may pass the padding, but cannot start in it.
            last_start = dims.minimum(length - reach + stride - 1, length - after - 1)
            count = dims.maximum(last_start // stride + 1, 0)
        x = c.padded(x, axis, before, after, filler)
        x = c.padded(x, axis, 0, (stride - 1) * ceil_mode, filler * is_max)
        if size <= _MOST_TAPS:
            taps = [c.window(x, axis, tap * dilation, count, stride) for tap in range(size)]
            return functools.reduce(e.maximum if is_max else e.add, taps)
        places = c.along(arange(0, count * stride, stride), 0, 2) + arange(0, reach, dilation)
        return (reductions.max if is_max else reductions.sum)(take(x, places, axis), axis + 1)


def slides(layout: str, sizes: Any, strides: Any, padding: Any, dilation: Any, ceil: Any) -> dict[int, Slide]:
    """For each axis of `layout` but the batch and the channels."""
    rank = len(layout) - 2
    demand(len(sizes) == len(strides) == len(dilation) == rank == len(padding) / 2, f"expected {rank} axes")
    rows = zip(AXES[-rank:], sizes, strides, padding[:rank], padding[rank:], dilation, strict=True)
    return {layout.index(name): Slide(*row, bool(ceil)) for name, *row in rows}  # type: ignore[call-arg]


def pooled(x: Expr, moves: dict[int, Slide], reduction: str = "sum") -> Expr:
    """The "sum" or the "max" of each window."""
    for axis, slide in moves.items():
        x = slide.pooled(x, axis, reduction == "max", rules.neutral(reduction, dtype_of(x)))
    return x


def _avg_pool(x: Expr, moves: dict[int, Slide], counts_padding: bool) -> Expr:
    total = pooled(c.wide(x), moves)
    if not any(s.ceil_mode or (not counts_padding and (s.before, s.after) != (0, 0)) for s in moves.values()):
        return total / like(math.prod(slide.size for slide in moves.values()), total)
    counts = []
    for axis, slide in moves.items():
        ones = c.filled([shape_of(x)[axis]], 1, dtype_of(total))
        counts.append(c.along(slide.pooled(ones, 0, False, int(counts_padding)), axis, len(shape_of(x))))
    return total / functools.reduce(e.multiply, counts)


def _check_layouts(x: Expr, rank: int, *layouts: str) -> None:
    names = "NC" + AXES[-rank:]
    fits = len(shape_of(x)) == len(names) and all(sorted(layout) == sorted(names) for layout in layouts)
    demand(fits, f"expected a tensor of rank {len(names)}, in a layout that orders {names}")


def _relaid(x: Expr, layout: str, out_layout: str) -> Expr:
    return c.permute(x, [layout.index(name) for name in out_layout])


def _adaptive_means(x: Expr, axis: int, count: Dim) -> Expr:
    shape = shape_of(x)
    if (length := shape[axis]) % count == 0:
        return reductions.mean(c.reshape(x, rules.with_axis(shape, axis, count, length // count)), axis + 1)
    scaled, parts = c.along(arange(count), 0, 2) * c.cast(length, "int64"), c.cast(count, "int64")
    first, end = (e.floor_divide(scaled + like(n, parts), parts) for n in (0, length + count - 1))
    places, trailing = first + arange(length // count + 2), (1,) * (len(shape) - axis - 1)
    is_inside = c.reshape(places < end, shape_of(places) + trailing)
    total = reductions.sum(e.where(is_inside, take(x, _clamped(places, length), axis), like(0, x)), axis + 1)
    return total / c.along(like(c.reshape(end - first, [count]), x), axis, len(shape))


def _declare_pools(rank: int) -> None:
    usual, spell = "NC" + AXES[-rank:], functools.partial(spell_window, rank)

    def declare(name: str, pool: Callable[..., Expr]) -> None:
        @composite(f"nn.{name}_pool{rank}d", spell=spell)
        def pooling(
            data: Any, pool_size: Any = 1, strides: Any = 1, padding: Any = 0, dilation: Any = 1,
            ceil_mode: bool = False, count_include_pad: bool = False, layout: str = usual,
            out_layout: Any = None,
        ) -> Expr:  # fmt: skip
            _check_layouts(data, rank, layout, out_layout)
            moves = slides(layout, pool_size, strides, padding, dilation, ceil_mode)
            return _relaid(like(pool(data, moves, count_include_pad), data), layout, out_layout)

    declare("max", lambda x, moves, counts_padding: pooled(x, moves, "max"))
    declare("avg", _avg_pool)

    @composite(f"nn.adaptive_avg_pool{rank}d", spell=spell)
    def adaptive(data: Any, output_size: Any = None, layout: str = usual, out_layout: Any = None) -> Expr:
        _check_layouts(data, rank, layout, out_layout)
        x = c.wide(data)
        for name, count in zip(usual[2:], output_size or (), strict=bool(output_size)):
            demand(count > 0, "the output size must be positive")
            x = _adaptive_means(x, layout.index(name), count)
        return _relaid(like(x, data), layout, out_layout)


def _overlapped(x: Expr, axis: int, stride: int, dilation: int) -> Expr:
    """Taps lie along `axis`, positions along the next. Each adds to `position * stride + tap * dilation`."""
    head, (taps, length), tail = shape_of(x)[:axis], shape_of(x)[axis : axis + 2], shape_of(x)[axis + 2 :]
    x = c.padded(c.reshape(x, (*head, taps, 1, length, *tail)), axis + 1, 0, dilation - 1, 0)
    turns = dims.ceildiv(reach := (taps - 1) * dilation + 1, stride)
    x = c.reshape(x, (*head, taps * dilation, length, *tail))
    x = c.padded(x, axis, 0, turns * stride - taps * dilation, 0)
    # The taps of one turn fall on different places.
    runs = (c.swap(c.window(x, axis, turn * stride, stride), axis, axis + 1) for turn in range(turns))
    moved = [c.padded(run, axis, turn, turns - 1 - turn, 0) for turn, run in enumerate(runs)]
    total = c.reshape(functools.reduce(e.add, moved), (*head, (length + turns - 1) * stride, *tail))
    return c.padded(total, axis, 0, reach - turns * stride, 0)


def _declare_transposed_convolution(rank: int) -> None:
    names = AXES[-rank:]

    @composite(f"nn.conv{rank}d_transpose", 2, functools.partial(spell_window, rank))
    def convolve(
        data: Any, weight: Any, strides: Any = 1, padding: Any = 0, output_padding: Any = 0,
        dilation: Any = 1, groups: int = 1, data_layout: str = f"NC{names}",
        kernel_layout: str = f"IO{names}", out_layout: Any = None, out_dtype: Any = None,
    ) -> Expr:  # fmt: skip
        _check_layouts(data, rank, data_layout, out_layout)
        _check_layouts(weight, rank, kernel_layout.replace("I", "N").replace("O", "C"))
        x, w = _relaid(data, data_layout, f"NC{names}"), _relaid(weight, kernel_layout, f"IO{names}")
        (batch, channels, *image), (inputs, outputs, *taps) = shape_of(x), shape_of(w)
        moves = slides(f"NC{names}", [rules.integer(n) for n in taps], strides, padding, dilation, False)
        demand(min(*strides, *dilation, groups) > 0, "strides, dilation and groups must be positive")
        rules.require_equal(channels, inputs, "the channels of data and weight")
        filters = c.swap(c.reshape(w, (groups, inputs // groups, outputs * dims.product(taps))), 1, 2)
        pixels = c.reshape(x, (batch, groups, inputs // groups, dims.product(image)))
        dtype = types.dtype_name(out_dtype) or rules.common_dtype(data.struct_info, weight.struct_info)
        y = c.reshape(matmul(filters, pixels, types.widened(dtype)), (batch, groups * outputs, *taps, *image))
        y = c.permute(y, [0, 1, *(axis + side for axis in moves for side in (0, rank))])
        for (axis, slide), extra in zip(moves.items(), output_padding, strict=True):
            y = _overlapped(y, axis, slide.stride, slide.dilation)
            y = c.padded(y, axis, -slide.before, extra - slide.after, 0)
        return _relaid(c.cast(y, dtype), f"NC{names}", out_layout)


for _rank in 1, 2, 3:
    _declare_pools(_rank)
    _declare_transposed_convolution(_rank)

_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "floor": e.floor,
    "ceil": e.ceil,
    "round": e.round,
    "round_prefer_floor": lambda at: e.ceil(at - like(0.5, at)),
    "round_prefer_ceil": lambda at: e.floor(at + like(0.5, at)),
}


def source_positions(length: Dim, size: Dim, mode: str, scale: float | None = None) -> Expr:
    """Where on an axis of `length` each of `size` new elements lies. `scale` is by default their ratio."""
    at, old, new, half, one = (c.cast(x, "float32") for x in (arange(size), length, size, 0.5, 1))
    exact = new if scale is None else old * like(scale, at)

    def shrunk(x: Expr) -> Expr:
        return x * old / new if scale is None else x / like(scale, at)

    centred = shrunk(at + half) - half
    modes = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old * half * (one - new / exact),
        "pytorch_half_pixel": e.where(new > one, centred, like(0, at)),
        "align_corners": e.where(new > one, at * (old - one) / (new - one), like(0, at)),
        "asymmetric": shrunk(at),
        "tf_half_pixel_for_nn": shrunk(at + half),
    }
    demand(mode in modes, f"the coordinate transformation {mode!r} is not supported")
    return modes[mode]


def sampled(x: Expr, axis: int, at: Expr, method: str, rounding: str, alpha: float, excludes: Any) -> Expr:
    """`x` between its elements. If `excludes`, a cubic gives no weight to places outside the axis."""
    length, rank = shape_of(x)[axis], len(shape_of(x))
    if method == "nearest_neighbor":
        demand(rounding in _ROUNDINGS, f"there is no rounding method {rounding!r}")
        return take(x, _clamped(_ROUNDINGS[rounding](at).astype("int64"), length), axis)
    demand(method in ("linear", "cubic"), f"there is no method {method!r}")
    demand(types.is_float(dtype_of(x)), "only floating-point tensors can be interpolated")
    x, base, one, terms, weights = c.wide(x), e.floor(at), like(1, at), [], []
    for step in (0, 1) if method == "linear" else (-1, 0, 1, 2):
        d, place = e.abs(at - base - like(step, at)), (base + like(step, at)).astype("int64")
        weight, inside = one - d, _clamped(place, length)
        if method == "cubic":
            near, far = (like(alpha + 2, d) * d * d - d - one), like(alpha, d) * e.square(d - like(2, d))
            weight = (near if step in (0, 1) else far) * (d - one)
        weights.append(e.where(e.equal(place, inside), weight, like(0, d)) if excludes else weight)
        terms.append(take(x, inside, axis) * c.along(like(weights[-1], x), axis, rank))
    total = functools.reduce(e.add, terms)
    return total / c.along(like(functools.reduce(e.add, weights), x), axis, rank) if excludes else total


def _spell_size(given: dict[str, Any]) -> dict[str, Any]:
    size = given["size"] if isinstance(given["size"], Sequence | Expr) else [given["size"]]
    return {**given, "size": size if isinstance(size, Expr) else rules.as_shape([*size] * (2 // len(size)))}


@composite("image.resize2d", 2, _spell_size)
def resize2d(
    data: Any, size: Any, roi: Any = None, layout: str = "NCHW", method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel", rounding_method: str = "round",
    cubic_alpha: float = -0.75, cubic_exclude: int = 0, extrapolation_value: float = 0.0,
    out_dtype: Any = None,
) -> Expr:  # fmt: skip
    """`roi` and `extrapolation_value` belong to "tf_crop_and_resize", which is refused."""
    _check_layouts(data, 2, layout)
    demand(len(size) == 2, "the size is a height and a width")
    x = data
    for axis, extent in zip(map(layout.index, "HW"), size.dims, strict=True):
        at = source_positions(shape_of(x)[axis], extent, coordinate_transformation_mode)
        x = sampled(x, axis, at, method, rounding_method, cubic_alpha, cubic_exclude)
    return c.cast(x, types.dtype_name(out_dtype) or dtype_of(data))


registry.offer_in(globals(), "image")
