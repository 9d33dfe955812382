"""One arena for the tensors that live between kernels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

ALIGNMENT_BYTES = 256
Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    """A tensor is written by step `first` and last read by step `last`."""

    first: int
    last: int
    size_bytes: int


def place(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """A byte offset for each tensor, and the arena's size. Tensors that are alive together do not overlap."""
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for key, (first, last, size_bytes) in sorted(lifetimes.items(), key=lambda item: item[1].first):
        size = -(-size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        live = sorted(block for block in live if block[2] >= first)
        ends = [0, *(end for _, end, _ in live)]
        gaps = [
            (start - end, end) for end, (start, _, _) in zip(ends, live, strict=False) if start - end >= size
        ]
        offsets[key] = offset = min(gaps)[1] if gaps else ends[-1]
        if size:
            live.append((offset, offset + size, last))
        total = max(total, offset + size)
    return offsets, total
