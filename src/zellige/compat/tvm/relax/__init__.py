"""`tvm.relax`."""

from typing import Any

from zellige import graph
from zellige.compat.aliases import missing_names
from zellige.compat.tvm.relax import analysis, backend, dpl, frontend, transform
from zellige.compat.tvm.relax.vm import VirtualMachine
from zellige.compat.tvm.target import TargetName
from zellige.entry import targets
from zellige.errors import UnsupportedError
from zellige.graph import ops as op
from zellige.graph.builder import BlockBuilder
from zellige.graph.module import as_module
from zellige.graph.nodes import (
    Binding, BindingBlock, Call, Constant, DataflowBlock, DataflowVar, DataTypeImm, Expr, ExternFunc,
    Function, GlobalVar, If, MatchCast, PrimValue, SeqExpr, ShapeExpr, StringImm, Tuple, TupleGetItem, Var,
    VarBinding, const,
)  # fmt: skip
from zellige.graph.ops import call_dps_packed, call_pure_packed, call_tir
from zellige.graph.pipelines import get_pipeline, register_pipeline
from zellige.graph.rewrite.editing import DataflowBlockRewrite
from zellige.graph.types import (
    FuncStructInfo, ObjectStructInfo, PrimStructInfo, ShapeStructInfo, StructInfo, TensorStructInfo,
    TupleStructInfo,
)  # fmt: skip
from zellige.graph.visitors import Mutator as PyExprMutator
from zellige.graph.visitors import Visitor as PyExprVisitor

Type, TensorType, TupleType, ShapeType = StructInfo, TensorStructInfo, TupleStructInfo, ShapeStructInfo
PrimType, FuncType, ObjectType, AnyType = PrimStructInfo, FuncStructInfo, ObjectStructInfo, ObjectStructInfo


def DynTensorType(ndim: int = -1, dtype: str = "float32") -> TensorStructInfo:
    return TensorStructInfo(None, dtype, ndim=ndim)


def get_shape_of(expr: Expr) -> Expr:
    shape = getattr(expr.struct_info, "shape", None)
    return op.shape_of(expr) if shape is None else shape


def visitor(cls: Any) -> Any:
    """The class works as it is. TVM's subclasses of a decorated class name it `_cls`."""
    cls._cls = cls
    return cls


mutator, extern = visitor, ExternFunc


def get_default_pipeline(target: Any) -> Any:
    return get_pipeline("default")


def build(
    mod: Any,
    target: Any = None,
    params: Any = None,
    relax_pipeline: Any = None,
    tir_pipeline: Any = None,
    exec_mode: str = "bytecode",
    *,
    pipeline: Any = None,
    system_lib: bool | None = None,
) -> Any:
    """`zellige.graph.build`, after the user's pipeline."""
    if params:
        raise UnsupportedError("relax.build takes no `params`", hint="put them in the graph with relax.const")
    if tir_pipeline not in (None, "default"):
        raise UnsupportedError("there is no TIR to run `tir_pipeline` on", hint="leave it out")
    for passes in (pipeline, relax_pipeline):
        if passes is not None:
            mod = (passes if callable(passes) else get_pipeline(passes))(as_module(mod))
    from zellige.compat.tvm.relax.library import Library

    named = targets.parse(target and str(TargetName(target)))
    is_mapped = named and named.device_type == "cuda" and targets.cuda_means_cpu
    return Library(as_module(mod), None if is_mapped else named, graph.stock.RULES, cuda_graphs=True)


__getattr__ = missing_names("tvm.relax")
