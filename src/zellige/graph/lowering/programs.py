"""The tile program for a formula."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import zellige.language as T
from zellige import dtypes
from zellige.graph import dims
from zellige.graph.dims import Dim, Symbol
from zellige.graph.lowering import attention, products
from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.formulas import FLAT, ROW, Formula, Term
from zellige.graph.lowering.schedules import Tile
from zellige.graph.ops.elementwise import SCALARS
from zellige.graph.ops.rules import neutral
from zellige.graph.types import widened
from zellige.language import maths, program, values
from zellige.templates.grids import Grid, in_turn, launch, side_by_side
from zellige.templates.long_sums import sum_in_runs
from zellige.templates.matmul import Factor
from zellige.templates.matvec import Held

_DEEPEST_EXPRESSION = 6

Place = Mapping[Symbol, Any]
"""The values of symbols in the tile program."""


def _literal(text: str, dtype: str) -> Any:
    text, kind = {"True": "1", "False": "0"}.get(text, text), T.dtype(dtype)
    if kind.is_float:
        return T.cast(T.float64(float(text)), dtype)
    number = int(text if text.lstrip("-").isdigit() else float(text))
    return kind(min(max(number, kind.lowest), kind.highest))


def _index(dim: Dim, place: Place) -> Any:
    return dim if isinstance(dim, int) else values.from_index(dims.rebuild(dim.expr, place.__getitem__))


class _Element:
    """The terms at one position. `held` gives those that an earlier loop left in fragments."""

    def __init__(self, tracer: _Tracer, place: Place, held: Mapping[int, Callable[[], Any]]):
        self.tracer, self.held = tracer, held
        self.place = {**tracer.sizes, **{symbol: values.to_index(value) for symbol, value in place.items()}}
        self.known: dict[int, Any] = {}

    def index(self, dim: Dim) -> Any:
        return _index(dim, self.place)

    def value(self, number: int) -> Any:
        """A term's value. A narrow float may be unrounded, in float32."""
        if number not in self.known:
            term = self.tracer.formula.terms[number]
            value = self.held[number]() if number in self.held else self.compute(term)
            is_named = number in self.tracer.named and not value.is_constant
            self.known[number] = values.pin(value, "t") if is_named else value
        return self.known[number]

    def argument(self, number: int, is_rounded: bool = False) -> Any:
        dtype, value = self.tracer.formula.terms[number].dtype, self.value(number)
        return (value.astype(dtype) if is_rounded else value).astype(widened(dtype))

    def compute(self, term: Term) -> Any:
        arrays = self.tracer.arrays
        match term.kind:
            case "literal":
                return _literal(term.text, term.dtype)
            case "load":
                return arrays[term.array][tuple(map(self.index, term.place))]
            case "position":
                return T.int64(self.index(sum(term.place))).astype(term.dtype)
            case "before":
                return T.bool(self.index(term.place[0]) < self.index(term.place[1]))
            case "check":
                given = values.pin(self.value(term.args[0]).astype("int64"), "given")
                length, wrap = map(self.index, term.place)
                place = values.pin(T.Select(given < 0, given + wrap, given), "place")
                T.device_assert((place >= 0) & (place < length), term.text)
                return place
            case "gather":
                table, (outer, inner) = arrays[term.array], map(self.index, term.place)
                chosen = values.pin(self.value(term.args[0]).astype("int64"), "chosen")
                return table[outer, T.Select(chosen < 0, chosen + table.shape[1], chosen), inner]
        if term.text == "choose" and (condition := self.value(term.args[0])).is_constant:
            return self.value(term.args[1 if condition.value else 2])
        scalar = SCALARS[term.text]
        result = scalar.compute(*(self.argument(arg, scalar.is_step) for arg in term.args))
        if term.text in ("divide", "reciprocal", "sqrt", "rsqrt"):
            result = maths.in_whole_range(result)
        return T.cast(result, term.dtype if term.text == "astype" else widened(term.dtype))


class _Tracer:
    def __init__(self, formula: Formula, sizes: Place, arrays: Sequence[Any], finds_races: bool) -> None:
        self.formula, self.sizes, self.arrays, self.finds_races = formula, sizes, arrays, finds_races
        self.outputs = list(zip(formula.stores, arrays[len(arrays) - len(formula.stores) :], strict=True))
        self.anchors = [number for number, term in enumerate(formula.terms) if term.kind == "anchor"]
        uses = Counter(arg for term in formula.terms for arg in term.args)
        uses.update(formula.stores if formula.kind == "pointwise" else ())
        self.named: set[int] = set()
        """The terms that get a name. The others stay in their expression, so `choose` reads one side only."""
        depths: list[int] = []
        for number, term in enumerate(formula.terms):
            depth = 1 + max((depths[arg] for arg in term.args if arg not in self.named), default=0)
            depths.append(depth)
            if uses[number] > 1 or depth > _DEEPEST_EXPRESSION:
                self.named.add(number)

    def size(self, dim: Dim) -> Any:
        return _index(dim, self.sizes)

    def at(self, row: Any, column: Any, held: Mapping[int, Callable[[], Any]] | None = None) -> _Element:
        counters, extents = self.formula.counters, self.formula.extents
        element = _Element(self, {ROW: row}, held or {})
        outer = (values.to_index(element.index(i)) for i in t.unravel(ROW, extents[:-1]))
        element.place.update(zip(counters, (*outer, values.to_index(column)), strict=False))
        return element

    def store(self, element: _Element, place: tuple[Any, ...], may_collide: bool = False) -> None:
        """Store each result of a pointwise kernel."""
        olds = {self.formula.terms[number].array: number for number in self.anchors}
        element.held = {number: lambda n=n: self.arrays[n][place] for n, number in olds.items()}
        for back, (number, out) in enumerate(self.outputs, -len(self.outputs)):
            if back < -1 and back in olds:  # A later result may need it.
                element.known[olds[back]] = values.pin(element.value(olds[back]), "old")
            # Any value may stay, which an atomic tells a target that finds races.
            if may_collide and self.finds_races:
                T.atomic_store(out[place], element.value(number), "relaxed")
            else:
                out[place] = element.value(number)

    @T.macro
    def scatter(self, row: Any, column: Any) -> None:
        (height, width), (place, indices, strides) = self.formula.domain, self.formula.anchor
        # What overhangs the tile would land on other elements, and not outside the array.
        if (row < self.size(height)) & (column < self.size(width)):
            element = self.at(row, column)
            chosen = [values.pin(element.value(number).astype("int64"), "chosen") for number in indices]
            position = sum(map(operator.mul, chosen, map(self.size, strides)), element.index(place))
            self.store(element, (position,), may_collide=bool(indices))

    def pointwise(self, tile: Tile) -> list[Grid]:
        domain = list(map(self.size, self.formula.domain))
        across = T.ceildiv(domain[-1], tile.cols)

        def flat(block: Any) -> None:
            for j in T.Parallel(tile.cols):
                position = block * tile.cols + j
                self.store(_Element(self, {FLAT: position}, {}), (position,))

        def tiled(block: Any) -> None:
            first_row, first_column = block // across * tile.rows, block % across * tile.cols
            for start, stop in pairwise((0, *tile.seams, tile.cols)):
                for i, j in T.Parallel(tile.rows, stop - start):
                    row, column = first_row + i, first_column + start + j
                    if self.formula.anchor:
                        self.scatter(row, column)
                    else:
                        self.store(self.at(row, column), (row, column))

        if len(domain) == 1:
            return [Grid((across,), tile.threads, flat)]
        return [Grid((T.ceildiv(domain[0], tile.rows) * across,), tile.threads, tiled)]

    def rows(self, tile: Tile) -> list[Grid]:
        terms, height = self.formula.terms, self.formula.tallied_rows or tile.rows
        tallies = [(terms[n].args[0], out) for n, out in self.outputs if terms[n].kind == "tally"]
        blocks = T.ceildiv(self.size(dims.product(self.formula.extents[:-1])), height)

        def body(block: Any) -> None:
            sums = [(number, T.alloc_fragment((tile.rows, tile.cols), T.float32)) for number, _ in tallies]
            for _, partial in sums:
                T.clear(partial)
            for step in T.serial(height // tile.rows) if sums else [0]:
                _RowBlock(self, tile, block * height + step * tile.rows).trace(sums)
            for (_, partial), (_, out) in zip(sums, tallies, strict=True):
                T.reduce_sum(partial, total := T.alloc_fragment((tile.cols,), T.float32), dim=0)
                T.copy(total, out[block, 0])

        return [Grid((blocks,), tile.threads, body)]

    columns = rows

    def together(self, schedules: Sequence[Any]) -> list[Grid]:
        arrays, formulas, tracers = iter(self.arrays), self.formula.anchor, list[_Tracer]()
        for formula in formulas:
            own = list(islice(arrays, len(formula.arrays)))
            if formula.borrowed:
                own.insert(formula.borrowed, tracers[-1].arrays[-1])
            tracers.append(_Tracer(formula, {}, own, self.finds_races))
        members, is_gated = list(zip(tracers, schedules, strict=True)), formulas[-1].borrowed
        has_norm = (formulas[0].kind, formulas[-1].kind) == ("rows", "matmul")
        grids = [getattr(tracer, tracer.formula.kind)(schedule) for tracer, schedule in members]
        if (has_norm or is_gated) and not isinstance(schedules[-1], Held):
            return [grid for each in grids for grid in each]
        if has_norm:
            row: Any = functools.partial(tracers[0].own_row, schedules[0])
            row = functools.cache(row) if is_gated else row  # One block does both products.
            grids[1:] = (tracer.matmul(held, row) for tracer, held in members[1:])
        if is_gated:
            grids[-2:] = [list(map(in_turn, *grids[-2:]))]
        return [functools.reduce(side_by_side, each) for each in zip(*grids, strict=True)]

    def own_row(self, tile: Tile) -> Any:
        """The one row that is its root, computed again in this block's shared memory."""
        row = T.alloc_shared((1, tile.cols), self.arrays[-1].dtype)
        alone = self.formula._replace(stores=self.formula.stores[-1:])
        _RowBlock(_Tracer(alone, {}, [*self.arrays[:-1], row], self.finds_races), tile, 0).trace(())
        return row

    def matmul(self, schedule: Any, prologue: Callable[[], Any] | None = None) -> list[Grid]:
        formula = self.formula
        (number,), (anchor,), shape = formula.stores, self.anchors, formula.arrays[-1].shape
        own = tuple(Symbol("p", most=2**62) for _ in shape)

        def at(held: Mapping[int, Any], batch: tuple[Any, ...], row: Any, col: Any) -> _Element:
            product = _Element(self, dict(zip(own, (*batch, row, col), strict=True)), {})
            if formula.extents[-1:] == shape[-1:]:
                return self.at(product.index(t.flat_index(own[:-1], shape[:-1])), col, held)
            index = t.reindex(own, shape, formula.extents)
            flat_row = t.flat_index(index[:-1], formula.extents[:-1])
            place = dict(zip((ROW, *formula.counters), (flat_row, *index), strict=True))
            return _Element(self, {s: product.index(i) for s, i in place.items()}, held)

        def epilogue(total: Any, *place: Any, loaded: Sequence[tuple[int, Any]] = ()) -> Any:
            held = {n: lambda value=value: value for n, value in (*loaded, (anchor, total))}
            return at(held, *place).value(number)

        def ahead(batch: tuple[Any, ...], row: Any, first: Any) -> tuple[Factor, Any]:
            loads = ((n, term.dtype) for n, term in enumerate(formula.terms) if term.kind == "load")
            tiles = {n: T.alloc_fragment((schedule.cols,), dtype) for n, dtype in loads}
            for n, tile in tiles.items():
                for j in T.Parallel(schedule.cols):
                    tile[j] = at({}, batch, row, first + j).value(n)

            def finish(total: Any, *place: Any) -> Any:
                return epilogue(total, *place, loaded=[(n, x[place[2] - first]) for n, x in tiles.items()])

            return Factor(prologue() if prologue else self.arrays[0], not formula.anchor.transpose_a), finish

        return products.multiply(formula.anchor, self.arrays, schedule, epilogue, ahead)

    def attention(self, tiles: Any) -> list[Grid]:
        formula, index = self.formula, self.formula.anchor.place
        if formula.anchor.has_statistics:  # A load under a condition is no vector, nor shared between rows.
            self.named |= {n for n, x in enumerate(formula.terms) if x.array >= 0}

        def term(number: int, score: Any, *position: Any) -> Any:
            place = {i: value for i, value in zip(index, position, strict=True) if isinstance(i, Symbol)}
            row = _Element(self, place, {}).index(t.flat_index(formula.counters[:-1], formula.extents[:-1]))
            held = dict.fromkeys(self.anchors, lambda: score)
            value = _Element(self, {**place, ROW: row}, held).argument(number)
            return value if formula.terms[number].dtype == "bool" else value.astype("float32")

        return attention.grids(formula, self.arrays, tiles, self.size, term)


class _RowBlock:
    """A block of a kernel with reductions: one sweep along its rows for each, and one for the results.

    What does not vary along a row is computed once for it. If a row fits the tile, what a later
    sweep needs again stays in a fragment.
    """

    def __init__(self, tracer: _Tracer, tile: Tile, first_row: Any) -> None:
        formula = tracer.formula
        self.tracer, self.tile, self.first_row, self.terms = tracer, tile, first_row, formula.terms
        self.length, self.is_across = tracer.size(formula.extents[-1]), formula.kind == "columns"
        self.is_whole = isinstance(self.length, int) and self.length <= tile.cols
        self.steps = T.ceildiv(self.length, tile.cols)
        self.varies: list[bool] = []
        for term in self.terms:
            own = any(formula.counters[-1] in dims.symbols(dim) for dim in term.place)
            self.varies.append(term.kind != "reduce" and (own or any(self.varies[arg] for arg in term.args)))
        loads = (n for n, term in enumerate(self.terms) if term.kind == "load" and self.varies[n])
        self.early = list(loads) if tile.loads_first and self.is_whole else []
        self.per_row: dict[int, Any] = {}
        self.per_element: dict[int, Any] = {}

    def cone(self, roots: Iterable[int], stops: Iterable[int]) -> tuple[set[int], set[int]]:
        """The varying terms under `roots` and above `stops`, and the terms at which that ends."""
        inside, border, stack, ends = set(), set(), list(roots), set(stops)
        while stack:
            number = stack.pop()
            if number in ends or not self.varies[number]:
                border.add(number)
            elif number not in inside:
                inside.add(number)
                stack += self.terms[number].args
        return inside, border

    def trace(self, sums: Sequence[tuple[int, Any]]) -> None:
        """`sums` are terms, each with a fragment to which it is added."""
        terms = self.terms
        outputs = [(number, out) for number, out in self.tracer.outputs if terms[number].kind != "tally"]
        sweeps = {n: term.args for n, term in enumerate(terms) if term.kind == "reduce"}
        if (whole := [(number, out) for number, out in outputs if len(out.shape) == 2]) or sums:
            sweeps[len(terms)] = tuple(number for number, _ in (*whole, *sums))
        computed_in, needed_again = dict.fromkeys(self.early, min(sweeps, default=0)), set(self.early)
        for sweep, roots in sweeps.items():
            inside, border = self.cone(roots, computed_in if self.is_whole else ())
            computed_in.update(dict.fromkeys(inside, sweep))
            needed_again |= border
        for sweep, roots in sweeps.items():
            for number in sorted(self.cone(roots, self.per_element)[1]):
                if not self.varies[number] and terms[number].args and number not in self.per_row:
                    self.hoist(number)
            kept = [n for n in sorted(needed_again) if computed_in.get(n) == sweep]
            if sweep in self.per_row:
                continue
            if (total := self.sum_of_exponentials(sweep)) is not None:
                self.reduce_online(sweep, total)
            elif sweep < len(terms):
                self.reduce(sweep, kept)
            else:
                for i, j, column, element in self.sweep(0, self.steps):
                    for number, partial in sums:
                        partial[i, j] += element.argument(number)
                    for number, out in whole:
                        out[self.first_row + i, column] = element.value(number)
        if stored := [(number, out) for number, out in outputs if len(out.shape) == 1]:
            for i in T.Parallel(self.tile.rows):
                element = self.row(i)
                for number, out in stored:
                    out[self.first_row + i] = element.value(number)

    def held(self, i: Any, j: Any = None) -> dict[int, Callable[[], Any]]:
        places = [(n, tile, i) for n, tile in self.per_row.items()]
        places += [(n, tile, self.ordered(i, j)) for n, tile in self.per_element.items() if j is not None]
        return {n: lambda tile=tile, place=place: tile[place] for n, tile, place in places}  # type: ignore[misc]

    def row(self, i: Any) -> _Element:
        return self.tracer.at(self.first_row + i, 0, self.held(i))

    def ordered(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.is_across else (row, column)

    def fragment(self, dtype: str) -> Any:
        return T.alloc_fragment(self.ordered(self.tile.rows, self.tile.cols), dtype)

    def sweep(self, first: Any, count: Any) -> Iterable[tuple[Any, Any, Any, _Element]]:
        for step in [0] if self.is_whole else T.serial(count):
            for major, minor in T.Parallel(*self.ordered(self.tile.rows, self.tile.cols)):
                i, j = self.ordered(major, minor)
                column = (first + step) * self.tile.cols + j
                yield i, j, column, self.tracer.at(self.first_row + i, column, self.held(i, j))

    def hoist(self, number: int) -> None:
        result = T.alloc_fragment((self.tile.rows,), widened(self.terms[number].dtype))
        for i in T.Parallel(self.tile.rows):
            result[i] = self.row(i).argument(number)
        self.per_row[number] = result

    def sum_of_exponentials(self, peak: int) -> int | None:
        """The term `sum(exp(x - peak))`, if `peak` is the greatest `x` of a row that would be read twice."""
        if self.is_whole or not self.tile.is_online or peak == len(self.terms):
            return None
        numbers: Any = {(x.text, *x.args): n for n, x in enumerate(self.terms) if x.dtype == "float32"}
        shifted = numbers.get(("subtract", *self.terms[peak].args, peak))
        return numbers.get(("sum", numbers.get(("exp", shifted)))) if self.terms[peak].text == "max" else None

    def reduce_online(self, peak: int, total: int) -> None:
        """Both in one sweep. Each place of the tile keeps a sum beside its own greatest element so far."""
        peaks, sums = self.fragment("float32"), self.fragment("float32")
        top, whole = (T.alloc_fragment((self.tile.rows,), T.float32) for _ in range(2))
        T.fill(peaks, T.min_value(T.float32))
        T.clear(sums)
        for i, j, column, element in self.sweep(0, self.steps):
            x = element.argument(self.terms[peak].args[0])
            x = values.pin(T.Select(column < self.length, x, -math.inf), "t")
            rise = values.pin(x - peaks[i, j], "rise")
            share = values.pin(T.exp2(T.abs(rise) * -math.log2(math.e)), "share")
            sums[i, j] = T.Select(rise > 0, sums[i, j] * share + 1, sums[i, j] + share)
            peaks[i, j] = T.max(peaks[i, j], x)
        # A sum of zero has met only minus infinity, and one of NaN a NaN.
        for i, j in T.Parallel(*peaks.shape):
            peaks[i, j] = T.Select(sums[i, j] > 0, peaks[i, j], sums[i, j] - math.inf)
        T.reduce_max(peaks, top, dim=1, nan_propagate=True)
        for i, j in T.Parallel(*peaks.shape):
            sums[i, j] *= T.exp(peaks[i, j] - top[i])
        T.reduce_sum(sums, whole, dim=1)
        self.per_row |= {peak: top, total: whole}

    def reduce(self, number: int, kept: Sequence[int]) -> None:
        _, dtype, (source,), name, *_ = self.terms[number]
        kind = dtypes.parse(dtype)
        wide = "int32" if kind.bits < 32 and not kind.is_float else widened(dtype)
        identity = _literal(repr(neutral(name, dtype)), wide)
        partial, result = self.fragment(wide), T.alloc_fragment((self.tile.rows,), wide)
        stored_as = {n: self.terms[n].dtype for n in self.early}
        tiles = {n: self.fragment(stored_as.get(n) or widened(self.terms[n].dtype)) for n in kept}
        is_ragged = not isinstance(self.length, int) or self.length % self.tile.cols or not self.length
        combine = SCALARS[{"sum": "add", "max": "maximum", "min": "minimum"}[name]].compute

        def add(first: Any, count: Any) -> None:
            for i, j, column, element in self.sweep(first, count):
                place = self.ordered(i, j)
                for n, tile in tiles.items():
                    tile[place] = element.argument(n).astype(tile.dtype)
                value = element.argument(source).astype(wide)
                value = T.Select(column < self.length, value, identity) if is_ragged else value
                partial[place] = value if self.is_whole else combine(partial[place], values.pin(value, "t"))

        if name == "sum" and self.tile.run:
            sum_in_runs([partial], self.steps, self.tile.run, add)
        else:
            if not self.is_whole:
                T.fill(partial, identity)
            add(0, self.steps)
        options = {"nan_propagate": True} if name != "sum" and kind.is_float else {}
        getattr(T, f"reduce_{name}")(partial, result, dim=0 if self.is_across else 1, **options)
        self.per_row[number] = result
        self.per_element.update(tiles)


def trace(formula: Formula, schedule: Any, finds_races: bool, name: str) -> Any:
    """The `T.prim_func` that computes `formula` with the tiles of `schedule`."""
    scalars = {f"size{n}": T.dynamic(f"size{n}") for n in range(len(formula.symbols))}
    sizes = dict(zip(formula.symbols, map(values.to_index, scalars.values()), strict=True))
    arrays, hints = {}, dict[str, Any]()
    for n, (shape, strides, dtype) in enumerate(formula.arrays):
        extents, steps = ([_index(dim, sizes) for dim in each] for each in (shape, strides))
        arrays[f"array{n}"] = T.StridedTensor(extents, steps, dtype)
    if formula.settled is not None:
        hints["settled"] = tuple(f"array{n}" for n in formula.settled)
    elif formula.kind == "attention" and getattr(schedule, "workers", None):  # Split keys: it decodes.
        hints["precedes_streams"] = True

    def body(*params: Any) -> None:
        tracer = _Tracer(formula, sizes, params[len(sizes) :], finds_races)
        launch(*getattr(tracer, formula.kind)(schedule), **hints)

    return program.trace(name, {**scalars, **arrays}, body)
