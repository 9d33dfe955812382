"""mma.sync: each warp multiplies small tiles that it holds in registers. Edges are padded."""

import math

from zellige import dtypes
from zellige.cuda.attempts import Lowering
from zellige.cuda.gemm import sparse
from zellige.cuda.gemm.instruction import ACCUMULATORS_PER_TILE, FP8, Instruction, Planning, clear, held_tile
from zellige.cuda.gemm.layouts import WarpGrid, depth
from zellige.cuda.gemm.operands import Matrix, matrices, sparsity
from zellige.ir import Block, Call, Stmt, arith, blocks, build


def _warp_grid(gemms: Planning, m: int, n: int, policy: str | None) -> WarpGrid:
    warps = gemms.threads // gemms.target.lanes

    def cost(grid: WarpGrid) -> tuple[int, int, int, int]:
        rows, columns = grid.row_tiles(m), grid.column_tiles(n)
        against_policy = {"rows": grid.columns, "columns": grid.rows}.get(policy or "", 0)
        return rows * columns, against_policy, 2 * rows + columns, math.prod(grid)

    grids = (WarpGrid(r, c) for r in range(warps, 0, -1) for c in gemms.column_counts(m, n, warps // r))
    return min(grids, key=cost)


def _why_not(gemms: Planning, call: Call) -> str | None:
    if sparsity(call) > 1 and call.region(1).dtype in FP8 and "fp8_mma" not in gemms.target.features:
        return f"{gemms.target.arch} has no sparse mma.sync of fp8"
    return gemms.why_no_tensor_cores(call)


def _layouts(gemms: Planning, call: Call) -> Block:
    c, a, b = matrices(call)
    grid = gemms.grids.get(c.buffer) or _warp_grid(gemms, *c.shape, call.attrs.get("policy"))
    gemms.pin_accumulator(c, grid)
    widens = a.dtype in FP8 and not _multiplies_fp8(gemms, a, b)
    size = depth(dtypes.float16 if widens else a.dtype)
    step = arith.counter("k", -(-a.shape[1] // size))
    fetch_metadata, call = sparse.with_metadata(gemms, call, grid)
    before, inside, boxes = list(fetch_metadata), list[Stmt](), []
    for operand, layout_of, length in ((a, grid.left, size), (b, grid.right, size * sparsity(call))):
        dtype, start = dtypes.float16 if widens else operand.dtype, arith.mul(step, length)
        # A fragment is converted whole, once. Any other operand is fetched step by step.
        is_whole = operand.buffer.scope == "fragment"
        first, count = (arith.ZERO, (step.hi + 1) * length) if is_whole else (start, length)
        layout = layout_of(operand.shape[0], count, dtype)
        fetch, held = gemms.in_registers(operand, first, layout, dtype, call.span)
        (before if is_whole else inside).extend(fetch)
        boxes.append(build.region(held, (0, start if is_whole else 0), (operand.shape[0], length)))
    attrs = {"instruction": "mma", "warps": grid, "transpose_b": True}
    metadata = (*call.args[4:], step) if fetch_metadata else ()
    inside.append(Call(call.op, (call.args[0], *boxes, build.FALSE, *metadata), attrs, span=call.span))
    if gemms.s.has_many_gemms and not before and "fragment" not in (a.buffer.scope, b.buffer.scope):
        return *clear(call), blocks.counted(step, inside, "pipelined")
    return (*clear(call), *before, *blocks.unrolled((step,), inside))


def _multiplies_fp8(gemms: Planning, a: Matrix, b: Matrix) -> bool:
    """Where ptxas emulates the instruction, it miscompiles a constant operand, such as K's padding."""
    is_all_loaded = a.buffer.scope == b.buffer.scope == "shared" and a.shape[1] % depth(a.dtype) == 0
    return "fp8" in gemms.target.features and (is_all_loaded or "fp8_mma" in gemms.target.features)


def _issue(s: Lowering, call: Call) -> Block:
    c, a, b = matrices(call)
    grid: WarpGrid = call.attrs["warps"]
    row = arith.counter("m", grid.row_tiles(c.shape[0]))
    column = arith.counter("n", grid.column_tiles(c.shape[1]))
    first = arith.mul(arith.mul_add(row, column.hi + 1, column), ACCUMULATORS_PER_TILE)
    operands = (
        build.region(s.registers(c.buffer), (first,), (ACCUMULATORS_PER_TILE,)),
        held_tile(s, a, 4, row, arith.ZERO),
        held_tile(s, b, 2, column, arith.ZERO, sparsity(call)),
        *sparse.metadata_operands(s, call, row, call.scalar(-1)),
    )
    return blocks.unrolled((row, column), (Call("mma", operands, span=call.span),))


MMA = Instruction("mma", "mma.sync", _why_not, _layouts, _issue)
