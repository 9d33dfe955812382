"""Python's conditions and `==` in a script, where an operand may be known only at run time.

To Python every graph value is true, and equal only to itself. Left alone, `not c`, `c and d` or
`x == y` would silently become constants.
"""

from __future__ import annotations

import ast
import copy
import operator
from collections.abc import Callable, Mapping
from typing import Any

from zellige.graph import dims, ops
from zellige.graph.errors import ScriptError
from zellige.graph.nodes import Call, Constant, Expr, PrimValue, TupleGetItem, Var

_TENSORS = (Var, Call, Constant, TupleGetItem)
_DIMS = (int, dims.Symbolic)


def known_now(value: Any) -> Any:
    """`value`, which Python is about to take as true or false."""
    if isinstance(value, dims.Symbolic):
        raise ScriptError(
            f"the dimension {value} is known only at run time, so Python cannot decide on it",
            hint='pass the choice as an R.Prim("bool") parameter',
        )
    if isinstance(value, Expr):
        raise ScriptError(
            f"{value} is known only at run time, so Python cannot decide on it",
            hint="use an `if` statement, R.where, R.logical_and, R.logical_or, R.logical_not or R.maximum",
        )
    return value


def _compared(a: Any, b: Any, in_graph: Callable[..., Expr], in_python: Callable[..., Any]) -> Any:
    if any(isinstance(x, _TENSORS) for x in (a, b)) and all(
        isinstance(x, Expr | int | float) for x in (a, b)
    ):
        return in_graph(a, b)
    a, b = (x.value if isinstance(x, PrimValue) else x for x in (a, b))
    if isinstance(a, _DIMS) and isinstance(b, _DIMS) and dims.compare(a, b) is None:
        known_now(a if isinstance(a, dims.Symbolic) else b)
    return in_python(a, b)


def equal(a: Any, b: Any) -> Any:
    return _compared(a, b, ops.equal, operator.eq)


def not_equal(a: Any, b: Any) -> Any:
    return _compared(a, b, ops.not_equal, operator.ne)


_HELPERS = {f"<{function.__name__}>": function for function in (known_now, equal, not_equal)}


def _call(function: Any, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(f"<{function.__name__}>", ast.Load()), list(args), [])


class _Guard(ast.NodeTransformer):
    def generic_visit(self, node: ast.AST) -> ast.AST:
        match node := super().generic_visit(node):
            case ast.BoolOp(values=[*tested, last]):
                node.values = [*(_call(known_now, each) for each in tested), last]
            case ast.UnaryOp(op=ast.Not()):
                node.operand = _call(known_now, node.operand)
            case ast.IfExp():
                node.test = _call(known_now, node.test)
            case ast.comprehension():
                node.ifs = [_call(known_now, each) for each in node.ifs]
            case ast.Compare(ops=[ast.Eq() | ast.NotEq() as op], comparators=[right]):
                return _call(equal if isinstance(op, ast.Eq) else not_equal, node.left, right)
            case ast.Compare(comparators=[_, _, *_]):
                node.left, *node.comparators = (_call(known_now, x) for x in (node.left, *node.comparators))
        return node


def run_in_python(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """The value of an expression of the user's own code."""
    guarded = ast.fix_missing_locations(_Guard().visit(ast.Expression(copy.deepcopy(node))))
    return eval(compile(guarded, "<script>", "eval"), {**names, **_HELPERS})
