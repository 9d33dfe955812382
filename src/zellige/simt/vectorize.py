"""Turns a thread's share of a loop into wide loads and stores.

The iterations are taken in chunks of a few vectors of a few lanes. Each statement runs for the whole
chunk before the next one does, so all its loads are in flight together:

    for s in range(32):          for v in range(4): x_part[8v : 8v + 8] = x[...]
        y[...] = f(x[...])       for s in range(32): y_part[s] = f(x_part[s])
                                 for v in range(4): y[...] = y_part[8v : 8v + 8]

A value that differs within the chunk becomes a register array, and such a branch becomes a mask.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

from zellige import dtypes, ir
from zellige.ir import arith, build, ops, walk
from zellige.ir.blocks import assign, counted, unrolled, when
from zellige.ir.facts import Facts
from zellige.passes.narrow_floats import through_float32
from zellige.simt.addresses import WORD_BITS
from zellige.simt.loops import Share, extents_of, is_update
from zellige.simt.runs import Split, plain_load, widest_run
from zellige.simt.short_loops import as_share
from zellige.simt.state import State
from zellige.simt.unpacking import in_pairs, load_enclosing

# Enough loads in flight to hide their latency, in a quarter of a thread's registers.
_CHUNK_ELEMS, _CHUNK_VECTORS = 64, 8
_MOST_FETCHED_ELEMS = 1024
"""For all the loads of a chunk together. More would only spill, and make NVRTC slow."""
_MOST_INLINED_NODES = 48
_MOST_UNROLLED_NODES = 6400
"""For a whole chunk. NVRTC would take minutes over a long run of long formulas, such as random draws."""
_Uses = Counter[ir.Buffer]
_Values = dict[ir.Var, ir.Expr]


class Moves(Protocol):
    """A backend's own ways to move data. Each gives None where it does not apply."""

    def by_warp(
        self, shared: ir.Load, registers: ir.Load, vector: ir.Var, lane: ir.Var, is_store: bool
    ) -> ir.Block | None:
        """The same transfer for every `vector` and `lane`, by all the threads of each warp together."""

    def asynchronous(self, shared: ir.Region, source: ir.Region, valid: ir.Expr) -> ir.Call | None:
        """A copy from global memory that gives zeros unless `valid`."""

    def atomic_add(self, target: ir.Region, registers: ir.Region) -> ir.Call | None:
        """Adds a run of registers to a run of global memory, each element atomically."""


def vectorize(s: State, moves: Moves, loop: ir.Stmt, facts: Facts, uses: _Uses) -> ir.Block | None:
    """None unless it is a `Share`, or a thread's own short loop. `uses` counts the kernel's accesses.

    The result still has to be flattened; only its moves are on flat buffers already.
    """
    if isinstance(loop, ir.For) and (share := as_share(s, loop)):
        return _Chunk(s, moves, share, facts, set()).run(converged=False)
    if not isinstance(loop, Share):
        return None
    own = [access for access in walk.accesses(loop.body) if access.buffer.scope == "local"]
    private = {buffer for buffer, count in Counter(a.buffer for a in own).items() if count == uses[buffer]}
    # A thread's own state may change in the loop only if one statement alone deals with it.
    lasting = [access for access in own if access.buffer not in private]
    changed = walk.roots(access for access in lasting if access.is_write)
    is_entangled = any(len({a.stmt for a in lasting if a.buffer.root is root}) > 1 for root in changed)
    if is_entangled or all(not b.in_memory and b.dtype.bits >= WORD_BITS for b in walk.buffers(loop.body)):
        return unrolled(loop.vars, loop.body)
    return _Chunk(s, moves, loop, facts, private).run(converged=True)


def _chunk_shape(slots: int, share: Share) -> tuple[int, int]:
    """The vectors of a chunk, and the lanes of each."""
    nodes = list(walk.subexprs(*(e for stmt in walk.statements(share.body) for e in walk.exprs_of(stmt))))
    most, touched = _MOST_UNROLLED_NODES // (len(nodes) + 1) or 1, walk.buffers(share.body)
    divides = any(isinstance(node, ir.Op) and node.op == "div" and not node.attr for node in nodes)
    if divides and len(list(walk.statements(share.body))) > 2 and not any(b.in_memory for b in touched):
        # A division is a branch, across which ptxas would keep the values of all the lanes.
        most = min(most, WORD_BITS // min(buffer.dtype.bits for buffer in touched))
    lanes = min(share.lanes, 1 << most.bit_length() - 1)
    moving = (a for a in walk.reads(share.body) if any(i.vars.intersection(share.vars) for i in a.indices))
    fetches = {(access.buffer, access.indices) for access in moving if access.buffer.in_memory}
    wanted = min(max(min(_CHUNK_VECTORS, _CHUNK_ELEMS // lanes), 2), most // lanes)
    if len(fetches) * wanted * lanes > _MOST_FETCHED_ELEMS:
        return 1, lanes
    divisors = [count for count in range(1, 2 * wanted) if slots // lanes % count == 0]
    return min(divisors, key=lambda count: abs(math.log(count / wanted))), lanes


def _certain_loads(root: ir.Expr) -> set[ir.Expr]:
    """The loads from memory that no choice skips, since its test makes them or both its arms do."""
    reads = walk.certain_reads((root,))
    found = set(reads)
    for choice in (expr for expr in reads if isinstance(expr, ir.Op) and expr.op == "select"):
        found |= set(walk.certain_reads(choice.args[1:2])) & set(walk.certain_reads(choice.args[2:]))
    return {expr for expr in found if isinstance(expr, ir.Load) and expr.buffer.in_memory}


class _Chunk:
    """`private` are the local buffers that carry nothing between iterations."""

    def __init__(self, s: State, moves: Moves, share: Share, facts: Facts, private: set[ir.Buffer]) -> None:
        self.s, self.moves, self.share, self.facts, self.private = s, moves, share, facts, private
        vectors, lanes = _chunk_shape(slots := math.prod(var.hi + 1 for var in share.vars), share)
        self.number = arith.counter("chunk", slots // lanes // vectors)
        self.vector, self.lane = arith.counter("vector", vectors), arith.counter("lane", lanes)
        self.everywhere = [var for var in (self.vector, self.lane) if var.hi]
        self.span, self.written = share.span, walk.written_roots(share.body)
        self.outer_vars = set(walk.free_vars((share,)))
        self.frozen: set[ir.Buffer] = set()
        self.expanded: dict[ir.Buffer, ir.Buffer] = {}
        self.out: list[ir.Stmt] = []
        self.fetched: dict[tuple[ir.Load, ir.Expr], ir.Expr] = {}

    def run(self, converged: bool) -> ir.Block:
        """The loop over all chunks. Unless `converged`, some threads may not get here."""
        share, counters, self.converged = self.share, (self.number, self.vector, self.lane), converged
        slot = arith.dot(counters, arith.dense_strides(extents_of(counters)))
        values = dict(zip(share.vars, arith.unravel(slot, extents_of(share.vars)), strict=True))
        self._block(share.body, build.TRUE, values)
        in_registers = any(not b.in_memory and b not in self.private for b in walk.buffers(share.body))
        chunks = counted(self.number, self.out, "unroll" if in_registers else "serial")
        return (chunks,) if self.number.hi else chunks.body

    def _inside(self, given: ir.Expr, block: ir.Block, mask: ir.Expr, values: _Values) -> ir.Block:
        """`block` as the body of a real branch or loop, inside which `given` holds."""
        saved = self.out, self.fetched, self.facts, self.converged
        self.out, self.fetched, self.facts = [], dict(self.fetched), self.facts.given(given)
        self.converged = self.converged and self._is_uniform(given)
        self._block(block, mask, values)
        lowered = tuple(self.out)
        self.out, self.fetched, self.facts, self.converged = saved
        return lowered

    def _is_uniform(self, expr: ir.Expr, but: Iterable[ir.Var] = ()) -> bool:
        others, varies = expr.vars.difference(but, (self.number,)), self.s.uniformity.varies
        return not expr.buffers and others <= self.outer_vars and not any(map(varies, others))

    def _counters(self, *exprs: ir.Expr) -> list[ir.Var]:
        return [var for var in (self.vector, self.lane) if any(var in expr.vars for expr in exprs)]

    def _each(self, mask: ir.Expr, *body: ir.Stmt) -> None:
        self.out += unrolled((self.vector, self.lane), when(mask, body))

    def _block(self, block: ir.Block, mask: ir.Expr, values: _Values) -> None:
        for stmt in block:
            self.span = stmt.span or self.span
            if isinstance(stmt, ir.Let):
                values[stmt.var] = self._bind(stmt.var, walk.substitute(stmt.value, values), mask)
            elif isinstance(stmt, ir.Store):
                known = walk.substitution(values)
                self._store(stmt.buffer, tuple(map(known, stmt.indices)), known(stmt.value), mask)
            elif isinstance(stmt, ir.Call):
                self._call(stmt, mask, values)
            elif isinstance(stmt, ir.If):
                self._branch(stmt, mask, values)
            elif not (isinstance(stmt, ir.For) and self._loop(stmt, mask, values)):
                self._each(mask, *walk.redirect(walk.substituted((stmt,), values), self._own_copy))

    def _bind(self, var: ir.Var, value: ir.Expr, mask: ir.Expr) -> ir.Expr:
        # Integers stay inline, where the analysis of addresses can see through them.
        inline = not value.dtype.is_float and value.size <= _MOST_INLINED_NODES
        staged = self._stage(value, mask, freeze=inline)
        is_settled = not staged.args or (isinstance(staged, ir.Load) and staged.buffer in self.frozen)
        return staged if inline or is_settled else self._keep(var.name, staged, mask)

    def _branch(self, branch: ir.If, mask: ir.Expr, values: _Values) -> None:
        condition = self._stage(walk.substitute(branch.condition, values), mask, freeze=True)
        parts = build.conjuncts(condition)
        shared = [part for part in parts if not self._counters(condition if branch.otherwise else part)]
        rest = build.all_of((mask, *(part for part in parts if part not in shared)))
        if not shared:
            self._block(branch.then, rest, values)
            self._block(branch.otherwise, build.all_of((mask, build.not_(condition))), values)
            return
        test = build.all_of(shared)
        then = self._inside(test, branch.then, rest, values)
        otherwise = self._inside(build.not_(test), branch.otherwise, mask, values)
        self.out.append(ir.If(test, then, otherwise, span=branch.span))

    def _loop(self, loop: ir.For, mask: ir.Expr, values: _Values) -> bool:
        """Run the loop once for the whole chunk, if all its iterations make the same trips."""
        extent = walk.substitute(loop.extent, values)
        if any(map(walk.escaping_jumps, loop.body)) or self._counters(extent):
            return False
        extent = self._stage(extent, mask, freeze=True)
        if self._counters(extent):
            return False
        body = self._inside(build.compare("lt", loop.var, extent), loop.body, mask, values)
        self.out.append(replace(loop, extent=extent, body=body))
        return True

    def _call(self, call: ir.Call, mask: ir.Expr, values: _Values) -> None:
        staged = walk.map_exprs(call, lambda e: self._stage(walk.substitute(e, values), mask, freeze=False))
        if isinstance(staged, ir.Call) and (self._add_by_runs(staged, mask) or self._fold(staged, mask)):
            return
        saves = []
        for var in call.results:
            cell = self._array(var.name, var.dtype, self.everywhere)
            self._each(build.TRUE, assign(cell, build.const(0, var.dtype)))
            saves.append(assign(cell, var))
            values[var] = cell
        self._each(mask, staged, *saves)

    def _add_by_runs(self, call: ir.Call, mask: ir.Expr) -> bool:
        if call.op != "atomic" or call.attrs["op"] != "add" or call.results:
            return False
        target = call.region(0).origin
        is_wide = target.buffer.scope == "global" and self.lane in target.vars
        if not is_wide or not (split := widest_run(self.s, self.lane, target)):
            return False
        cell = self._array(target.buffer.name, target.dtype, self.everywhere)
        runs = split.region(target), split.region(cell)
        guard, is_even = split.guard(target, mask, self.facts)
        if not is_even or not (add := self.moves.atomic_add(*runs)):
            return False
        self._note(f"{target.buffer.name} is added to", runs[0])
        self._assign(cell, self._harmless(call.scalar(1), mask), build.TRUE, self.everywhere)
        self.out += unrolled((self.vector, split.part), when(guard, (replace(add, span=self.span),)))
        return True

    def _fold(self, call: ir.Call, mask: ir.Expr) -> bool:
        """Atomic updates that the chunk makes to one element are combined in a register first."""
        if not is_update(call):
            return False
        kept, op, term = self._counters(call.region(0).origin, mask), call.attrs["op"], call.scalar(1)
        if self.lane in kept or not (folded := [var for var in self.everywhere if var not in kept]):
            return False
        dtype = dtypes.float32 if term.dtype.is_narrow_float else term.dtype
        total = self._array("total", dtype, kept)
        steps = (
            assign(total, build.reduction_identity(op, dtype)),
            *unrolled(folded, (assign(total, build.op(op, total, build.cast(term, dtype))),)),
            replace(call, args=(call.args[0], build.cast(total, term.dtype))),
        )
        self.out += unrolled(kept, when(mask, steps))
        return True

    def _harmless(self, value: ir.Expr, mask: ir.Expr) -> ir.Expr:
        """`value`, fit to be evaluated on iterations outside the mask too."""
        if any(build.bounds_checks(element.buffer, element.indices) for element in walk.loads(value)):
            return build.select(mask, value, build.const(0, value.dtype))
        return value

    def _own_copy(self, element: ir.Load) -> ir.Load | None:
        """Each iteration of the chunk has a copy of its own of a private buffer."""
        buffer = element.buffer
        if buffer not in self.private:
            return None
        if buffer not in self.expanded:
            shape = (*buffer.static_shape, self.vector.hi + 1, self.lane.hi + 1)
            self.expanded[buffer] = build.buffer(buffer.name, buffer.dtype, shape, "local", span=buffer.span)
        counters = (arith.add(var) for var in (self.vector, self.lane))
        return ir.Load(self.expanded[buffer], (*element.indices, *counters))

    def _stage(self, root: ir.Expr, root_mask: ir.Expr, freeze: bool) -> ir.Expr:
        """`root` with its loads from memory done. If `freeze`, later statements cannot change its value."""
        if root.buffers <= self.frozen:
            return root
        done: dict[tuple[ir.Expr, ir.Expr, bool], ir.Expr] = {}
        certain = _certain_loads(root)

        def visit(expr: ir.Expr, mask: ir.Expr, freeze: bool) -> ir.Expr:
            if expr.buffers <= self.frozen:
                return expr
            mask = root_mask if expr in certain else mask
            if (expr, mask, freeze) not in done:
                done[expr, mask, freeze] = rebuild(expr, mask, freeze)
            return done[expr, mask, freeze]

        def rebuild(expr: ir.Expr, mask: ir.Expr, freeze: bool) -> ir.Expr:
            if isinstance(expr, ir.Load):
                element = ir.Load(expr.buffer, tuple(visit(index, mask, True) for index in expr.indices))
                if expr.buffer.in_memory:
                    return self._fetch(element, mask)
                element = self._own_copy(element) or element
                changes = freeze and expr.buffer.root in self.written
                return self._keep(expr.buffer.name, element, mask) if changes else element
            is_eager = all(arg.buffers <= self.frozen for arg in expr.args[1:])
            if is_eager or not isinstance(expr, ir.Op) or expr.op not in ops.LAZY:
                return build.with_args(expr, tuple(visit(arg, mask, freeze) for arg in expr.args))
            test = visit(expr.args[0], mask, freeze)
            arms = [visit(arm, build.all_of((mask, case)), freeze) for arm, case in build.arms(expr, test)]
            return build.with_args(expr, (test, *arms))

        return visit(root, root_mask, freeze)

    def _array(self, name: str, dtype: dtypes.DType, counters: list[ir.Var]) -> ir.Load:
        """The current element of a new register array with an element for each value of the counters."""
        array = build.buffer(name, dtype, [var.hi + 1 for var in counters] or [1], "local", span=self.span)
        self.frozen.add(array)
        return ir.Load(array, tuple(counters) or (arith.ZERO,))

    def _keep(self, name: str, value: ir.Expr, mask: ir.Expr) -> ir.Expr:
        """Evaluate `value` now, for the whole chunk."""
        value = self._harmless(value, mask)
        counters = self._counters(value)
        if not counters:
            var = build.var_like(value, name)
            self.out.append(ir.Let(var, value, span=self.span))
            return var
        stored = build.stored_dtype(value)
        cell = self._array(name, stored, counters)
        self._assign(cell, build.cast(value, stored), build.TRUE, counters)
        return build.cast(cell, value.dtype)

    def _assign(self, target: ir.Load, value: ir.Expr, mask: ir.Expr, counters: list[ir.Var]) -> None:
        """A store to registers; by whole words where the elements are narrower."""
        per_word = min(WORD_BITS // target.dtype.bits, self.lane.hi + 1)
        if per_word > 1 and self.lane in counters and self.lane not in mask.vars:
            split = Split(self.s, self.lane, per_word)
            if split.is_run(target) and (word := self._word(value, split, mask)) is not None:
                store = assign(split.as_word(target, word.dtype), word, span=self.span)
                self.out += unrolled((*counters[:-1], split.part), when(mask, (store,)))
                return
        self.out += unrolled(counters, when(mask, (assign(target, value, span=self.span),)))

    def _word(self, value: ir.Expr, split: Split, mask: ir.Expr) -> ir.Expr | None:
        word = dtypes.unsigned(split.width * value.dtype.bits)
        if isinstance(value, ir.Load) and split.is_run(value):
            return split.as_word(value, word)
        is_pair = value.dtype.is_float and value.dtype.bits == 16 and split.width == 2
        if is_pair and (pair := in_pairs(value, split, lambda operand: self._word(operand, split, mask))):
            return pair
        rounding = through_float32(value) or value
        if not (value.dtype.is_narrow_float and isinstance(rounding, ir.Op) and rounding.op == "cast"):
            return None
        wide = rounding.args[0]
        if wide.args and not isinstance(wide, ir.Load):
            wide = self._keep("wide", wide, mask)
        lanes = tuple(split.at(element)(wide) for element in range(split.width))
        return build.cast(ir.Op("pack", lanes, dtypes.uint32, attr=str(value.dtype)), word)

    def _fetch(self, element: ir.Load, mask: ir.Expr) -> ir.Expr:
        buffer = element.buffer
        is_steady = buffer.root not in self.written
        if is_steady and buffer.scope == "global":
            # Guarded loads are harmless, so one serves the iterations that differ only in their masks.
            own = set(self._counters(element))
            mask = build.all_of(c for c in build.conjuncts(mask) if own.issuperset(self._counters(c)))
        earlier = self.fetched.get((element, mask)) or self.fetched.get((element, build.TRUE))
        is_constant = self.s.assumptions.is_constant
        if is_steady and earlier and (buffer.scope != "global" or is_constant(buffer, self.written)):
            return earlier
        cell = self._array(buffer.name, buffer.dtype, self._counters(element, mask))
        self._transfer(element, cell, mask, is_store=False)
        self.fetched[element, mask] = cell
        return cell

    def _store(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], value: ir.Expr, mask: ir.Expr) -> None:
        target = ir.Load(buffer, tuple(self._stage(index, mask, freeze=False) for index in indices))
        if self.share.is_async and self._copy_asynchronously(target, value, mask):
            return
        value = self._stage(value, mask, freeze=False)
        if not buffer.in_memory:
            self._assign(self._own_copy(target) or target, value, mask, self.everywhere)
        elif self.lane not in target.vars:
            self._each(mask, assign(target, value, span=self.span))
        else:
            cell = self._array(buffer.name, buffer.dtype, self.everywhere)
            self._assign(cell, self._harmless(value, mask), build.TRUE, self.everywhere)
            self._transfer(target, cell, mask, is_store=True)

    def _transfer(self, element: ir.Load, cell: ir.Load, mask: ir.Expr, is_store: bool) -> None:
        """Move between memory and the register array `cell`, as widely as the addresses allow."""
        buffer, counters = element.buffer, self._counters(cell)
        one_by_one = when(mask, (assign(element, cell, self.span),))
        if not is_store:
            one_by_one = (assign(cell, build.select(mask, element, build.const(0, buffer.dtype)), self.span),)
        own = (self.s.kernel.thread, self.vector, self.lane)
        together = self.converged and mask == build.TRUE and buffer.scope == "shared"
        together = together and self.vector in counters and self._is_uniform(arith.add(*element.indices), own)
        if together and (block := self.moves.by_warp(element, cell, self.vector, self.lane, is_store)):
            self.out += walk.rewrite_statements(block, lambda stmt: (replace(stmt, span=self.span),))
            return
        split = widest_run(self.s, self.lane, element) if self.lane in element.vars else None
        run = split or Split(self.s, self.lane if self.lane in counters else arith.counter("lane", 1), 1)
        is_scattered = run.width == 1 or run.width * buffer.dtype.bits < WORD_BITS
        can_enclose = is_scattered and not is_store and buffer.scope == "shared" and mask == build.TRUE
        if can_enclose and (block := load_enclosing(element, cell, self.vector, run)):
            self.s.note(f"{buffer.name} is read 16 bytes at a time, and picked apart", self.span)
            self.out += (replace(stmt, span=self.span) for stmt in block)
            return
        if split is None:
            self.out += unrolled(counters, one_by_one)
            return
        far, near = split.region(element), split.region(cell)
        self._note(f"{buffer.name} is {'written' if is_store else 'read'}", far)
        move = ir.Call("move", (far, near) if is_store else (near, far), span=self.span)
        guard, is_even = split.guard(element, mask, self.facts)
        if is_even and not is_store and guard != build.TRUE and (split.width, buffer.dtype.bits) == (2, 8):
            # Straight into half a register, each guarded load would wait for the one before.
            alone = build.cell(buffer.name, dtypes.uint16)
            near = build.region(self.s.addresses.flat(alone.buffer, buffer.dtype), (0,), (2,))
            fetch = when(guard, (replace(move, args=(near, far)),))
            keep = assign(split.as_word(cell, alone.dtype), alone)
            body = assign(alone, build.const(0, alone.dtype)), *fetch, keep
        elif is_even:
            blank = () if is_store or guard == build.TRUE else self._clear(cell, split)
            body = (*blank, *when(guard, (move,)))
        else:
            ragged = unrolled((split.element,), walk.map_all_exprs(one_by_one, split.at(split.element)))
            body = (ir.If(guard, (move,), ragged, span=self.span),)
        self.out += unrolled((*counters[:-1], split.part), body)

    def _note(self, action: str, run: ir.Region) -> None:
        self.s.note(f"{action} {run.extents[0] * run.dtype.bits // 8} bytes at a time", self.span)

    def _clear(self, cell: ir.Load, split: Split) -> ir.Block:
        (start,) = split.region(cell).starts
        bits = split.width * cell.dtype.bits
        unit = dtypes.unsigned(min(bits, max(WORD_BITS, cell.dtype.bits)))
        view = self.s.addresses.flat(cell.buffer, None if unit.bits == cell.dtype.bits else unit)
        word = arith.counter("word", bits // unit.bits)
        at = arith.add(arith.floordiv(start, unit.bits // cell.dtype.bits), word)
        return unrolled((word,), (ir.Store(view, (at,), build.const(0, view.dtype)),))

    def _copy_asynchronously(self, target: ir.Load, value: ir.Expr, mask: ir.Expr) -> bool:
        if target.buffer.scope != "shared" or not (plain := plain_load(value)):
            return False
        value, wanted = plain[0], self._stage(plain[1], mask, freeze=True)
        needed = build.all_of((mask, wanted))
        source = ir.Load(value.buffer, tuple(self._stage(i, needed, freeze=True) for i in value.indices))
        split = widest_run(self.s, self.lane, source, target)
        if split is None and source.dtype.bits < WORD_BITS:
            return False
        split = split or Split(self.s, self.lane, 1)
        guards = split.guard(target, mask, self.facts), split.guard(source, wanted, self.facts)
        regions = split.region(target), split.region(source)
        copy = self.moves.asynchronous(*regions, guards[1][0])
        if copy is None or not all(is_even for _, is_even in guards):
            return False
        self._note(f"{target.buffer.name} is filled asynchronously,", regions[0])
        self.out += unrolled((self.vector, split.part), when(guards[0][0], (replace(copy, span=self.span),)))
        return True
