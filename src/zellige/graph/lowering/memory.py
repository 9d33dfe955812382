"""One arena for the tensors that live between kernels.

The arena is a row of slots, planned once for all values of the symbols. Slot 0 holds every tensor of a
constant size, packed by lifetime. Each other slot has a symbolic size, and holds one tensor at a time.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from zellige.graph import dims
from zellige.graph.dims import Dim
from zellige.templates.integers import align

ALIGNMENT_BYTES = 256
Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    """A tensor is written by step `first` and last read by step `last`."""

    first: int
    last: int
    size_bytes: Dim


def place(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, tuple[int, int]], list[Dim]]:
    """A slot and a byte offset for each tensor, and the slots' sizes. Live tensors never overlap."""
    places: dict[Key, tuple[int, int]] = {}
    slots: list[Dim] = [0]
    busy_until: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []
    for key, (first, last, size_bytes) in sorted(lifetimes.items(), key=lambda item: item[1].first):
        if not isinstance(size_bytes, int):
            free = [slot for slot, end in busy_until.items() if end < first]
            fitting = [slot for slot in free if slots[slot] == size_bytes]
            fitting = fitting or [slot for slot in free if dims.bounds(slots[slot] - size_bytes)[0] >= 0]
            if not fitting:
                fitting.append(len(slots))
                slots.append(size_bytes)
            places[key], busy_until[fitting[0]] = (fitting[0], 0), last
            continue
        size = align(size_bytes, ALIGNMENT_BYTES)
        live = sorted(block for block in live if block[2] >= first)
        ends = [0, *(end for _, end, _ in live)]
        gaps = ((block[0] - end, end) for end, block in zip(ends, live, strict=False))
        _, offset = min((gap for gap in gaps if gap[0] >= size), default=(0, ends[-1]))
        places[key] = 0, offset
        if size:
            live.append((offset, offset + size, last))
        slots[0] = max(slots[0], offset + size)
    return places, slots
