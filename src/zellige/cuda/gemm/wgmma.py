"""wgmma: four warps multiply 64 rows at once, asynchronously and straight from shared memory."""

import math
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.gemm import sparse
from zellige.cuda.gemm.instruction import ACCUMULATORS_PER_TILE, Instruction, Planning, held_tile
from zellige.cuda.gemm.layouts import DEPTH_BYTES, TILE_COLUMNS, TILE_ROWS, WARPS_PER_GROUP, WarpGrid, depth
from zellige.cuda.gemm.operands import Matrix, matrices, sparsity
from zellige.cuda.isa import WARPGROUP
from zellige.ir import Block, Call, Expr, Region, arith, build, walk
from zellige.ir.blocks import counted, unrolled
from zellige.layout.swizzle import BANK_ROW_BYTES, CHUNK_BYTES, PATTERN_ROWS, Swizzle

_GROUP_ROWS = TILE_ROWS * WARPS_PER_GROUP
_MOST_WGMMA_COLUMNS = 256
_REGISTERS_BESIDE_WGMMA = 32
"""An allowance for descriptors, addresses and a left operand."""
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
"""The top two bits of a matrix descriptor, by the width of a panel in bytes."""


def registers_for_wgmma(body: Block) -> int:
    """ptxas refuses a wgmma that does not fit the registers of the launch, whatever setmaxnreg adds."""
    widths = (stmt.attrs.get("columns", 0) for stmt in walk.statements(body) if isinstance(stmt, Call))
    return max(widths, default=0) // 2 + _REGISTERS_BESIDE_WGMMA


def drop_messages(s: Lowering) -> Block:
    """Printing an assertion's message is a call, and ptxas serialises the wgmmas of a kernel that has one."""

    def terse(call: Call) -> Block:
        if not call.attrs.get("terse"):
            s.note("this stops the kernel without its message, which would slow every wgmma", call.span)
        return (replace(call, attrs={**call.attrs, "terse": True}),)

    return walk.expand_calls(s.body, terse, "assert")


def _group_grid(gemms: Planning, c: Matrix) -> WarpGrid:
    """As many warpgroups as possible, sharing the rows first: a row then stays within one warp."""
    if c.buffer in gemms.grids:
        return gemms.grids[c.buffer]
    (m, n), groups = c.shape, max(gemms.threads // WARPGROUP, 1)
    splits = [(r, c) for r in range(1, groups + 1) for c in gemms.column_counts(m, n, groups // r)]
    even = ((r, c) for r, c in splits if m % (_GROUP_ROWS * r) == 0 and n % (TILE_COLUMNS * c) == 0)
    rows, columns = max(even, key=lambda split: (math.prod(split), split[0]), default=(1, 1))
    return WarpGrid(rows * WARPS_PER_GROUP, columns)


def _why_not(gemms: Planning, call: Call) -> str | None:
    if obstacle := gemms.why_no_tensor_cores(call):
        return obstacle
    c, a, b = matrices(call)
    (m, k), n, grid = a.shape, b.shape[0], _group_grid(gemms, c)
    if gemms.threads % WARPGROUP or grid.rows % WARPS_PER_GROUP:
        return f"it needs groups of {WARPGROUP} threads"
    column_unit = TILE_COLUMNS * grid.columns * (1 if a.dtype.is_float else 2)
    if m % (TILE_ROWS * grid.rows) or n % column_unit or k % depth(a.dtype):
        return f"{m}x{n}x{k} is no multiple of {TILE_ROWS * grid.rows}x{column_unit}x{depth(a.dtype)}"
    if not _panel_limit(gemms, b, _columns(gemms, n // grid.columns)):
        return f"it cannot read {b.buffer.name} as that is stored"
    return None


def _columns(gemms: Planning, n: int) -> int:
    """The N of each wgmma, when a warpgroup has `n` columns."""
    unit = 2 * TILE_COLUMNS if n % (2 * TILE_COLUMNS) == 0 else TILE_COLUMNS
    most = min(2 * (gemms.registers - _REGISTERS_BESIDE_WGMMA), _MOST_WGMMA_COLUMNS)
    return max(width for width in range(unit, max(most, unit) + 1, unit) if n % width == 0)


def _panel_limit(gemms: Planning, operand: Matrix, rows_per_instruction: int) -> int:
    """The widest panels that a matrix descriptor can step through, in bytes, or 0."""
    box, size = operand.region, operand.dtype.bytes
    if box.buffer.scope != "shared" or box.buffer.root in gemms.viewed or box.steps[-2:] != (1, 1):
        return 0
    widest, least = Swizzle.widest_for(box.buffer), gemms.least_panel_bytes.get(box.buffer, DEPTH_BYTES)
    if not widest or widest.panel_bytes < least or arith.known_factor(box.starts[-2]) % PATTERN_ROWS:
        return 0
    start_bytes = arith.known_factor(box.starts[-1]) * size
    if not operand.is_transposed:
        return 0 if start_bytes % least else BANK_ROW_BYTES
    limit = math.gcd(BANK_ROW_BYTES, start_bytes, rows_per_instruction * size)
    return limit if size == 2 and limit >= least else 0


def _layouts(gemms: Planning, call: Call) -> Block:
    c, a, b = matrices(call)
    grid = _group_grid(gemms, c)
    gemms.pin_accumulator(c, grid)
    fetch_metadata, call = sparse.with_metadata(gemms, call, grid)
    attrs = {**call.attrs, "instruction": "wgmma", "warps": grid}
    attrs["columns"] = _columns(gemms, b.shape[0] // grid.columns)
    for operand, rows in ((a, _GROUP_ROWS), (b, attrs["columns"])):
        if limit := _panel_limit(gemms, operand, rows):
            limits = gemms.s.panel_limits
            limits[operand.buffer] = min(limit, limits.get(operand.buffer, limit))
    if _panel_limit(gemms, a, _GROUP_ROWS):
        return *fetch_metadata, replace(call, attrs=attrs)
    fetch, left = gemms.in_registers(a, arith.ZERO, grid.left(*a.shape, a.dtype), a.dtype, call.span)
    args = call.args[0], build.whole(left), *call.args[2:]
    return (*fetch_metadata, *fetch, replace(call, args=args, attrs={**attrs, "transpose_a": False}))


def _issue(s: Lowering, call: Call) -> Block:
    c, a, b = matrices(call)
    grid: WarpGrid = call.attrs["warps"]
    (m, n), size, width = c.shape, depth(a.dtype), call.attrs["columns"]
    group_rows, group_columns = grid.rows // WARPS_PER_GROUP, n // grid.columns
    step, row = arith.counter("k", a.shape[1] // size), arith.counter("m", grid.row_tiles(m))
    piece = arith.counter("n", group_columns // width)

    count = width // TILE_COLUMNS * ACCUMULATORS_PER_TILE
    first_sum = arith.combine(((row, count * (piece.hi + 1)), (piece, count)))
    sums = build.region(s.registers(c.buffer), (first_sum,), (count,))
    group_column = arith.floormod(arith.floordiv(s.warpgroup, group_rows), grid.columns)
    column = arith.combine(((group_column, group_columns), (piece, width)))
    right, attrs = _in_shared(s, b, "b", column, arith.mul(step, size * sparsity(call)))
    if a.buffer.scope == "shared":
        group_row = arith.floormod(s.warpgroup, group_rows)
        first_row = arith.combine(((row, TILE_ROWS * grid.rows), (group_row, _GROUP_ROWS)))
        left, more = _in_shared(s, a, "a", first_row, arith.mul(step, size))
    else:
        left, more = held_tile(s, a, 4, row, step), {}
    accumulate = build.any_of((build.compare("lt", 0, step), build.not_(call.scalar(3))))
    metadata = sparse.metadata_operands(s, call, row, step)
    pins = tuple(build.whole(box.buffer) for box in (sums, left, *metadata) if not box.buffer.in_memory)
    wgmma = Call("wgmma", (sums, left, right, accumulate, *metadata), attrs | more, span=call.span)
    one_step = unrolled((row, piece), (wgmma,))
    is_rolled = s.has_many_gemms and step.hi and a.buffer.scope == "shared" and not metadata
    steps = (counted(step, one_step, "pipelined"),) if is_rolled else unrolled((step,), one_step)
    return Call("wgmma_fence", pins, span=call.span), *steps, Call("wgmma_commit", span=call.span)


def _in_shared(s: Lowering, operand: Matrix, name: str, row: Expr, k: Expr) -> tuple[Region, dict[str, int]]:
    """The address of an element, and the attributes with the rest of the operand's matrix descriptor."""
    tile, panel_bytes = operand.buffer, s.addresses.swizzles[operand.buffer].panel_bytes
    offset = s.addresses.unpermuted_offset(tile, operand.at(row, k).indices)
    # Only an operand whose rows run along the panels reaches a second panel in one instruction.
    between_panels = tile.static_shape[-2] * panel_bytes if operand.is_transposed else CHUNK_BYTES
    leading, stride = between_panels // CHUNK_BYTES, PATTERN_ROWS * panel_bytes // CHUNK_BYTES
    descriptor = leading << 16 | stride << 32 | _SWIZZLE_CODES[panel_bytes] << 62
    attrs = {f"{name}_descriptor": descriptor, f"transpose_{name}": operand.is_transposed}
    return build.region(s.addresses.flat(tile), (offset,)), attrs


WGMMA = Instruction("wgmma", "wgmma", _why_not, _layouts, _issue)
