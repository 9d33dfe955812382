"""Which tensors are stored, and so which kernel computes what.

Each stored tensor is the root of a `Group`, which computes its inputs in place as far down as that
pays. Tensors are visited from the results backwards, so every read of one, with its index, is known
when its turn comes. A group may take in one matrix product, read element for element, or any number
of reductions along its rows. A tensor that must be stored may leave from the first group that reads it,
as a second result. Two groups that go through the same large tensor become one, at the earlier one's time.
Groups run in the order of their roots, so they form no cycle.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from zellige.errors import ZelligeWarning
from zellige.graph import dims
from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.overwrites import overwriters
from zellige.graph.lowering.tensors import Tensor, Window
from zellige.graph.ops.attention import SCORING
from zellige.graph.ops.elementwise import SCALARS
from zellige.graph.types import Dims

LONGEST_HELD_ROW = 16384
_MOST_MEMBERS = 120
_WORTH_SHARING, _LARGE_PRODUCT = 2**19, 2**22
_WIDEST_TALLY, _LONGEST_RUN, _FEWEST_PARTS = 4096, 1024, 64
_MOST_INDEX_NODES = 80
_MOST_REPEATED_COST, _MOST_REPEATS = 6, 4
_COSTLY, _NEVER_REPEATED = 8, 1000

_ONLY_ROOTS = t.Attention, t.Update, t.Check, t.Kernel
Read = tuple["Group", Dims]
"""A group, and the index at which it reads some tensor."""


class Group:
    """One kernel. It ranges over `extents` with the symbols `counters`, and stores `root` at `index`."""

    def __init__(self, root: Tensor, shape: Dims) -> None:
        self.root, self.index = root, t.counters(shape)
        self.extents = tuple(extent for extent in shape if extent != 1)
        self.counters = tuple(i for i in self.index if not isinstance(i, int))
        self.members: dict[Tensor, None] = {}
        self.anchor: Tensor | None = root if isinstance(root, _ONLY_ROOTS) else None
        """The product, attention, update, check or user's kernel that the rest is built around."""
        self.operands: list[Window] = []
        self.transposed: list[bool] = []
        self.is_rowwise = self.is_across = False
        self.side_outputs: list[tuple[Tensor, Dims]] = []
        """Tensors with a value for each row or for each element, which are stored on the way."""
        self.tallies: list[tuple[Tensor, Dims]] = []
        """Sums down equal runs of its rows, a run to each block, with the index of their terms."""
        self.ready = -1
        """When the last tensor that it is known to load is stored."""

    @property
    def run(self) -> int:
        """How many rows each of its sums takes, if they could be another group's tallies."""
        if not (self.is_across and isinstance(self.root, t.Reduce) and len(self.extents) == 3):
            return 0
        (parts, width, run), is_sum = self.extents, self.root.function == "sum"
        is_short = isinstance(run, int) and run <= _LONGEST_RUN and dims.bounds(parts)[1] >= _FEWEST_PARTS
        is_narrow = isinstance(width, int) and width <= _WIDEST_TALLY and self.root.dtype == "float32"
        is_alone = not self.side_outputs and sum(isinstance(x, t.Reduce) for x in self.members) == 1
        return int(run) if is_sum and is_short and is_narrow and is_alone else 0

    def takes_elements(self) -> bool:
        """Whether it can store more for each element. A longer row would be computed again in each sweep."""
        if self.anchor is not None or self.is_across or not self.extents:
            return False
        return not self.is_rowwise or (isinstance(n := self.extents[-1], int) and n <= LONGEST_HELD_ROW)

    def place_of(self, guest: Group) -> dict[dims.Dim, dims.Dim] | None:
        """The guest's counters in terms of its own, if it can do the guest's work on its way."""
        if guest.anchor is not None or not self.takes_elements():
            return None
        rows, place = dims.product(self.extents[:-1]), None
        if run := guest.run:
            row = t.flat_index(self.counters[:-1], self.extents[:-1])
            is_masked = rows % run == 0 or (isinstance(x := guest.root, t.Reduce) and x.length == rows)
            fits = guest.extents[:2] == (dims.ceildiv(rows, run), self.extents[-1]) and is_masked
            if fits and all(x.inputs[0].shape[-1] == run for x, _ in self.tallies):
                place = row // run, self.counters[-1], row % run
        elif not guest.is_rowwise and dims.product(guest.extents) == dims.product(self.extents):
            place = t.reindex(self.counters, self.extents, guest.extents)
        return place and dict(zip(guest.counters, place, strict=True))

    def covers(self, x: Tensor, index: Dims, axes: int) -> bool:
        """Whether `index` visits each element of `x` once, in order, as the first `axes` counters run."""
        index_here, extents = self.counters[:axes], self.extents[:axes]
        is_as_large = x.size == dims.product(extents)
        return is_as_large and t.flat_index(index, x.shape) == t.flat_index(index_here, extents)

    def add_columns(self, length: dims.Dim) -> None:
        self.extents, self.counters = (*self.extents, length), (*self.counters, t.counter("column", length))
        self.is_rowwise = True

    def take_rows(self, x: Tensor, index: Dims, length: dims.Dim | None) -> bool:
        """Become a kernel over rows of `length`, if `x` has one element for each of them."""
        axes, is_free = len(self.extents), self.anchor is None
        if is_free and axes and length in (None, self.extents[-1]) and self.covers(x, index, axes - 1):
            self.is_rowwise = True
        elif is_free and length is not None and not self.is_rowwise and self.covers(x, index, axes):
            self.add_columns(length)
        else:
            return False
        return True

    def inlines(self, index: Dims) -> bool:
        """Whether this is FlexAttention, which stores nothing that has an element for each score."""
        if not isinstance(self.anchor, t.Attention) or not self.anchor.how.block:
            return False
        return {symbol for i in index for symbol in dims.symbols(i)} >= set(self.index[2:]) - {0}

    def reads_of(self, x: Tensor, index: Dims) -> Iterator[tuple[Tensor, Dims]]:
        """What the group reads to compute one element of its member `x`. A gather's table is left out."""
        if isinstance(x, t.View):
            yield x.inputs[0], x.source_index(index)
        elif isinstance(x, t.Map | t.Check):
            yield from ((each, index) for each in x.inputs)
        elif isinstance(x, t.Reduce):
            yield x.inputs[0], (*index, self.counters[-1])
        elif isinstance(x, t.Gather):
            yield x.inputs[1], index[x.axis : x.axis + x.inputs[1].rank]


def _is_broadcast(x: Tensor) -> bool:
    if not isinstance(x, t.Affine):
        return False
    return any(n != 1 and not any(weights[axis] for _, weights in x.axes) for axis, n in enumerate(x.shape))


def _is_residual(x: Tensor) -> bool:
    """Whether it adds a large tensor to a wider one. On a GPU a norm does that for less than an epilogue."""
    is_large = isinstance(x, t.Map) and x.function == "add" and dims.bounds(x.size)[0] >= _LARGE_PRODUCT
    terms = [y for y in x.inputs if is_large and not (_is_broadcast(y) or isinstance(y, t.Generated))]
    return len(terms) == 2 and any(getattr(t.storage_of(each), "function", "") == "astype" for each in terms)


def _turned(items: Dims) -> Dims:
    return *items[:-2], items[-1], items[-2]


def _is_transposition(x: Tensor) -> bool:
    if not isinstance(x, t.Affine) or x.inputs[0].shape != _turned(x.shape):
        return False
    return x.source_index(index := t.counters(x.shape)) == _turned(index)


def _costs(
    tensors: Sequence[Tensor], stored: Container[Tensor], is_gpu: bool
) -> tuple[dict[Tensor, int], set[Tensor]]:
    """The work to compute one element from memory, and the tensors that come from a reduction."""
    costs: dict[Tensor, int] = {}
    reduced: set[Tensor] = set()
    for x in tensors:
        if isinstance(x, t.Map | t.View):
            own = 0 if not isinstance(x, t.Map) else _COSTLY if SCALARS[x.function].is_costly else 1
            parts = (1 if each in stored and each not in reduced else costs[each] for each in x.inputs)
            costs[x] = min(own + sum(parts), _COSTLY if is_gpu and _is_residual(x) else _NEVER_REPEATED)
            if _is_broadcast(x) and costs[x] >= _COSTLY and x.inputs[0] not in reduced:
                costs[x] = 1  # What is costly is stored before it is repeated.
            if not reduced.isdisjoint(x.inputs):
                reduced.add(x)
        elif isinstance(x, t.Reduce):
            costs[x] = _NEVER_REPEATED
            reduced.add(x)
        else:
            costs[x] = _NEVER_REPEATED if isinstance(x, t.Matmul) else int(not isinstance(x, t.Generated))
    return costs, reduced


class _Fuser:
    def __init__(self, tensors: Sequence[Tensor], results: Sequence[Tensor], is_gpu: bool) -> None:
        self.tensors, self.overwriters, self.is_gpu = tensors, overwriters(tensors), is_gpu
        self.reads: dict[Tensor, dict[Read, None]] = defaultdict(dict)
        self.needed_by: dict[Tensor, float] = dict.fromkeys(map(t.storage_of, results), math.inf)
        """For each tensor that must be in memory, when the first kernel that is given it runs."""
        self.costs, self.reduced = _costs(self.tensors, self.needed_by, is_gpu)
        self.groups: list[Group] = []

    def require(self, operand: Window, group: Group) -> Window:
        self.needed_by[operand.base] = min(self.needed_by.get(operand.base, math.inf), group.root.order)
        return operand

    def absorb(self, group: Group, x: Tensor, index: Dims) -> None:
        group.members[x] = None
        for source, source_index in group.reads_of(x, index):
            self.reads[source][group, source_index] = None
        if isinstance(x, t.Gather):
            self.require(Window.dense(x.inputs[0]), group)
        elif isinstance(x, t.Reduce):
            may_turn = group.is_across or len(group.members) == 1 or x.size == group.root.size
            group.is_across = x.is_across and may_turn and not group.tallies
        elif isinstance(x, t.Matmul):
            group.anchor = x
            for factor in x.inputs[: 1 if x.bits else 2]:
                self.add_operand(group, factor, may_transpose=not (x.row_axes or x.bits))
            group.operands += (self.require(Window.dense(y), group) for y in x.inputs[len(group.operands) :])

    def add_operand(self, group: Group, x: Tensor, may_transpose: bool) -> None:
        """Pass `x` as strides into its source if one of its rows is contiguous, else as a copy."""
        operand, is_transposed = t.strided(x), False
        if operand is None and may_transpose and _is_transposition(x):
            operand, is_transposed = Window.dense(x.inputs[0]), True  # Other products may want that copy too.
        elif operand is not None and operand.strides[-1] != 1:
            turned = operand._replace(shape=_turned(operand.shape), strides=_turned(operand.strides))
            is_transposed = may_transpose and turned.strides[-1] == 1
            operand = turned if is_transposed else None
        group.operands.append(self.require(operand or Window.dense(x), group))
        group.transposed.append(is_transposed)

    def start_group(self, x: Tensor) -> None:
        if isinstance(x, t.Attention):
            (batch, queries, heads, _), keys = x.shape, x.inputs[1].shape[1]
            group = Group(x, (batch, heads, queries, keys))
            for role, each in zip((*"qkv", *x.how.roles), x.inputs, strict=True):
                if role in SCORING:
                    self.reads[each][group, group.index] = None
                elif role in (*"qkv", "result", "result_grad"):
                    self.add_operand(group, each, may_transpose=False)
                else:
                    group.operands.append(self.require(Window.dense(each), group))
        elif isinstance(x, t.Kernel):
            group = Group(x, ())
            group.operands = [self.require(Window.dense(each), group) for each in x.inputs]
        elif isinstance(x, t.Update):
            group = Group(x, x.inputs[1].shape)
            self.require(Window.dense(x.older), group)
            for each in x.inputs[1:]:
                self.reads[each][group, group.index] = None
        else:
            group = Group(x, x.shape)
            if isinstance(x, t.Reduce):
                group.add_columns(x.inputs[0].shape[-1])
            self.absorb(group, x, group.index)
        self.groups.append(group)

    def fits_in_readers(self, x: Tensor, reads: Sequence[Read]) -> bool:
        if isinstance(x, t.Reshape | t.Generated):
            return True
        if isinstance(x, _ONLY_ROOTS) or not all(self.reads_in_time(x, *read) for read in reads):
            return False
        if isinstance(x, t.Map | t.Gather | t.Affine) and all(group.inlines(index) for group, index in reads):
            return True
        sizes = (i.expr.size for _, index in reads for i in index if isinstance(i, dims.Symbolic))
        is_crowded = any(len(group.members) > _MOST_MEMBERS for group, _ in reads)
        if is_crowded or max(sizes, default=0) > _MOST_INDEX_NODES:
            return False
        group, index = reads[0]
        if isinstance(x, t.Affine):
            return len(reads) <= _MOST_MEMBERS
        if len(reads) > 1:
            return self.costs[x] <= _MOST_REPEATED_COST and len(reads) <= _MOST_REPEATS
        if isinstance(x, t.Reduce):
            is_full_row = x.size != group.root.size
            return not (x.is_across and is_full_row) and group.take_rows(x, index, x.inputs[0].shape[-1])
        if isinstance(x, t.Matmul):
            is_free = group.anchor is None and not (group.is_rowwise or group.side_outputs)
            return is_free and group.covers(x, index, len(group.extents))
        used = {symbol for i in index for symbol in dims.symbols(i)}
        is_repeated = not used.issuperset(group.counters)
        has_rows = group.is_rowwise or x in self.reduced or (group.root in self.reduced and not group.anchor)
        return not is_repeated or self.costs[x] < _COSTLY or (has_rows and group.counters[-1] not in used)

    def reads_in_time(self, x: Tensor, group: Group, index: Dims) -> bool:
        """Whether the memory that `x` reads still holds its operands when `group` computes it."""
        for source in () if isinstance(x, t.View) else x.inputs:
            writer = self.overwriters.get(t.base_of(source)) if self.overwriters else None
            if writer is None or group.root.order < writer.order:
                continue
            # An update may read the very element that it is about to write.
            if not (writer is group.root and isinstance(writer, t.Update) and isinstance(x, t.Map)):
                return False
            written = None if writer.lengths else writer.offset + t.dot(group.index, writer.strides)
            if t.place_in_base(source, index) != written:
                return False
        return True

    def stores_every_element(self, x: Tensor, group: Group, index: Dims) -> bool:
        """Whether `group` should store all of `x`. Neither may lose a product or a reduction by that."""
        if x in self.reduced:  # The group will take its reductions in.
            suits = all(isinstance(n, int) and n <= LONGEST_HELD_ROW for n in group.extents[-1:])
        else:
            suits = max(self.costs[x], self.costs[group.root] * (not group.is_rowwise)) < _NEVER_REPEATED
        return suits and group.takes_elements() and group.covers(x, index, len(group.extents))

    def becomes_side_output(self, x: Tensor, reads: Sequence[Read]) -> bool:
        if not isinstance(x, t.Map | t.Reduce) or not reads:
            return False
        group, index = min(reads, key=lambda read: read[0].root.order)
        length = x.inputs[0].shape[-1] if isinstance(x, t.Reduce) else None
        if (
            sum(reader is group for reader, _ in reads) > 1
            or self.needed_by.get(x, math.inf) <= group.root.order
            or len(group.members) > _MOST_MEMBERS
            or (isinstance(x, t.Reduce) and x.is_across)
            or not self.reads_in_time(x, group, index)
        ):
            return False
        is_per_row = x in self.reduced and group.take_rows(x, index, length)
        if not is_per_row and (length is not None or not self.stores_every_element(x, group, index)):
            return False
        group.side_outputs.append((x, index))
        self.absorb(group, x, index)
        return True

    def merge(self, host: Group, guest: Group, x: Tensor) -> bool:
        """Give the host the guest's work, if both go through `x` in the same order."""
        first, last = sorted((host, guest), key=lambda group: group.root.order)
        is_epilogue = host.root not in self.reduced and self.costs[host.root] >= _NEVER_REPEATED
        if (
            last.ready >= first.root.order
            or any(isinstance(member, t.Gather) for member in last.members)
            or len(host.members) + len(guest.members) > _MOST_MEMBERS
            or (guest.run and is_epilogue and not (host.is_rowwise or host.side_outputs or self.is_gpu))
            or (place := host.place_of(guest)) is None
        ):
            return False

        def moved(index: Dims) -> Dims:
            return tuple(dims.as_dim(dims.substitute(i, place)) for i in index)

        own = [index for group, index in self.reads[x] if group is host] + [host.index] * (x is host.root)
        theirs = [moved(index) for group, index in self.reads[x] if group is guest]
        if len({*own, *theirs}) > 1 or not host.covers(x, own[0], len(host.extents)):
            return False
        for reads in self.reads.values():
            for read in [read for read in reads if read[0] is guest]:
                del reads[read]
                reads[host, moved(read[1])] = None
        if guest.run:
            host.tallies.append((guest.root, moved((*guest.index, guest.counters[-1]))))
            host.is_rowwise = True
        else:
            stored = *guest.side_outputs, (guest.root, guest.index)
            host.side_outputs += ((y, moved(index)) for y, index in stored)
        host.members |= guest.members
        host.root.order, host.ready = first.root.order, max(host.ready, guest.ready)
        self.groups.remove(guest)
        return True

    def merge_readers(self, x: Tensor, *others: Group) -> None:
        """The group that stores `x`, if it is among `others`, takes only tallies."""
        if dims.bounds(x.size)[1] >= _WORTH_SHARING:
            groups = [*others, *dict.fromkeys(group for group, _ in self.reads[x] if group.anchor is None)]
            for host, guest in itertools.permutations(groups[:_MOST_REPEATS], 2):
                may_join = not others or (host in others and guest.run)
                if may_join and host in self.groups and guest in self.groups:
                    self.merge(host, guest, x)

    def run(self) -> list[Group]:
        for x in reversed(self.tensors):
            self.merge_readers(x)
            if (time := self.visit(x, list(self.reads[x]))) is not None:
                for group, _ in self.reads[x]:
                    group.ready = max(group.ready, -1 if x in group.members else time)
            del self.reads[x]
        return sorted(self.groups, key=lambda group: group.root.order)

    def visit(self, x: Tensor, reads: Sequence[Read]) -> int | None:
        """Decide who computes `x`. If its readers load it, returns when it is stored."""
        if isinstance(x, t.Result) and (reads or x in self.needed_by):
            self.needed_by[x.inputs[0]] = 0
            if x.bounds and any(group.inlines(index) and 0 not in group.index[2:] for group, index in reads):
                text = "flex_attention stores an index for each score, to check it; clamp it to its range"
                warnings.warn(text, ZelligeWarning, 1)
        if isinstance(x, t.Given) or x.size == 0 or not (reads or x in self.needed_by):
            return x.order
        if x not in self.needed_by and self.fits_in_readers(x, reads):
            for group, index in reads:
                self.absorb(group, x, index)
            return None
        if self.becomes_side_output(x, reads):
            return min(group.root.order for group, _ in reads)
        self.start_group(x)
        self.merge_readers(x, self.groups[-1])
        return x.order


def fuse(tensors: Sequence[Tensor], results: Sequence[Tensor], is_gpu: bool) -> list[Group]:
    """The kernels that compute the results, in order. `tensors` are all those needed, in order."""
    return _Fuser(tensors, results, is_gpu).run()
