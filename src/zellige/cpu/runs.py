"""Loads that would be gathers, where each lane walks along a row of its own.

    Parallel i:                   Parallel i:
        for k in 64:                  for step in 8:
            s += x[i, k]    becomes       run = x[i, 8 * step : 8 * step + 8]
                                          for k in 8: s += run[k]

The emitter reads each lane's run as one vector and transposes in registers. A loop that transposes a
tile has this form once a few steps of one axis are made serial.
"""

from dataclasses import replace

from zellige import dtypes, ir
from zellige.cpu import isa
from zellige.ir import arith, blocks, build, walk
from zellige.ir.walk import Access

_LONGEST_RUN = 8


def read_in_runs(body: ir.Block, lanes: int, may_overlap: walk.Overlap) -> ir.Block:
    length = min(lanes, _LONGEST_RUN)

    def rule(stmt: ir.Parallel) -> ir.Block | None:
        if not stmt.vars or isa.is_vector(stmt) or stmt.extents[-1].hi < length:
            return None
        loop = _with_serial_steps(stmt, length, may_overlap)
        in_runs = walk.only(ir.For, lambda inner: _in_runs(inner, loop.vars[-1], length, may_overlap))
        return (replace(loop, body=walk.rewrite_statements(loop.body, in_runs)),)

    return walk.rewrite_statements(body, walk.only(ir.Parallel, rule))


def _divides(length: int, extent: ir.Expr) -> bool:
    return isinstance(extent, ir.Const) and extent.hi > 0 and extent.hi % length == 0


def _row_loads(body: ir.Block, along: ir.Var, across: ir.Var, may_overlap: walk.Overlap) -> list[ir.Load]:
    """The loads that walk along memory with `along`, jump with `across`, and may be made early."""
    if not all(isinstance(stmt, ir.Let | ir.Store) for stmt in body):
        return []
    bound, writes = walk.all_bound_vars(body), walk.writes(body)

    def suits(read: Access) -> bool:
        buffer, indices = read.buffer, read.indices
        return (
            buffer.scope != "local"
            and 8 <= buffer.dtype.bits <= 32
            and buffer.dtype.kind != "bool"
            and isa.stride(read, along) == 1
            and isa.stride(read, across) not in (0, 1)
            and all(arith.stride_along(position, along) is not None for position in indices)
            and not any(position.buffers or position.vars & bound for position in indices)
            and not any(may_overlap(read, write) for write in writes)
            # A load may stand under a condition that keeps it in range.
            and not (buffer.base if buffer.scope == "global" else build.bounds_checks(buffer, indices))
        )

    return [*dict.fromkeys(ir.Load(read.buffer, read.indices) for read in filter(suits, walk.reads(body)))]


def _with_serial_steps(loop: ir.Parallel, length: int, may_overlap: walk.Overlap) -> ir.Parallel:
    """For a loop that transposes: the axis of its stores last, and `length` steps along its loads inside."""
    axes = dict(zip(loop.vars, loop.extents, strict=True))
    stores = [stmt for stmt in loop.body if isinstance(stmt, ir.Store) and stmt.buffer.scope != "local"]
    dense = (var for var in axes if stores and all(isa.stride(store, var) == 1 for store in stores))
    if (across := next(dense, None)) is None or axes[across].hi < length:
        return loop
    for along, extent in axes.items():
        can_step = along is not across and _divides(length, extent)
        if can_step and _row_loads(loop.body, along, across, may_overlap):
            group, step = arith.counter(along.name, extent.hi // length), arith.counter("step", length)
            body = walk.substituted(loop.body, {along: arith.mul_add(group, length, step)})
            outer = {var: size for var, size in axes.items() if var is not along and var is not across}
            extents = (*outer.values(), arith.lift(group.hi + 1), axes[across])
            body = blocks.serial((step,), body)
            return replace(loop, vars=(*outer, group, across), extents=extents, body=body)
    return loop


def _in_runs(loop: ir.For, across: ir.Var, length: int, may_overlap: walk.Overlap) -> ir.Block | None:
    loads = _row_loads(loop.body, loop.var, across, may_overlap) if _divides(length, loop.extent) else []
    if not loads:
        return None
    group, step = arith.counter(loop.var.name, loop.extent.hi // length), arith.counter("step", length)
    first = arith.mul(group, length)
    reads: list[ir.Stmt] = []
    values: dict[ir.Expr, ir.Expr] = {}
    for load in loads:
        run = build.buffer(f"{load.buffer.name}_run", dtypes.uint32, (length,), "local")
        word, k = dtypes.unsigned(load.dtype.bits), arith.counter("k", length)
        bits = build.reinterpret(walk.substitute(load, {loop.var: arith.add(first, k)}), word)
        reads.append(isa.Run(k, arith.lift(length), (ir.Store(run, (k,), build.cast(bits, run.dtype)),)))
        values[load] = build.reinterpret(build.cast(build.load(run, step), word), load.dtype)
    body = walk.map_all_exprs(loop.body, walk.load_rewriter(values.get))
    body = walk.substituted(body, {loop.var: arith.add(first, step)})
    return blocks.serial((group,), (*reads, *blocks.serial((step,), body)))
