"""Conditions that the host decides while a graph runs."""

from __future__ import annotations

import operator as python
from typing import Any

from zellige.errors import ExecutionError
from zellige.graph.arrays import NDArray, map_arrays
from zellige.graph.nodes import Call
from zellige.graph.ops.registry import call, operator
from zellige.graph.ops.rules import Mismatch
from zellige.graph.types import VOID, PrimStructInfo, StructInfo

_RELATIONS = "eq", "ne", "lt", "le", "gt", "ge"


def _compare_type(a: StructInfo, b: StructInfo, relation: str) -> StructInfo:
    if relation not in _RELATIONS or not type(a) is type(b) is PrimStructInfo:
        raise Mismatch(f"expected two dimensions and one of {_RELATIONS}")
    return PrimStructInfo("bool")


@operator(
    "inspect.compare",
    _compare_type,
    run=lambda host, call, environment, a, b: getattr(python, call.attrs.relation)(a, b),
)
def compare(a: Any, b: Any, relation: str) -> Call:
    """What a script's `if n % 2 == 0` asks, when `n` is symbolic."""
    return call("inspect.compare", a, b, relation=relation)


def _run_assert(host: Any, call: Call, environment: Any, holds: Any, *values: Any) -> tuple[()]:
    if not holds:
        message = call.attrs.format or "the graph's assertion failed"
        for value in map_arrays(values, lambda array: NDArray(array).numpy()):
            message = message.replace("{}", str(value), 1) if "{}" in message else f"{message} {value}"
        raise ExecutionError(message, call.span)
    return ()


@operator("assert_op", lambda *values, format: VOID, defaults={"format": ""}, run=_run_assert, is_pure=False)
def assert_op(condition: Any, *values: Any, format: Any = "") -> Call:
    """Stop the graph unless `condition` holds. The values take the places of the `{}` in `format`."""
    shown = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return call("assert_op", condition, *shown, format=getattr(format, "value", format))
