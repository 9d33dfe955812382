"""Copies, reductions and printed tiles as loops."""

from collections.abc import Sequence

from zellige import dtypes, ir
from zellige.ir import arith, blocks, build, folds, walk
from zellige.passes.expand import copy_loop, element_at, expand_copy


def parallel(counters: Sequence[ir.Var], *body: ir.Stmt) -> ir.Parallel:
    """A loop over counters with constant extents."""
    return ir.Parallel(tuple(counters), tuple(arith.lift(var.hi + 1) for var in counters), body)


def staging_store(loop: ir.Stmt) -> ir.Store | None:
    """The store of a loop that does nothing but fill a whole tile from tensors."""
    store = loop.body[0] if isinstance(loop, ir.Parallel) and len(loop.body) == 1 else None
    if not isinstance(store, ir.Store) or store.buffer.scope == "global" or store.buffer.base is not None:
        return None
    axes = [axis for axis in zip(store.indices, store.buffer.shape, strict=True) if axis[1] != arith.ONE]
    is_whole = axes == list(zip(walk.bound_vars(loop), walk.exprs_of(loop), strict=True))
    return store if is_whole and all(read.buffer.scope == "global" for read in walk.reads((loop,))) else None


def expand_tile_operations(body: ir.Block) -> ir.Block:
    """Leaves `gemm` as the only tile operation, and no `Parallel` with an axis of extent 1."""
    expansions = {"copy": lambda call: (expand_copy(call),), "reduce": _reduce, "print_tile": _print}

    def expand(call: ir.Call) -> ir.Block:
        return () if 0 in call.region(0).extents else expansions[call.op](call)

    return walk.rewrite_statements(walk.expand_calls(body, expand, *expansions), drop_unit_axes)


def drop_unit_axes(stmt: ir.Stmt) -> ir.Block | None:
    if not isinstance(stmt, ir.Parallel) or arith.ONE not in stmt.extents:
        return None
    axes = dict(zip(stmt.vars, stmt.extents, strict=True))
    zeros = {var: arith.ZERO for var, extent in axes.items() if extent == arith.ONE}
    kept = {var: extent for var, extent in axes.items() if var not in zeros}
    body = walk.substituted(stmt.body, zeros)
    return (ir.Parallel(tuple(kept), tuple(kept.values()), body, span=stmt.span),)


def _reduce(call: ir.Call) -> ir.Block:
    dst, src, name = call.region(0), call.region(1), call.attrs["op"]
    axis, clears = call.attrs["axis"] % len(src.extents), call.attrs.get("clear", True)
    dtype = dtypes.float32 if dst.dtype.is_narrow_float or dst.dtype == dtypes.tfloat32 else dst.dtype
    totals = dst
    if dtype != dst.dtype or dst.buffer.root is src.buffer.root:
        shape = dst.tile_shape or (1,)
        totals = build.whole(build.buffer(f"{dst.buffer.name}_totals", dtype, shape, "fragment"))

    stmts: list[ir.Stmt] = []
    if clears:
        at = blocks.counters(totals.tile_shape)
        identity = build.reduction_identity(name, dtype)
        stmts.append(parallel(at, ir.Store(totals.buffer, build.element_indices(totals, at), identity)))
    elif totals is not dst:
        stmts.append(copy_loop(totals, dst, call.span))
    if src.extents[axis]:
        counters = blocks.counters(src.extents)
        value = folds.term(call, element_at(src, *counters), dtype)
        kept = [var for position, var in enumerate(counters) if position != axis and var.hi]
        total = build.region(totals.buffer, build.element_indices(totals, kept))
        attrs = {"op": name, "abs": bool(call.attrs.get("abs")) and src.dtype.is_float}
        stmts.append(parallel(counters, ir.Call("accumulate", (total, value), attrs)))
    if totals is not dst:
        stmts.append(copy_loop(dst, totals, call.span))
    return tuple(stmts)


def _print(call: ir.Call) -> ir.Block:
    counters = blocks.counters(call.region(0).extents)
    element = element_at(call.region(0), *counters)
    return blocks.serial(counters, (ir.Call("print", (*element.indices, element), call.attrs),))
