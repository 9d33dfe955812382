"""A run of bindings as a function on tensors: calls inlined, casts resolved, every shape known."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zellige.errors import UnsupportedError
from zellige.graph import arrays, builder, control, dims, nodes, types, walk
from zellige.graph.dims import Dim, Symbol
from zellige.graph.errors import GraphTypeError
from zellige.graph.module import IRModule
from zellige.graph.ops.registry import op_name


class NeedsSizes(Exception):
    """Some shape or dtype is known only once the arguments are."""


class Specialised(NamedTuple):
    """`function` takes the tensors among the inputs and then the symbols, and returns the result tensors.

    `results` hold an expression for each output, over the function's results. `symbols` are those that
    the bindings define. The function is right for the sizes that make each pair of `assumed` equal.
    """

    function: nodes.Function
    results: Sequence[nodes.Expr]
    symbols: Mapping[Symbol, Dim]
    assumed: Sequence[tuple[Dim, Dim]]


def is_data(type_: Any) -> bool:
    if isinstance(type_, types.TupleStructInfo):
        return all(map(is_data, type_.fields))
    return isinstance(type_, types.TensorStructInfo | types.ShapeStructInfo | types.PrimStructInfo)


def _is_known(type_: Any) -> bool:
    if isinstance(type_, types.TupleStructInfo):
        return all(map(_is_known, type_.fields))
    if isinstance(type_, types.PrimStructInfo):
        return type_.value is not None
    return getattr(type_, "dims", None) is not None and getattr(type_, "dtype", None) != ""


def can_be_lowered(
    binding: nodes.Binding, module: IRModule, callers: tuple[Any, ...] = (), local: Iterable[nodes.Var] = ()
) -> bool:
    """Whether a binding can be part of a segment. `local` are the functions that will be inlined."""
    value, name = binding.value, op_name(binding.value)
    if isinstance(binding, nodes.MatchCast):
        return _is_known(nodes.type_of(value)) or (bool(callers) and is_data(nodes.type_of(value)))
    if isinstance(value, nodes.If | nodes.Function) or not is_data(binding.var.struct_info):
        return False
    if not all(is_data(var.struct_info) or var in local for var in walk.reads(value)):
        return False
    if name is not None or not isinstance(value, nodes.Call):
        return name in (None, "shape_of") or not value.op.is_on_host
    callee = module[value.op] if isinstance(value.op, nodes.GlobalVar) and value.op in module else None
    return value.op in local or (isinstance(callee, nodes.Function) and _is_straight(callee, module, callers))


def _is_straight(function: nodes.Function, module: IRModule, callers: tuple[Any, ...]) -> bool:
    if function in callers or not all(is_data(param.struct_info) for param in function.params):
        return False
    callers, local = (*callers, function), set()
    for binding in function.body.bindings:
        if isinstance(binding.value, nodes.Function) and _is_straight(binding.value, module, callers):
            local.add(binding.var)
        elif not can_be_lowered(binding, module, callers, local):
            return False
    return True


@dataclass
class _Copier:
    module: IRModule
    scope: builder.Blocks
    values: dict[Any, Any]
    symbols: dict[Symbol, Dim]

    def conform(self, value: nodes.Expr, wanted: types.StructInfo, what: str, span: Any = None) -> None:
        pairs: list[tuple[Dim, Dim]] = []

        def collect(wanted_dim: Dim, found_dim: Dim) -> bool:
            pairs.append((wanted_dim, found_dim))
            return True

        found = nodes.type_of(value)
        is_any_number = isinstance(value, nodes.PrimValue) and not tuple(wanted.each_dim())
        verdict = is_any_number or types.fits(found, wanted, collect)
        dims.solve(pairs, self.symbols)
        if not verdict or not all(dims.may_equal(dims.substitute(a, self.symbols), b) for a, b in pairs):
            expected = types.substitute(wanted, self.symbols)
            raise GraphTypeError(f"{what}: expected {expected}, got {found}", span)

    def copy(self, expr: Any) -> Any:
        return walk.instantiate(expr, self.values, self.symbols)

    def bindings(self, bindings: Sequence[nodes.Binding]) -> None:
        for binding in bindings:
            var, old = binding.var, binding.value
            if isinstance(old, nodes.Function):
                self.values[var] = old
                continue
            value = self.value(self.copy(old), var.name_hint)
            if isinstance(binding, nodes.MatchCast):
                self.conform(value, binding.struct_info, f"R.match_cast to {var.name!r}")
            elif nodes.type_of(value) != var.struct_info:
                self.conform(value, var.struct_info, f"the value of {var.name!r}", getattr(old, "span", None))
            self.values[var] = value

    def value(self, value: Any, hint: str) -> nodes.Expr:
        """A leaf or a tuple of leaves for a copied value."""
        name = op_name(value)
        if not isinstance(value, nodes.Call):
            return value
        if name is None:
            is_global = isinstance(value.op, nodes.GlobalVar)
            return self.inline(self.module[value.op] if is_global else value.op, value, is_global)
        if name == "shape_of":
            return nodes.ShapeExpr(value.args[0].struct_info.dims)
        if value.op.fills_results and isinstance(kernel := value.args[0], nodes.GlobalVar):
            value = walk.with_children(value, [value.op, self.module[kernel], *value.args[1:]])
        if not _is_known(nodes.type_of(value)):
            raise NeedsSizes(value)
        result = self.scope.bind(value, hint)
        if not isinstance(result.struct_info, types.TupleStructInfo):
            return result
        return nodes.Tuple(self.scope.bind(item, f"{hint}_{index}") for index, item in enumerate(result))

    def inline(self, function: nodes.Function, call: nodes.Call, is_global: bool) -> nodes.Expr:
        values, symbols = ({}, {}) if is_global else (dict(self.values), dict(self.symbols))
        inner = _Copier(self.module, self.scope, values, symbols)
        wanted = types.TupleStructInfo(function.struct_info.params)
        inner.conform(nodes.Tuple(call.args), wanted, "a call", call.span)
        inner.values.update(zip(function.params, call.args, strict=True))
        inner.bindings(function.body.bindings)
        result = inner.copy(function.body.body)
        if function.checks_result:
            inner.conform(result, function.ret_struct_info, "the returned value", call.span)
        return result


def _stand_in(type_: Any, hint: str, params: list[nodes.Var], value: Any) -> nodes.Expr:
    """An expression for an input, with a new parameter for each tensor in it."""
    if isinstance(type_, types.TupleStructInfo):
        pairs = zip(type_.fields, value or [None] * len(type_.fields), strict=True)
        return nodes.Tuple(_stand_in(field, hint, params, item) for field, item in pairs)
    if value is not None and not arrays.is_array(value):
        return nodes.ShapeExpr(value) if isinstance(value, arrays.ShapeTuple) else nodes.PrimValue(value)
    if not _is_known(type_):
        raise NeedsSizes(hint)
    if isinstance(type_, types.TensorStructInfo):
        params.append(nodes.Var(hint, type_))
        return params[-1]
    is_shape = isinstance(type_, types.ShapeStructInfo)
    return nodes.ShapeExpr(type_.dims) if is_shape else nodes.PrimValue(type_.value)


def tensors_in(expr: nodes.Expr) -> Iterator[nodes.Expr]:
    if isinstance(expr, nodes.Tuple):
        for field in expr.fields:
            yield from tensors_in(field)
    elif isinstance(expr.struct_info, types.TensorStructInfo):
        yield expr


def specialise(
    module: IRModule,
    bindings: Sequence[nodes.Binding],
    inputs: Mapping[nodes.Var, Any],
    symbols: Mapping[Symbol, Dim],
    outputs: Sequence[nodes.Expr],
) -> Specialised:
    """`inputs` has each variable's value, or None to go by its type. `symbols` may stand for themselves."""
    params: list[nodes.Var] = []
    copier = _Copier(module, builder.Blocks(builder.Names()), {}, dict(symbols))
    for var, value in inputs.items():
        type_ = var.struct_info if value is None else control.type_of_value(value)
        copier.values[var] = _stand_in(type_, var.name_hint, params, value)
    left_open = [symbol for symbol in symbols.values() if isinstance(symbol, Symbol)]
    try:
        with dims.assumptions() as assumed:
            copier.bindings(bindings)
    except GraphTypeError:
        if assumed:  # The mismatch may be the fault of an assumption.
            raise NeedsSizes from None
        raise
    except NeedsSizes as error:
        if left_open or any(value is None for value in inputs.values()):
            raise
        raise UnsupportedError(f"the type of {error} is not known, even given the arguments") from None
    results = [copier.copy(output) for output in outputs]
    params.append(nodes.Var("sizes", types.ShapeStructInfo(left_open)))
    body = copier.scope.finish(nodes.Tuple(tensors_in(nodes.Tuple(results))))
    defined = {symbol: dim for symbol, dim in copier.symbols.items() if symbol not in symbols}
    return Specialised(nodes.Function(params, body), results, defined, list(dict.fromkeys(assumed)))


def specialise_again(module: IRModule, function: nodes.Function) -> Specialised:
    """For what rules have made of a specialised function."""
    *params, sizes = function.params
    symbols = {symbol: symbol for symbol in sizes.struct_info.dims}
    return specialise(module, function.body.bindings, dict.fromkeys(params), symbols, [function.body.body])
