"""Graphs of tensor operators: an IR, a pattern language to rewrite it, and a build onto tile kernels.

The IR, the script syntax and the patterns follow TVM Relax. See docs/graphs.md.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from zellige.graph import analysis, dpl, transform
from zellige.graph.builder import BlockBuilder
from zellige.graph.dims import Symbol
from zellige.graph.dpl.explain import explain
from zellige.graph.drawing import draw, notebook_svg
from zellige.graph.equality import assert_structural_equal, structural_equal
from zellige.graph.errors import GraphError, GraphTypeError, RewriteError, ScriptError
from zellige.graph.module import IRModule
from zellige.graph.nodes import RENDERERS, Call, Constant, DataflowVar, Expr, Function, Var
from zellige.graph.ops.calls import register_func
from zellige.graph.pipelines import (
    Pass, PassContext, Sequential, dataflowblock_pass, function_pass, module_pass,
)  # fmt: skip
from zellige.graph.rewrite.composites import (
    FuseOpsByPattern, FusionPattern, get_pattern, get_patterns_with_prefix, register_patterns,
    remove_patterns,
)  # fmt: skip
from zellige.graph.rewrite.editing import DataflowBlockRewrite
from zellige.graph.rewrite.rules import PatternMatchingRewriter, rewrite_bindings, rewrite_call
from zellige.graph.script import from_source
from zellige.graph.script import ir as I
from zellige.graph.script import relax as R
from zellige.graph.script import tir as T
from zellige.graph.script.printer import to_script
from zellige.graph.storage import load, save
from zellige.graph.visitors import Mutator, Visitor

if TYPE_CHECKING:
    from zellige.graph import nn, stock
    from zellige.graph.aten.exported import from_exported_program
    from zellige.graph.lowering.ahead import compile_ahead
    from zellige.graph.lowering.executable import Executable, build
    from zellige.graph.reference import evaluate

__all__ = [
    "BlockBuilder", "Call", "Constant", "DataflowBlockRewrite", "DataflowVar", "Executable", "Expr",
    "Function", "FuseOpsByPattern", "FusionPattern", "GraphError", "GraphTypeError", "I", "IRModule",
    "Mutator", "Pass", "PassContext", "PatternMatchingRewriter", "R", "RewriteError", "ScriptError",
    "Sequential", "Symbol", "T", "Var", "Visitor", "analysis", "assert_structural_equal", "build",
    "compile_ahead", "dataflowblock_pass", "dpl", "draw", "evaluate", "explain", "from_exported_program",
    "from_source", "function_pass", "get_pattern", "get_patterns_with_prefix", "load", "module_pass", "nn",
    "register_func", "register_patterns", "remove_patterns", "rewrite_bindings", "rewrite_call", "save",
    "stock", "structural_equal", "transform",
]  # fmt: skip

_LAZY = {
    "build": "lowering.executable",
    "Executable": "lowering.executable",
    "compile_ahead": "lowering.ahead",
    "from_exported_program": "aten.exported",
    "from_onnx": "onnx.importer",
    "evaluate": "reference",
}
RENDERERS["script"], RENDERERS["svg"] = to_script, notebook_svg


def __getattr__(name: str) -> Any:
    if name in ("nn", "stock"):
        return importlib.import_module(f"zellige.graph.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(f"zellige.graph.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'zellige.graph' has no attribute {name!r}")
