"""Running a function's control flow: calls, branches, casts and the checks on entry.

A value at run time is an array, a `ShapeTuple`, a tuple of values, a number, a string or a
`Closure`. What operators compute is left to a subclass.
"""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from zellige import dtypes
from zellige.errors import ArgumentError, DTypeError
from zellige.graph import dims, nodes, types
from zellige.graph.arrays import NDArray, ShapeTuple, is_array, map_arrays
from zellige.graph.errors import GraphError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, Call, Function, Var
from zellige.graph.ops import calls, registry

Environment = dict[Any, Any]
"""The values of variables and of symbols."""


class Closure(NamedTuple):
    function: Function
    environment: Environment


def type_of_value(value: Any) -> types.StructInfo:
    if is_array(value):
        return types.TensorStructInfo(value.shape, dtypes.parse(value.dtype))
    if isinstance(value, ShapeTuple):
        return types.ShapeStructInfo(value)
    if isinstance(value, Closure):
        return value.function.struct_info
    if isinstance(value, tuple):
        return types.TupleStructInfo(map(type_of_value, value))
    return nodes.PrimValue(value).struct_info if isinstance(value, numbers.Real) else types.OBJECT


def _as_declared(value: Any, wanted: types.StructInfo) -> Any:
    """Python has one spelling for a shape and a tuple, and one for numbers of every width."""
    if isinstance(wanted, types.ShapeStructInfo) and isinstance(value, tuple | list):
        return ShapeTuple(value) if all(isinstance(dim, numbers.Integral) for dim in value) else value
    if isinstance(wanted, types.TupleStructInfo) and isinstance(value, tuple | list):
        return (*map(_as_declared, value, wanted.fields), *value[len(wanted.fields) :])
    if isinstance(wanted, types.PrimStructInfo) and isinstance(value, numbers.Real):
        is_float, is_truth = types.is_float(wanted.dtype), wanted.dtype == "bool"
        return float(value) if is_float else bool(value) if is_truth else value
    return value


def _relaxed(wanted: types.StructInfo, found: types.StructInfo) -> types.StructInfo:
    if isinstance(wanted, types.PrimStructInfo) and isinstance(found, types.PrimStructInfo):
        is_alike = wanted.value is None and types.is_float(wanted.dtype) == types.is_float(found.dtype)
        return found if is_alike else wanted
    return found if type(wanted) is type(found) is types.FuncStructInfo else wanted


def conform(entries: Iterable[tuple[str, Any, types.StructInfo]], environment: Environment) -> list[Any]:
    """Check `(what, value, type)` entries together, bind the symbols that are new, and return the values."""
    values, checks = [], []
    for what, given, wanted in entries:
        value = _as_declared(given, wanted)
        try:
            found = type_of_value(value)
        except DTypeError:
            raise ArgumentError(f"{what}: expected {wanted}, got the dtype {value.dtype}") from None
        pairs: list[tuple[dims.Dim, dims.Dim]] = []
        if not types.equations(found, _relaxed(wanted, found), pairs):
            shown = repr(value) if found == types.OBJECT else found
            raise ArgumentError(f"{what}: expected {wanted}, got {shown}")
        for dim, size in pairs:
            if isinstance(dim, dims.Symbol) and dim not in environment:
                if not 0 <= size <= dims.LARGEST_SYMBOL:
                    raise ArgumentError(f"{what}: {dim} must be from 0 to {dims.LARGEST_SYMBOL}, got {size}")
                environment[dim] = int(size)
        values.append(value)
        checks.append((what, wanted, found, pairs))
    for what, wanted, found, pairs in checks:
        for dim, size in pairs:
            if (expected := dims.substitute(dim, environment)) != size:
                raise ArgumentError(f"{what}: expected {wanted} with {dim} = {expected}, got {found}")
    return values


class Interpreter:
    def __init__(self, module: IRModule) -> None:
        self.module = module

    def adopt(self, array: Any) -> Any:
        """An array of any kind as this interpreter's own kind."""
        raise NotImplementedError

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Any:
        raise NotImplementedError

    def operator(self, call: Call, environment: Environment) -> Any:
        raise NotImplementedError

    def enter(self, function: Function, args: Sequence[Any], environment: Environment) -> None:
        params = function.params
        if len(args) != len(params):
            names = ", ".join(param.name for param in params)
            raise ArgumentError(f"expected {len(params)} arguments ({names}), got {len(args)}")
        entries = [(f"argument {p.name!r}", arg, p.struct_info) for p, arg in zip(params, args, strict=True)]
        environment.update(zip(params, conform(entries, environment), strict=True))

    def call(self, function: Function, args: Sequence[Any], outer: Environment | None = None) -> Any:
        environment = dict(outer or {})
        self.enter(function, args, environment)
        result = self.sequence(function.body, environment)
        if function.checks_result:
            (result,) = conform([("the returned value", result, function.ret_struct_info)], environment)
        return result

    def sequence(self, sequence: nodes.SeqExpr, environment: Environment) -> Any:
        for binding in sequence.bindings:
            self.binding(binding, environment)
        return self.value(sequence.body, environment)

    def binding(self, binding: Binding, environment: Environment) -> None:
        value, var = self.value(binding.value, environment), binding.var
        if isinstance(binding, nodes.MatchCast):
            (value,) = conform([(f"R.match_cast to {var.name!r}", value, binding.struct_info)], environment)
        elif not isinstance(value, Closure) and not self.is_trusted(binding):
            (value,) = conform([(f"the value of {var.name!r}", value, var.struct_info)], environment)
        environment[var] = value

    def is_trusted(self, binding: Binding) -> bool:
        """Whether the variable's type is inferred rather than merely declared."""
        is_inferred = not getattr(binding.value, "sinfo_args", ())
        return is_inferred and bool(types.fits(binding.value.struct_info, binding.var.struct_info))

    def value(self, expr: Any, environment: Environment) -> Any:
        match expr:
            case Var():
                return environment[expr]
            case Call():
                return self.apply(expr, environment)
            case nodes.Constant():
                return self.constant(expr)
            case nodes.Tuple():
                return tuple(self.value(field, environment) for field in expr.fields)
            case nodes.TupleGetItem():
                return self.value(expr.tuple_value, environment)[expr.index]
            case nodes.ShapeExpr():
                return ShapeTuple(dims.substitute(dim, environment) for dim in expr.dims)
            case nodes.PrimValue():
                value = dims.substitute(expr.value, environment)
                return int(value) if isinstance(value, dims.IntImm) else value
            case nodes.StringImm():
                return expr.value
            case nodes.If():
                is_true = bool(self.value(expr.cond, environment))
                return self.sequence(expr.true_branch if is_true else expr.false_branch, environment)
            case Function():
                return Closure(expr, environment)
            case nodes.GlobalVar():
                member = self.member(expr)
                return Closure(member, {}) if isinstance(member, Function) else member
            case nodes.ExternFunc(global_symbol=name):
                if name not in calls.EXTERNAL_FUNCTIONS:
                    raise GraphError(f"no function is registered as {name!r}", hint="use register_func")
                return calls.EXTERNAL_FUNCTIONS[name]
        return expr

    def constant(self, constant: nodes.Constant) -> Any:
        return self.adopt(constant.array)

    def member(self, name: nodes.GlobalVar) -> Any:
        if name not in self.module:
            raise GraphError(f"the graph calls {name.name!r}, which is not in the module")
        return self.module[name]

    def apply(self, call: Call, environment: Environment) -> Any:
        op = registry.op_of(call)
        if op is not None and not op.is_on_host:
            return self.operator(call, environment)
        args = [self.value(arg, environment) for arg in call.args]
        if op is not None:
            return call.op.run(self, call, environment, *args)
        return self.invoke(self.value(call.op, environment), args, call)

    def invoke(self, callee: Any, args: Sequence[Any], call: Call) -> Any:
        if isinstance(callee, Closure):
            return self.call(callee.function, args, callee.environment)
        if isinstance(callee, nodes.PrimFunc):
            raise GraphError(f"the kernel {callee.name!r} must be called through R.call_tir", call.span)
        result = callee(*map_arrays(args, NDArray))
        return () if result is None else map_arrays(result, self.adopt)
