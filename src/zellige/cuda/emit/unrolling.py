"""How far NVRTC is told to unroll a loop."""

import math

from zellige.ir import Block, Const, For, Let, Store, walk

_PRAGMAS = {"unroll": "#pragma unroll", "vectorized": "#pragma unroll", "pipelined": "#pragma unroll 1"}
_TRIPS_IN_FLIGHT, _MOST_STREAMING_STATEMENTS = 8, 32


def pragma_for(loop: For) -> str | None:
    trips = loop.extent.hi
    if loop.kind == "pipelined" and trips == 1:
        return None  # NVRTC would drop the loop, and apply its pragma to the one inside.
    if loop.kind != "serial" or not isinstance(loop.extent, Const):
        return _PRAGMAS.get(loop.kind)
    # Of short trips that read tensors and write none, NVRTC would unroll too few to hide the latency.
    if (size := _size(loop.body)) > _MOST_STREAMING_STATEMENTS:
        return None
    if {each.is_write for each in walk.accesses(loop.body) if each.buffer.scope == "global"} != {False}:
        return None
    all_fit = trips <= 4 * _TRIPS_IN_FLIGHT and trips * size <= _TRIPS_IN_FLIGHT * _MOST_STREAMING_STATEMENTS
    return f"#pragma unroll {max(trips * all_fit, _TRIPS_IN_FLIGHT)}"


def _size(block: Block) -> float:
    """The statements that unrolling leaves; infinite if a load cannot pass one of them."""
    total = 0.0
    for stmt in block:
        if isinstance(stmt, For) and stmt.kind in ("unroll", "vectorized"):
            total += stmt.extent.hi * _size(stmt.body)
        else:
            total += 1 if isinstance(stmt, Let | Store) or walk.is_call(stmt, "move", "extern") else math.inf
    return total
