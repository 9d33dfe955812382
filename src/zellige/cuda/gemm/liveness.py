"""Keeps alive the registers that a wgmma reads from an earlier trip of its loop, or from before the loop.

ptxas 13.0 can take such registers for dead once the trip's wgmma is done, if an inner loop follows (an
mbarrier wait is one), and the next trip then multiplies other data. An ordinary use after the loop
prevents that, and costs the loop nothing.
"""

from zellige.cuda.gemm.waits import is_wgmma, origin
from zellige.ir import Block, Buffer, Call, For, Parallel, Region, Stmt, While, walk
from zellige.simt.loops import covered


def keep_operands_alive(block: Block) -> Block:
    result: list[Stmt] = []
    owed: list[Stmt] = []
    for stmt in block:
        # What a loop leaves in flight must land before its registers are read.
        if not walk.is_call(stmt, "wgmma_wait"):
            result += owed
            owed = []
        if isinstance(stmt, For | While):
            owed = [Call("keep_alive", (origin(a),), span=stmt.span) for a in _inherited(stmt.body, set())]
        result.append(walk.map_serial_blocks(stmt, keep_operands_alive))
    return (*result, *owed)


def _inherited(block: Block, filled: set[Buffer]) -> dict[Buffer, None]:
    """The fragments that a wgmma reads before they are wholly written. `filled` are so at the start."""
    found: dict[Buffer, None] = {}
    for stmt in block:
        if isinstance(stmt, Parallel):
            filled = filled | covered(stmt)
        elif is_wgmma(stmt):
            factors = (box.buffer for box in stmt.args[1:] if isinstance(box, Region))
            found |= dict.fromkeys(
                each for each in factors if each.scope == "fragment" and each not in filled
            )
        else:
            for inner in walk.blocks_of(stmt):
                found |= _inherited(inner, filled)
    return found
