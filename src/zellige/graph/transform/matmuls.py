"""Passes that rearrange matrix products, most of them in the public pattern language.

They keep values up to rounding, as any other order of a sum does.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from operator import or_
from types import MappingProxyType
from typing import Any

from zellige.graph import analysis, dims, walk
from zellige.graph import ops as R
from zellige.graph.dpl import DFPattern, is_op, is_tuple, wildcard
from zellige.graph.nodes import Call, Expr, Function, Var
from zellige.graph.ops.registry import op_name
from zellige.graph.ops.shapes import permutation
from zellige.graph.pipelines import FunctionPass
from zellige.graph.rewrite import driver
from zellige.graph.rewrite.region import Region
from zellige.graph.rewrite.rules import PatternMatchingRewriter

Found = Mapping[DFPattern, Any]
matmul, permute_dims = is_op("relax.matmul"), is_op("relax.permute_dims")

_ROUNDS = 8
"""A round takes one step along each chain. A fixed number keeps the time linear in the graph."""
_MOST_JOINED = 16


def _rewritten(function: Function, pattern: Any, callback: Any) -> Function:
    return PatternMatchingRewriter.from_pattern(pattern, callback)(function, stop_after=_ROUNDS)


def _weights_of(function: Function) -> Callable[..., bool]:
    """The test of whether values depend on weights and constants alone, so that they can be precomputed."""
    known = set(analysis.computable_at_compile_time(function))
    return lambda *values: all(var in known for value in values for var in walk.reads(value))


def _have_shapes(*values: Any) -> bool:
    return all(value.ty.dims is not None for value in values)


@FunctionPass.maker
def ExpandMatmulOfSum(function: Function) -> Function:
    """`x @ (a + b)` becomes `x @ a + x @ b`, unless the sum can be precomputed. So does a transposed sum."""
    x, a, b = wildcard(), wildcard(), wildcard()
    moved, is_weight = permute_dims(a + b), _weights_of(function)

    def expand(expr: Call, found: Found) -> Expr:
        terms = [found[a], found[b]]
        # A term that is broadcast is no factor by itself, and a sum in a narrower dtype may wrap.
        if is_weight(*terms) or not _have_shapes(*terms) or terms[0].ty.dims != terms[1].ty.dims:
            return expr
        if expr.ty.dtype != terms[0].ty.dtype:
            return expr
        terms = [R.permute_dims(term, found[moved].attrs.axes) if moved in found else term for term in terms]
        return R.add(*(R.matmul(found[x], term, expr.attrs.out_dtype) for term in terms))

    return _rewritten(function, matmul(x, moved | a + b), expand)


def _is_cheaper(new: list[Call], old: list[Call], limits: Mapping[str, int]) -> bool:
    """Whether the `new` products need fewer multiplications at some sizes, and more at none."""

    def factors(product: Call) -> list[dims.Dim]:
        batch = [dim for dim in product.ty.dims[:-2] if isinstance(dim, int)]  # A symbol counts as one.
        return [*batch, *product.ty.dims[-2:], product.args[0].ty.dims[-1]]

    terms = [(sign, factors(each)) for sign, side in ((1, old), (-1, new)) for each in side]
    symbols = list({symbol: None for _, term in terms for dim in term for symbol in dims.symbols(dim)})
    # The saving is linear in each size, so it is least and greatest at the ends of their ranges.
    corners = itertools.product(*((1, limits.get(each.name, dims.LARGEST_SYMBOL)) for each in symbols))
    savings = [
        sum(sign * math.prod(int(dims.substitute(dim, sizes)) for dim in term) for sign, term in terms)
        for sizes in (dict(zip(symbols, corner, strict=True)) for corner in corners)
    ]
    return min(savings) >= 0 and max(savings) > 0


@FunctionPass.maker
def AdjustMatmulOrder(function: Function) -> Function:
    """Chooses between `(a @ b) @ c` and `a @ (b @ c)`: a product of weights first, or else the cheaper.

    The function's attribute `tir_var_upper_bound` may limit its symbols, by name.
    """
    outer, p, q = wildcard(), wildcard(), wildcard()
    inner = matmul(p, q)
    moved = permute_dims(inner)
    inner_first = matmul(moved | inner, outer)
    is_weight, limits = _weights_of(function), function.attrs.get("tir_var_upper_bound", {})

    def adjust(expr: Call, found: Found) -> Expr:
        pair, is_left = [found[p], found[q]], inner_first in found
        if not _have_shapes(expr, found[inner], found[outer], *pair) or is_weight(*pair):
            return expr
        if len({each.ty.dtype for each in (expr, found[inner], found[outer], *pair)}) > 1:
            return expr
        joins_weights = is_weight(found[outer], pair[is_left != (moved in found)])
        if moved in found:
            if any(each.ty.ndim != 2 for each in pair) or permutation(found[moved].attrs.axes, 2) != [1, 0]:
                return expr
            pair = [R.permute_dims(each) for each in reversed(pair)]
        a, b, c = [*pair, found[outer]] if is_left else [found[outer], *pair]
        ranks = [each.ty.ndim for each in (a, b, c)]
        if ranks[1] == 1 or (1 in ranks and max(ranks) > 2):  # A vector's missing axis shifts the others.
            return expr
        first = R.matmul(b, c) if is_left else R.matmul(a, b)
        new = R.matmul(a, first) if is_left else R.matmul(first, c)
        if new.ty != expr.ty or not _have_shapes(first):
            return expr
        return new if joins_weights or _is_cheaper([first, new], [found[inner], expr], limits) else expr

    return _rewritten(function, inner_first | matmul(outer, moved | inner), adjust)


@FunctionPass.maker
def ReorderPermuteDimsAfterConcat(function: Function) -> Function:
    """A concatenation of equal transposes becomes the transpose of a concatenation."""
    sources = [wildcard() for _ in range(_MOST_JOINED)]
    moves = [permute_dims(source) for source in sources]
    tuples = functools.reduce(or_, (is_tuple(moves[:count]) for count in range(2, _MOST_JOINED + 1)))

    def reorder(expr: Call, found: Found) -> Expr:
        parts, rank = [found[move] for move in moves if move in found], expr.ty.ndim
        if rank < 1 or len({tuple(permutation(part.attrs.axes, rank)) for part in parts}) > 1:
            return expr
        axes = parts[0].attrs.axes
        joined = R.concat([part.args[0] for part in parts], permutation(axes, rank)[expr.attrs.axis])
        return R.permute_dims(joined, axes)

    return _rewritten(function, is_op("relax.concat")(tuples), reorder)


@FunctionPass.maker
def ReorderTakeAfterMatmul(function: Function) -> Function:
    """Multiplies by a whole table of weights and then takes from the result, which copies no weights."""
    x, table, indices = wildcard(), wildcard(), wildcard()
    taken = is_op("relax.take")(table, indices)

    def reorder(expr: Call, found: Found) -> Expr:
        rows, weights, chosen, axis = found[x], found[table], found[indices], found[taken].attrs.axis
        if axis is None or not _have_shapes(expr, rows, weights) or getattr(chosen.ty, "ndim", 0) != 1:
            return expr
        rank, out_dtype = weights.ty.ndim, expr.attrs.out_dtype
        if rank > 1 and axis % rank == rank - 1:
            return R.take(R.matmul(rows, weights, out_dtype), chosen, expr.ty.ndim - 1)
        if rank != 3 or axis % rank or rows.ty.ndim != 3 or rows.ty.dims[:1] != chosen.ty.dims:
            return expr
        # Each member of the batch has chosen its own matrix.
        count, depth, width = weights.ty.dims
        flat = R.reshape(R.permute_dims(weights, [1, 0, 2]), [depth, count * width])
        products = R.reshape(R.matmul(rows, flat, out_dtype), [*rows.ty.dims[:2], count, width])
        return R.einsum([R.take(products, chosen, 2)], "ijik->ijk")

    return _rewritten(function, matmul(x, taken), reorder)


def _followers(region: Region, ends: list[Var], name: str) -> list[Var]:
    """The only reader of each of `ends`, if all call this operator and keep the type."""
    only = [users[0] for end in ends if len(users := region.users.get(end, [])) == 1]
    fits = (op_name(region.values.get(a)) == name and a.ty == b.ty for a, b in zip(only, ends, strict=True))
    return only if len(only) == len(ends) and all(fits) else []


def _combined(block: Region, products: list[Var], check: Any) -> dict[Var, Expr]:
    # A split at a symbolic position has no provable widths, so one such width at most comes last.
    fixed = [each for each in products if isinstance(each.ty.dims[-1], int)]
    ends = [*fixed, *[each for each in products if not isinstance(each.ty.dims[-1], int)][:1]]
    x, weights = block.values[ends[0]].args[0], [block.values[each].args[1] for each in ends]
    if len(ends) < 2 or any(weight.ty.dims[:-1] != weights[0].ty.dims[:-1] for weight in weights):
        return {}
    widths, sums = [each.ty.dims[-1] for each in ends], _followers(block, ends, "add")
    biases = [arg for a, b in zip(ends, sums, strict=False) for arg in block.values[b].args if arg is not a]
    biases = biases if [bias.ty.dims for bias in biases] == [(width,) for width in widths] else []
    if check and not check(x, weights, biases, MappingProxyType(block.values)):
        return {}
    merged = R.matmul(x, R.concat(weights, weights[0].ty.ndim - 1), ends[0].ty.dtype)
    if biases:
        merged, ends = merged + R.concat(biases), sums
    for name in "nn.relu", "nn.gelu", "nn.gelu_tanh", "nn.silu":
        if activated := _followers(block, ends, name):
            merged, ends = Call(block.values[activated[0]].op, [merged]), activated
            break
    parts = R.split(merged, list(itertools.accumulate(widths[:-1])), merged.ty.ndim - 1)
    return {end: parts[index] for index, end in enumerate(ends)}


@FunctionPass.maker
def CombineParallelMatmul(function: Function, check: Callable[..., bool] | None = None) -> Function:
    """Products with one left factor become one, as do the biases and the activation that all of them have.

    `check(x, weights, biases, values)` may refuse a group.
    """

    def collect(region: Region) -> None:
        alike: dict[Any, list[Var]] = {}
        for var, value in region.candidates(matmul()):
            x, weight = value.args
            if region.reads[var] and _have_shapes(var, weight) and weight.ty.ndim > 1:
                alike.setdefault((x, weight.ty.ndim, weight.ty.dtype, var.ty.dtype), []).append(var)
        most = _MOST_JOINED  # Later rounds join what this one makes.
        for group in (each[n : n + most] for each in alike.values() for n in range(0, len(each), most)):
            is_declined = (key := tuple(map(region.values.get, group))) in region.session.declined
            if is_declined or not region.offer(_combined(region, group, check), group):
                region.session.declined.add(key)

    return driver.rewrite(function, collect, tries_result=False, max_rounds=None, stop_after=_ROUNDS)
