"""Small operators that are a few others: predicates, activations, statistics and `einsum`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from zellige import dtypes
from zellige.graph import dims, types
from zellige.graph.nodes import Expr
from zellige.graph.ops import composing as c
from zellige.graph.ops import creation, products, reductions, rules, slices
from zellige.graph.ops import elementwise as e
from zellige.graph.ops.composing import composite, dtype_of, like, shape_of
from zellige.graph.ops.rules import demand


def _complement(x: Expr) -> Expr:
    dtype = dtypes.parse(dtype_of(x))
    demand(not dtype.is_float, f"expected integers, got {dtype}")
    return e.logical_not(x) if dtype == "bool" else like(-1 if dtype.is_signed else dtype.highest, x) - x


def _filler(value: int) -> Callable[..., Expr]:
    return lambda x, dtype=None: c.filled(shape_of(x), value, types.dtype_name(dtype) or dtype_of(x))


bitwise_not = composite("bitwise_not")(lambda x: _complement(x))
isnan = composite("isnan")(lambda x: e.not_equal(x, x))
isinf = composite("isinf")(lambda x: e.equal(e.abs(c.wide(x)), like(math.inf, c.wide(x))))
isfinite = composite("isfinite")(lambda x: e.abs(c.wide(x)) < like(math.inf, c.wide(x)))
sign = composite("sign")(lambda x: e.where(isnan(x), x, like(x > like(0, x), x) - like(x < like(0, x), x)))
zeros_like, ones_like = composite("zeros_like")(_filler(0)), composite("ones_like")(_filler(1))
std = composite("std")(lambda x, axis=None, keepdims=False: e.sqrt(reductions.variance(x, axis, keepdims)))
leakyrelu = composite("nn.leakyrelu")(lambda data, alpha=0.01: _leaky(data, like(alpha, data)))


def _leaky(x: Expr, slope: Expr) -> Expr:
    return e.where(x < like(0, x), x * slope, x)


@composite("shape_to_tensor")
def shape_to_tensor(expr: Any) -> Expr:
    return c.join([c.filled([1], extent, "int64") for extent in expr.dims] or [creation.arange(0)], 0)


@composite("nn.softplus")
def softplus(data: Any, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    scaled = data * like(beta, data)
    return e.where(scaled > like(threshold, data), data, e.log1p(e.exp(scaled)) / like(beta, data))


@composite("argmin")
def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Expr:
    # The complement reverses the order of integers, and unlike negation cannot overflow.
    return reductions.argmax(-x if types.is_float(dtype_of(x)) else _complement(x), axis, keepdims)


def _centre(x: Expr, axes: Sequence[int] | None) -> Expr:
    """The mean less its rounding error, so that equal values deviate from it by exactly zero."""
    rough = reductions.mean(x, axes, True)
    error = reductions.mean(x - rough, axes, True)
    return e.where(e.equal(error, error), rough + error, rough)


def moments(x: Expr, axes: Sequence[int] | None) -> tuple[Expr, Expr, Expr]:
    """`x` less its mean, that mean, and the variance, in a wide dtype."""
    centred = (x := c.wide(x)) - (mean := _centre(x, axes))
    return centred, mean, reductions.mean(e.square(centred), axes, True)


def standardised(x: Expr, axes: Sequence[int], epsilon: float) -> list[Expr]:
    """`x` with mean 0 and variance 1, its mean, and the factor that it took."""
    centred, mean, variance = moments(x, axes)
    scale = e.rsqrt(variance + like(epsilon, variance))
    return [centred * scale, mean, scale]


def _per_channel(function: Callable[..., Expr], x: Expr, vector: Expr | None, axis: int) -> Expr:
    if vector is None:
        return x
    demand(len(shape_of(vector)) == 1, "expected a vector with an element for each channel")
    rules.require_equal(shape_of(x)[axis], shape_of(vector)[0], "the numbers of channels")
    return function(x, like(c.along(c.reshape(vector, [shape_of(x)[axis]]), axis, len(shape_of(x))), x))


def batch_normalised(x: Expr, gamma: Any, beta: Any, mean: Expr, var: Expr, axis: int, eps: float) -> Expr:
    x = c.wide(x)
    scale = _per_channel(e.multiply, e.rsqrt(like(var, x) + like(eps, x)), gamma, 0)
    scaled = _per_channel(e.multiply, _per_channel(e.add, x, -like(mean, x), axis), scale, axis)
    return _per_channel(e.add, scaled, beta, axis)


@composite("nn.batch_norm", 5)
def batch_norm(
    data: Any, gamma: Any, beta: Any, moving_mean: Any, moving_var: Any, axis: int, epsilon: float = 1e-5,
    center: bool = True, scale: bool = True, momentum: float = 0.1, training: bool = True,
) -> Any:  # fmt: skip
    """The result and the next moving statistics. In `training` it takes the batch's own, uncorrected."""
    axis, moving = c.axis_in(data, axis), [moving_mean, moving_var]
    used = moving
    if training:
        others = [a for a in range(len(shape_of(data))) if a != axis]
        used = [c.reshape(x, [shape_of(data)[axis]]) for x in moments(data, others)[1:]]
        pairs = zip(moving, used, strict=True)
        moving = [old * like(1 - momentum, old) + like(new * like(momentum, new), old) for old, new in pairs]
    weights = gamma if scale else None, beta if center else None
    return like(batch_normalised(data, *weights, used[0], used[1], axis, epsilon), data), *moving


@composite("nn.group_norm", 3)
def group_norm(
    data: Any, gamma: Any, beta: Any, num_groups: int, channel_axis: int, axes: Any, epsilon: float = 1e-5,
    center: bool = True, scale: bool = True,
) -> Expr:  # fmt: skip
    """Each group of channels is normalised together with `axes`."""
    shape, axis = shape_of(data), c.axis_in(data, channel_axis)
    others = rules.axes_of([axis, *(rules.integers(axes) or ())], len(shape))[1:]
    demand(num_groups != 0 and dims.may_equal(shape[axis] % num_groups, 0), "the groups must be of one size")
    grouped = c.reshape(data, rules.with_axis(shape, axis, num_groups, shape[axis] // num_groups))
    y = c.reshape(standardised(grouped, [axis + 1, *(a + (a > axis) for a in others)], epsilon)[0], shape)
    y = _per_channel(e.multiply, y, gamma if scale else None, axis)
    return like(_per_channel(e.add, y, beta if center else None, axis), data)


class _Labelled:
    """An operand of `einsum`, with a letter for each axis."""

    def __init__(self, x: Expr, letters: str) -> None:
        demand(len(letters) == len(shape_of(x)), f"the subscripts {letters!r} do not fit their operand")
        while letter := next((n for n in letters if letters.count(n) > 1), None):
            pair = letters.index(letter), letters.rindex(letter)
            order = [axis for axis in range(len(letters)) if axis not in pair]
            *outer, length, other = shape_of(x := c.permute(x, [*order, *pair]))
            rules.require_equal(length, other, f"the lengths of {letter!r}")
            diagonal = creation.arange(length) * c.cast(length + 1, "int64")
            x = slices.take(c.reshape(x, (*outer, length * length)), diagonal, -1)
            letters = "".join(letters[axis] for axis in order) + letter
        self.x, self.letters, self.sizes = x, letters, dict(zip(letters, shape_of(x), strict=True))

    def arranged(self, *groups: Sequence[str]) -> Expr:
        """One axis for each group of letters, after a sum over those in none."""
        kept = [letter for group in groups for letter in group]
        order = [*kept, *(letter for letter in self.letters if letter not in kept)]
        x = c.permute(self.x, list(map(self.letters.index, order)))
        x = reductions.sum(x, range(len(kept), len(order))) if order != kept else x
        return c.reshape(x, [dims.product(map(self.sizes.__getitem__, group)) for group in groups])

    def times(self, other: _Labelled, needed: str) -> _Labelled:
        shared = [letter for letter in self.letters if letter in other.letters]
        batch, summed = [n for n in shared if n in needed], [n for n in shared if n not in needed]
        rows, columns = ([n for n in x.letters if n in needed and n not in shared] for x in (self, other))
        for letter in summed:
            rules.require_equal(self.sizes[letter], other.sizes[letter], f"the lengths of {letter!r}")
        y = products.matmul(self.arranged(*batch, rows, summed), other.arranged(*batch, summed, columns))
        demand(shape_of(y) is not None, "the lengths of equal letters must be equal")
        shape = (*shape_of(y)[:-2], *map(self.sizes.get, rows), *map(other.sizes.get, columns))
        return _Labelled(c.reshape(y, shape), "".join(batch + rows + columns))


@composite("einsum")
def einsum(operands: Any, subscripts: str) -> Expr:
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    demand(left.count(",") + 1 == len(operands), "expected subscripts for each operand")
    # Digits name the axes that an ellipsis stands for, counted from the last.
    texts = [
        text.replace("...", "9876543210"[len(text) + 7 - len(shape_of(x)) :])
        for text, x in zip(left.split(","), operands, strict=True)
    ]
    spread = "".join(sorted(set(filter(str.isdigit, "".join(texts))), reverse=True))
    single = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    result = result.replace("...", spread) if arrow else spread + single
    demand(set(result) <= set("".join(texts)), f"the result {result!r} has a letter of its own")
    total = functools.reduce(
        lambda done, n: done.times(_Labelled(operands[n], texts[n]), "".join([result, *texts[n + 1 :]])),
        range(1, len(texts)),
        _Labelled(operands[0], texts[0]),
    )
    return total.arranged(*result)
