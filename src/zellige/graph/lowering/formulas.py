"""A group as plain data. Equal `Formula`s share one compiled kernel, as equal layers of a model do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from zellige.graph import dims
from zellige.graph.dims import Dim, Symbol
from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.fusion import Group
from zellige.graph.lowering.tensors import Operand, Tensor
from zellige.graph.types import Dims

ROW = Symbol("row", most=2**62)
"""The flat position over all of a kernel's counters but the last."""
FLAT = Symbol("flat", most=2**62)
"""The flat position over all of them."""


class Term(NamedTuple):
    """One scalar. `args` are the numbers of earlier terms.

    `kind` is that of a tensor, or "load" with `attr` (array, index), or "anchor" for the product's sum.
    """

    kind: str
    dtype: str
    args: tuple[int, ...] = ()
    attr: Any = None


class Array(NamedTuple):
    shape: Dims
    strides: Dims
    dtype: str


class Formula(NamedTuple):
    """A kernel that takes `symbols` and then `arrays`: the anchor's operands, the loads, then the stores.

    `kind` is "pointwise", "rows", "columns", "matmul" or "attention". `stores` holds a term for each of
    the last arrays, the root's last of all.
    """

    kind: str
    symbols: tuple[Symbol, ...]
    arrays: tuple[Array, ...]
    counters: tuple[Symbol, ...]
    extents: Dims
    terms: tuple[Term, ...]
    stores: tuple[int, ...]
    attr: Any = None


def _as_matrix(shape: Dims, index: Dims) -> tuple[Dims, Dims]:
    """A shape and an index over two axes, of which the second is the last that varies."""
    last = max((axis for axis, extent in enumerate(shape) if extent != 1), default=-1)
    if last < 0:
        return (1, 1), (0, 0)
    return (dims.product(shape[:last]), shape[last]), (t.flat_index(index[:last], shape[:last]), index[last])


class _Writer:
    def __init__(self, group: Group, is_flat: bool) -> None:
        self.group, self.is_flat = group, is_flat
        self.operands = list(group.operands)
        self.terms: dict[Term, int] = {}
        self.known: dict[tuple[Tensor, Dims], int] = {}
        self.row = t.flat_index(group.counters[:-1], group.extents[:-1])
        self.flat = t.flat_index(group.counters, group.extents)
        self.reads_in_order = True
        """Whether every load so far is of one value, or goes through memory as the result does."""

    def add(self, term: Term) -> int:
        return self.terms.setdefault(term, len(self.terms))

    def array(self, operand: Operand) -> int:
        if operand not in self.operands[len(self.group.operands) :]:
            self.operands.append(operand)
        return self.operands.index(operand, len(self.group.operands))

    def load(self, x: Tensor, index: Dims) -> int:
        if x.size == 0:
            return self.add(Term("literal", x.dtype, (), repr(0)))
        shape, (row, column) = _as_matrix(x.shape, index)
        is_in_order = x.size == dims.product(self.group.extents) and t.flat_index(index, x.shape) == self.flat
        self.reads_in_order &= is_in_order or x.size == 1
        place: Dims = (ROW if row == self.row and not isinstance(row, int) else row, column)
        if self.is_flat and is_in_order:
            shape, place = (x.size,), (FLAT,)
        return self.add(Term("load", x.dtype, (), (self.array(Operand.dense(x, shape)), place)))

    def term(self, x: Tensor, index: Dims) -> int:
        if (x, index) not in self.known:
            self.known[x, index] = self.compute(x, index)
        return self.known[x, index]

    def compute(self, x: Tensor, index: Dims) -> int:
        group = self.group
        if t.storage_of(x) not in group.members:
            return self.load(x, index)
        args = tuple(self.term(*read) for read in group.reads_of(x, index))
        if x.kind in t.VIEWS:
            return args[0]
        if x.kind == "matmul":
            return self.add(Term("anchor", x.dtype))
        attr = x.attr
        if x.kind == "literal":
            attr = repr(attr)  # 0.0 equals -0.0, and NaN equals nothing.
        elif x.kind in t.FORMULAS:
            attr = (t.dot(index, x.attr[0]), x.attr[1])
            self.reads_in_order &= not any(x.attr[0])
        elif x.kind == "reduce":
            attr = x.attr[0]
        elif x.kind == "gather":
            table, axis, after = x.inputs[0], x.attr, x.attr + x.inputs[1].rank
            outer, inner = table.shape[:axis], table.shape[axis + 1 :]
            array = self.array(
                Operand.dense(table, (dims.product(outer), table.shape[axis], dims.product(inner)))
            )
            attr = array, (t.flat_index(index[:axis], outer), t.flat_index(index[after:], inner))
            self.reads_in_order = False
        return self.add(Term(x.kind, x.dtype, args, attr))


def _dims_in(value: Any) -> Iterator[Dim]:
    if isinstance(value, dims.Symbolic):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _dims_in(item)


def write(group: Group, is_flat: bool = False) -> tuple[Formula, list[Operand]]:
    """The formula of a group, and the operands for its arrays."""
    writer, root, anchor = _Writer(group, is_flat), group.root, group.anchor
    extents, rows, attr = group.extents, dims.product(group.extents[:-1]), None
    if anchor is not None and anchor.kind == "attention":
        stores = [writer.term(bias, group.index) for bias in anchor.inputs[3:]]
        kind, attr, outputs = "attention", (*anchor.attr, group.index), [Operand.dense(root)]
    else:
        stores = [writer.term(*output) for output in (*group.side_outputs, (root, group.index))]
        outputs = [Operand.dense(x, (rows,)) for x, _ in group.side_outputs]
        if anchor is not None:
            kind, attr, shape = "matmul", tuple(group.transposed), anchor.shape
        elif group.is_rowwise:
            kind = "columns" if group.is_across else "rows"
            shape = (rows, extents[-1]) if group.counters[-1] in group.index else (rows,)
        elif writer.reads_in_order and not is_flat:
            return write(group, is_flat=True)
        else:
            kind, shape = "pointwise", (root.size,) if is_flat else (rows, *(extents[-1:] or (1,)))
        outputs.append(Operand.dense(root, shape))
    operands = writer.operands + outputs
    arrays = tuple(Array(each.shape, each.strides, each.base.dtype) for each in operands)
    terms = tuple(writer.terms)
    mentioned = (symbol for dim in _dims_in((arrays, extents, terms, attr)) for symbol in dims.symbols(dim))
    symbols = tuple(s for s in dict.fromkeys(mentioned) if s not in (ROW, FLAT, *group.counters))
    return Formula(kind, symbols, arrays, group.counters, extents, terms, tuple(stores), attr), operands
