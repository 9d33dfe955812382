"""How the layout of a loop and the layouts of the fragments that it touches follow from each other."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from zellige.ir import Buffer, Call, Const, Expr, For, Parallel, Var, arith, static, walk
from zellige.layout.spread import Layout, ThreadDigit, as_digit, digit_value, thread_digits_in
from zellige.simt.loops import Reduction

_MOST_REPLICATED_SLOTS = 128


class Use(NamedTuple):
    fragment: Buffer
    indices: tuple[Expr, ...]
    is_write: bool


class Loop:
    """A `Parallel` and what it does with fragments. `unrollable` are the counters of constant loops."""

    def __init__(self, stmt: Parallel, unrollable: frozenset[Var], depth: int) -> None:
        self.stmt, self.depth = stmt, depth
        self.shape = tuple(map(static, stmt.extents))
        self.size = math.prod(self.shape)
        inner, accesses = list(walk.statements(stmt.body)), walk.accesses(stmt.body)
        constant = (s.var for s in inner if isinstance(s, For) and isinstance(s.extent, Const))
        self.unrollable = unrollable.union(constant)
        uses = (Use(a.buffer, a.indices, a.is_write) for a in accesses if a.buffer.scope == "fragment")
        self.uses = sorted(dict.fromkeys(uses), key=lambda use: (not use.is_write, -use.fragment.size))
        in_memory = [a for a in accesses if a.buffer.in_memory]
        read = {a.buffer.root for a in in_memory if not a.is_write}
        has_results = any(isinstance(s, Call) and s.results for s in inner)
        self.reads_its_writes = has_results or any(a.is_write and a.buffer.root in read for a in in_memory)


class Placement:
    """A loop under one layout: its coordinates in terms of the thread and a counter for each slot digit."""

    def __init__(self, loop: Loop, layout: Layout, thread: Var) -> None:
        self.loop, self.layout, self.thread = loop, layout, thread
        self.slot_counters: list[tuple[int, int, Var]] = []
        """Each with its axis and its weight there."""
        terms: list[list[tuple[Expr, int]]] = [[] for _ in loop.shape]
        for axis, weight, digit in layout.weighted:
            if digit.place == "slot":
                counter = arith.counter(loop.stmt.vars[axis].name, digit.extent)
                self.slot_counters.append((axis, weight, counter))
                terms[axis].append((counter, weight))
            else:
                terms[axis].append((digit_value(thread, digit.stride, digit.extent), weight))
        self.coordinates = [arith.combine(axis_terms) for axis_terms in terms]
        self.substitute = walk.substitution(dict(zip(loop.stmt.vars, self.coordinates, strict=True)))
        self._known_counters = loop.unrollable | {counter for _, _, counter in self.slot_counters}
        self.slot = functools.cache(self._slot)

    @property
    def has_replicas(self) -> bool:
        return self.layout.distinct_threads <= self.thread.hi

    def _slot(self, indices: tuple[Expr, ...], layout: Layout) -> Expr | None:
        """The register of the element, if this thread holds it and unrolling makes the number constant."""
        slot = layout.slot_of([self.substitute(index) for index in indices], self.thread)
        return slot if slot is not None and not slot.buffers and slot.vars <= self._known_counters else None

    def fits(self, use: Use, layout: Layout) -> bool:
        # Every replica of an element must run the iteration that writes it.
        reaches_all = layout.distinct_threads == self.layout.distinct_threads
        if use.is_write and not reaches_all and not isinstance(self.loop.stmt, Reduction):
            return False
        return self.slot(use.indices, layout) is not None

    def conflicts(self, layouts: Mapping[Buffer, Layout]) -> list[Buffer]:
        """The fragments that this loop can only reach through shared memory."""
        uses = [use for use in self.loop.uses if use.fragment in layouts]
        failing = [use.fragment for use in uses if not self.fits(use, layouts[use.fragment])]
        staged_writes = any(use.is_write and use.fragment in failing for use in uses)
        if self.has_replicas and (self.loop.reads_its_writes or staged_writes):
            # One replica could see another's write, so only one may run.
            failing += [use.fragment for use in uses if use.is_write]
        return list(dict.fromkeys(failing))

    def fragment_layout(self, use: Use) -> Layout | None:
        """The layout under which each thread holds the elements that it touches."""
        threads, shape = self.thread.hi + 1, use.fragment.static_shape
        digits = thread_digits_in([self.substitute(index) for index in use.indices], self.thread)
        layout = None if digits is None else Layout.around(shape, digits, threads)
        if layout is None or not self.fits(use, layout):
            return None
        is_bloated = layout.slots > max(_MOST_REPLICATED_SLOTS, 2 * use.fragment.size // threads)
        return None if is_bloated and not isinstance(self.loop.stmt, Reduction) else layout


def loop_layout(loop: Loop, use: Use, layout: Layout, threads: int) -> Layout | None:
    """The layout that runs each iteration where its element is, if each has an element of its own."""
    variables = loop.stmt.vars
    pieces = []
    for axis, index in enumerate(use.indices):
        for atom, weight in arith.linear(index)[0]:
            if atom.vars.isdisjoint(variables):
                continue
            if not (digit := as_digit(atom)) or weight < 0:
                return None
            pieces.append((axis, weight, *digit))
    if math.prod(extent for *_, extent in pieces) < loop.size:
        return None
    digits = []
    for held in layout.thread_digits:
        on_axis = [piece for piece in pieces if piece[0] == held.axis]
        top = max((piece[1] for piece in on_axis), default=0)
        for _, weight, var, stride, extent in on_axis:
            low, high = max(held.weight, weight), held.weight * held.extent
            if weight != top:  # The top piece also takes the digit's padding.
                high = min(high, weight * extent)
            if low >= high:
                continue
            if low % held.weight or low % weight or high % low:
                return None
            axis, thread_stride = variables.index(var), held.stride * low // held.weight
            digits.append(ThreadDigit(axis, stride * low // weight, high // low, thread_stride))
    return Layout.around(loop.shape, digits, threads)
