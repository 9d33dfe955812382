"""Copying a function's body for given arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from zellige.graph import types, walk
from zellige.graph.builder import Blocks
from zellige.graph.dims import Dim, Symbol
from zellige.graph.errors import GraphError
from zellige.graph.nodes import Expr, Function, If, MatchCast, SeqExpr, Tuple, VarBinding, type_of
from zellige.graph.ops.host import dtype_part
from zellige.graph.ops.registry import op_name


class Inliner:
    """Emits fresh bindings into `scope`, with types inferred from the actual arguments."""

    def __init__(self, scope: Blocks, values: Mapping[Any, Any], symbols: Mapping[Symbol, Dim]) -> None:
        self.scope, self.values, self.symbols = scope, dict(values), dict(symbols)

    def value(self, expr: Any) -> Any:
        if type(expr) is If:
            return If(self.value(expr.cond), self.branch(expr.true_branch), self.branch(expr.false_branch))
        if type(expr) is Function:
            raise GraphError("a function that defines another function cannot be inlined")
        copy = walk.instantiate(expr, self.values, self.symbols)
        return dtype_part(copy.args[0], copy.attrs.part) if op_name(copy) == "inspect.dtype_part" else copy

    def branch(self, sequence: SeqExpr) -> SeqExpr:
        inner = Inliner(Blocks(self.scope.names), self.values, self.symbols)
        return inner.scope.finish(inner.sequence(sequence))

    def conform(self, value: Expr, wanted: types.StructInfo, hint: str) -> Expr:
        """`value` as a `wanted`, whose new symbols it defines: behind a cast unless its type is proof."""
        if types.proves(type_of(value), wanted, known := dict(self.symbols)):
            self.symbols = known
            return value
        for symbol in types.bare_symbols(wanted):
            self.symbols.setdefault(symbol, known.get(symbol, Symbol(symbol.name)))
        return self.scope.cast(value, types.substitute(wanted, self.symbols), hint)

    def sequence(self, sequence: SeqExpr) -> Expr:
        for binding in sequence.bindings:
            value, hint, declared = self.value(binding.value), binding.var.name_hint, binding.var.struct_info
            if isinstance(binding, MatchCast):
                value = self.conform(value, binding.struct_info, hint)
            else:
                value = self.scope.bind(value, hint) if type(value) is If or walk.operands(value) else value
                if type_of(value) == types.OBJECT or types.fits(type_of(binding.value), declared) is None:
                    value = self.conform(value, declared, hint)
            self.values[binding.var] = value
        return self.value(sequence.body)


def inline(function: Function, args: Sequence[Expr], renames: Mapping[Any, Any]) -> Expr:
    """An expression for the result of calling `function`. `renames` replaces global variables."""
    scope = Blocks(lambda is_dataflow: "")
    inliner = Inliner(scope, {**renames, **dict(zip(function.params, args, strict=True))}, {})
    # The data is checked together, since any argument may define a symbol that another uses.
    data = [param for param in function.params if not isinstance(param.ty, types.FuncStructInfo)]
    wanted = types.TupleStructInfo(param.ty for param in data)
    given = inliner.conform(Tuple(map(inliner.values.get, data)), wanted, "arguments")
    inliner.values.update(zip(data, map(scope.leaf, given), strict=True))
    result = inliner.sequence(function.body)
    if function.checks_result:
        result = inliner.conform(result, function.ret_struct_info, "result")
    if scope.bindings and type(scope.bindings[-1]) is VarBinding and scope.bindings[-1].var is result:
        result = scope.bindings.pop().value
    return SeqExpr(scope.finish(()).blocks, result) if scope.bindings else result
