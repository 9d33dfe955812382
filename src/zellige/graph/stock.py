"""The rules that `build` applies, written in the public pattern language.

`RULES` turns spelt-out layers into operators that have a kernel of their own, and merges parallel
matmuls. `FUSIONS` names the groups that the build's general fusion makes into one kernel each; give
it to `FuseOpsByPattern` or `draw` to find them in a graph.
"""

import math
from collections.abc import Mapping
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Any

from zellige.graph import ops as R
from zellige.graph.dpl import DFPattern, PatternContext, is_const, is_op, wildcard
from zellige.graph.nodes import Call, Constant, Expr, Var, const
from zellige.graph.ops.registry import op_name
from zellige.graph.ops.shapes import permutation
from zellige.graph.pipelines import Sequential
from zellige.graph.rewrite.composites import FusionPattern
from zellige.graph.rewrite.rules import PatternMatchingRewriter

__all__ = [
    "FUSIONS", "RULES", "activations", "attention", "layer_norm", "matmul_bias_activation",
    "parallel_matmuls", "rms_norm", "shared_key_heads", "swiglu", "swiglu_quantize", "transposes",
]  # fmt: skip

Found = Mapping[DFPattern, Any]
_rule = PatternMatchingRewriter.from_pattern


def _op(name: str, *args: DFPattern) -> DFPattern:
    return is_op(f"relax.{name}")(*args, add_constraint=False)


def _maybe(name: str, inner: DFPattern, *rest: DFPattern) -> DFPattern:
    return _op(name, inner, *rest) | inner


def _scalar(expr: Any) -> float | None:
    return float(expr.array.reshape(())) if isinstance(expr, Constant) and expr.array.size == 1 else None


def _keeps_type(expr: Expr, make: Any) -> Expr:
    """`make()` if it is well typed and has the type of `expr`; else `expr`, which declines."""
    try:
        replacement = make()
        return replacement if replacement.struct_info == expr.struct_info else expr
    except TypeError:
        return expr


def _over_last_axis(call: Call) -> bool:
    return call.attrs.keepdims and call.attrs.axis in ((-1,), (call.struct_info.ndim - 1,))


def _transposes() -> PatternMatchingRewriter:
    x = wildcard()
    inner = _op("permute_dims", x)

    def merge(expr: Call, found: Found) -> Expr:
        if (rank := expr.struct_info.ndim) < 0:
            return expr
        first = permutation(found[inner].attrs.axes, rank)
        axes = [first[axis] for axis in permutation(expr.attrs.axes, rank)]
        return found[x] if axes == sorted(axes) else R.permute_dims(found[x], axes)

    return _rule(_op("permute_dims", inner), merge)


def _activations() -> PatternMatchingRewriter:
    x = wildcard()
    return _rule(_op("multiply", x, _op("sigmoid", x)), lambda expr, found: R.nn.silu(found[x]))


class _Normalised:
    """`x / sqrt(mean(x * x) + epsilon)` in its usual spellings. `spread` may stand for the mean."""

    def __init__(self, x: DFPattern, spread: DFPattern | None = None) -> None:
        self.epsilon, self.exponent = is_const(), is_const()
        mean = _op("mean", _op("multiply", x, x) | _op("square", x) | _op("power", x, self.exponent))
        self.mean = mean if spread is None else mean | spread
        shifted = _op("add", self.mean, self.epsilon)
        self.pattern = _op("multiply", x, _op("rsqrt", shifted)) | _op("divide", x, _op("sqrt", shifted))

    def epsilon_of(self, found: Found) -> float | None:
        is_square = self.exponent not in found or _scalar(found[self.exponent]) == 2
        return _scalar(found[self.epsilon]) if is_square and _over_last_axis(found[self.mean]) else None


def _rms_norm() -> PatternMatchingRewriter:
    x, weight = wildcard(), wildcard()
    normal = _Normalised(x)

    def replace(expr: Call, found: Found) -> Expr:
        if (epsilon := normal.epsilon_of(found)) is None or not _is_row(found[weight], found[x]):
            return expr
        return _keeps_type(expr, lambda: R.nn.rms_norm(found[x], found[weight], -1, epsilon))

    return _rule(_op("multiply", normal.pattern, weight), replace)


def _is_row(weight: Expr, x: Expr) -> bool:
    return bool(x.struct_info.dims) and weight.struct_info.dims == x.struct_info.dims[-1:]


def _layer_norm() -> PatternMatchingRewriter:
    x, gamma, beta = wildcard(), wildcard(), wildcard()
    mean = _op("mean", x)
    normal = _Normalised(_op("subtract", x, mean), _op("variance", x))

    def replace(expr: Call, found: Found) -> Expr:
        epsilon = normal.epsilon_of(found)
        are_rows = all(_is_row(found[weight], found[x]) for weight in (gamma, beta))
        if epsilon is None or not _over_last_axis(found[mean]) or not are_rows:
            return expr
        return _keeps_type(expr, lambda: R.nn.layer_norm(found[x], found[gamma], found[beta], -1, epsilon))

    return _rule(_op("add", _op("multiply", normal.pattern, gamma), beta), replace)


def _attention() -> PatternMatchingRewriter:
    q, keys, v, bias, mask, blind = (wildcard() for _ in range(6))
    factor, filler, root, other_root, zero = (is_const() for _ in range(5))
    # Exporters scale both factors by the root of the scale, and give zeros to a query that sees no key.
    both_scaled = _op("matmul", _op("multiply", q, root), _op("multiply", keys, other_root))
    product = both_scaled | _op("matmul", q, keys)
    raw = _maybe("astype", product)
    divided = _op("divide", raw, factor)
    scaled = _op("multiply", raw, factor) | divided | raw
    hidden = _op("triu", _op("full", wildcard(), filler), wildcard())
    seen = _op("tril", _op("ones", wildcard()), wildcard())
    masked = _op("add", scaled, hidden | bias) | _op("where", seen | mask, scaled, filler) | scaled
    weights = _op("nn.softmax", _maybe("astype", masked))
    guarded = _op("where", _op("isnan", weights) | blind, zero, weights)

    def replace(expr: Call, found: Found) -> Expr:
        operands = [found[q], found[keys], found[v]]
        shapes, scores = [x.struct_info.dims for x in operands], found[product].struct_info.dims
        if None in (*shapes, scores) or len(scores) not in (3, 4):
            return expr
        if any(shape[:-2] != scores[:-2] for shape in shapes):
            return expr
        scale = _scalar(found[factor]) if factor in found else 1.0
        factors = [_scalar(found[each]) for each in (root, other_root) if each in found]
        if None in factors or (zero in found and _scalar(found[zero]) != 0):
            return expr
        is_rounded = "in_float16" in found[weights].attrs  # ONNX's Attention asks for that precision.
        if blind in found and (is_rounded or (found[blind].struct_info.dims or ())[-1:] != (1,)):
            return expr
        scale = scale and (1 / scale if divided in found else scale) * math.prod(factors)  # type: ignore[arg-type]
        casts = {each.attrs.dtype for each in found.values() if op_name(each) == "astype"}
        if not scale or not math.isfinite(scale) or casts - {"float32", expr.struct_info.dtype}:
            return expr
        is_over_keys = found[weights].attrs.axis in (-1, len(scores) - 1) and found[weights].ty.dims == scores
        if not is_over_keys or (filler in found and _scalar(found[filler]) != -math.inf):
            return expr
        causal, added = None, None
        if triangle := found.get(hidden) or found.get(seen):
            diagonal = triangle.args[1].struct_info.value - (hidden in found)
            if triangle.struct_info.dims[-2:] == scores[-2:] and diagonal in (0, scores[-1] - scores[-2]):
                causal = "TopLeft" if diagonal == 0 else "BottomRight"
        if causal is None and (added := found.get(hidden) or found.get(bias)) is None and filler in found:
            added = R.where(found.get(seen) or found[mask], const(0.0), const(-math.inf))

        def fused() -> Expr:
            heads = [R.expand_dims(x, 0) if len(scores) == 3 else x for x in operands]
            orders = [0, 2, 1, 3], [0, 3, 1, 2], [0, 2, 1, 3]
            query, key, value = map(R.permute_dims, heads, orders)
            result = R.nn.attention(query, key, value, added, scale, causal, masked_is_nan=True)
            result = R.permute_dims(result, orders[0])
            if blind in found:
                result = R.where(found[blind], found[zero], result)
            elif zero in found:  # One NaN score makes all of a query's weights NaN, and so all zero.
                unweighted = R.sum(R.multiply(heads[2], found[zero]), -2, True)
                result = R.where(R.isnan(result), unweighted, result)
            return R.squeeze(result, 0) if len(scores) == 3 else result

        return _keeps_type(expr, fused)

    return _rule(_op("matmul", _maybe("astype", guarded | weights), v), replace)


def _shared_key_heads() -> PatternMatchingRewriter:
    """Attention reads a shared head in place, so keys and values need not be repeated."""
    q, sources = wildcard(), [wildcard(), wildcard()]
    repeats = [_op("repeat", source) for source in sources]
    moves = [_op("permute_dims", each) for each in repeats]
    operands = [q, *(move | each for move, each in zip(moves, repeats, strict=True))]

    def replace(expr: Call, found: Found) -> Expr:
        shared = []
        for source, repeated, move in zip(sources, repeats, moves, strict=True):
            order = permutation(found[move].attrs.axes, 4) if move in found else [0, 1, 2, 3]
            attrs, count = found[repeated].attrs, found[repeats[0]].attrs.repeats
            if attrs.axis is None or attrs.axis % 4 != order[2] or attrs.repeats != count:
                return expr
            shared.append(R.permute_dims(found[source], order) if move in found else found[source])
        return Call(expr.op, (expr.args[0], *shared, *expr.args[3:]), expr.attrs)

    callee = is_op("relax.nn.attention") | is_op("relax.nn.attention_bias")
    return _rule(callee(*operands, varg_default_wildcard=True, add_constraint=False), replace)


class _Branch:
    """`x @ weight`, perhaps plus a bias, with constants. The weight may be stored transposed."""

    def __init__(self, x: DFPattern, has_bias: bool) -> None:
        self.weight, self.bias = is_const(), is_const()
        self.transposed = _op("permute_dims", self.weight)
        self.product = self.result = _op("matmul", x, self.transposed | self.weight)
        x.used_by(self.product, 0)
        if has_bias:
            self.result = _op("add", self.product, self.bias)
            self.product.only_used_by(self.result)


def _parallel_matmuls(count: int, has_bias: bool) -> PatternMatchingRewriter:
    """Matmuls of one input with constant weights, as for Q, K and V or for gate and up, become one.

    Weights that are arguments are left alone: joining them on every call costs more than it saves.
    """
    with PatternContext() as context:
        x = wildcard()
        branches = [_Branch(x, has_bias) for _ in range(count)]

    def merge(variables: Mapping[DFPattern, Var], values: Mapping[Var, Expr]) -> dict[Var, Expr]:
        weights, biases, layouts = [], [], set()
        for branch in branches:
            found = branch.result.extract_matched_expr(variables[branch.result], values) or {}
            weights.append(weight := found[branch.weight])
            if weight.array.ndim != 2:
                return {}
            move = found.get(branch.transposed)
            is_transposed = move is not None and permutation(move.attrs.axes, 2) == [1, 0]
            layouts.add((is_transposed, weight.struct_info.dtype, found[branch.product].attrs.out_dtype))
            biases += [found[branch.bias]] if has_bias else []
        if len(layouts) > 1:
            return {}
        ((is_transposed, _, out_dtype),) = layouts
        widths = [weight.array.shape[not is_transposed] for weight in weights]
        if has_bias and [bias.array.shape for bias in biases] != [(width,) for width in widths]:
            return {}
        joined = R.permute_dims(R.concat(weights, 0)) if is_transposed else R.concat(weights, 1)
        merged = R.matmul(variables[x], joined, out_dtype)
        parts = R.split(merged + R.concat(biases) if has_bias else merged, list(accumulate(widths))[:-1], -1)
        return {variables[branch.result]: parts[index] for index, branch in enumerate(branches)}

    return _rule(context, merge)


transposes, activations, rms_norm, layer_norm = _transposes(), _activations(), _rms_norm(), _layer_norm()
attention, shared_key_heads = _attention(), _shared_key_heads()
parallel_matmuls = reduce(or_, (_parallel_matmuls(n, has_bias) for has_bias in (True, False) for n in (3, 2)))

# Layer norm goes first, since it holds an RMS norm of the centred input.
RULES = Sequential(
    [layer_norm, activations | rms_norm | attention, transposes, shared_key_heads, parallel_matmuls]
)


def _swiglu() -> DFPattern:
    return _op("multiply", _op("nn.silu", wildcard()), wildcard())


def _matmul_bias_activation() -> DFPattern:
    biased = _op("add", product := _op("matmul", wildcard(), wildcard()), wildcard())
    names = "nn.relu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "sigmoid", "tanh"
    return reduce(or_, (_op(name, biased | product) for name in names)) | biased


def _swiglu_quantize() -> DFPattern:
    """Each group of the result is divided by a scale from its greatest magnitude, and narrowed."""
    groups = _maybe("reshape", _maybe("astype", _swiglu()), wildcard())
    peak = _maybe("maximum", _op("max", _op("abs", groups)), is_const())
    scale = _op("divide", peak, is_const()) | _op("multiply", peak, is_const())
    return _op("astype", _maybe("clip", _op("divide", groups, scale), wildcard(), wildcard()))


swiglu_quantize = FusionPattern("zellige.swiglu_quantize", _swiglu_quantize())
swiglu = FusionPattern("zellige.swiglu", _swiglu())
matmul_bias_activation = FusionPattern("zellige.matmul_bias_activation", _matmul_bias_activation())
FUSIONS = (swiglu_quantize, swiglu, matmul_bias_activation)
