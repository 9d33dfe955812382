"""A function as primitives, by each operator's `lower`."""

from typing import Any

from zellige import dtypes
from zellige.errors import UnsupportedError
from zellige.graph import dims, types
from zellige.graph.lowering import tensors as t
from zellige.graph.nodes import Call, Constant, Function, PrimValue, ShapeExpr, Tuple, TupleGetItem, Var
from zellige.graph.ops.registry import op_name


def _check_dtype(dtype: str, call: Any) -> None:
    if dtype not in dtypes.ALL or dtypes.ALL[dtype].bits < 8:
        raise UnsupportedError(f"a graph with {dtype} tensors cannot be built", getattr(call, "span", None))


def _label(tensor: t.Tensor, var: Var) -> None:
    stack = [tensor]
    while stack:
        if (each := stack.pop()).origin is None:
            each.origin = var
            stack += each.inputs


def _convert(expr: Any, values: dict[Any, Any]) -> Any:
    match expr:
        case Var():
            return values[expr]
        case Tuple():
            return tuple(_convert(field, values) for field in expr.fields)
        case TupleGetItem():
            return _convert(expr.tuple_value, values)[expr.index]
        case Constant() if expr.array.size == 1:
            value = expr.array.reshape(())
            number = float(value) if types.is_float(expr.struct_info.dtype) else value.item()
            return t.literal(number, expr.array.shape, expr.struct_info.dtype)
        case Constant():
            return values.setdefault(expr, t.Data((), expr.array.shape, expr.struct_info.dtype, expr))
        case ShapeExpr():
            return expr.dims
        case PrimValue():
            return dims.as_dim(expr) if isinstance(expr.value, dims.PrimExpr) else expr.value
        case Call():
            if expr.op.lower is None:
                raise UnsupportedError(f"R.{op_name(expr)} has a type, but cannot be built", expr.span)
            found = expr.op.lower(expr, *(_convert(arg, values) for arg in expr.args))
            if isinstance(found, tuple):
                return found
            _check_dtype(expr.struct_info.dtype, expr)
            return t.reshape(t.cast(found, expr.struct_info.dtype), expr.struct_info.dims)
    return expr


def lower_sequence(sequence: Any, operands: Any, given: Any) -> Any:
    """The body of a composite operator, with `given` values for its operands."""
    values = dict(zip(operands, given, strict=True))
    for operand in (each for each in operands if isinstance(each, Tuple)):
        values.update(zip(operand.fields, values[operand], strict=True))
    for binding in sequence.bindings:
        values[binding.var] = _convert(binding.value, values)
    return _convert(sequence.body, values)


def decompose(function: Function, packs_weights: bool) -> tuple[list[t.Tensor], list[t.Tensor]]:
    """The results and the checks of a function from tensors to a tuple of tensors of known shapes."""
    checks = []
    values: dict[Any, Any] = {}
    for position, param in enumerate(function.params):
        if isinstance(type_ := param.struct_info, types.TensorStructInfo):
            _check_dtype(type_.dtype, None)
            values[param] = t.Input((), type_.dims or (), type_.dtype, position)
            _label(values[param], param)
    for binding in function.body.bindings:
        for x in getattr(binding.value, "args", ()) if packs_weights else ():
            if isinstance(x, Constant) and x not in values:
                values[x] = t.Weights((), x.array.shape, x.struct_info.dtype, x)
        values[binding.var] = found = _convert(binding.value, values)
        is_check = isinstance(binding.value, Call) and binding.value.op.is_check
        for each in found if isinstance(found, tuple) else [found]:
            if isinstance(each, t.Tensor):
                _label(each, binding.var)
                if is_check and isinstance(t.storage_of(each), t.Check):
                    checks.append(each)
    return list(_convert(function.body.body, values)), checks
