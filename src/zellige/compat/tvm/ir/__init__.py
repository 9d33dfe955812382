"""`tvm.ir`."""

from zellige.compat.aliases import missing_names
from zellige.compat.tvm.ir import transform
from zellige.compat.tvm.tir import PrimExpr
from zellige.graph.equality import assert_structural_equal, structural_equal, structural_hash
from zellige.graph.module import IRModule
from zellige.graph.nodes import GlobalVar, Op

__getattr__ = missing_names("tvm.ir")
