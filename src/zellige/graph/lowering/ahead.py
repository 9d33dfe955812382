"""Kernels for sizes that have not come yet.

A plan's kernels are right for any sizes, which only choose their tiles. So those for a few *marks* along
each symbol serve a whole range: other sizes round up to the next mark.
"""

import contextlib
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from zellige.entry import kernel as kernels
from zellige.ir import arith
from zellige.runtime.arrays import Device

_VECTOR_BYTES = 16


class Span:
    """The sizes of one plan in one place: the extremes that have run, and the marks that are `ready`."""

    def __init__(self) -> None:
        self.extremes: list[tuple[int, ...]] = []
        self.marks: list[list[int]] = []
        self.ready: dict[tuple[int, ...], None] = {}

    def stand_in(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """The sizes whose kernels should serve these, which are about to run."""
        columns = list(zip(sizes, *self.extremes, strict=True))
        self.extremes = [tuple(map(min, columns)), tuple(map(max, columns))]
        pairs = zip(sizes, self.marks, strict=False)
        above = tuple(next((mark for mark in marks if marks[0] <= n <= mark), n) for n, marks in pairs)
        return above if above in self.ready else sizes

    def fill(self, plan: Any, place: Any) -> None:
        steps = [factor << power for power in range(40) for factor in (2, 3)]
        ends = zip(*self.extremes, strict=True)
        marks = [sorted({low, high, *(n for n in steps if low < n < high)}) for low, high in ends]
        needed, ready = set(), dict[tuple[int, ...], None]()
        for sizes in itertools.product(*marks):
            values = dict(zip(plan.symbols, sizes, strict=True))
            with contextlib.suppress(ZeroDivisionError):  # Not all sizes go together.
                needed |= {place.kernel(step, values) for step in plan.site_steps}
                ready[sizes] = None
        device = Device(place.device.type, place.device.index or 0)
        moves = any(arith.known_factor(offset) % _VECTOR_BYTES for offset in plan.agenda.offsets)

        def prepare(kernel: kernels.JITKernel) -> None:
            for launch in kernels.loaded(kernel, device):
                launch.binaries.add_spares(moves)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(prepare, needed))
        self.marks, self.ready = marks, ready


_spans: weakref.WeakKeyDictionary[Any, dict[Any, Span]] = weakref.WeakKeyDictionary()


def span_of(plan: Any, place: Any) -> Span:
    return _spans.setdefault(plan, {}).setdefault(place, Span())


def compile_ahead() -> None:
    """Compile every graph for all sizes between the least and the greatest that it has run at.

    That includes the graphs of `torch.compile`. Calls within those ranges then compile nothing.
    """
    for plan, spans in list(_spans.items()):
        for place, span in list(spans.items()):
            if len(set(span.extremes)) > 1:
                span.fill(plan, place)
