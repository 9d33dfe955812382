"""Thread-level code as loops over the threads.

    let v = a[tx]                  Parallel tx: s[tx] = a[tx]; saved_v[tx] = a[tx]
    s[tx] = v              becomes
    b[tx] = s[31 - tx] + v         Parallel tx: b[tx] = s[31 - tx] + saved_v[tx]

Afterwards a statement outside any `Parallel` runs once per block, and an `exit` inside one ends only
that iteration. A program that does not tell its threads apart gains no loop.
"""

import functools
from dataclasses import dataclass, field, replace

from zellige import dtypes, ir
from zellige.cpu import collectives, hazards, isa
from zellige.ir import arith, blocks, build, walk
from zellige.passes import lockstep, simplify
from zellige.passes.uniformity import Uniformity


def loop_over_threads(kernel: ir.Kernel, may_overlap: walk.Overlap) -> ir.Block:
    kernel = replace(kernel, body=collectives.privatise_temporaries(hazards.without_barriers(kernel.body)))
    kernel = replace(kernel, body=collectives.spread_over_threads(kernel))

    def iterations_as_threads(loop: ir.Parallel) -> ir.Block | None:
        if not hazards.iterations_may_meet(loop):
            return None
        count = arith.product(loop.extents).hi
        flat = arith.counter("iteration", count)
        digits = dict(zip(loop.vars, arith.unravel(flat, loop.extents), strict=True))
        inner = replace(kernel, thread=flat, threads=count, body=walk.substituted(loop.body, digits))
        return _as_loops(inner, lambda a, b: a.buffer.root is b.buffer.root)

    body = walk.rewrite_statements(kernel.body, walk.only(ir.Parallel, iterations_as_threads))
    kernel = replace(kernel, body=body)
    if not _tells_threads_apart(kernel.body, kernel.thread):
        return kernel.body
    body = simplify.nest_early_jumps(collectives.exchange_through_memory(kernel), "exit")
    return _as_loops(replace(kernel, body=body), may_overlap)


def _as_loops(kernel: ir.Kernel, may_overlap: walk.Overlap) -> ir.Block:
    kernel = replace(kernel, body=hazards.insert_barriers(kernel, may_overlap))
    return _Splitter(lockstep.converge(kernel, hazards.needs_all_threads)).result()


def _tells_threads_apart(block: ir.Block, thread: ir.Var) -> bool:
    return any(
        isa.counts_runs(stmt)
        or (isinstance(stmt, ir.Call) and bool(stmt.results))
        or any(thread in expr.vars for expr in walk.exprs_of(stmt))
        or any(_tells_threads_apart(inner, thread) for inner in walk.serial_blocks_of(stmt))
        for stmt in block
    )


@dataclass(frozen=True, eq=False, repr=False)
class _Region(ir.Parallel):
    """A loop over the threads whose variables and local buffers are not yet saved for other regions."""

    admitted_in = ()
    repeats: bool = field(default=False, kw_only=True)


class _Splitter:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel, self.thread = kernel, kernel.thread
        self.uniformity = Uniformity(kernel)
        self.per_thread: set[ir.Buffer] = set()
        """The local buffers that a region writes."""
        self.regions: list[_Region] = []

    def result(self) -> ir.Block:
        known = -1
        while known != len(self.per_thread):
            known, self.regions = len(self.per_thread), []
            body = self._split(self.kernel.body, repeats=False, is_outermost=True)
        return self._save_across_regions(body)

    def _runs_once(self, stmt: ir.Stmt) -> bool:
        """Whether running `stmt` on every thread does what running it on one does."""
        return self.per_thread.isdisjoint(isa.written_locals((stmt,))) and not any(
            isa.counts_runs(inner)
            or any(map(self.uniformity.varies, walk.exprs_of(inner)))
            or any(map(self.uniformity.varies, walk.bound_vars(inner)))
            for inner in walk.statements((stmt,))
        )

    def _split(self, block: ir.Block, repeats: bool, is_outermost: bool = False) -> ir.Block:
        result: list[ir.Stmt] = []
        run: list[ir.Stmt] = []

        def close_run() -> None:
            if run:
                threads = (arith.lift(self.kernel.threads),)
                self.regions.append(_Region((self.thread,), threads, tuple(run), repeats=repeats))
                self.per_thread.update(isa.written_locals(tuple(run)))
                result.append(self.regions[-1])
                run.clear()

        collective = [hazards.holds_collective((stmt,)) for stmt in block]
        for position, stmt in enumerate(block):
            jumps = walk.escaping_jumps(stmt)
            if jumps and is_outermost and not any(collective[position:]) and not self._runs_once(stmt):
                run += block[position:]
                break
            if walk.is_call(stmt, "block_any"):
                vote = build.cell("vote", dtypes.bool_, "shared")
                result.append(blocks.assign(vote, build.FALSE))
                run.append(ir.If(stmt.scalar(0), (blocks.assign(vote, build.TRUE),)))
                close_run()
                result.append(ir.Let(stmt.results[0], vote))
            elif collective[position] or jumps:
                close_run()
                inside = repeats or isinstance(stmt, ir.For | ir.While)
                if isinstance(stmt, ir.If | ir.For | ir.While):
                    result.append(walk.map_blocks(stmt, functools.partial(self._split, repeats=inside)))
                elif not walk.is_call(stmt, "barrier"):
                    result.append(stmt)
            elif not self._runs_once(stmt):
                run.append(stmt)
            else:
                if not isinstance(stmt, ir.Let) or (stmt.value.buffers and self._may_change(stmt.value, run)):
                    close_run()
                result.append(stmt)
        close_run()
        return tuple(result)

    @staticmethod
    def _may_change(value: ir.Expr, run: list[ir.Stmt]) -> bool:
        written = walk.written_roots(run)
        writes_globals = any(root.scope == "global" for root in written)
        return any(b.root in written or (writes_globals and b.scope == "global") for b in value.buffers)

    def _save_across_regions(self, body: ir.Block) -> ir.Block:
        arrays = self._arrays_for_locals(body)
        mentions = walk.var_uses(body)
        saved: dict[ir.Var, ir.Buffer] = {}
        for region in self.regions:
            own = walk.var_uses(region.body)
            binders = (stmt for stmt in region.body if isinstance(stmt, ir.Let | ir.Call))
            for var in (var for stmt in binders for var in walk.bound_vars(stmt)):
                if mentions[var] > own[var]:
                    saved[var] = build.buffer(var.name, build.stored_dtype(var), region.extents, "shared")

        def of_thread(block: ir.Block, thread: ir.Expr) -> ir.Block:
            def element(load: ir.Load) -> ir.Load | None:
                array = arrays.get(load.buffer)
                return ir.Load(array, (thread, *load.indices)) if array else None

            return walk.redirect(block, element) if arrays else block

        def finish(region: _Region) -> ir.Parallel:
            thread = arith.counter(self.thread.name, self.kernel.threads)
            bound = {var for stmt in region.body for var in walk.bound_vars(stmt)}
            incoming = (walk.var_uses(region.body).keys() & saved.keys()) - bound
            renamed: dict[ir.Var, ir.Expr] = {self.thread: thread}
            stmts: list[ir.Stmt] = []
            for var in sorted(incoming, key=lambda var: var.key):
                renamed[var] = copy = build.var_like(var, var.name)
                stmts.append(ir.Let(copy, build.cast(build.load(saved[var], thread), var.dtype)))
            for stmt in of_thread(walk.substituted(region.body, renamed), thread):
                stmts.append(stmt)
                for var in filter(saved.__contains__, walk.bound_vars(stmt)):
                    stmts.append(ir.Store(saved[var], (thread,), build.cast(var, saved[var].dtype)))
            return ir.Parallel((thread,), region.extents, tuple(stmts))

        # Whatever a statement of the whole block reads from a region is the same on every thread.
        first = {var: build.cast(build.load(array, 0), var.dtype) for var, array in saved.items()}
        on_first = walk.substitution({**first, self.thread: arith.ZERO})

        def rule(stmt: ir.Stmt) -> ir.Block:
            if isinstance(stmt, ir.Parallel):
                return (finish(stmt),) if isinstance(stmt, _Region) else walk.map_all_exprs((stmt,), on_first)
            return (walk.map_exprs(stmt, on_first),)

        return of_thread(walk.rewrite_outside_parallel(body, rule), arith.ZERO)

    def _arrays_for_locals(self, body: ir.Block) -> dict[ir.Buffer, ir.Buffer]:
        """For each local buffer that outlives a region, and its views: one with a leading axis of threads."""
        accesses, uses = walk.accesses(body), walk.root_uses(body)
        outliving = set(self.per_thread)
        for region in self.regions:
            own = walk.root_uses(region.body)
            for root in self.per_thread.intersection(own):
                is_fresh = not region.repeats or collectives.is_written_first(root, region.body)
                if own[root] == uses[root] and is_fresh:
                    outliving.discard(root)
        threads, arrays = self.kernel.threads, {}
        viewed = {access.buffer.root for access in accesses if access.buffer.base}
        storage: dict[ir.Buffer, ir.Buffer] = {}
        for buffer in dict.fromkeys(access.buffer for access in accesses if access.buffer.root in outliving):
            root = buffer.root
            slot_bytes = -(-root.size_bytes // 8) * 8
            if root not in storage:
                storage[root] = build.buffer(root.name, dtypes.uint8, (threads * slot_bytes,), "shared")
            if root in viewed:
                strides = (arith.lift(slot_bytes * 8 // buffer.dtype.bits), *buffer.strides)
            else:
                strides = (arith.ONE, *(arith.mul(stride, threads) for stride in buffer.strides))
            shape = (arith.lift(threads), *buffer.shape)
            arrays[buffer] = ir.Buffer(buffer.name, buffer.dtype, shape, strides, "shared", storage[root])
        return arrays
