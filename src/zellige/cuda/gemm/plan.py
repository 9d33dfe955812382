"""Gives each "gemm" the first instruction that suits it, and later writes that instruction out."""

from dataclasses import replace

from zellige.cuda.gemm import fma, mma, wgmma
from zellige.cuda.gemm.instruction import MOST_UNROLLED_GEMMS, Instruction, Issuing, Planning, fill, sum_dtype
from zellige.cuda.gemm.operands import Matrix, is_gemm, matrices
from zellige.ir import Block, Call, Region, Stmt, Var, blocks, build, walk
from zellige.passes.expand import expand_sparse_gemm
from zellige.simt.ledger import Notes

INSTRUCTIONS = {each.name: each for each in (wgmma.WGMMA, mma.MMA, fma.MULTIPLY_ADDS)}
"""The fastest first. The last takes anything."""


def plan_gemms(body: Block, gemms: Planning, notes: Notes, avoids_exchanges: bool) -> Block:
    """To avoid exchanges, a result that may become a left operand keeps each row within one warp."""
    lefts = [matrices(stmt)[1] for stmt in walk.statements(body) if is_gemm(stmt)]
    gemms.is_long = len(lefts) > MOST_UNROLLED_GEMMS
    if avoids_exchanges:
        gemms.unsplit = {left.shape for left in lefts if left.buffer.scope == "fragment"}
    return walk.rewrite_outside_parallel(body, lambda s: _plan(s, gemms, notes) if is_gemm(s) else None)


def _why_not(instruction: Instruction, gemms: Planning, call: Call) -> str | None:
    if instruction.name not in gemms.target.features:
        return f"{gemms.target.arch} has none"
    if instruction.name in gemms.switched_off:
        return "it is switched off"
    return instruction.why_not(gemms, call)


def _plan(call: Call, gemms: Planning, notes: Notes) -> Block:
    c, why = matrices(call)[0], ""
    for chosen in INSTRUCTIONS.values():
        if not (obstacle := _why_not(chosen, gemms, call)):
            break
        why = f", not {chosen.title}: {obstacle}"
    if call.op == "sparse_gemm" and not chosen.issue:
        notes.add(f"the sparse gemm into {c.buffer.name} is made dense{why[why.index(':') :]}", call.span)
        spread, dense = expand_sparse_gemm(call)
        return spread, *_plan(dense, gemms, notes)
    is_taken = chosen.issue and c.buffer in gemms.pinned and c.buffer not in gemms.grids
    if not c.is_whole_fragment or c.dtype != sum_dtype(c.dtype) or is_taken:
        return _through_own_accumulator(call, c, gemms, notes)
    # An obstacle to all tensor cores needs no instruction's name.
    why = why if chosen.issue else why[why.index(":") :]
    mode = " in its sparse mode" * (call.op == "sparse_gemm")
    notes.add(f"the gemm into {c.buffer.name} uses {chosen.title}{mode}{why}", call.span)
    return chosen.layouts(gemms, call)


def _through_own_accumulator(call: Call, c: Matrix, gemms: Planning, notes: Notes) -> Block:
    own = build.buffer(c.buffer.name, sum_dtype(c.dtype), c.shape, "fragment", span=call.span)

    def store_back(at: tuple[Var, ...]) -> Stmt:
        return blocks.assign(c.at(*at), build.cast(build.load(own, *at), c.dtype), call.span)

    fetch = blocks.when(build.not_(call.scalar(3)), (fill(own, c.at, call.span),))
    product = _plan(replace(call, args=(build.whole(own), *call.args[1:])), gemms, notes)
    return (*fetch, *product, blocks.parallel(c.shape, store_back, call.span))


def issue_gemms(body: Block, held: Issuing) -> Block:
    def in_registers(box: Region) -> Region:
        return build.whole(held.registers(box.buffer)) if box.buffer.scope == "fragment" else box

    def rule(stmt: Stmt) -> Block | None:
        if is_gemm(stmt):
            issue = INSTRUCTIONS[stmt.attrs["instruction"]].issue
            return issue and issue(held, stmt)
        if walk.is_call(stmt, "wgmma_wait", "keep_alive"):
            return (walk.map_regions(stmt, in_registers),)
        return None

    return walk.rewrite_outside_parallel(body, rule)
