"""Writes in place, as `R.update` of the memory that they lie in."""

from __future__ import annotations

from typing import Any

import torch

from zellige.errors import ZelligeError
from zellige.graph import ops as R
from zellige.graph.aten import conversions as C
from zellige.graph.aten import scatters
from zellige.graph.aten.importer import Importer
from zellige.graph.aten.program import Node, Program, Value, aten, map_values, usual_size
from zellige.graph.aten.rehearsal import objection_to
from zellige.graph.aten.writes import out_of_place
from zellige.graph.nodes import Expr

_INDEXED = (aten.index_copy_.default, aten.index_put_.default)
_FILLS = frozenset({"copy_", "fill_", "zero_", "masked_fill_"})


def is_update(node: Node) -> bool:
    """Whether it writes only its first argument, with work in proportion to the elements that it writes."""
    if node.is_foreign or not node.may_write or (pure := out_of_place(node.op)) is None:
        return False
    return node.op in _INDEXED or node.op._opname in _FILLS or torch.Tag.pointwise in pure.tags


def forward_targets(program: Program) -> None:
    """An update returns its target, so let what follows read the target itself."""
    targets = dict[Value, Value]()
    for node in program.nodes:
        if targets:
            node.args, node.kwargs = map_values((node.args, node.kwargs), lambda v: targets.get(v, v))
        if is_update(node):
            targets[node.result] = node.args[0]
    program.outputs = map_values(program.outputs, lambda v: targets.get(v, v))


def _indexed(importer: Importer, node: Node, shape: Any, strides: Any) -> tuple[Any, ...]:
    """The values, strides, indices and lengths of `index_put_`, or of `index_copy_` as a case of it."""
    given, is_put = node.arguments, node.op is aten.index_put_.default
    C.require(not given.get("accumulate"), "it accumulates")
    scatters.require_any_order()
    by_axis = enumerate(given["indices"]) if is_put else [(given["dim"] % len(shape), given["index"])]
    chosen = {axis: importer.expression(index) for axis, index in by_axis if index is not None}
    values = importer.expression(given["values" if is_put else "source"])
    return scatters.placed(importer.shared, shape, strides, chosen, values, is_put)


def updated(importer: Importer, node: Node, owner: Value, memory: Expr) -> Expr:
    """`memory`, which holds the elements of `owner`, after `node` has written to that or a view of it."""
    target, sizes = node.args[0].example, importer.sizes
    shape, strides = sizes.type_of(target).dims or (), [sizes.dim(stride) for stride in target.stride()]
    C.require(all(n == 1 or s != 0 for n, s in zip(shape, strides, strict=True)), "it writes a broadcast")
    C.require(target.dtype is not torch.float8_e4m3fn and 0 not in shape, "it writes in place")
    C.require(not (objection := objection_to(node)), f"torch rejects such arguments ({objection})")
    offset = sizes.dim(target.storage_offset() - owner.example.storage_offset())
    try:
        if node.op in _INDEXED:
            values, *places = _indexed(importer, node, shape, strides)
        else:
            values = C.cast(importer.result_of(out_of_place(node.op), node), C.dtype_of(memory))
            C.require(C.shape_of(values) == shape, "its operands are larger than its target")
            # In the order of memory, so that neighbouring threads store neighbouring elements.
            order = sorted(range(len(shape)), key=lambda axis: -usual_size(target.stride(axis)))
            values, places = C.permute(values, order), [[strides[axis] for axis in order]]
        result = R.update(memory, values, offset, *places)
        assert result.struct_info == memory.struct_info  # Types are lazy, and a mismatch must raise here.
        return result
    except (ZelligeError, TypeError, IndexError, ZeroDivisionError) as error:
        raise C.Unsupported(f"it has unusual arguments ({getattr(error, 'message', error)})") from None
