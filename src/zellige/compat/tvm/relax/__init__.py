"""`tvm.relax`."""

import functools
from collections.abc import Callable
from typing import Any

from zellige import graph
from zellige.compat.aliases import missing_names
from zellige.compat.tvm.relax import analysis, backend, dpl, transform
from zellige.compat.tvm.target import TargetName
from zellige.errors import UnsupportedError
from zellige.graph import ops as op
from zellige.graph.arrays import Device, NDArray, map_arrays
from zellige.graph.builder import BlockBuilder
from zellige.graph.errors import GraphError
from zellige.graph.module import as_module
from zellige.graph.nodes import (
    Binding, BindingBlock, Call, Constant, DataflowBlock, DataflowVar, DataTypeImm, Expr, ExternFunc,
    Function, GlobalVar, If, MatchCast, PrimValue, SeqExpr, ShapeExpr, StringImm, Tuple, TupleGetItem, Var,
    VarBinding, const,
)  # fmt: skip
from zellige.graph.ops import call_dps_packed, call_pure_packed, call_tir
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

# TVM's own pipelines only lower a graph, as the build does.
_PIPELINES: dict[str, Callable[..., Any]] = {
    name: functools.partial(transform.left_to_the_build, name)
    for name in ("default", "default_build", "zero")
}


def get_pipeline(name: str = "zero", **kwargs: Any) -> Any:
    if name not in _PIPELINES:
        raise UnsupportedError(f"there is no pipeline {name!r}", hint=f"there are {', '.join(_PIPELINES)}")
    return _PIPELINES[name](**kwargs)


def get_default_pipeline(target: Any) -> Any:
    return get_pipeline("default")


def register_pipeline(name: str) -> Callable[[Any], Any]:
    """A decorator for a function that makes a pass."""

    def register(make: Any) -> Any:
        if _PIPELINES.setdefault(name, make) is not make:
            raise GraphError(f"a pipeline named {name!r} is registered already")
        return make

    return register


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
    return graph.build(mod, None if target is None else str(TargetName(target)))


class VirtualMachine:
    """`vm["main"](*arrays)` runs a built function on `device`."""

    def __init__(
        self, rt_mod: Any, device: Device | list[Device], memory_cfg: Any = None, profile: bool = False
    ) -> None:
        self._executable = rt_mod
        self._device = device[0] if isinstance(device, list) else device

    def __getitem__(self, name: str) -> Callable[..., Any]:
        function = self._executable[name]

        def run(*args: Any) -> Any:
            return map_arrays(function(*map_arrays(args, self._on_device)), NDArray)

        return run

    def _on_device(self, array: Any) -> Any:
        from zellige.compat.tvm.runtime import tensor

        is_there = NDArray(array).device == self._device
        return (NDArray(array) if is_there else tensor(array, self._device)).data


__getattr__ = missing_names("tvm.relax")
