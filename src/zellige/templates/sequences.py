"""Where the sequences of attention lie: along a batch axis, end to end, or in the pages of a cache.

Lengths that lie in tensors stay on the device. A small grid checks them and lists the parts into which
they divide, and the grids after it have a block for as many parts as there could be.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import zellige.language as T
from zellige.ir import Let, arith, build
from zellige.language import scalars, tracer, values
from zellige.templates.attention_schedules import MOST_SPLITS, padded
from zellige.templates.grids import Grid
from zellige.templates.integers import align

THREADS = 256
"""Of the small grids, which can therefore run side by side."""
_LINE_BYTES = 128
_MOST_PARTS = 2**31 - 2


def whole_lines(size: int, element_bytes: int) -> int:
    """The width of a tile whose rows can be loaded one by one, as where a sequence ends."""
    return align(size, _LINE_BYTES // element_bytes)


class Heads(NamedTuple):
    """A tensor with the axes (batch, head, position, ...), of which the second and third may be swapped."""

    buffer: Any
    positions_first: bool
    has_batch: bool = True

    def at(self, batch: Any, head: Any, position: Any, *rest: Any) -> tuple[Any, ...]:
        middle = (position, head) if self.positions_first else (head, position)
        return (*[batch] * self.has_batch, *middle, *rest)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.at(*self.buffer.shape) if self.has_batch else (1, *self.at(1, *self.buffer.shape))

    def rows(self, batch: Any, head: Any, first: Any, tile: Any) -> Any:
        """The region that fills `tile`."""
        height, width = tile.shape
        return self.buffer[self.at(batch, head, slice(first, first + height), slice(0, width))]


class Stretch(NamedTuple):
    """The queries or the keys of one sequence. If `is_shared`, others lie beside them on their axis."""

    batch: Any
    first: Any
    length: Any
    is_shared: bool = False

    def at(self, tensor: Heads, head: Any, position: Any, *rest: Any) -> tuple[Any, ...]:
        return tensor.at(self.batch, head, self.first + position, *rest)

    @T.macro
    def load(self, tensor: Heads, head: Any, first: Any, tile: Any, zeros_from: Any = None) -> None:
        """Rows past the end may hold anything, even NaN, unless `zeros_from` gives the first one needed."""
        if self.is_shared and zeros_from is not None:
            for i, j in T.Parallel(*tile.shape):
                at = self.at(tensor, head, first + i, j)
                tile[i, j] = tensor.buffer[at] if first + i < self.length else 0
        else:
            T.copy(tensor.rows(self.batch, head, self.first + first, tile), tile)

    @T.macro
    def store(self, tensor: Heads, head: Any, first: Any, sums: Any) -> None:
        if self.is_shared:
            for i, j in T.Parallel(*sums.shape):
                if first + i < self.length:
                    tensor.buffer[self.at(tensor, head, first + i, j)] = sums[i, j]
        else:
            out_tile = T.alloc_shared(sums.shape, tensor.buffer.dtype)
            T.copy(sums, out_tile)
            T.copy(out_tile, tensor.rows(self.batch, head, first, out_tile))


class _Pages(NamedTuple):
    """Keys that a row of `table` finds in a cache, whose batch axis counts pages."""

    table: Any
    number: Any
    length: Any

    @T.macro
    def load(self, cache: Heads, head: Any, first: Any, tile: Any, zeros_from: Any = None) -> None:
        """As `Stretch.load`. `first` is a multiple of the tile's height, so each band lies in one page."""
        page = cache.shape[2]
        band = math.gcd(page, tile.shape[0])
        is_converted = cache.buffer.dtype != tile.dtype
        shape = tile.shape[0], whole_lines(tile.shape[1], cache.buffer.dtype.bytes)
        raw = T.alloc_shared(shape, cache.buffer.dtype) if is_converted else tile
        for i, j in T.Parallel(*raw.shape):
            unit, per_page = first // band + i // band, page // band
            number, row = self.table[self.number, unit // per_page], unit % per_page * band + i % band
            is_needed = zeros_from is None or zeros_from <= first + i < self.length
            raw[i, j] = cache.buffer[cache.at(number, head, row, j)] if is_needed else 0
        if is_converted:
            T.copy(raw[:, : tile.shape[1]], tile)


class Sequence(NamedTuple):
    """Query `i` stands at key `i + shift`. Queries and keys that only pad a batch do not `attend`."""

    number: Any
    queries: Stretch
    keys: Any
    shift: Any = 0
    attends: Any = True


class Parts(NamedTuple):
    """All sequences' parts in a row, with empty ones up to `most`. `grids` must run before their use."""

    grids: list[Grid]
    most: Any
    locate: Callable[[Any], tuple[Any, Any]]
    """`place -> (sequence's number, part)`."""
    span_of: Callable[[Any], tuple[Any, Any]]
    """`sequence's number -> (first place, count)`."""


def _each_thread() -> Any:
    """One iteration for each. Vectors would only make these small grids slower to compile."""
    return T.Parallel(THREADS, coalesced_width=1)


@T.macro
def for_each_with_sum(count: Any, amount: Callable[[Any], Any], visit: Callable[..., None]) -> Any:
    """Call `visit(n, amount(n), sum of the earlier amounts)` for each `n`. Returns their total."""
    amounts, sums = T.alloc_fragment((THREADS,), T.int32), T.alloc_shared((THREADS,), T.int32)
    total = T.alloc_var(T.int32)
    for chunk in T.serial(T.ceildiv(count, THREADS)):
        for i in _each_thread():
            amounts[i] = T.Select(chunk * THREADS + i < count, amount(chunk * THREADS + i), 0)
        T.cumsum(amounts, sums)
        for i in _each_thread():
            if chunk * THREADS + i < count:
                visit(chunk * THREADS + i, amounts[i], total + sums[i] - amounts[i])
        total += sums[THREADS - 1]
    return total


def _list_parts(count: Any, most: Any, counter: Callable[[], Callable[[Any], Any]]) -> Parts:
    """`counter()` gives a function that counts a sequence's parts. The spare places get sequence `count`."""
    owners, spans = T.alloc_global((most, 2), T.int32), T.alloc_global((count, 2), T.int32)

    def assign(place: Any, number: Any, part: Any) -> None:
        owners[place, 0], owners[place, 1] = number, part

    @T.macro
    def record(number: Any, parts: Any, first: Any) -> None:
        spans[number, 0], spans[number, 1] = first, parts
        for part in T.Pipelined(parts):
            assign(first + part, number, part)

    @T.macro
    def body(_: Any) -> None:
        total = for_each_with_sum(count, counter(), record)
        for chunk in T.Pipelined(T.ceildiv(most - total, THREADS)):
            for i in _each_thread():
                assign(total + chunk * THREADS + i, count, 0)

    lookups = _rows_of(owners, "sequence", "part"), _rows_of(spans, "first_part", "parts")
    return Parts([Grid((1,), THREADS, body)], most, *lookups)


def costliest_first(parts: Parts, cost: Callable[[Any, Any], Any]) -> tuple[Grid, Callable[[Any], Any]]:
    """A grid that sorts the parts by `cost(sequence's number, part)`, and their new `locate`."""
    owners = T.alloc_global((parts.most, 2), T.int32)

    @T.macro
    def body(block: Any) -> None:
        costs = T.alloc_shared((THREADS,), T.int32)
        own, ranks = (T.alloc_fragment((THREADS,), T.int32) for _ in range(2))
        for i in _each_thread():
            own[i], ranks[i] = cost(*parts.locate(block * THREADS + i)), 0
        for chunk in T.Pipelined(T.ceildiv(parts.most, THREADS)):
            for i in _each_thread():
                costs[i] = cost(*parts.locate(chunk * THREADS + i))
            for i in _each_thread():
                for j in T.serial(T.min(parts.most - chunk * THREADS, THREADS)):
                    is_earlier = chunk * THREADS + j < block * THREADS + i
                    ranks[i] += T.int32(costs[j] + T.int32(is_earlier) > own[i])
        for i in _each_thread():
            if block * THREADS + i < parts.most:
                owners[ranks[i], 0], owners[ranks[i], 1] = parts.locate(block * THREADS + i)

    return Grid((T.ceildiv(parts.most, THREADS),), THREADS, body), _rows_of(owners, "sequence", "part")


def _rows_of(table: Any, *names: str) -> Callable[[Any], Any]:
    return lambda row: tuple(natural(table[row, n], name, _MOST_PARTS) for n, name in enumerate(names))


def natural(value: Any, name: str, most: int = 2**31 - 1) -> Any:
    """A count that was loaded, as an index. Arithmetic on data wraps, so passes could not reason about it."""
    count = arith.minimum(arith.maximum(values.to_index(value), 0), most)
    tracer.current(name).emit(Let(variable := build.var_like(count, name), count))
    return values.Value(scalars.of_index(variable))


class Batch:
    """Sequences of one length, along the first axis."""

    has_batch = True

    def __init__(self, count: Any, queries: Any, keys: Any) -> None:
        self.count, self.queries, self.keys = count, queries, keys

    def width(self, size: int, element_bytes: int) -> int:
        """Of a tile that is loaded with zeros past a sequence's end."""
        return padded(size) if type(self) is Batch else whole_lines(size, element_bytes)

    def at(self, number: Any) -> Sequence:
        return Sequence(number, Stretch(number, 0, self.queries), Stretch(number, 0, self.keys))

    def tiles(self, side: str, height: int, pack: int = 1) -> Parts:
        """The tiles of the "queries" or the "keys", with `pack` rows for each."""
        each = T.ceildiv(getattr(self, side) * pack, height)

        def locate(place: Any) -> tuple[Any, Any]:
            most = [max(n - 1, 0) if isinstance(n, int) else _MOST_PARTS for n in (self.count, each)]
            number = natural(T.int32(place) // T.int32(each), "sequence", most[0])
            return number, natural(place - number * each, "part", most[1])

        return Parts([], self.count * each, locate, lambda number: (number * each, each))


class Packed(Batch):
    """Sequences end to end. The tokens after the last count as one more, so their results are zeros."""

    has_batch = False

    def __init__(self, query_starts: Any, key_starts: Any, queries: Any, keys: Any) -> None:
        super().__init__(query_starts.shape[0], queries, keys)
        self._sides = {"queries": (query_starts, queries), "keys": (key_starts, keys)}

    def _stretch(self, side: str, number: Any) -> Stretch:
        starts, tokens = self._sides[side]
        first, end = (T.Select(n < self.count, starts[n], tokens) for n in (number, number + 1))
        first = natural(first, f"first_of_{side}")
        return Stretch(0, first, natural(T.min(end, tokens) - first, f"own_{side}"), True)

    def at(self, number: Any) -> Sequence:
        queries, keys = (self._stretch(side, number) for side in self._sides)
        return Sequence(number, queries, keys, keys.length - queries.length, number < self.count - 1)

    def tiles(self, side: str, height: int, pack: int = 1) -> Parts:
        def count_tiles(number: Any) -> Any:
            for name, (starts, tokens) in zip(("query", "key"), self._sides.values(), strict=True):
                start = starts[number]
                is_valid = T.all_of(starts[0] == 0, starts[number - 1] <= start, start <= tokens)
                message = f"{name}_starts must begin at 0, never fall, and stay within the tokens"
                T.device_assert(T.any_of(is_valid, number >= self.count), msg=message)
            return T.ceildiv(self._stretch(side, number).length * pack, height)

        return _list_parts(self.count, getattr(self, side) * pack // height + self.count, lambda: count_tiles)


class Paged(Batch):
    """Sequences with as many queries each, whose keys lie in the `pages` of a cache, `page` to each."""

    def __init__(self, table: Any, lengths: Any, queries: Any, pages: Any, page: int) -> None:
        super().__init__(table.shape[0], queries, table.shape[1] * page)
        self._table, self._lengths, self._pages, self._page = table, lengths, pages, page

    def at(self, number: Any) -> Sequence:
        keys = _Pages(self._table, number, natural(T.min(self._lengths[number], self.keys), "length"))
        return Sequence(number, Stretch(number, 0, self.queries), keys, keys.length - self.queries)

    def checks(self, first_key: Callable[[Sequence], Any]) -> Grid:
        """Entries before a sequence's `first_key` or past its length may hold anything."""

        @T.macro
        def body(part: Any, number: Any) -> None:
            length, first = self._lengths[number], first_key(self.at(number)) // self._page
            T.device_assert(0 <= length <= self.keys, msg="a length is negative or exceeds its pages")
            for i in _each_thread():
                entry = part * THREADS + i
                if first <= entry and entry * self._page < length:
                    page = self._table[number, entry]
                    T.device_assert(0 <= page < self._pages, msg="a page is out of range")

        return Grid((self._table.shape[1] // THREADS + 1, self.count), THREADS, body)

    def splits(self, steps_of: Callable[[Sequence], Any], wanted: Any) -> Parts:
        """About `wanted` parts in all, of which each sequence has a share by its steps, and at least one."""

        @T.macro
        def counter() -> Callable[[Any], Any]:
            sums, total = T.alloc_fragment((THREADS,), T.float32), T.alloc_fragment((1,), T.float32)
            T.clear(sums)
            for chunk in T.Pipelined(T.ceildiv(self.count, THREADS)):
                for i in _each_thread():
                    sums[i] += steps_of(self.at(chunk * THREADS + i))
            T.reduce_sum(sums, total, dim=0)
            rate = (wanted + 0.5) / T.max(total[0], 1)

            def share(number: Any) -> Any:
                steps = steps_of(self.at(number))
                return T.clamp(T.min(T.int32(steps * rate), steps // 2), 1, MOST_SPLITS)

            return share

        return _list_parts(self.count, self.count + wanted, counter)
