"""A group as plain data. Equal `Formula`s share one compiled kernel, as equal layers of a model do."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from zellige.errors import UnsupportedError
from zellige.graph import dims
from zellige.graph.dims import Dim, Symbol
from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.fusion import Group
from zellige.graph.lowering.tensors import Tensor, Window
from zellige.graph.ops.attention import SCORING
from zellige.graph.types import Dims

ROW = Symbol("row", most=2**62)
"""The flat position over all of a kernel's counters but the last."""
FLAT = Symbol("flat", most=2**62)
"""The flat position over all of them."""


class Term(NamedTuple):
    """One scalar. `args` are the numbers of earlier terms, and "anchor" is the product's sum, or the
    element of `array` that an update replaces.

    `text` spells a literal, or names the function of a map or a reduction. `place` is the index of a load
    from `array`, that around a gather's axis, or two numbers that a position adds or "before" compares.
    A tally sums its argument down runs of rows, whose length is its `place`. A check has its message,
    its axis's length, and what it adds to a negative index.
    """

    kind: Literal[
        "literal", "position", "before", "load", "gather", "map", "reduce", "tally", "check", "anchor"
    ]
    dtype: str
    args: tuple[int, ...] = ()
    text: str = ""
    place: Dims = ()
    array: int = -1


class Product(NamedTuple):
    transpose_a: bool
    transpose_b: bool
    panel: int
    row_axes: int
    bits: int
    routing: str


class Scatter(NamedTuple):
    """An element goes to `place` in a flat array, moved by a stride for each of the terms `indices`."""

    place: Dim
    indices: tuple[int, ...]
    strides: Dims


class Array(NamedTuple):
    shape: Dims
    strides: Dims
    dtype: str


class Formula(NamedTuple):
    """A kernel that takes `symbols` and then `arrays`: the anchor's operands, the loads, then the stores.

    `kind` is "pointwise", "rows", "columns", "matmul" or "attention". `stores` holds a term for each of
    the last arrays, the root's last of all. "together" has formulas as its anchor, and all their arrays.
    """

    kind: str
    symbols: tuple[Symbol, ...]
    arrays: tuple[Array, ...]
    counters: tuple[Symbol, ...]
    extents: Dims
    terms: tuple[Term, ...]
    stores: tuple[int, ...]
    anchor: Any = None
    """The `Product` or the `Attending` of those two kinds, or a pointwise kernel's `Scatter`, if any."""
    settled: tuple[int, ...] | None = None
    """If it starts early, the arrays that it may read before it waits for the kernels before it."""
    borrowed: int = 0
    """Where its terms count one more array: the result of the formula before it in its launch."""

    @property
    def depth(self) -> Dim:
        """The length of a product's sums."""
        return self.arrays[0].shape[-2 if self.anchor.transpose_a else -1]

    @property
    def tallied_rows(self) -> Any:
        """How many rows a block must take, or 0."""
        return next((term.place[0] for term in self.terms if term.kind == "tally"), 0)

    @property
    def domain(self) -> Dims:
        """The one or two axes that a pointwise kernel's tiles divide."""
        return _matrix_of(self.extents) if self.anchor else self.arrays[-1].shape


class Step(NamedTuple):
    """One kernel. `formula` is None for a user's own. `variables` are the graph's values that it computes."""

    name: str
    formula: Formula | None
    operands: Sequence[Window]
    variables: Sequence[Any]
    root: Any


def _matrix_of(extents: Dims) -> Dims:
    return dims.product(extents[:-1]), *(extents[-1:] or (1,))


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

    def array(self, operand: Window) -> int:
        if operand not in self.operands[len(self.group.operands) :]:
            self.operands.append(operand)
        return self.operands.index(operand, len(self.group.operands))

    def load(self, x: Tensor, index: Dims) -> int:
        if x.size == 0:
            return self.add(Term("literal", x.dtype, (), repr(0)))
        for back, written in enumerate((self.group.root, *(y for y, _ in self.group.side_outputs[::-1])), 1):
            if written.older is not None and t.storage_of(x) is t.storage_of(written.older):
                return self.add(Term("anchor", x.dtype, array=-back))
        shape, (row, column) = _as_matrix(x.shape, index)
        is_in_order = x.size == dims.product(self.group.extents) and t.flat_index(index, x.shape) == self.flat
        self.reads_in_order &= is_in_order or x.size == 1
        place: Dims = (ROW if row == self.row and not isinstance(row, int) else row, column)
        if self.is_flat and is_in_order:
            shape, place = (x.size,), (FLAT,)
        return self.add(Term("load", x.dtype, place=place, array=self.array(Window.dense(x, shape))))

    def scatter(self, update: t.Update) -> Scatter | None:
        """None if its values go to neighbouring places, in order."""
        index, rank = self.group.index, len(self.group.index)
        place = t.dot(index, update.strides[:rank])
        chosen = tuple(self.term(x, index) for x in update.inputs[2:])
        return Scatter(place, chosen, update.strides[rank:]) if chosen or place != self.flat else None

    def term(self, x: Tensor, index: Dims) -> int:
        if (x, index) not in self.known:
            self.known[x, index] = self.compute(x, index)
        return self.known[x, index]

    def compute(self, x: Tensor, index: Dims) -> int:
        group = self.group
        if t.storage_of(x) not in group.members:
            return self.load(x, index)
        args = tuple(self.term(*read) for read in group.reads_of(x, index))
        match x:
            case t.Scores() if not isinstance(group.anchor, t.Attention) or index != group.index:
                raise UnsupportedError("only elementwise operands of R.nn.attend may use its scores")
            case t.Matmul() | t.Scores():
                term = Term("anchor", x.dtype)
            case t.Update():
                return self.term(x.inputs[1], index)
            case t.Literal():
                # As text, since 0.0 equals -0.0, and NaN equals nothing.
                term = Term("literal", x.dtype, text=repr(x.value))
            case t.Position():
                term = Term("position", x.dtype, place=(t.dot(index, x.weights), x.offset))
            case t.Before():
                term = Term("before", x.dtype, place=(t.dot(index, x.weights), x.limit))
            case t.Map() | t.Reduce():
                term = Term("map" if isinstance(x, t.Map) else "reduce", x.dtype, args, x.function)
            case t.Check():
                term = Term("check", x.dtype, args, x.message, (x.length, x.length * x.from_end))
            case t.Gather():
                table, axis, after = x.inputs[0], x.axis, x.axis + x.inputs[1].rank
                outer, inner = table.shape[:axis], table.shape[axis + 1 :]
                shape = dims.product(outer), table.shape[axis], dims.product(inner)
                place = t.flat_index(index[:axis], outer), t.flat_index(index[after:], inner)
                term = Term("gather", x.dtype, args, "", place, self.array(Window.dense(table, shape)))
            case _:
                assert isinstance(x, t.View)
                return args[0]
        if isinstance(x, t.Gather) or (isinstance(x, t.Position | t.Before) and any(x.weights)):
            self.reads_in_order = False
        return self.add(term)


def _dims_in(value: Any) -> Iterator[Dim]:
    if isinstance(value, dims.Symbolic):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _dims_in(item)


def write(group: Group, is_flat: bool = False) -> tuple[Formula, list[Window]]:
    """The formula of a group, and the operands for its arrays."""
    writer, root, anchor = _Writer(group, is_flat), group.root, group.anchor
    extents, rows = group.extents, dims.product(group.extents[:-1])
    attr: Product | t.Attending | Scatter | None = None
    if isinstance(anchor, t.Attention):
        given = zip(anchor.how.roles, anchor.inputs[3:], strict=True)
        stores = [writer.term(x, group.index) for role, x in given if role in SCORING]
        outputs = [t.strided(x) or Window.dense(x) for x in anchor.results] or [Window.dense(root)]
        kind, attr = "attention", anchor.how._replace(place=group.index, has_statistics=bool(anchor.results))
    else:
        stored, offset = (root.inputs[1], root.offset) if isinstance(root, t.Update) else (root, 0)
        stores = [writer.term(*output) for output in (*group.side_outputs, (stored, group.index))]
        for x, index in reversed(group.tallies):
            tally = Term("tally", x.dtype, (writer.term(x.inputs[0], index),), place=x.inputs[0].shape[-1:])
            stores.insert(0, writer.add(tally))
        kind, shape = "pointwise", (stored.size,) if is_flat else _matrix_of(extents)
        if isinstance(anchor, t.Matmul):
            kind, shape, (flip_a, flip_b, *_) = "matmul", anchor.shape, (*group.transposed, True)
            attr = Product(flip_a, flip_b, anchor.panel, anchor.row_axes, anchor.bits, anchor.routing)
        elif group.is_rowwise:
            kind = "columns" if group.is_across else "rows"
        elif isinstance(root, t.Update) and (attr := writer.scatter(root)):
            shape = (t.dot([extent - 1 for extent in root.extents], root.strides) + 1,)
        elif isinstance(root, t.Check):  # A scatter computes nothing past the edges.
            attr, shape = Scatter(writer.flat, (), ()), (root.size,)
        elif writer.reads_in_order and not is_flat:
            return write(group, is_flat=True)
        outputs = [Window.dense(x, (x.size // shape[-1], shape[-1])) for x, _ in group.tallies]
        for x, _ in (*group.side_outputs, (root, None)):
            outputs.append(Window.dense(x, (rows,) if group.is_rowwise and x.size == rows else shape))
        outputs[-1] = outputs[-1]._replace(offset=offset)
    operands = writer.operands + outputs
    arrays = tuple(Array(each.shape, each.strides, each.base.dtype) for each in operands)
    terms = tuple(writer.terms)
    mentioned = (symbol for dim in _dims_in((arrays, extents, terms, attr)) for symbol in dims.symbols(dim))
    symbols = tuple(s for s in dict.fromkeys(mentioned) if s not in (ROW, FLAT, *group.counters))
    return Formula(kind, symbols, arrays, group.counters, extents, terms, tuple(stores), attr), operands
