"""Real arithmetic for products of complex numbers that were made from real ones, as in rotary embeddings.

Each becomes `view_as_complex` of its parts, which nothing needs once `view_as_real` has undone it.
"""

from typing import Any

import torch

from zellige.graph.aten.program import Node, Program, Value, aten, dense_order
from zellige.graph.aten.recording import Recordings

_VIEWS = {"alias", "expand", "permute", "select", "slice", "squeeze", "transpose", "unsqueeze", "view"}
_PARTS = {
    aten.polar.default: lambda length, _, angle, __: (length * angle.cos(), length * angle.sin()),
    aten.mul.Tensor: lambda a, b, c, d: (a * c - b * d, a * d + b * c),
}


def _pairs(op: Any, order: list[int], *parts: Any) -> torch.Tensor:
    """In the layout of torch's own result."""
    laid = torch.stack([part.permute(order) for part in _PARTS[op](*parts)], -1)
    return laid.permute(*map(order.index, range(len(order))), -1)


def _is_made_of_pairs(z: Any) -> bool:
    return type(z) is Value and z.producer is not None and z.producer.op is aten.view_as_complex.default


def split_complex(program: Program, recordings: Recordings) -> None:
    nodes: list[Node] = []

    def call(function: Any, *args: Any) -> Value:
        made, result = recordings.call(function, args, {}, node.origin)
        nodes.extend(made)
        return result

    def parts(z: Any) -> list[Any] | None:
        if type(z) is not Value:
            return [z.real, z.imag] if isinstance(z, int | float | complex) else None
        if z.example.dtype != torch.complex64 or not (maker := z.producer):
            return [z, 0] if z.example.dtype == torch.float32 else None
        if _is_made_of_pairs(z):
            return [call(aten.select.int, maker.args[0], -1, index) for index in range(2)]
        is_view = getattr(maker.op, "_opname", "") in _VIEWS and maker.op is not aten.view.dtype
        whole = parts(maker.args[0]) if is_view and not maker.is_foreign else None
        return whole and [call(maker.op, part, *maker.args[1:]) for part in whole]

    for node in program.nodes:
        if node.op is aten.view_as_real.default and _is_made_of_pairs(node.args[0]):
            node.op, node.args = aten.alias.default, node.args[0].producer.args
        elif node.op in _PARTS and node.result.example.dtype == torch.complex64:
            first, second = map(parts, node.args)
            if first and second and (order := dense_order(node.result.example)) is not None:
                pairs = call(_pairs, node.op, order, *first, *second)
                node.op, node.args = aten.view_as_complex.default, (pairs,)
        nodes.append(node)
    program.nodes = nodes
