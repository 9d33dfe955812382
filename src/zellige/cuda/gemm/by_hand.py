"""The matrix instructions that a program drives by hand, as ldmatrix and mma.sync."""

from dataclasses import replace

from zellige import dtypes
from zellige.cuda.attempts import Lowering
from zellige.cuda.gemm.instruction import ACCUMULATORS_PER_TILE, FP8, sum_dtype
from zellige.ir import Block, Call, Expr, Op, Region, arith, blocks, build, walk
from zellige.ir.sampling import Definitions
from zellige.ir.target import Target
from zellige.passes.warp_matrices import at_line_of, element, in_dtype, tile_counts


def keep_own_swizzles(s: Lowering) -> None:
    """A second XOR could undo that of a program which swizzles a tile by itself."""
    definitions = Definitions(s.body)
    for row in (load.region(1) for load in walk.calls(s.body, "load_matrices")):
        parts = walk.subexprs(*definitions.behind(row.starts))
        s.viewed.update(row.buffer.root for part in parts if isinstance(part, Op) and part.op == "bit_xor")


def issue(s: Lowering) -> Block:
    def rule(call: Call) -> Block | None:
        if call.op == "load_matrices":
            return (replace(call, op="ldmatrix"),)
        return at_line_of(call, _product(call, s.target)) if call.op == "warp_gemm" else None

    return walk.rewrite_outside_parallel(s.body, walk.only(Call, rule))


def _product(call: Call, target: Target) -> Block:
    c, a, b = map(call.region, range(3))
    (rows, columns), depth, steps = tile_counts(call), call.attrs["depth"], 1
    widening: Block = ()
    # Where ptxas would emulate an fp8 instruction, it miscompiles a constant operand.
    if a.dtype in FP8 and (depth == 16 or "fp8_mma" not in target.features):
        (widen_a, a), (widen_b, b) = _as_float16(a, 2), _as_float16(b, 1)
        depth, steps, widening = 16, depth // 16, (*widen_a, *widen_b)
    is_native = c.dtype == a.dtype == dtypes.float16
    before, c, after = in_dtype(c, c.dtype if is_native else sum_dtype(c.dtype))
    step, row, column = arith.counter("k", steps), arith.counter("m", rows), arith.counter("n", columns)

    def tile(run: Region, number: Expr, count: int) -> Region:
        return build.region(run.buffer, (arith.mul_add(number, count, run.starts[0]),), (count,))

    operands = (
        tile(c, arith.mul_add(row, columns, column), ACCUMULATORS_PER_TILE),
        tile(a, arith.mul_add(row, steps, step), depth // 2),
        tile(b, arith.mul_add(column, steps, step), depth // 4),
    )
    return *widening, *before, *blocks.unrolled((step, row, column), (Call("mma", operands),)), *after


def _as_float16(run: Region, row_groups: int) -> tuple[Block, Region]:
    """Each register of fp8 becomes both halves of a step along K. A and B permute K alike."""
    wide = build.buffer(run.buffer.name, dtypes.float16, run.extents, "local")
    slot = arith.counter("slot", run.extents[0])
    step, half, group, side = arith.unravel(slot, (wide.size // (4 * row_groups), 2, row_groups, 2))
    narrow = element(run, arith.combine(((step, 4 * row_groups), (group, 4), (half, 2), (side, 1))))
    widen = blocks.assign(build.load(wide, slot), build.cast(narrow, wide.dtype))
    return blocks.unrolled((slot,), (widen,)), build.whole(wide)
