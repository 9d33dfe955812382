"""What TVM's programs ask of graphs and dimensions, beyond the names that `zellige.graph` has."""

from typing import Any

from zellige.graph import analysis, dims, nodes, ops
from zellige.graph.arrays import NDArray
from zellige.graph.module import IRModule
from zellige.graph.nodes import Call, Expr, Op
from zellige.graph.script.evaluator import Namespace
from zellige.graph.types import TensorStructInfo


def DynTensorType(ndim: int = -1, dtype: str = "float32") -> TensorStructInfo:
    return TensorStructInfo(None, dtype, ndim=ndim)


def get_shape_of(expr: Expr) -> Expr:
    shape = getattr(expr.struct_info, "shape", None)
    return ops.shape_of(expr) if shape is None else shape


def visitor(cls: Any) -> Any:
    """The class works as it is. TVM's subclasses of a decorated class name it `_cls`."""
    cls._cls = cls
    return cls


def check_well_formed(obj: Any, check_ty: bool = True) -> bool:
    return analysis.well_formed(obj, check_ty)


def detach_params(mod: IRModule) -> tuple[IRModule, dict[str, list[NDArray]]]:
    """The module without the weights that an importer left in the attribute `params`, and those weights."""
    held = {name: getattr(function, "attrs", {}).get("params") for name, function in mod.items()}
    weights = {name: [each.data for each in params] for name, params in held.items() if params is not None}
    return mod.map_functions(lambda function: function.without_attr("params")), weights


def _conv2d(data: Any, weight: Any, **attrs: Any) -> Call:
    return Call(Op.get("nn.conv2d"), (data, weight), attrs)


relay_nn = Namespace("tvm.relay.nn", conv2d=_conv2d)
"""Programs import `tvm.relay` and then leave it alone. Only a call to match patterns on can be made."""


class _ConstantInteger(type):
    def __instancecheck__(cls, value: object) -> bool:
        # The new spelling has a bare integer where the old one has R.prim_value.
        return isinstance(value.value if isinstance(value, nodes.PrimValue) else value, dims.IntImm)


class IntImm(metaclass=_ConstantInteger):
    def __new__(cls, dtype: str, value: int) -> Any:
        return dims.IntImm(dtype, value)


class _AnyScalar(type):
    def __instancecheck__(cls, value: object) -> bool:
        from zellige.compat.tilelang import tirx

        return isinstance(value, (dims.PrimExpr, tirx.PrimExpr))


class PrimExpr(metaclass=_AnyScalar):
    """A dimension of a graph, or a value of the tile language."""
