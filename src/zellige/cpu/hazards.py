"""Barriers wherever running one thread after another would differ from running them in lockstep."""

import itertools
from collections.abc import Iterable

from zellige import dtypes, ir
from zellige.ir import arith, blocks, build, walk
from zellige.ir.ops import CALLS
from zellige.ir.walk import Access
from zellige.passes.dependence import stays_in_lane
from zellige.passes.uniformity import Uniformity

_MOST_ITERATIONS_IN_LOCKSTEP = 1 << 16
_MOST_ACCESSES_BETWEEN_BARRIERS = 32
"""A needless barrier costs little, and keeps compile time linear in the length of a kernel."""
_OUTPUT = build.buffer("output", dtypes.uint8, (), "shared")
"""Stands for the stream that prints write to."""


def needs_all_threads(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Parallel) or walk.spec(stmt).level != "thread"


def holds_collective(block: Iterable[ir.Stmt]) -> bool:
    return any(map(needs_all_threads, walk.statements(block)))


def insert_barriers(kernel: ir.Kernel, may_overlap: walk.Overlap) -> ir.Block:
    """Afterwards, between two statements that need all threads, threads may run in any order."""
    return _Finder(kernel, may_overlap).block(kernel.body)


def iterations_may_meet(loop: ir.Parallel) -> bool:
    """Whether plain indices let one iteration read what another writes, as `m[i] *= 2` over `i, j` does.

    Such a loop breaks the promise of independence, but has a meaning in lockstep.
    """
    count = arith.product(loop.extents)
    if not isinstance(count, ir.Const) or not 1 < count.hi <= _MOST_ITERATIONS_IN_LOCKSTEP:
        return False
    inner = list(walk.statements(loop.body))
    loaded = {var for stmt in inner if not isinstance(stmt, ir.For) for var in walk.bound_vars(stmt)}
    counters = {stmt.var for stmt in inner if isinstance(stmt, ir.For)}

    def is_plain(access: Access) -> bool:
        atoms = [atom for position in access.indices for atom, _ in arith.linear(position)[0]]
        is_product = any(isinstance(atom, ir.Op) and atom.op == "mul" for atom in atoms)
        return not (access.extents or is_product or any(a.buffers or a.vars & loaded for a in atoms))

    plain = list(filter(is_plain, _shared_accesses(loop.body)))
    pairs = ((r, w) for w in plain if w.is_write for r in plain if not r.is_write and r.buffer is w.buffer)
    return not all(stays_in_lane(read, write, loop.vars, counters) for read, write in pairs)


def _shared_accesses(block: ir.Block) -> list[Access]:
    prints = [Access(_OUTPUT, (), True, s) for s in walk.statements(block) if walk.is_call(s, "print")]
    return [access for access in walk.accesses(block) if access.buffer.scope != "local"] + prints


def _commute(a: ir.Stmt, b: ir.Stmt) -> bool:
    if not (isinstance(a, ir.Call) and isinstance(b, ir.Call) and a.op == b.op == "atomic"):
        return False
    same_operation = a.attrs["op"] == b.attrs["op"] != "exchange"
    return same_operation and not a.results and not b.results


class _Finder:
    def __init__(self, kernel: ir.Kernel, may_overlap: walk.Overlap) -> None:
        self.thread, self.may_overlap = kernel.thread, may_overlap
        self.uniformity = Uniformity(kernel)

    def _conflict(self, earlier: list[Access], later: list[Access], changing: Iterable[ir.Stmt]) -> bool:
        """`changing` binds the variables that may have another value at the later access."""
        bound = walk.all_bound_vars(changing)
        for a, b in itertools.product(earlier, later):
            if (a.is_write or b.is_write) and self.may_overlap(a, b):
                if a.extents and b.extents and _commute(a.stmt, b.stmt):
                    continue
                used = {var for position in (*a.indices, *b.indices) for var in position.vars}
                shifting = {var for var in used if var in bound or self.uniformity.varies(var)}
                if not stays_in_lane(a, b, (self.thread,), shifting - {self.thread}):
                    return True
        return False

    def block(self, block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        pending: list[Access] = []
        for stmt in (piece for original in block for piece in self._statement(original)):
            if holds_collective((stmt,)):
                result += (ir.Call("barrier"), stmt, ir.Call("barrier")) if walk.blocks_of(stmt) else (stmt,)
                pending = []
                continue
            own = _shared_accesses((stmt,))
            changing = (stmt,) if walk.blocks_of(stmt) else ()
            if len(pending) > _MOST_ACCESSES_BETWEEN_BARRIERS or self._conflict(pending, own, changing):
                result.append(ir.Call("barrier"))
                pending = []
            result.append(stmt)
            pending += own
        return tuple(result)

    def _statement(self, stmt: ir.Stmt) -> ir.Block:
        if needs_all_threads(stmt) or (self._picks_one_thread(stmt) and not holds_collective((stmt,))):
            return (stmt,)
        if isinstance(stmt, ir.Store | ir.Call):
            return self._read_before_writing(stmt)
        if not walk.blocks_of(stmt):
            return (stmt,)
        stmt = walk.map_blocks(stmt, self.block)
        if holds_collective((stmt,)) or self._has_conflict_inside(stmt):
            stmt = walk.map_blocks(stmt, lambda b: b and (ir.Call("barrier"), *b, ir.Call("barrier")))
        return (stmt,)

    def _has_conflict_inside(self, stmt: ir.Stmt) -> bool:
        if not isinstance(stmt, ir.If):
            everything = _shared_accesses((stmt,))
            return self._conflict(everything, everything, (stmt,))
        condition = [access for access in walk.own_accesses(stmt) if access.buffer.scope != "local"]
        then, otherwise = _shared_accesses(stmt.then), _shared_accesses(stmt.otherwise)
        pairs = (condition, then + otherwise), (then, otherwise)
        return any(self._conflict(earlier, later, (stmt,)) for earlier, later in pairs)

    def _read_before_writing(self, stmt: ir.Store | ir.Call) -> ir.Block:
        own = _shared_accesses((stmt,))
        reads = [access for access in own if not access.is_write and access.extents is None]
        if not self._conflict(reads, [access for access in own if access.is_write], ()):
            return (stmt,)
        lets, rest = blocks.with_early_reads(stmt)
        return (*lets, ir.Call("barrier"), rest)

    def _picks_one_thread(self, stmt: ir.Stmt) -> bool:
        if not isinstance(stmt, ir.If) or stmt.otherwise:
            return False
        if not stmt.condition.buffers.isdisjoint(walk.written_roots(stmt.then)):
            return False
        parts = build.conjuncts(stmt.condition)
        equated = (part.args for part in parts if isinstance(part, ir.Op) and part.op == "eq")
        return any(self.thread in sides and not all(map(self.uniformity.varies, sides)) for sides in equated)


def without_barriers(block: ir.Block) -> ir.Block:
    """Threads in lockstep never have anything to wait for."""
    idle = [name for name, spec in CALLS.items() if spec.orders or spec.is_hint]
    return walk.expand_calls(block, lambda call: (call,) if call.results else (), *idle)
