"""Counts of shared-memory wavefronts and global sectors, which show a lost vector or swizzle."""

from dataclasses import dataclass, field

import numpy as np

from zellige.cuda.isa import WARP
from zellige.errors import Span
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer

_BANKS, _BANK_BYTES, _SECTOR_BYTES = 32, 4, 32


@dataclass
class Count:
    """`transactions` are shared-memory wavefronts or 32-byte sectors; `least` of them would do."""

    requests: int = 0
    transactions: int = 0
    least: int = 0

    @property
    def excess(self) -> int:
        """Bank conflicts, or sectors lost to poor coalescing."""
        return self.transactions - self.least


def _distinct_pairs(owners: Array, items: Array) -> tuple[Array, Array]:
    stride = int(items.max()) + 1
    return np.divmod(np.unique(owners * stride + items), stride)


@dataclass
class Traffic:
    """What warps asked of each buffer at each source line. TMA and wgmma are not counted."""

    counts: dict[tuple[Span | None, Buffer], Count] = field(default_factory=dict)

    def total(self, scope: str) -> Count:
        parts = [count for (_, buffer), count in self.counts.items() if buffer.scope == scope]
        return Count(*(sum(getattr(part, name) for part in parts) for name in vars(Count())))

    def count(
        self, span: Span | None, buffer: Buffer, offsets: Array, size: int, warps: Array, threads: Array
    ) -> None:
        """One access of `size` bytes by each thread, at `offsets` in bytes."""
        count = self.counts.setdefault((span, buffer.root), Count())
        count.requests += len(np.unique(warps))
        if buffer.scope == "global":
            count.transactions += len(_distinct_pairs(warps, offsets // _SECTOR_BYTES)[0])
            accesses = np.bincount(_distinct_pairs(warps, offsets)[0])
            count.least += int((-(-accesses * size // _SECTOR_BYTES)).sum())
            return
        # Wide accesses are served a half or a quarter of the warp at a time.
        width = max(size, _BANK_BYTES)
        slots = _BANKS * _BANK_BYTES // width
        phases, words = _distinct_pairs(warps * WARP + threads % WARP // slots, offsets // width)
        phases = np.unique(phases, return_inverse=True)[1]
        depths = np.bincount(phases * slots + words % slots, minlength=(phases[-1] + 1) * slots)
        count.transactions += int(depths.reshape(-1, slots).max(1).sum())
        count.least += int(phases[-1]) + 1
