"""Reduces tile IR to one tile-level construct: `Parallel` loops of constant extent."""

from dataclasses import replace

from zellige import dtypes, ir
from zellige.ir import arith, blocks, build, folds, walk
from zellige.layout.spread import Layout, thread_digits_in
from zellige.passes import expand, networks
from zellige.passes.uniformity import Uniformity
from zellige.simt.loops import Network, Reduction, extents_of, is_update
from zellige.simt.state import State

_MOST_REPLICATED_ELEMS = 16
_DYNAMIC_ELEMS_PER_THREAD = 8
_MOST_SCANNED_REGISTERS = 256


def with_scope(scope: ir.Scope, block: ir.Block, roots: set[ir.Buffer]) -> ir.Block:
    """`block` with these buffers, and their views, kept in `scope`."""
    moved: dict[ir.Buffer, ir.Buffer] = {}

    def twin(buffer: ir.Buffer) -> ir.Buffer:
        if buffer not in moved:
            base = buffer.base and twin(buffer.base)
            moved[buffer] = buffer.twin(buffer.name, base)
            moved[buffer].scope = scope
        return moved[buffer]

    if not roots:
        return block
    return walk.redirect(block, lambda e: ir.Load(twin(e.buffer), e.args) if e.buffer.root in roots else None)


def place_fragments(s: State) -> ir.Block:
    """Settle the fragments that no layout can spread, and pin the layouts that this fixes.

    Code outside `Parallel` and the tile operations may touch any element on any thread. A small
    fragment that all threads change alike is replicated. If each thread touches one element, it holds that.
    Any other moves to shared memory.
    """
    body, uniformity = s.body, Uniformity(s.kernel)
    loose: dict[ir.Buffer, list[walk.Access]] = {}
    uneven: set[ir.Buffer] = set()
    shared = {b.root for b in walk.buffers(body) if b.scope == "fragment" and b.dtype != b.root.dtype}

    def visit(block: ir.Block, divergent: bool) -> None:
        for stmt in block:
            is_tile_op = walk.spec(stmt).level == "tile"
            for access in walk.own_accesses(stmt):
                root = access.buffer.root
                if root.scope != "fragment" or (is_tile_op and access.extents is not None):
                    continue
                loose.setdefault(root, []).append(access)
                differs = divergent or any(map(uniformity.varies, walk.exprs_of(stmt)))
                if root.size > _MOST_REPLICATED_ELEMS or (access.is_write and differs):
                    uneven.add(root)
            for inner in walk.serial_blocks_of(stmt):
                visit(inner, divergent or uniformity.diverges(stmt))

    visit(body, False)
    multiplied = walk.roots(walk.accesses(walk.calls(body, "gemm", "sparse_gemm")))
    for call in walk.calls(body, "atomic"):
        target = call.region(0).buffer  # Inference may find that only its holder updates each element.
        if not is_update(call) or target.base or target in (*loose, *multiplied):
            shared.add(target.root)
    s.pinned = {root: Layout.replicated(root.static_shape) for root in loose if root not in uneven | shared}
    for root in (root for root in loose if root not in shared and root not in multiplied):
        s.pinned |= {root: own} if (own := _one_for_each(root, loose[root], s.thread)) else {}
    shared = {root for root in shared | uneven if root.scope == "fragment" and root not in s.pinned}
    return with_scope("shared", body, shared)


def _one_for_each(fragment: ir.Buffer, accesses: list[walk.Access], thread: ir.Var) -> Layout | None:
    digits = thread_digits_in(accesses[0].indices, thread)
    if not digits or any(a.buffer is not fragment or a.extents for a in accesses):
        return None
    layout = Layout.around(fragment.static_shape, digits, thread.hi + 1)
    if not layout or layout.slots > 1 or any(layout.slot_of(a.indices, thread) is None for a in accesses):
        return None
    return None if layout.distinct_threads <= thread.hi and any(a.is_write for a in accesses) else layout


def expand_tile_operations(s: State) -> ir.Block:
    """Write out copies, reductions, scans, sorts and prints. Only "gemm" is left to the backend."""

    def rule(stmt: ir.Stmt) -> ir.Block | None:
        match stmt:
            case ir.Call("copy"):
                return (replace(expand.expand_copy(stmt), is_async=bool(stmt.attrs.get("async"))),)
            case ir.Call("reduce"):
                return _expand_reduce(stmt)
            case ir.Call("scan" | "sort"):
                return _expand_network(stmt, s.thread.hi + 1)
            case ir.Call("print_tile"):
                return _expand_print(stmt, s.thread)
        return (with_test_inside(stmt),)

    return _without_fragment_views(walk.rewrite_outside_parallel(s.body, rule))


def with_test_inside(stmt: ir.Stmt) -> ir.Stmt:
    """Barriers can then stand between a loop's writes and its next test."""
    if not (isinstance(stmt, ir.While) and any(buffer.in_memory for buffer in stmt.condition.buffers)):
        return stmt
    leave = ir.If(build.not_(stmt.condition), (ir.Jump("break"),), span=stmt.span)
    return replace(stmt, condition=build.TRUE, body=(leave, *stmt.body))


def _expand_reduce(call: ir.Call) -> ir.Block:
    dst, src, span = call.region(0), call.region(1), call.span
    op, axis = call.attrs["op"], call.attrs["axis"] % len(src.extents)
    dtype = dtypes.float32 if dst.dtype.is_narrow_float else dst.dtype
    kept_shape = tuple(extent for a, extent in enumerate(src.extents) if a != axis and extent != 1) or (1,)
    partial = build.buffer(f"{dst.buffer.name}_partial", dtype, kept_shape, "fragment", span=span)

    variables = blocks.counters(src.extents)
    kept = tuple(v for a, v in enumerate(variables) if a != axis and v.hi) or (arith.ZERO,)
    element = ir.Load(src.buffer, build.element_indices(src, [v for v in variables if v.hi]))
    value = folds.term(call, element, dtype)
    extents = tuple(map(arith.lift, src.extents))
    if src.extents[axis] == 1:
        # NVRTC would keep a maximum with its identity, NaN, for each element.
        gather = ir.Parallel(variables, extents, (ir.Store(partial, kept, value, span=span),), span=span)
    else:
        fold = ir.Store(partial, kept, combine(op, ir.Load(partial, kept), value), span=span)
        gather = Reduction(variables, extents, (fold,), axis=axis, op=op, span=span)

    def finish(at: tuple[ir.Var, ...]) -> ir.Stmt:
        target = build.element_indices(dst, at)
        total: ir.Expr = ir.Load(partial, at)
        if not call.attrs.get("clear", True):
            total = combine(op, build.cast(ir.Load(dst.buffer, target), dtype), total)
        return ir.Store(dst.buffer, target, build.cast(total, dst.dtype), span=span)

    return gather, blocks.parallel(kept_shape, finish, span)


def _expand_network(call: ir.Call, threads: int) -> ir.Block:
    (results, sources), is_sort = networks.sides(call), call.op == "sort"
    shape, end = (side[0].extents if is_sort else side[0].tile_shape for side in (sources, results))
    work = networks.workspace(call, "fragment", shape)
    if not is_sort and sum(tile.size for tile in work) > _MOST_SCANNED_REGISTERS * threads:
        return networks.expand(call)
    found, at = networks.workspace(call, "shared", end) if is_sort else [], blocks.counters(shape)
    body = networks.stores(call, networks.elements(work, at), networks.elements(sources, at))
    axis = call.attrs.get("axis", len(shape) - 1)
    loop = Network(at, work[0].shape, body, axis=axis, call=call, results=tuple(found), span=call.span)
    return loop, *networks.copy(call, "shared", end, results, found or work)


def combine(op: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """One step of a reduction."""
    if a.dtype == dtypes.bool_:
        name = "and" if op in ("min", "min_nan", "bit_and") else "ne" if op == "bit_xor" else "or"
        return build.op(name, a, b)
    return build.op(op if a.dtype.is_float else op.removesuffix("_nan"), a, b)


def _expand_print(call: ir.Call, thread: ir.Var) -> ir.Block:
    src = call.region(0)
    staged = build.buffer(src.buffer.name, src.dtype, src.tile_shape or (1,), "shared", span=call.span)
    at = blocks.counters(staged.static_shape)
    indices = build.element_indices(src, at)
    prefix = f"{call.attrs['message']} " if call.attrs.get("message") else ""
    texts = (f"{prefix}{src.buffer.name}[", *[", "] * (len(indices) - 1), "] = ", "")
    line = ir.Call("print", (*indices, ir.Load(staged, at)), {"texts": texts}, span=call.span)
    lines = blocks.when(build.compare("eq", thread, 0), blocks.serial(at, (line,)))
    return expand.copy_loop(build.whole(staged), src, call.span), *lines


def _without_fragment_views(block: ir.Block) -> ir.Block:
    def to_root(element: ir.Load) -> ir.Load | None:
        view = element.buffer
        if view.scope != "fragment" or view.base is None:
            return None
        return ir.Load(view.root, arith.unravel(arith.dot(element.indices, view.strides), view.root.shape))

    has_views = any(b.scope == "fragment" and b.base for b in walk.buffers(block))
    return walk.redirect(block, to_root) if has_views else block


def fix_extents(s: State) -> ir.Block:
    """Give every `Parallel` constant, positive extents."""

    def rule(loop: ir.Parallel) -> ir.Block | None:
        if any(extent.hi <= 0 for extent in loop.extents):
            return ()
        return None if loop.is_static else _in_constant_pieces(loop, s.kernel.threads)

    return walk.rewrite_outside_parallel(s.body, walk.only(ir.Parallel, rule))


def _in_constant_pieces(loop: ir.Parallel, threads: int) -> ir.Block:
    fragments = [access for access in walk.accesses(loop.body) if access.buffer.scope == "fragment"]
    room, values = threads * _DYNAMIC_ELEMS_PER_THREAD, dict[ir.Var, ir.Expr]()
    prologue, outer, inner, conditions = list[ir.Let](), list[ir.For](), list[ir.Var](), list[ir.Expr]()
    for var, extent in reversed(list(zip(loop.vars, loop.extents, strict=True))):
        if extent.buffers:  # The body may change what the extent read.
            prologue.append(ir.Let(build.var_like(extent, "extent"), extent, span=loop.span))
            extent = prologue[-1].var
        limits = [a.buffer.static_shape[n] for a in fragments for n, at in enumerate(a.indices) if at is var]
        size = min(extent.hi, max(limits, default=extent.hi if isinstance(extent, ir.Const) else room))
        inner.insert(0, arith.counter(var.name, size))
        values[var], room = inner[0], max(room // size, 1)
        if size < extent.hi:
            pieces = arith.ceildiv(extent, size)
            outer.append(ir.For(arith.counter(f"{var.name}_piece", pieces), pieces, (), span=loop.span))
            values[var] = arith.mul_add(outer[-1].var, size, inner[0])
        conditions.append(build.compare("lt", values[var], extent))
    body = blocks.when(build.all_of(conditions), walk.substituted(loop.body, values))
    nest: ir.Stmt = replace(loop, vars=tuple(inner), extents=extents_of(inner), body=body)
    for around in outer:
        nest = replace(around, body=(nest,))
    return *prologue, nest
