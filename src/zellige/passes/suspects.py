"""Reads of an on-chip buffer to which nothing can have been written, if a result depends on them.

A running total or maximum starts from its identity, which is all that it can mean. Any other is refused.
"""

import functools
from collections import defaultdict

from zellige.errors import ProgramError
from zellige.ir import Block, Buffer, Call, For, If, Region, Stmt, Store, Var, While, blocks, build, walk
from zellige.ir.synchronisation import Mbarriers
from zellige.passes import races
from zellige.passes.declarations import Declarations, warn
from zellige.passes.expand import on_each_element


def settle_unwritten_reads(body: Block, launch: Declarations) -> Block:
    seen: set[Buffer] = set()
    result: list[Stmt] = []
    matters = functools.cache(lambda: _reaching_a_tensor(body))

    def visit(outermost: Stmt, block: Block, in_loop: bool, may_wait: bool) -> None:
        """`may_wait` says that a branch in a loop could put these statements off until a later trip."""
        for stmt in block:
            read = [*(load.buffer.root for load in walk.certain_loads(stmt)), *_tiles_read(stmt)]
            for root in () if may_wait else read:
                if root.scope != "global" and root not in seen and stmt in matters():
                    result.extend(_start(root, stmt, outermost))
                    seen.add(root)
                    launch.allocated.discard(root)
            seen.update(access.buffer.root for access in walk.own_accesses(stmt) if access.is_write)
            for inner in walk.blocks_of(stmt):
                repeats = in_loop or isinstance(stmt, For | While)
                is_optional = isinstance(stmt, If | While) or (isinstance(stmt, For) and stmt.extent.lo <= 0)
                visit(outermost, inner, repeats, may_wait or (in_loop and is_optional))

    for outermost in body:
        visit(outermost, (outermost,), in_loop=False, may_wait=False)
        result.append(outermost)
    return tuple(result)


def _start(root: Buffer, reader: Stmt, outermost: Stmt) -> Block:
    """What fills `root` ahead of `outermost`, which must do nothing with it but accumulate."""
    problem = f"{root.name} is read before anything is written to it"
    op, *others = {_accumulation(a.stmt, root) for a in walk.accesses((outermost,)) if a.buffer.root is root}
    if op is None or others:
        is_gemm = "gemm" in getattr(reader, "op", "")
        hint = "T.clear it, or pass clear_accum=True" if is_gemm else "fill it first"
        raise ProgramError(problem, reader.span, hint=hint)
    warn(f"{problem}, so it starts from the identity of {op}, though not in TileLang", reader.span)
    counters = blocks.counters(root.shape, "i")
    fill = Store(root, counters, build.reduction_identity(op, root.dtype), span=reader.span)
    return on_each_element(fill, counters, root)


def _accumulation(stmt: Stmt, root: Buffer) -> str | None:
    """The operation by which `stmt` folds other values into `root`, if that is what it does."""
    if isinstance(stmt, Store) and stmt.buffer is root and (update := races.self_update(stmt)):
        return update.op if update.keeps_to(root.dtype) else None
    if walk.is_call(stmt, "reduce") and not stmt.attrs["clear"]:
        return stmt.attrs["op"] if stmt.region(0).buffer is root else None
    return None


def _reaching_a_tensor(body: Block) -> set[Stmt]:
    """The statements on which what the kernel writes to tensors may depend."""
    needs = defaultdict[Stmt | Buffer | Var, list[Stmt | Buffer | Var]](list)
    for stmt in walk.statements(body):
        for node in (*walk.outputs(stmt), *sum(walk.blocks_of(stmt), ())):
            needs[node].append(stmt)
        needs[stmt] += (*walk.inputs(stmt), *walk.roots(walk.own_accesses(stmt)))
    tensors = {buffer.root for buffer in walk.buffers(body) if buffer.scope == "global"}
    found = walk.reached(needs.keys() & tensors, needs.__getitem__)
    return {node for node in found if isinstance(node, Stmt)}


def _tiles_read(stmt: Stmt) -> list[Buffer]:
    if not isinstance(stmt, Call) or walk.spec(stmt).level != "tile" or not walk.spec(stmt).writes:
        return []
    keeps_old = stmt.args[3] == build.FALSE if "gemm" in stmt.op else not stmt.attrs.get("clear", True)
    read = (arg for n, arg in enumerate(stmt.args) if n in walk.spec(stmt).reads and (n or keeps_old))
    operands = [arg.buffer for arg in read if isinstance(arg, Region)]
    return [buffer.root for buffer in operands if not isinstance(buffer, Mbarriers)]
