"""Writes in place that nothing can observe, as operators that return a new tensor and so can be fused.

In `y = linear(x); y += bias`, `y` is a view of a matrix that nothing reads again, so `add_` becomes `add`.
"""

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from zellige.graph.aten.program import Node, Program, Value, aten, map_values, values_in
from zellige.graph.aten.recording import Recordings, layout_of


def out_of_place(op: Any) -> Any:
    """The operator that returns what this one writes to its first argument, or None."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_") or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    other = getattr(getattr(aten, name[:-1], None), op._overloadname, None)
    if other is None or op._schema.arguments[0].kwarg_only:
        return None
    mine, theirs = ([argument.name for argument in each._schema.arguments] for each in (op, other))
    return other if mine == theirs else None


def _pure_form(node: Node, base: Value, recordings: Recordings) -> Any:
    """The operator whose result can stand for all of `base`, if `node` writes all of it."""
    target, other = node.args[0], out_of_place(node.op)
    if other is None or not statically_known_true(target.example.numel() == base.example.numel()):
        return None
    _, result = recordings.call(other, node.args, node.kwargs, None)
    return other if type(result) is Value and layout_of(result.example) == layout_of(target.example) else None


def remove_hidden_writes(program: Program, recordings: Recordings) -> None:
    last_read: dict[Value, float] = {v: n for n, node in enumerate(program.nodes) for v in node.operands}
    last_read.update(dict.fromkeys(values_in(program.outputs), math.inf))
    aliases: dict[Value, list[Value]] = {}
    """The values that share each one's memory, its owner first."""
    exposed = set(program.inputs)
    """Owners whose memory the caller, or an alias that is not listed, can see."""
    successors: dict[Value, Value] = {}

    def latest(value: Value) -> Value:
        while value in successors:
            value = successors[value]
        return value

    def family(value: Value) -> list[Value]:
        return aliases.setdefault(value, [value])

    def is_private(target: Value, now: int) -> bool:
        owner, others = family(target)[0], (each for each in family(target) if each is not target)
        # An alias that the write itself reads counts too: torch rejects most such overlaps.
        is_seen = any(last_read.get(each, -1) >= now for each in others)
        return owner.producer is not None and owner not in exposed and not is_seen

    for number, node in enumerate(program.nodes):
        if successors:
            node.args, node.kwargs = map_values((node.args, node.kwargs), latest)
        target: Any = node.args[0] if node.args else None
        if node.is_view:
            family(target).extend(node.results)
            aliases.update(dict.fromkeys(node.results, family(target)))
        elif node.may_write:
            is_hidden = type(target) is Value and is_private(target, number)
            if is_hidden and (other := _pure_form(node, family(target)[0], recordings)) is not None:
                node.op, successors[target] = other, node.result
                last_read[node.result] = max(last_read[target], last_read.get(node.result, number))
            else:
                exposed.update(family(value)[0] for value in (*node.operands, *node.results))
    program.outputs = map_values(program.outputs, latest)
