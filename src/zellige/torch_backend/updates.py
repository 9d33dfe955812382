"""Writes in place to a program's inputs, as `R.update` of the memory that they lie in."""

from __future__ import annotations

import functools
from typing import Any

import torch

from zellige.errors import ZelligeError
from zellige.graph import ops as R
from zellige.graph.aten import conversions as C
from zellige.graph.aten.importer import Importer
from zellige.graph.aten.program import Node, Program, Value, aten, map_values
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
    """An update of an input returns its target, so let what follows read the target itself."""
    of_inputs, targets = set(program.inputs), dict[Value, Value]()
    for node in program.nodes:
        if targets:
            node.args, node.kwargs = map_values((node.args, node.kwargs), lambda v: targets.get(v, v))
        if node.is_view and node.args[0] in of_inputs:
            of_inputs.update(node.results)
        elif is_update(node) and node.args[0] in of_inputs:
            targets[node.result] = node.args[0]
    program.outputs = map_values(program.outputs, lambda v: targets.get(v, v))


def _as_first_seen(size: Any) -> int:
    return size.node.hint or 0 if isinstance(size, torch.SymInt) else size


def _indexed(importer: Importer, node: Node, shape: Any, strides: Any) -> tuple[Any, ...]:
    """The values, strides, indices and lengths of `index_put_`, or of `index_copy_` as a case of it."""
    given, is_put = node.arguments, node.op is aten.index_put_.default
    C.require(not given.get("accumulate"), "it accumulates")
    C.require(not torch.are_deterministic_algorithms_enabled(), "equal indices must give one result")
    by_axis = enumerate(given["indices"]) if is_put else [(given["dim"] % len(shape), given["index"])]
    chosen = {}
    for axis, index in ((axis, importer.expression(index)) for axis, index in by_axis if index is not None):
        C.require(C.dtype_of(index) in ("int32", "int64"), "it is indexed by a mask")
        # The layers of a model write at the same positions, which are then checked once.
        key = "checked", id(index), shape[axis], is_put
        chosen[axis] = importer.shared.setdefault(key, R.check_indices(index, shape[axis], is_put))
    axes, others = list(chosen), [axis for axis in range(len(shape)) if axis not in chosen]
    # The indices' axes take the place of the indexed ones if those are neighbours, and else come first.
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    spread, before, after = C.shape_of(functools.reduce(R.add, chosen.values())), others[:at], others[at:]
    extents = (*(shape[a] for a in before), *spread, *(shape[a] for a in after))
    values = importer.expression(given["values" if is_put else "source"])
    C.require(is_put or C.shape_of(values) == extents, "its source has another shape")
    steps = [*(strides[a] for a in before), *[0] * len(spread), *(strides[a] for a in (*after, *axes))]
    indices = [C.reshape(each, (*C.shape_of(each), *[1] * len(after))) for each in chosen.values()]
    return C.broadcast(values, extents), steps, indices, [shape[a] for a in axes]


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
            order = sorted(range(len(shape)), key=lambda axis: -_as_first_seen(target.stride(axis)))
            values, places = C.permute(values, order), [[strides[axis] for axis in order]]
        result = R.update(memory, values, offset, *places)
        assert result.struct_info == memory.struct_info  # Types are lazy, and a mismatch must raise here.
        return result
    except (ZelligeError, TypeError, IndexError, ZeroDivisionError) as error:
        raise C.Unsupported(f"it has unusual arguments ({getattr(error, 'message', error)})") from None
