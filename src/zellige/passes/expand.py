"""Tile operations written out as `Parallel` loops."""

from __future__ import annotations

from zellige.errors import Span
from zellige.ir import Call, Load, Parallel, Region, Store, arith, build


def copy_loop(dst: Region, src: Region, span: Span | None, vector_width: int | None = None) -> Parallel:
    shape = dst.tile_shape or (1,)
    counters = tuple(arith.counter(f"i{axis}", extent) for axis, extent in enumerate(shape))
    value = build.cast(Load(src.buffer, build.element_indices(src, counters)), dst.dtype)
    store = Store(dst.buffer, build.element_indices(dst, counters), value, span=span)
    return Parallel(counters, tuple(map(arith.lift, shape)), (store,), vector_width, span=span)


def expand_copy(copy: Call) -> Parallel:
    return copy_loop(copy.region(0), copy.region(1), copy.span, copy.attrs.get("vector_width"))
