"""Operators on constants, computed while the graph is built."""

import contextlib
import math
from typing import Any

import numpy as np

from zellige.errors import ArgumentError
from zellige.graph import walk
from zellige.graph.module import IRModule
from zellige.graph.nodes import Call, Constant, Function, SeqExpr, Tuple, TupleGetItem, Var
from zellige.graph.reference import Reference
from zellige.graph.rewrite.cleanup import drop_unused


def _is_worth_folding(call: Call, known: dict[Var, Any]) -> bool:
    """Whether the result is static, and no larger than its operands."""
    parts = list(walk.descendants(Tuple(call.args)))
    if call.op.reference is None or any(True for node in (call, *parts) for _ in walk.symbols_used(node)):
        return False
    operands = [
        x.array if isinstance(x, Constant) else known[x] for x in parts if isinstance(x, Constant | Var)
    ]
    results = getattr(call.struct_info, "fields", [call.struct_info])
    return sum(math.prod(each.dims) for each in results) <= max(sum(map(_count, operands)), 1)


def _count(value: Any) -> int:
    return sum(map(_count, value)) if isinstance(value, tuple) else np.size(value)


def fold_constants(function: Function) -> Function:
    """A straight-line function with known shapes, in which constant results are constants."""
    reference, known, folded = Reference(IRModule()), dict[Var, Any](), dict[Var, Constant]()
    blocks = []
    for block in function.body.blocks:
        kept = []
        for binding in block.bindings:
            var, value = binding.var, binding.value
            is_known = all(each in known for each in walk.reads(value))
            is_cheap = is_known and isinstance(value, Call) and _is_worth_folding(value, known)
            if is_cheap or (is_known and isinstance(value, Tuple | TupleGetItem)):
                # An index out of range is an error only if it is reached, which a branch may never be.
                with contextlib.suppress(ArgumentError):
                    known[var] = reference.value(value, known)
                result, is_view = known.get(var), isinstance(value, Call) and value.op.is_view
                if isinstance(result, np.ndarray) and (not is_view or result.size == 1):
                    folded[var] = Constant(result, copy=False)
                    continue
            kept.append(walk.rebind(binding, var, walk.substitute(value, folded)))
        blocks.append(type(block)(kept))
    return function.with_body(drop_unused(SeqExpr(blocks, walk.substitute(function.body.body, folded))))
