"""`tvm.relax`."""

from collections.abc import Callable
from typing import Any

from zellige import graph
from zellige.compat.aliases import missing_names
from zellige.compat.tvm.relax import dpl, transform
from zellige.compat.tvm.target import TargetName
from zellige.errors import UnsupportedError
from zellige.graph import analysis
from zellige.graph import ops as op
from zellige.graph.arrays import Device, NDArray, map_arrays
from zellige.graph.builder import BlockBuilder
from zellige.graph.module import as_module
from zellige.graph.nodes import (
    Binding,
    BindingBlock,
    Call,
    Constant,
    DataflowBlock,
    DataflowVar,
    Expr,
    ExternFunc,
    Function,
    GlobalVar,
    If,
    MatchCast,
    PrimValue,
    SeqExpr,
    ShapeExpr,
    StringImm,
    Tuple,
    TupleGetItem,
    Var,
    VarBinding,
    const,
)  # fmt: skip
from zellige.graph.ops import call_dps_packed, call_pure_packed, call_tir
from zellige.graph.types import (
    FuncStructInfo,
    ObjectStructInfo,
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)  # fmt: skip

Type, TensorType, TupleType, ShapeType = StructInfo, TensorStructInfo, TupleStructInfo, ShapeStructInfo
PrimType, FuncType, ObjectType, AnyType = PrimStructInfo, FuncStructInfo, ObjectStructInfo, ObjectStructInfo


def DynTensorType(ndim: int = -1, dtype: str = "float32") -> TensorStructInfo:
    return TensorStructInfo(None, dtype, ndim=ndim)


def get_shape_of(expr: Expr) -> Expr:
    shape = getattr(expr.struct_info, "shape", None)
    return op.shape_of(expr) if shape is None else shape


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
    """`zellige.graph.build`, after the user's pipeline. TVM's own pipelines only lower, as that does."""
    if params:
        raise UnsupportedError("relax.build takes no `params`", hint="put them in the graph with relax.const")
    if tir_pipeline not in (None, "default"):
        raise UnsupportedError("there is no TIR to run `tir_pipeline` on", hint="leave it out")
    for passes in (pipeline, relax_pipeline):
        if callable(passes):
            mod = passes(as_module(mod))
        elif passes not in (None, "default", "default_build", "zero"):
            raise UnsupportedError(f"there is no pipeline {passes!r}", hint="pass a Sequential of passes")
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
