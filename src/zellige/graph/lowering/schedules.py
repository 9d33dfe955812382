"""The tiles and the options for a formula, on a given machine."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from zellige import dtypes
from zellige.graph import dims
from zellige.graph.dims import Dim, Symbol
from zellige.graph.lowering import products
from zellige.graph.lowering.formulas import Formula
from zellige.graph.lowering.fusion import LONGEST_HELD_ROW
from zellige.graph.ops.elementwise import SCALARS
from zellige.graph.types import widened
from zellige.templates import attention_schedules, matmul_schedules
from zellige.templates.integers import align, ceil_div, next_power_of_two
from zellige.templates.machines import Machine
from zellige.templates.matvec import Held

_LONGEST_CHAIN = 1024
_FEW_ROWS = 64
_ROW_MULTIPLE_BYTES = 32
"""Over the size of an element: a CPU's matrix units take narrow operands 16 rows at a time."""
_TALLEST, _PANEL_DEPTH = 256, 128
"""Of tiles with a packed factor. So deep a part of a panel stays in a first-level cache."""
_KEPT_ELEMS = 2**19
"""Of the left factor, a worker keeps this many from one panel to the next."""
_MOST_SEAMS = 7
_TRANSPOSED_COLUMNS = 32


class Tile(NamedTuple):
    rows: int
    cols: int
    threads: int = 128
    seams: tuple[int, ...] = ()
    """Columns that split the tile into loops of their own, in which no element has to choose."""
    run: int = 0
    """The number of steps along a row after which its sums move to float64, or 0."""
    is_online: bool = False
    """Whether a softmax finds a row's greatest element and its sum in one sweep."""
    loads_first: bool = False
    """Whether the first sweep loads all that later ones read, so that they wait for no memory."""


def _rows_for(area: int, cols: int, rows: Dim) -> int:
    return min(1 << max(area // cols, 1).bit_length() - 1, next_power_of_two(max(dims.bounds(rows)[1], 1)))


def _seams(formula: Formula, width: int) -> tuple[int, ...]:
    """The columns at which a concatenation passes from one part to the next."""
    places = (term.place for term in formula.terms if term.kind == "before")
    limits = (limit - position + formula.counters[-1] for position, limit in places)
    return tuple(sorted({int(limit) for limit in limits if isinstance(limit, int) and 0 < limit < width}))


def _is_transposing(formula: Formula) -> bool:
    places = (term.place for term in formula.terms if term.kind == "load")
    return any(formula.counters[-1] in dims.symbols(i) and not isinstance(j, int) for i, j in places)


def _pointwise_tile(formula: Formula, machine: Machine) -> Tile:
    shape = formula.domain
    area, width = 1024 if machine.is_gpu else 8192, dims.bounds(shape[-1])[1]
    is_large = dims.bounds(dims.product(shape))[1] >= 2**20
    if machine.is_gpu and is_large and dtypes.parse(formula.arrays[-1].dtype).bits <= 16:
        area *= 2  # One vector for each thread would leave too few bytes in flight.
    if len(shape) == 1 or not formula.counters:
        return Tile(1, min(area, align(width, 128)))
    if width <= 4 * area and 0 < len(seams := _seams(formula, width)) <= _MOST_SEAMS:
        return Tile(_rows_for(area, width // (len(seams) + 1), shape[0]), width, seams=seams)
    if machine.is_gpu and width > _TRANSPOSED_COLUMNS and _is_transposing(formula):
        cols = _TRANSPOSED_COLUMNS
    elif not isinstance(shape[1], int):
        cols = 256
    elif width <= area:
        cols = width
    else:
        cols = next((c for c in range(area, area // 4 - 1, -128) if width % c == 0), area)
    return Tile(_rows_for(area, cols, shape[0]), cols)


def _row_tile(formula: Formula, machine: Machine) -> Tile:
    rows, length = dims.product(formula.extents[:-1]), formula.extents[-1]
    most = max(dims.bounds(length)[1], 1)
    if formula.kind == "columns" and machine.is_gpu:
        # Threads take 16 bytes each of up to 256 results. Few results get narrow tiles, which are more.
        results = dims.bounds(rows)[1]
        height = _rows_for(min(max(results // (2 * machine.workers), 8), 256), 1, rows)
        cols = min(next_power_of_two(most), 4096 // height)
        height = max(height, _rows_for(1024, cols, rows))
        return Tile(height, cols, 256 if height * cols > 2048 else 128)
    if formula.kind == "columns":
        return Tile(_rows_for(256, 1, rows), min(4, most))
    if not isinstance(length, int) or length > LONGEST_HELD_ROW:
        cols = 1024 if isinstance(length, int) else 256
    elif machine.is_gpu:
        cols = next_power_of_two(most) if most < 256 else align(most, 256)
    else:
        cols = most
    if run := formula.tallied_rows:
        height = math.gcd(run, _rows_for(2048, cols, rows))
        return Tile(height, cols, min(align(height * cols // 8, 32), 512) if machine.is_gpu else 128)
    is_softmax = {"max", "exp", "sum"} <= {term.text for term in formula.terms}
    if machine.is_gpu and is_softmax and isinstance(length, int) and length > LONGEST_HELD_ROW:
        return Tile(1, 2048, 256, is_online=True)
    if machine.is_gpu and isinstance(length, int) and 256 < cols <= 1024 and dims.bounds(rows)[1] >= 512:
        return Tile(4, cols)  # A warp to each row needs no barrier.
    return Tile(_rows_for(1024, cols, rows), cols, 128 if cols <= 2048 else 256)


def may_approximate(formula: Formula, machine: Machine) -> bool:
    """Whether to use fast maths: in attention, and on a GPU where bfloat16 results hide its error."""
    loose = [term for term in formula.terms if term.kind == "map" and not SCALARS[term.text].is_accurate]
    if formula.kind == "attention":
        allowed = {"tanh"} if formula.arrays[0].dtype != "float32" else set()
        costly = {term.text for term in loose if SCALARS[term.text].is_costly}
        return "modified" not in formula.anchor.roles or costly <= allowed
    if formula.kind == "together":
        return all(may_approximate(each, machine) for each in formula.anchor)
    return (
        machine.is_gpu
        and all(array.dtype == "bfloat16" for array in formula.arrays[-len(formula.stores) :])
        and all((term.text, term.dtype) == ("tanh", "bfloat16") for term in loose)
        and all(term.dtype in ("bfloat16", "float32") for term in formula.terms if term.text == "astype")
    )


def _rounded(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    return dim if isinstance(dim, int) else next_power_of_two(max(dims.substitute(dim, sizes), 1))


def _evened(length: Dim, most: int, multiple: int) -> int:
    """A CPU's tiles can have any size, so those along a constant length leave little padding."""
    if not isinstance(length, int) or length <= 4:
        return most
    return align(ceil_div(length, ceil_div(length, most)), multiple)


def _panel_schedule(formula: Formula, sizes: Mapping[Symbol, int], machine: Machine) -> Hashable:
    """For a packed factor. A block takes one panel, and rows that leave little overhang."""
    (panels, depth, width), rows = formula.arrays[1].shape, formula.arrays[-1].shape[0]
    m = max(dims.substitute(rows, sizes), 1)
    if m <= 4:
        return matmul_schedules.Sweep(next_power_of_two(m), width, 1, terms=4)
    shared_out = _rounded(rows, sizes) * panels // machine.workers
    tallest = max(min(_TALLEST, shared_out, _KEPT_ELEMS // depth // 16 * 16), 32)
    # All sizes are multiples of the rows' constant factor, such as the pixels of an image.
    unit = math.gcd(*(dims.substitute(rows, dict.fromkeys(sizes, n)) for n in (2, 3, 5)), m)
    if unit >= 32:
        height = ceil_div(unit, ceil_div(unit, tallest))
        height *= math.gcd(m // unit, next_power_of_two(tallest // height + 1) // 2)
    else:
        height = align(ceil_div(m, ceil_div(m, tallest)), 8 if m <= 32 else 16)
    run = formula.arrays[0].shape[-1] if formula.anchor.row_axes else depth
    steps = min(range(ceil_div(run, _PANEL_DEPTH), ceil_div(run, 32) + 1), key=lambda n: align(run, 16 * n))
    return matmul_schedules.Tiles(height, width, ceil_div(run, steps))


def _matmul_schedule(formula: Formula, sizes: Mapping[Symbol, int], machine: Machine) -> Hashable:
    last = formula.arrays[-1]
    widths = [dtypes.parse(array.dtype).bytes for array in (formula.arrays[0], last)]
    *batches, m, n = (_rounded(dim, sizes) for dim in last.shape)
    is_tall_on_cpu = not machine.is_gpu and m > _FEW_ROWS
    if is_tall_on_cpu:
        # A CPU computes a tile's overhang at full cost, and has few heights to choose from.
        m = dims.substitute(last.shape[-2], sizes)
    if special := products.choose(formula, machine, m, *widths):
        return special
    depth, count = _rounded(formula.depth, sizes), math.prod(batches)
    tiles = matmul_schedules.choose(machine, m, n, depth, *widths, formula.anchor.transpose_b, count)
    if formula.settled is not None and getattr(tiles, "swapped", False) and tiles.splits == 1 and m <= 32:
        # Within a step, weights that only a few multiprocessors stream cost more than a second kernel.
        spare = machine.workers // (count * ceil_div(n, tiles.cols))
        return tiles._replace(splits=max(min(spare, depth // (4 * tiles.depth), 8), 1))
    if not is_tall_on_cpu:
        return tiles
    return tiles._replace(rows=_evened(last.shape[-2], tiles.rows, _ROW_MULTIPLE_BYTES // widths[0]))


def _attention_schedule(formula: Formula, sizes: Mapping[Symbol, int], machine: Machine) -> Hashable:
    q, v = formula.arrays[0], formula.arrays[2]
    batch, queries, heads, size = (_rounded(dim, sizes) for dim in q.shape)
    _, keys, key_heads, value_size = (_rounded(dim, sizes) for dim in v.shape)
    if "result" in formula.anchor.roles:
        widths = size, value_size, dtypes.parse(q.dtype).bytes
        return attention_schedules.choose_for_gradient(machine, key_heads, *widths, formula.anchor.in_order)
    shape = batch * key_heads, heads // key_heads, queries, keys, size, value_size
    tiles = attention_schedules.choose(machine, *shape, dtypes.parse(q.dtype).bytes)
    rows = max(next_power_of_two(queries * (shape[1] if tiles.packed else 1)), 8)
    is_narrow = machine.has_warpgroups and q.dtype != "float32" and rows <= 16 and value_size % 64 == 0
    if is_narrow and not (tiles.run or formula.anchor.has_statistics):
        keys = 64 if tiles.workers else max(tiles.keys, 64)
        return tiles._replace(rows=rows, keys=keys, workers=2 * tiles.workers, swapped=True)
    if machine.is_gpu or tiles.packed or tiles.workers:
        return tiles

    def evened(length: Dim, most: int, multiple: int) -> int:
        if not isinstance(length, int) and queries > _FEW_ROWS:  # In steps so coarse that few kernels serve.
            length, multiple = dims.substitute(length, sizes), 32
        return _evened(length, most, multiple)

    return tiles._replace(rows=evened(q.shape[1], tiles.rows, 4), keys=evened(v.shape[1], tiles.keys, 16))


def _common_schedules(formulas: Sequence[Formula], machine: Machine) -> tuple[Any, ...]:
    """For one launch. Products get the tiles of one that has all their columns."""
    if (formulas[0].kind, formulas[-1].kind) == ("rows", "matmul"):
        tile: Any = choose_schedule(formulas[0], {}, machine)
        rest = _common_schedules(formulas[1:], machine)
        rest = tuple(x.with_prologue() if isinstance(x, Held) else x for x in rest)
        return tile._replace(threads=rest[0].threads, loads_first=True), *rest
    if formulas[-1].borrowed:
        return (choose_schedule(formulas[0], {}, machine),) * 2
    if formulas[0].kind == "matmul":
        *operands, out = formulas[0].arrays
        wide = out._replace(shape=(*out.shape[:-1], sum(each.arrays[-1].shape[-1] for each in formulas)))
        return (choose_schedule(formulas[0]._replace(arrays=(*operands, wide)), {}, machine),) * len(formulas)
    tiles: list[Any] = [choose_schedule(formula, {}, machine) for formula in formulas]
    return tuple(tile._replace(threads=max(each.threads for each in tiles)) for tile in tiles)


def choose_schedule(formula: Formula, sizes: Mapping[Symbol, int], machine: Machine) -> Hashable:
    """The tiles for these sizes. Symbolic ones count only by their magnitude, so few kernels serve all."""
    if formula.kind == "together":
        return _common_schedules([x._replace(settled=formula.settled) for x in formula.anchor], machine)
    if formula.kind == "matmul":
        return (_panel_schedule if formula.anchor.panel else _matmul_schedule)(formula, sizes, machine)
    if formula.kind == "attention":
        return _attention_schedule(formula, sizes, machine)
    if formula.kind == "pointwise":
        return _pointwise_tile(formula, machine)
    limit = length_limit(formula, tile := _row_tile(formula, machine), machine)
    is_too_long = limit and _rounded(limit[0], sizes) > limit[1]
    return tile._replace(run=_LONGEST_CHAIN, is_online=False) if is_too_long else tile


def length_limit(formula: Formula, schedule: Any, machine: Machine) -> tuple[Dim, int] | None:
    """The length of the formula's sums, and the most at which `schedule` is accurate, if it may be more."""
    if formula.kind == "matmul":
        if isinstance(length := formula.depth, int):  # The schedule was chosen for it.
            return None
        most = matmul_schedules.deepest_sum(machine, dtypes.parse(formula.arrays[0].dtype).bytes, schedule)
    elif formula.kind == "attention" and "result" not in formula.anchor.roles:
        keys = formula.arrays[1]
        length, most = keys.shape[1], attention_schedules.most_keys(machine, dtypes.parse(keys.dtype).bytes)
    elif any(term.text == "sum" and widened(term.dtype) == "float32" for term in formula.terms):
        length, most = formula.extents[-1], _LONGEST_CHAIN * schedule.cols
    else:
        return None
    return None if schedule.run or dims.bounds(length)[1] <= most else (length, most)
