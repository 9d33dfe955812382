"""Control flow as MLIR has it: no jumps, and `Parallel` loops of a constant and moderate size."""

from dataclasses import replace

from zellige import dtypes, ir
from zellige.cpu import isa, tiles
from zellige.ir import arith, build, walk
from zellige.ir.blocks import assign, when, with_early_reads
from zellige.passes.expand import nest

_MOST_LANES_OF_UNKNOWN_EXTENT = 2048


def remove_jumps(block: ir.Block) -> ir.Block:
    """A jump sets a flag, which all that it would skip tests. An `exit` ends the kernel, or one iteration."""
    in_iterations = walk.only(ir.Parallel, lambda loop: (walk.map_blocks(loop, remove_jumps),))
    block, left = walk.rewrite_outside_parallel(block, in_iterations), build.cell("left", dtypes.bool_)
    if not walk.holds(block, ir.Jump):
        return block
    return assign(left, build.FALSE), *_flagged(block, {"exit": left})


def _flagged(block: ir.Block, flags: dict[str, ir.Load]) -> ir.Block:
    result: list[ir.Stmt] = []
    for position, stmt in enumerate(block):
        if isinstance(stmt, ir.Jump):
            return *result, assign(flags[stmt.kind], build.TRUE, stmt.span)
        if isinstance(stmt, ir.For | ir.While):
            result += _loop(stmt, flags["exit"])
        else:
            result.append(walk.map_serial_blocks(stmt, lambda inner: _flagged(inner, flags)))
        if kinds := sorted(walk.escaping_jumps(stmt)):
            goes_on = build.all_of(build.not_(flags[kind]) for kind in kinds)
            return *result, *when(goes_on, _flagged(block[position + 1 :], flags))
    return tuple(result)


def _loop(loop: ir.For | ir.While, left: ir.Load) -> ir.Block:
    flags = {"exit": left, **{kind: build.cell(kind, dtypes.bool_) for kind in ("break", "continue")}}
    kinds = {kind for stmt in loop.body for kind in walk.escaping_jumps(stmt)}
    before, again = ([assign(flags[kind], build.FALSE)] * (kind in kinds) for kind in ("break", "continue"))
    body = (*again, *_flagged(loop.body, flags))
    goes_on = build.all_of(build.not_(flags[kind]) for kind in sorted(kinds - {"continue"}))
    if isinstance(loop, ir.For):
        return *before, replace(loop, body=when(goes_on, body))
    return *before, ir.While(build.all_of((goes_on, loop.condition)), body, span=loop.span)


def as_lanes(loop: ir.Parallel, most_lanes: int) -> ir.Block:
    """Serial loops around one `Parallel`, in which each iteration has its own part of a local buffer."""
    if walk.calls(loop.body, "matmul"):
        return (loop,)
    lets, early = with_early_reads(loop)
    assert isinstance(early, ir.Parallel)
    if any(extent.hi <= 0 for extent in early.extents):
        return ()
    lanes: list[ir.Var] = []
    strips: dict[ir.Var, ir.Expr] = {}
    values, inside = {}, []
    for var, extent in reversed(list(zip(loop.vars, early.extents, strict=True))):
        width = min(extent.hi, most_lanes)
        if not isinstance(extent, ir.Const):
            width = min(width, _MOST_LANES_OF_UNKNOWN_EXTENT)
        else:
            width = next((size for size in range(width, width // 2, -1) if extent.hi % size == 0), width)
        most_lanes //= width
        count = arith.ceildiv(extent, width) if width < extent.hi else arith.ONE
        strip, lane = arith.counter(f"{var.name}_strip", count), arith.counter(var.name, width)
        lanes, strips = [lane] * (width > 1) + lanes, ({strip: count} if strip.hi else {}) | strips
        values[var] = arith.mul_add(strip, width, lane)
        inside.append(build.compare("lt", values[var], extent))
    lanes, body = _split_counters(lanes, when(build.all_of(inside), walk.substituted(loop.body, values)))
    shape = [lane.hi + 1 for lane in lanes]
    own = {b: build.buffer(b.name, b.dtype, (*shape, *b.shape), "fragment") for b in isa.written_locals(body)}

    def own_part(at: ir.Load) -> ir.Load | None:
        return build.load(own[at.buffer], *lanes, *at.indices) if at.buffer in own else None

    whole = replace(tiles.parallel(lanes, *walk.redirect(body, own_part)), span=loop.span)
    return *lets, *nest(list(strips), list(strips.values()), (whole,), loop)


def _split_counters(lanes: list[ir.Var], body: ir.Block) -> tuple[list[ir.Var], ir.Block]:
    """With `j` as `32 * g + r`, an index `j // 32` is `g`, and its access a slice.

    Huawei's compiler may never finish with a tile that has several shapes. So a counter is split once,
    and only for a tensor, of which single elements are dear.
    """
    indices = [index for at in walk.reads(body) if at.buffer.scope == "global" for index in at.indices]
    digits: dict[ir.Var, list[ir.Var]] = {}
    for part in walk.subexprs(*indices):
        match part:
            case ir.Op("floordiv" | "floormod", (ir.Var() as lane, ir.Const(size))) if lane in lanes:
                if (lane.hi + 1) % size == 0:
                    digits[lane] = [arith.counter(lane.name, n) for n in ((lane.hi + 1) // size, size)]
    values = {lane: arith.mul_add(high, low.hi + 1, low) for lane, (high, low) in digits.items()}
    return [digit for lane in lanes for digit in digits.get(lane, (lane,))], walk.substituted(body, values)
