"""Matching one expression pattern, with full backtracking.

A generator of `Ways` yields once for every way to match, with `found` holding that way's bindings,
and leaves `found` as it was when it is exhausted.
"""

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
        if clash := self.equations and dims.solve(self.equations, known := dict[Symbol, Dim]()):
            why = f"the dimension {clash[0]} is {dims.substitute(clash[0], known)} here"
            self.fail(pattern, expr, lambda: f"{why}, and {clash[1]} is not provably that")
        return not clash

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
        match pattern:
            case p.WildcardPattern():
                yield
            case _ if (test := _LEAF_TESTS.get(type(pattern))) and test(pattern, node):
                yield
            case p.CallPattern() if type(node) is Call:
                yield from self._call(pattern, node, source)
            case p.OrPattern():
                yield from self.ways(pattern.left, source)
                yield from self.ways(pattern.right, source)
            case p.AndPattern():
                yield from self._all((pattern.left, pattern.right), (source, source))
            case p.NotPattern() if not self._could_match(pattern.reject, source):
                yield
            case p.Fields() if type(node) is nodes.Tuple and len(node) == len(pattern):
                in_turn = self._all if isinstance(pattern, p.TuplePattern) else self._any_order
                yield from in_turn(pattern.fields, node.fields)
            case p.TupleGetItemPattern(index=n) if type(node) is nodes.TupleGetItem and n in (-1, node.index):
                yield from self.ways(pattern.tuple, node.tuple_value)
            case p.FunctionPattern() if type(node) is Function and pattern.arity in (None, len(node.params)):
                body = node.body if node.body.bindings and not self.var2val else node.body.body
                for _ in self._all(pattern.params or (), node.params):
                    yield from self.ways(pattern.body, body)
            case _ if hasattr(pattern, "pattern"):
                yield from self._refined(pattern, node, source)
            case _:
                self.fail(pattern, source, lambda: _unlike(pattern, node))
        del found[pattern]

    def _all(self, patterns: Sequence[p.DFPattern], values: Sequence[Any], start: int = 0) -> Ways:
        if start == len(patterns):
            yield
            return
        for _ in self.ways(patterns[start], values[start]):
            yield from self._all(patterns, values, start + 1)

    def _call(self, pattern: p.CallPattern, node: Call, source: Any) -> Ways:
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
                    yield from self._all(pattern.args, form.args)
                    if name and node.op.is_commutative and form.args[0] is not form.args[1]:
                        yield from self._all(pattern.args, form.args[::-1])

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
                yield from self._all(pattern.args, args)

    def _any_order(self, patterns: Sequence[p.DFPattern], values: Sequence[Any]) -> Ways:
        if not patterns:
            yield
        for position, node in enumerate(values):
            for _ in self.ways(patterns[0], node):
                yield from self._any_order(patterns[1:], (*values[:position], *values[position + 1 :]))

    def _could_match(self, pattern: p.DFPattern, source: Any) -> bool:
        trial = Matcher(self.var2val, self.reassociates)
        trial.found, trial.sources, trial.equations = {**self.found}, {**self.sources}, [*self.equations]
        return any(trial.solves(pattern, source) for _ in trial.ways(pattern, source))

    def _refined(self, pattern: Any, node: Any, source: Any) -> Ways:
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


def _unlike(pattern: p.DFPattern, node: Any) -> str:
    if isinstance(pattern, p.Fields):
        return f"it is not a tuple of {len(pattern)}"
    if isinstance(pattern, p.NotPattern):
        return "it matches what is rejected"
    kinds = {p.CallPattern: "not a call", p.FunctionPattern: "not such a function"}
    return f"it is {kinds.get(type(pattern), node)}"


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
