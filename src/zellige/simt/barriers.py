"""Inserts the barriers that make independent threads behave as if they ran in lockstep.

It walks the program with the accesses made since the last barrier, and puts a barrier before any
statement that could meet one of them from another thread, one of the two being a write.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from zellige import ir
from zellige.ir import blocks, build, walk
from zellige.passes.lockstep import converge
from zellige.passes.uniformity import Uniformity
from zellige.simt.arena import Arena
from zellige.simt.footprints import Footprint, footprint, single_thread
from zellige.simt.loops import Share, async_loads, direct_accesses
from zellige.simt.state import State

Pending = tuple[Footprint, ...]
_Loop = ir.For | ir.While
_MOST_EXACT_FOOTPRINTS = 64


def _join(*groups: Iterable[Footprint]) -> Pending:
    joined = dict.fromkeys(item for group in groups for item in group)
    if len(joined) > _MOST_EXACT_FOOTPRINTS:  # Each new access is compared with them all.
        joined = dict.fromkeys(item._replace(box=()) for item in joined)
    return tuple(joined)


def is_barrier(stmt: ir.Stmt) -> bool:
    """Whether `stmt` waits for the whole block."""
    return isinstance(stmt, ir.Call) and walk.spec(stmt).orders == "block" and "count" not in stmt.attrs


def insert_barriers(s: State) -> ir.Block:
    placer = Placer(s, s.arena, s.self_ordered)
    body, left = placer.block(s.body, ())
    if s.workers:  # The same threads run the body again, for another block.
        bound = {*s.kernel.blocks, *walk.all_bound_vars(body)}
        carried = _join(item.after_leaving(bound) for item in left if item.buffer.scope == "shared")
        body, _ = placer.block(body, carried)
    return placer.converged(body)


def store_once(s: State) -> ir.Block:
    """Where all threads would store one value at one place, only the first does."""
    uniformity, first = Uniformity(s.current), build.compare("eq", s.kernel.thread, 0)

    def visit(block: ir.Block) -> Iterator[ir.Stmt]:
        for stmt in block:
            if isinstance(stmt, ir.Store) and stmt.buffer.in_memory and not uniformity.differs(stmt):
                yield from blocks.when(first, (stmt,))
            else:
                yield stmt if uniformity.diverges(stmt) else walk.map_serial_blocks(stmt, visit)

    return s.body if any("exit" in walk.escaping_jumps(stmt) for stmt in s.body) else tuple(visit(s.body))


class Placer:
    def __init__(self, s: State, arena: Arena, ignored: Collection[ir.Buffer]) -> None:
        self.s, self.thread, self.arena, self.ignored = s, s.kernel.thread, arena, ignored
        self.uniformity = Uniformity(s.current)
        self.placed_under_divergence = self._divergent = False
        self._only: int | None = None
        self._placed = 0
        self._at_jumps: list[Footprint] = []
        self._split_values: set[ir.Var] = set()
        self._cache: dict[ir.Stmt, Pending] = {}
        written = (access.buffer for access in walk.writes(async_loads(s.body)))
        self._in_flight = _join(Footprint(buffer, True) for buffer in written if self._counts(buffer))

    def converged(self, body: ir.Block) -> ir.Block:
        """The finished body, in which all threads get to each barrier. Sets the state's uniformity."""
        kernel = replace(self.s.kernel, body=body)
        kernel = converge(kernel, is_barrier) if self.placed_under_divergence else kernel
        self.s.uniformity = Uniformity(kernel)
        return kernel.body

    def _own(self, stmt: ir.Stmt) -> Pending:
        if stmt not in self._cache:
            inner = walk.all_bound_vars((stmt,)) if isinstance(stmt, ir.Parallel) else self._split_values

            def is_loose(atom: ir.Expr) -> bool:
                return bool(atom.buffers) or self.uniformity.varies(atom) or not inner.isdisjoint(atom.vars)

            only = self._only
            if isinstance(stmt, ir.Parallel) and len(stmt.body) == 1 and isinstance(stmt.body[0], ir.If):
                only = None if stmt.body[0].otherwise else single_thread(stmt.body[0].condition, self.thread)
            counted = (access for access in direct_accesses(stmt) if self._counts(access.buffer))
            self._cache[stmt] = _join(footprint(access, self.thread, is_loose, only) for access in counted)
        return self._cache[stmt]

    def _counts(self, buffer: ir.Buffer) -> bool:
        return buffer.in_memory and buffer.root not in self.ignored

    def _clash(self, earlier: Iterable[Footprint], later: Collection[Footprint]) -> bool:
        if not self.thread.hi:
            return False
        pairs = [
            (a, b)
            for a in earlier
            for b in later
            if (a.is_write or b.is_write) and a.buffer.scope == b.buffer.scope
            if not (isinstance(a.owner, tuple) and a.owner == b.owner)
        ]
        across = [(a.buffer.root, b.buffer.root) for a, b in pairs if a.buffer.root is not b.buffer.root]
        return (
            any(a.buffer.root is b.buffer.root and not a.is_apart_from(b) for a, b in pairs)
            or any((a.acquires or b.releases) and a != b for a, b in pairs if a.buffer.scope == "global")
            or any(self.arena.overlap(a, b) for a, b in across if a.scope == "shared")
            or any(self.s.assumptions.may_overlap(a, b) for a, b in across if a.scope == "global")
        )

    def _barrier(self, before: ir.Stmt) -> ir.Stmt:
        self._placed += 1
        self.placed_under_divergence |= self._divergent
        return ir.Call("barrier", span=before.span)

    def block(self, block: ir.Block, pending: Pending) -> tuple[ir.Block, Pending]:
        result: list[ir.Stmt] = []
        for stmt in (piece for whole in block for piece in self._reads_first(whole)):
            own = self._own(stmt)
            if self._clash(pending, own):
                result.append(self._barrier(stmt))
                pending = ()
            # Asynchronous writes happen, as far as others can tell, at the wait.
            is_async = isinstance(stmt, Share) and stmt.is_async
            pending = _join(pending, (item for item in own if not (is_async and item.is_write)))
            placed: ir.Block = (stmt,)
            if isinstance(stmt, ir.If | _Loop):
                placed, pending = self._compound(stmt, pending)
            result += placed
            counts_all = isinstance(stmt, ir.Call) and stmt.attrs.get("count") == self.thread.hi + 1
            if is_barrier(stmt) or counts_all:
                pending = ()
            elif walk.is_call(stmt, "async_wait"):
                pending = _join(pending, self._in_flight)
            elif isinstance(stmt, ir.Jump):
                self._at_jumps += pending
        return tuple(result), pending

    def _reads_first(self, stmt: ir.Stmt) -> ir.Block:
        """All threads read before any writes, so a statement that could see its own write is cut in two."""
        if not (isinstance(stmt, ir.Store) or walk.is_call(stmt, "atomic")):
            return (stmt,)
        own = self._own(stmt)
        reads = [item for item in own if not item.is_write and item.combines is None]
        writes = [item for item in own if item.is_write]
        if not any(e.buffers for e in walk.exprs_of(stmt)) or not self._clash(reads, writes):
            return (stmt,)
        lets, rest = blocks.with_early_reads(stmt)
        self._split_values.update(let.var for let in lets)
        return (*lets, rest)

    def _compound(self, stmt: ir.If | _Loop, pending: Pending) -> tuple[ir.Block, Pending]:
        if isinstance(stmt, ir.If) and not self.uniformity.diverges(stmt):
            branch, left = self._branch(stmt, pending)
            return (branch,), left
        # What the statement needs for itself goes inside it; what earlier code causes goes before it.
        outer, own = self._divergent, self._own(stmt)
        self._divergent |= self.uniformity.diverges(stmt)
        inner, left = self._branch(stmt, own) if isinstance(stmt, ir.If) else self._loop(stmt, own)
        placed, flag, jumps = self._placed, self.placed_under_divergence, len(self._at_jumps)
        joined = self._once(inner, pending)[1] if pending else ()
        self._divergent = outer
        if self._placed == placed:
            return (inner,), _join(left, joined)
        self._placed, self.placed_under_divergence = placed, flag
        del self._at_jumps[jumps:]
        return (self._barrier(stmt), inner), _join(left, own)

    def _branch(self, branch: ir.If, pending: Pending) -> tuple[ir.If, Pending]:
        outer = self._only
        self._only = outer if outer is not None else single_thread(branch.condition, self.thread)
        then, after_then = self.block(branch.then, pending)
        self._only = outer
        # Under divergence the second arm follows the first.
        diverges = self.uniformity.diverges(branch)
        otherwise, after_otherwise = self.block(branch.otherwise, after_then if diverges else pending)
        left = _join(after_then, after_otherwise, pending if diverges else ())
        return replace(branch, then=then, otherwise=otherwise), left

    def _loop(self, loop: _Loop, pending: Pending) -> tuple[ir.If | _Loop, Pending]:
        body, left = self._trip(loop, pending)
        earlier = _join(left)
        if isinstance(loop, ir.For):
            earlier = _join(item.trips_ago(loop.var) for item in earlier) if loop.extent.hi > 1 else ()
        bound = walk.all_bound_vars(body)
        return self._once(replace(loop, body=body), _join(item.after_leaving(bound) for item in earlier))

    def _once(self, stmt: ir.If | _Loop, pending: Pending) -> tuple[ir.If | _Loop, Pending]:
        if isinstance(stmt, ir.If):
            return self._branch(stmt, pending)
        (body, left), bound = self._trip(stmt, pending), walk.all_bound_vars((stmt,))
        left = _join(left, () if isinstance(stmt, ir.For) and stmt.extent.lo > 0 else pending)
        return replace(stmt, body=body), _join(item.after_leaving(bound) for item in left)

    def _trip(self, loop: _Loop, pending: Pending) -> tuple[ir.Block, Pending]:
        """The body, and what is pending at its end or at a jump."""
        outer_jumps, self._at_jumps = self._at_jumps, []
        body, left = self.block(loop.body, pending)
        left, self._at_jumps = (*left, *self._at_jumps), outer_jumps
        return body, left
