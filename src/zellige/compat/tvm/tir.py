"""`tvm.tir` and `tvm.tirx`: the dimensions of graphs, and the few names that tile programs take from it."""

import importlib
from typing import Any

from zellige.compat.aliases import missing_names
from zellige.graph import dims, nodes
from zellige.graph.dims import Symbol as SizeVar
from zellige.graph.dims import Symbol as Var
from zellige.graph.nodes import PrimFunc
from zellige.graph.script.tir import FloatImm, ceildiv, floordiv, floormod, max, min


def _tile_names() -> Any:
    return importlib.import_module("zellige.compat.tilelang.tirx")


class _ConstantInteger(type):
    def __instancecheck__(cls, value: object) -> bool:
        # The new spelling has a bare integer where the old one has R.prim_value.
        return isinstance(value.value if isinstance(value, nodes.PrimValue) else value, dims.IntImm)


class IntImm(metaclass=_ConstantInteger):
    def __new__(cls, dtype: str, value: int) -> Any:
        return dims.IntImm(dtype, value)


class _AnyScalar(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, (dims.PrimExpr, _tile_names().PrimExpr))


class PrimExpr(metaclass=_AnyScalar):
    """A dimension of a graph, or a value of the tile language."""


def __getattr__(name: str) -> Any:
    if name in ("Cast", "Max", "Min", "Select", "call_extern", "const", "if_then_else", "reinterpret"):
        return getattr(_tile_names(), name)
    return missing_names("tvm.tir")(name)
