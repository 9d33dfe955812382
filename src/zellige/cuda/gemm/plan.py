"""Gives each "gemm" the first instruction that suits it, and later writes that instruction out."""

from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.gemm import fma, mma, waits, wgmma
from zellige.cuda.gemm.instruction import MOST_UNROLLED_GEMMS, Instruction, Planning, fill, sum_dtype
from zellige.cuda.gemm.operands import Matrix, is_gemm, matrices
from zellige.ir import Block, Call, Region, Stmt, Var, blocks, build, walk
from zellige.passes.expand import expand_sparse_gemm
from zellige.simt.banks import swizzle_tiles

INSTRUCTIONS = {each.name: each for each in (wgmma.WGMMA, mma.MMA, fma.MULTIPLY_ADDS)}
"""The fastest first. The last takes anything."""


def plan_gemms(s: Lowering) -> Block:
    gemms = Planning(s)
    body = walk.rewrite_outside_parallel(s.body, lambda stmt: _plan(gemms, stmt) if is_gemm(stmt) else None)
    s.least_registers = wgmma.registers_for_wgmma(body)
    swizzle_tiles(s, (tile for tile in walk.buffers(body) if tile.root not in gemms.viewed), s.panel_limits)
    return body


def _why_not(instruction: Instruction, gemms: Planning, call: Call) -> str | None:
    if instruction.name not in gemms.target.features:
        return f"{gemms.target.arch} has none"
    if instruction is wgmma.WGMMA and not (gemms.s.options.wgmma and gemms.s.attempt.uses_wgmma):
        return "it is switched off"
    return instruction.why_not(gemms, call)


def _plan(gemms: Planning, call: Call) -> Block:
    c, why = matrices(call)[0], ""
    for chosen in INSTRUCTIONS.values():
        if not (obstacle := _why_not(chosen, gemms, call)):
            break
        why = f", not {chosen.title}: {obstacle}"
    # An obstacle to all tensor cores needs no instruction's name.
    why = why if chosen.issue else why[why.index(":") :]
    if call.op == "sparse_gemm" and not chosen.issue:
        gemms.s.note(f"the sparse gemm into {c.buffer.name} is made dense{why}", call.span)
        spread, dense = expand_sparse_gemm(call)
        return spread, *_plan(gemms, dense)
    is_taken = chosen.issue and c.buffer in gemms.pinned and c.buffer not in gemms.grids
    if not c.is_whole_fragment or c.dtype != sum_dtype(c.dtype) or is_taken:
        return _through_own_accumulator(gemms, call, c)
    mode = " in its sparse mode" * (call.op == "sparse_gemm")
    gemms.s.note(f"the gemm into {c.buffer.name} uses {chosen.title}{mode}{why}", call.span)
    return chosen.layouts(gemms, call)


def _through_own_accumulator(gemms: Planning, call: Call, c: Matrix) -> Block:
    own = build.buffer(c.buffer.name, sum_dtype(c.dtype), c.shape, "fragment", span=call.span)

    def store_back(at: tuple[Var, ...]) -> Stmt:
        return blocks.assign(c.at(*at), build.cast(build.load(own, *at), c.dtype), call.span)

    fetch = blocks.when(build.not_(call.scalar(3)), (fill(own, c.at, call.span),))
    product = _plan(gemms, replace(call, args=(build.whole(own), *call.args[1:])))
    return *fetch, *product, blocks.parallel(c.shape, store_back, call.span)


def issue_gemms(s: Lowering) -> Block:
    def in_registers(box: Region) -> Region:
        return build.whole(s.registers(box.buffer)) if box.buffer.scope == "fragment" else box

    def rule(call: Call) -> Block | None:
        if is_gemm(call) and (issue := INSTRUCTIONS[call.attrs["instruction"]].issue):
            return issue(s, call)
        return (walk.map_regions(call, in_registers),) if call.op in ("wgmma_wait", "keep_alive") else None

    s.has_many_gemms = sum(map(waits.is_wgmma, walk.statements(s.body))) > MOST_UNROLLED_GEMMS
    return walk.rewrite_outside_parallel(s.body, walk.only(Call, rule))
