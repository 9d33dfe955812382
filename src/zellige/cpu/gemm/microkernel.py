"""The loops that multiply all of A by one panel of B, a patch of C at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from zellige.cpu import isa
from zellige.cpu.gemm.packing import Matrix
from zellige.cpu.gemm.plan import GemmPlan
from zellige.dtypes import int32
from zellige.ir import Block, Call, Expr, For, If, Let, Load, Region, Stmt, Var, arith, build
from zellige.ir.blocks import assign, counted
from zellige.passes.expand import element_at


@dataclass(frozen=True)
class Panel:
    """`columns` columns of C from `first` on. `a` and `b` give words; `b` counts columns from `first`."""

    plan: GemmPlan
    a: Matrix
    b: Matrix
    first: Expr
    columns: int
    clear: Expr

    def multiply(self) -> Block:
        plan = self.plan
        if plan.uses_matrix_tiles:
            whole, rest = divmod(plan.m, plan.rows)
            return _patches([(plan.rows, whole), (rest, int(rest > 0))], self._patch_in_tiles)
        count = -(-plan.m // plan.rows)
        rows, taller = divmod(plan.m, count)
        setup, biases = self._biases() if plan.product.dot == "dot_uint8_int8" else ((), [])
        patch = functools.partial(self._patch, biases=biases)
        patches = _patches([(rows + 1, taller), (rows, count - taller)], patch)
        return (isa.vector(plan.lanes, (*setup, *patches)),)

    @property
    def _offsets(self) -> list[Expr]:
        """For each vector across the panel, the column of a lane."""
        lanes = self.plan.lanes
        return [arith.add(isa.lane_of(lanes), first) for first in range(0, self.columns, lanes)]

    def _biases(self) -> tuple[Block, list[Load]]:
        """A was made unsigned by adding 128, which adds 128 times each column's sum to the product."""
        cells = build.buffer("bias", int32, (len(self._offsets),), "local")
        biases = {build.load(cells, position): offset for position, offset in enumerate(self._offsets)}
        number, excess = arith.counter("k", self.plan.words), build.const(0x80808080, int32)
        added_to = self.plan.product.added_to
        sums = tuple(assign(bias, added_to(bias, excess, self.b(number, at))) for bias, at in biases.items())
        zeros = (assign(bias, build.const(0, int32)) for bias in biases)
        return (*zeros, For(number, arith.lift(self.plan.words), sums)), [*biases]

    def _patch(self, top: Expr, rows: int, biases: list[Load]) -> Block:
        plan, product, offsets = self.plan, self.plan.product, self._offsets
        totals = build.buffer("totals", product.total, (rows, len(offsets)), "local")
        number = arith.counter("k", plan.words)
        b_words = [Let(Var("b", product.word), self.b(number, offset)) for offset in offsets]
        start: list[Stmt] = []
        step: list[Stmt] = list(b_words)
        finish: list[Stmt] = []
        for i in range(rows):
            row = arith.add(top, i)
            step.append(a_word := Let(Var("a", product.word), self.a(row, number)))
            for j, offset in enumerate(offsets):
                total, column = build.load(totals, i, j), arith.add(self.first, offset)
                element, inside = element_at(plan.c, row, column), build.compare("lt", column, plan.n)
                keeps = build.all_of((inside, build.not_(self.clear)))
                old = build.select(keeps, build.cast(element, product.total), build.const(0, product.total))
                start.append(assign(total, build.op("sub", old, biases[j]) if biases else old))
                step.append(assign(total, product.added_to(total, a_word.var, b_words[j].var)))
                result = assign(element, build.cast(total, element.dtype))
                finish.append(result if inside == build.TRUE else If(inside, (result,)))
        return (*start, isa.Products(number, arith.lift(plan.words), tuple(step)), *finish)

    def _patch_in_tiles(self, top: Expr, rows: int) -> Block:
        def box(corner: Load, *extents: int) -> Region:
            return build.region(corner.buffer, corner.indices, (1,) * (len(corner.indices) - 2) + extents)

        words = self.plan.words
        c = box(element_at(self.plan.c, top, self.first), rows, self.columns)
        operands = c, box(self.a(top, 0), rows, words), box(self.b(0, 0), words, self.columns), self.clear
        return (isa.Products(arith.counter("once", 1), arith.ONE, (Call("multiply_tiles", operands),)),)


def _patches(runs: list[tuple[int, int]], patch: Callable[[Expr, int], Block]) -> Block:
    """Loops from the top of C down. Each of `runs` has a number of rows, and of patches with that many."""
    loops, top = [], 0
    for rows, count in runs:
        if count:
            step = arith.counter("patch", count)
            loops.append(counted(step, patch(arith.mul_add(step, rows, top), rows)))
        top += rows * count
    return tuple(loops)
