"""How far NVRTC is told to unroll a loop."""

import math

from zellige.ir import Block, Const, For, Let, Store, walk

_PRAGMAS = {"unroll": "#pragma unroll", "vectorized": "#pragma unroll", "pipelined": "#pragma unroll 1"}
_TRIPS_IN_FLIGHT, _MOST_STREAMING_STATEMENTS = 8, 32


def pragma_for(loop: For) -> str | None:
    if loop.kind == "pipelined" and loop.extent.hi == 1:
        return None  # NVRTC would drop the loop, and apply its pragma to the one inside.
    if not _only_streams(loop):
        return _PRAGMAS.get(loop.kind)
    trips = loop.extent.hi
    all_fit = (
        trips <= 4 * _TRIPS_IN_FLIGHT
        and trips * _size(loop.body) <= _TRIPS_IN_FLIGHT * _MOST_STREAMING_STATEMENTS
    )
    return f"#pragma unroll {max(trips * all_fit, _TRIPS_IN_FLIGHT)}"


def _only_streams(loop: For) -> bool:
    """Whether a short trip reads tensors and writes none. NVRTC would unroll too few to hide the latency."""
    if not (loop.kind == "serial" and isinstance(loop.extent, Const)):
        return False
    if _size(loop.body) > _MOST_STREAMING_STATEMENTS:
        return False
    return {each.is_write for each in walk.accesses(loop.body) if each.buffer.scope == "global"} == {False}


def _size(block: Block) -> float:
    """The statements that unrolling leaves; infinite if a load cannot pass one of them."""
    total = 0.0
    for stmt in block:
        if isinstance(stmt, For) and stmt.kind in ("unroll", "vectorized"):
            total += stmt.extent.hi * _size(stmt.body)
        else:
            total += 1 if isinstance(stmt, Let | Store) or walk.is_call(stmt, "move", "extern") else math.inf
    return total
