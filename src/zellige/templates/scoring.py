"""How attention scores a query against a key, which keys a query sees, and which tiles can be skipped."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import zellige.language as T
from zellige.templates.grids import Grid
from zellige.templates.sequences import THREADS, Sequence, for_each_with_sum, natural

_SOME_SEEN, _SOME_MASKED = 1, 2
_SURVEYED_ROWS = 16
LEAST_SURVEYED_KEYS = 512
"""With fewer, the survey's two launches cost more than it can save."""


class Blocks(NamedTuple):
    """What a survey would find in each block of `rows` queries and `keys` keys."""

    state: Callable[..., Any]
    """At a place: 0 if its block is hidden, 1 if the mask leaves it alone, and else 3."""
    rows: int
    keys: int


class Scoring(NamedTuple):
    """A score is `modify(scale · q·k, *place) + bias(*place)` if the key is seen, and otherwise -inf.

    A place is a sequence's number, a head, a query and a key. Functions of one may be asked past the edges.
    """

    scale: float
    diagonal: Any = None
    """Query `i` sees no key after `i + diagonal`, plus its sequence's shift."""
    horizon: Any = None
    """Nor any before `i + horizon`, plus that shift."""
    visible: Callable[..., Any] | None = None
    """Nor any where this gives false."""
    bias: Callable[..., Any] | None = None
    modify: Callable[..., Any] | None = None
    slope: Callable[..., Any] | None = None
    """The derivative of `modify` by the score, with the same arguments. Only a gradient needs it."""
    keep: Callable[..., Any] | None = None
    """A factor of the weight after the softmax, as dropout has."""
    skips: tuple[bool, bool] | None = None
    """Whether `visible` and `bias` differ between sequences, and between heads. If this is given, a survey
    finds the tiles that they hide, and those that they leave alone."""
    blocks: Blocks | None = None
    """With these, a survey looks at one score of each."""

    def end(self, sequence: Sequence, query: Any) -> Any:
        """The key after the last that the query may see. It can be negative."""
        keys = sequence.keys.length
        return keys if self.diagonal is None else T.min(keys, query + self.diagonal + sequence.shift + 1)

    def start(self, sequence: Sequence, query: Any) -> Any:
        return 0 if self.horizon is None else T.max(query + self.horizon + sequence.shift, 0)

    def queries_that_see(self, sequence: Sequence, key: Any, count: int) -> tuple[Any, Any]:
        """The first that may see one of `count` keys from `key` on, and the one after the last."""
        first, end, own = 0, sequence.queries.length, key - sequence.shift
        first = first if self.diagonal is None else T.max(own - self.diagonal, 0)
        end = end if self.horizon is None else T.clamp(own + count - self.horizon, 0, end)
        return first, T.Select(key < sequence.keys.length, end, 0)

    def is_in_reach(self, sequence: Sequence, query: Any, key: Any) -> Any:
        limits = self.start(sequence, query) <= key, key < self.end(sequence, query)
        return T.all_of(*limits, query < sequence.queries.length)

    def modified(self, product: Any, is_fused: bool, *place: Any) -> Any:
        """Unless `is_fused`, both passes round a score alike, which huge ones need."""
        scaled = product * self.scale if is_fused else T.ieee_mul(product, self.scale)
        return scaled if self.modify is None else self.modify(scaled, *place)

    def masked(self, score: Any, *place: Any) -> Any:
        score = score if self.bias is None else score + self.bias(*place)
        return T.Select(self.visible(*place), score, -T.infinity(T.float32)) if self.visible else score


def soft_cap(limit: float, is_exact: bool) -> dict[str, Callable[..., Any]]:
    """`modify` and `slope` for `limit · tanh(score / limit)`. A GPU's own tanh has only 11 bits."""

    def tanh(x: Any) -> Any:
        if not is_exact:
            return T.tanh(x)
        series = x + x * x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315 - x * x * (62 / 2835))))
        return T.Select(T.abs(x) < 0.25, series, 1 - 2 / (T.exp(2 * x) + 1))

    def slope(score: Any, *_: Any) -> Any:
        bent = tanh(score * (1 / limit))
        return 1 - bent * bent

    return {"modify": lambda score, *_: limit * tanh(score * (1 / limit)), "slope": slope}


class Survey:
    """For each tile of queries or of keys, the steps along the other side at which some key is seen.

    `shape` counts sequences, heads, tiles and steps. `place(head, tile, step, i, j)` gives the head, the
    query and the key of each of the `size` scores of a step. Each `run` of rows has neighbouring queries.
    """

    def __init__(
        self,
        scoring: Scoring,
        sequence_at: Callable[[Any], Sequence],
        shape: tuple[Any, ...],
        size: tuple[int, int],
        place: Callable[..., tuple[Any, Any, Any]],
        run: int,
    ) -> None:
        assert scoring.skips is not None
        self._differs, (rows, columns), steps = scoring.skips, size, shape[3]
        lists = (*(n if differs else 1 for n, differs in zip(shape, scoring.skips, strict=False)), shape[2])
        states, self._steps = (T.alloc_global((*lists, steps), T.int32) for _ in range(2))
        self._counts = T.alloc_global(lists, T.int32)

        @T.macro
        def look(cell: Any, head: Any, number: Any) -> None:
            tile, step, height = cell // steps, cell % steps, min(rows, _SURVEYED_ROWS)
            marks, by_row = T.alloc_fragment((height, columns), T.int32), T.alloc_fragment((height,), T.int32)
            state = T.alloc_fragment((1,), T.int32)
            T.clear(marks)
            for band in T.serial(T.ceildiv(rows, height)):
                for i, j in T.Parallel(height, columns):
                    at = place(head, tile, step, band * height + i, j)
                    entry = scoring.masked(T.float32(0), number, *at)
                    mark = T.Select(entry == -T.infinity(T.float32), 0, _SOME_SEEN)
                    mark = mark | T.Select(entry == 0, 0, _SOME_MASKED)
                    marks[i, j] |= T.Select(scoring.is_in_reach(sequence_at(number), *at[1:]), mark, 0)
            T.reduce_bitor(marks, by_row, dim=1)
            T.reduce_bitor(by_row, state, dim=0)
            for i in T.Parallel(1):
                states[number, head, tile, step] = state[i]

        @T.macro
        def state_of(number: Any, head: Any, tile: Any, step: Any) -> Any:
            if scoring.blocks is None:
                return states[number, head, tile, step]
            down, across = math.gcd(run, scoring.blocks.rows), math.gcd(columns, scoring.blocks.keys)
            marks = T.alloc_var(T.int32)
            for i, j in T.grid(rows // down, columns // across):
                at = place(head, tile, step, i * down, j * across)
                state = scoring.blocks.state(number, *at)
                mark = T.Select(state == 0, _SOME_MASKED, state)
                marks |= T.Select(scoring.is_in_reach(sequence_at(number), *at[1:]), mark, 0)
            return marks

        @T.macro
        def compact(tile: Any, head: Any, number: Any) -> None:
            state = functools.partial(state_of, number, head, tile)

            @T.macro
            def record(step: Any, is_seen: Any, earlier: Any) -> None:
                if is_seen != 0:
                    self._steps[number, head, tile, earlier] = 2 * step + state(step) // 2

            count = for_each_with_sum(steps, lambda step: state(step) % 2, record)
            self._counts[number, head, tile] = count

        looking = [] if scoring.blocks else [Grid((lists[2] * steps, *lists[1::-1]), THREADS, look)]
        self.grids = [*looking, Grid(lists[::-1], THREADS, compact)]

    def _list(self, number: Any, head: Any, tile: Any) -> tuple[Any, ...]:
        return number if self._differs[0] else 0, head if self._differs[1] else 0, tile

    def count(self, *owner: Any) -> Any:
        """The number of steps of a sequence, a head and a tile."""
        return natural(self._counts[self._list(*owner)], "steps")

    def step(self, turn: Any, *owner: Any) -> tuple[Any, Any]:
        """Their step at that turn, and whether the mask changes any of its scores."""
        steps = self._steps.shape[3]  # Its bound keeps the mask's arithmetic in 32 bits, and unguarded.
        most = 2 * steps - 1 if isinstance(steps, int) else 2**31 - 1
        entry = natural(self._steps[(*self._list(*owner), turn)], "entry", most)
        return entry // 2, entry % 2 == 1
