"""Matching one expression pattern, with full backtracking.

Each `match_*` method is a generator that yields once for every way to match, with `found` holding
that way's bindings, and leaves `found` as it was when it is exhausted.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from zellige.graph import dims, equality, nodes, types
from zellige.graph.dims import Dim, Symbol
from zellige.graph.dpl import patterns as p
from zellige.graph.nodes import Call, Expr, Function, Var
from zellige.graph.ops.registry import call, op_name

Ways = Iterator[None]


class Checked(p.DFPattern):
    """`pattern`, if `objection(node, equations)` returns None. It may add equations on symbols."""

    def __init__(self, pattern: p.DFPattern, objection: Callable[[Any, list[tuple[Dim, Dim]]], str | None]):
        self.pattern, self.objection = pattern, objection


def same_dims(found: Sequence[Dim] | None, wanted: Sequence[Dim]) -> bool:
    return found is not None and len(found) == len(wanted) and all(map(dims.compare, found, wanted))


def _plain_attr(key: str, value: Any) -> Any:
    return types.dtype_name(value) if key.endswith("dtype") else equality.attr_key(value)


class Matcher:
    def __init__(self, var2val: Mapping[Var, Expr], reassociates: bool = True) -> None:
        self.var2val, self.reassociates = var2val, reassociates
        self.found: dict[p.DFPattern, Any] = {}
        self.sources: dict[p.DFPattern, Any] = {}
        """What each pattern of `found` was given, before variables were replaced by their values."""
        self.equations: list[tuple[Dim, Dim]] = []

    def fail(self, pattern: p.DFPattern, expr: Any, why: Callable[[], str]) -> None:
        """Called for each dead end. Only `explain` listens."""

    def first(self, pattern: p.DFPattern, expr: Expr) -> dict[p.DFPattern, Any] | None:
        """The first way to match. `sources` and `equations` then describe it too."""
        self.found, self.equations = {}, []
        for _ in self.ways(pattern, expr):
            if self.solves(pattern, expr):
                return self.found
        return None

    def solves(self, pattern: p.DFPattern, expr: Any) -> bool:
        known: dict[Symbol, Dim] = {}
        if self.equations and (clash := dims.solve(self.equations, known)):
            wanted, found = clash
            why = f"the dimension {wanted} is {dims.substitute(wanted, known)} here"
            self.fail(pattern, expr, lambda: f"{why}, and {found} is not provably that")
            return False
        return True

    def jump(self, expr: Any) -> Any:
        while isinstance(expr, Var) and expr in self.var2val:
            expr = self.var2val[expr]
        return expr

    def ways(self, pattern: p.DFPattern, source: Any) -> Ways:
        node = self.jump(source)
        found = self.found
        if pattern in found:
            if found[pattern] is node or found[pattern] == node:
                yield
            else:
                first = self.sources[pattern]
                self.fail(pattern, source, lambda: f"this pattern is used twice, and matched {first} before")
            return
        found[pattern], self.sources[pattern] = node, source
        if type(pattern) is p.WildcardPattern:
            yield
        else:
            yield from _METHODS[type(pattern)](self, pattern, node, source)
        del found[pattern]

    def all_ways(self, patterns: Sequence[p.DFPattern], values: Sequence[Any], start: int = 0) -> Ways:
        if start == len(patterns):
            yield
            return
        for _ in self.ways(patterns[start], values[start]):
            yield from self.all_ways(patterns, values, start + 1)

    def match_leaf(self, pattern: Any, node: Any, source: Any) -> Ways:
        if _LEAF_TESTS[type(pattern)](pattern, node):
            yield
        else:
            self.fail(pattern, source, lambda: f"it is {node}")

    def match_call(self, pattern: p.CallPattern, node: Any, source: Any) -> Ways:
        if type(node) is not Call:
            self.fail(pattern, source, lambda: "it is not a call")
            return
        name = op_name(node)
        is_regrouped = self.reassociates and name in ("multiply", "divide")
        for form in [node, *self._reassociated(node)] if is_regrouped else [node]:
            for _ in self.ways(pattern.op, form.op):
                count, wanted = len(form.args), len(pattern.args)
                if count < wanted or (count > wanted and not pattern.varg_default_wildcard):
                    self.fail(pattern, source, lambda: f"it has {count} arguments, not {wanted}")  # noqa: B023
                elif form is not node:
                    yield from self._regrouped(pattern, form)
                else:
                    yield from self.all_ways(pattern.args, form.args)
                    if name and node.op.is_commutative and form.args[0] is not form.args[1]:
                        yield from self.all_ways(pattern.args, form.args[::-1])

    def _reassociated(self, node: Call) -> Iterator[Call]:
        """`a * (b / c)` as `(a * b) / c`, or the reverse. Integer division would round differently."""
        if not types.is_float(getattr(nodes.known_type(node), "dtype", "")):
            return
        if op_name(node) == "multiply":
            for a, b in node.args, node.args[::-1]:
                if op_name(inner := self.jump(b)) == "divide":
                    yield call("divide", call("multiply", a, inner.args[0]), inner.args[1])
        elif op_name(inner := self.jump(node.args[0])) == "multiply":
            for a, b in inner.args, inner.args[::-1]:
                yield call("multiply", a, call("divide", b, node.args[1]))

    def _regrouped(self, pattern: p.CallPattern, form: Call) -> Ways:
        """Only a pattern that spells out both operators may match a regrouped form."""
        for args in [form.args, form.args[::-1]][: 1 + (op_name(form) == "multiply")]:
            pairs = zip(pattern.args, args, strict=False)
            is_spelt_out = all(isinstance(a, p.CallPattern) or type(b) is not Call for a, b in pairs)
            if is_spelt_out and len(pattern.args) == 2:
                yield from self.all_ways(pattern.args, args)

    def match_tuple(self, pattern: Any, node: Any, source: Any) -> Ways:
        if type(node) is not nodes.Tuple or len(node.fields) != len(pattern.fields):
            self.fail(pattern, source, lambda: f"it is not a tuple of {len(pattern.fields)}")
        elif isinstance(pattern, p.TuplePattern):
            yield from self.all_ways(pattern.fields, node.fields)
        else:
            yield from self._any_order(pattern.fields, node.fields)

    def _any_order(self, patterns: Sequence[p.DFPattern], values: Sequence[Any]) -> Ways:
        if not patterns:
            yield
        for position, node in enumerate(values):
            for _ in self.ways(patterns[0], node):
                yield from self._any_order(patterns[1:], (*values[:position], *values[position + 1 :]))

    def match_item(self, pattern: p.TupleGetItemPattern, node: Any, source: Any) -> Ways:
        if type(node) is nodes.TupleGetItem and pattern.index in (-1, node.index):
            yield from self.ways(pattern.tuple, node.tuple_value)
        else:
            self.fail(pattern, source, lambda: f"it is {node}")

    def match_function(self, pattern: p.FunctionPattern, node: Any, source: Any) -> Ways:
        if type(node) is Function and (pattern.params is None or len(pattern.params) == len(node.params)):
            body: nodes.SeqExpr = node.body
            for _ in self.all_ways(pattern.params or (), node.params):
                yield from self.ways(pattern.body, body if body.bindings and not self.var2val else body.body)
        else:
            self.fail(pattern, source, lambda: "it is not such a function")

    def match_or(self, pattern: p.OrPattern, node: Any, source: Any) -> Ways:
        return itertools.chain(self.ways(pattern.left, source), self.ways(pattern.right, source))

    def match_and(self, pattern: p.AndPattern, node: Any, source: Any) -> Ways:
        return self.all_ways((pattern.left, pattern.right), (source, source))

    def match_not(self, pattern: p.NotPattern, node: Any, source: Any) -> Ways:
        trial = Matcher(self.var2val, self.reassociates)
        trial.found, trial.sources, trial.equations = {**self.found}, {**self.sources}, [*self.equations]
        if any(trial.solves(pattern, source) for _ in trial.ways(pattern.reject, source)):
            self.fail(pattern, source, lambda: "it matches what is rejected")
        else:
            yield

    def match_refined(self, pattern: Any, node: Any, source: Any) -> Ways:
        for _ in self.ways(pattern.pattern, source):
            count = len(self.equations)
            if (why := self._objection(pattern, node, source)) is None:
                yield
            else:
                self.fail(pattern, source, why)
            del self.equations[count:]

    def _objection(self, pattern: Any, node: Any, source: Any) -> Callable[[], str] | None:
        if isinstance(pattern, Checked):
            objection = pattern.objection(node, self.equations)
            return None if objection is None else lambda: objection
        if isinstance(pattern, p.AttrPattern):
            attrs = getattr(node, "attrs", {})
            for key, wanted in pattern.attrs.items():
                if key not in attrs:
                    return lambda: f"it has no attribute {key}"
                if _plain_attr(key, attrs[key]) != _plain_attr(key, wanted):
                    return lambda: f"its {key} is {attrs[key]!r}"
            return None
        type_ = nodes.known_type(source)
        is_tensor = isinstance(type_, types.TensorStructInfo)
        if isinstance(pattern, p.DataTypePattern):
            holds = is_tensor and type_.dtype == pattern.dtype
        elif isinstance(pattern, p.ShapePattern):
            holds = is_tensor and same_dims(type_.dims, pattern.shape)
        else:
            holds = type_ is not None and bool(types.equations(type_, pattern.struct_info, self.equations))
        return None if holds else lambda: f"its type is {type_}"


_LEAF_TESTS: dict[type, Callable[[Any, Any], bool]] = {
    p.ConstantPattern: lambda leaf, node: type(node) is nodes.Constant,
    p.VarPattern: lambda leaf, node: isinstance(node, Var) and leaf.name in ("", node.name),
    p.DataflowVarPattern: lambda leaf, node: type(node) is nodes.DataflowVar and leaf.name in ("", node.name),
    p.GlobalVarPattern: lambda leaf, node: type(node) is nodes.GlobalVar and leaf.name in node.name,
    p.ExternFuncPattern: lambda leaf, node: (
        type(node) is nodes.ExternFunc and leaf.global_symbol in ("", node.global_symbol)
    ),
    p.ExprPattern: lambda leaf, node: (
        node is leaf.expr
        or (type(node) is type(leaf.expr) is not nodes.Op and equality.structural_equal(node, leaf.expr))
    ),
    p.PrimArrPattern: lambda leaf, node: type(node) is nodes.ShapeExpr and same_dims(node.dims, leaf.fields),
}
_REFINED = Checked, p.AttrPattern, p.DataTypePattern, p.ShapePattern, p.StructInfoPattern
_METHODS: dict[type, Callable[..., Ways]] = {
    **dict.fromkeys(_LEAF_TESTS, Matcher.match_leaf),
    **dict.fromkeys(_REFINED, Matcher.match_refined),
    p.CallPattern: Matcher.match_call,
    p.TuplePattern: Matcher.match_tuple,
    p.UnorderedTuplePattern: Matcher.match_tuple,
    p.TupleGetItemPattern: Matcher.match_item,
    p.FunctionPattern: Matcher.match_function,
    p.OrPattern: Matcher.match_or,
    p.AndPattern: Matcher.match_and,
    p.NotPattern: Matcher.match_not,
}


def required_ops(pattern: Any) -> frozenset[nodes.Op] | None:
    """The operators that a matching node must call, or None if that is open. It spares most attempts."""
    if isinstance(pattern, p.OrPattern):
        left, right = required_ops(pattern.left), required_ops(pattern.right)
        return None if left is None or right is None else left | right
    if isinstance(pattern, p.AndPattern):
        return required_ops(pattern.left) or required_ops(pattern.right)
    if isinstance(pattern, p.CallPattern):
        op = getattr(pattern.op, "expr", None)
        if not isinstance(op, nodes.Op):
            return None
        regroups = {nodes.Op.get("relax.multiply"), nodes.Op.get("relax.divide")}
        return frozenset(regroups if op in regroups else {op})
    return required_ops(pattern.pattern) if hasattr(pattern, "pattern") else None
