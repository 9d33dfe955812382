"""`tvm.ir`."""

from zellige.compat.aliases import missing_names
from zellige.compat.tvm.ir import transform
from zellige.compat.tvm.tir import PrimExpr
from zellige.graph.equality import assert_structural_equal, structural_equal, structural_hash
from zellige.graph.module import IRModule
from zellige.graph.nodes import Call, Expr, GlobalVar, Op, Var
from zellige.graph.types import PrimStructInfo as PrimType
from zellige.graph.types import TupleStructInfo as TupleType

__getattr__ = missing_names("tvm.ir")
