"""Python's conditions and comparisons in a script, where an operand may be known only at run time."""

from __future__ import annotations

import ast
import copy
import operator
from collections.abc import Mapping
from typing import Any

from zellige.graph.nodes import Data


def is_true(value: Any) -> bool:
    """`bool(value)`, asked on the user's behalf."""
    return bool(value)


def _is_in(item: Any, container: Any) -> bool:
    """A set or a dict would go by a graph value's hash, and never compare it with its numbers."""
    return operator.contains(list(container) if isinstance(item, Data) else container, item)


class _Membership(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match self.generic_visit(node):
            case ast.Compare(ops=[ast.In() | ast.NotIn() as op], comparators=[container]):
                test = ast.Call(ast.Name("<in>", ast.Load()), [node.left, container], [])
                return test if isinstance(op, ast.In) else ast.UnaryOp(ast.Not(), test)
        return node


def run_in_python(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """The value of an expression of the user's own code."""
    tree = ast.fix_missing_locations(_Membership().visit(ast.Expression(copy.deepcopy(node))))
    return eval(compile(tree, "<script>", "eval"), {**names, "<in>": _is_in})
