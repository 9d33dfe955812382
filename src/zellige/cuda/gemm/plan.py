"""Gives each "gemm" the first instruction that suits it, and later writes that instruction out."""

from __future__ import annotations

from dataclasses import replace

from zellige.cuda.gemm import fma, mma, wgmma
from zellige.cuda.gemm.instruction import MOST_UNROLLED_GEMMS, Instruction, Issuing, Planning, fill, sum_dtype
from zellige.cuda.gemm.operands import Matrix, is_gemm, matrices
from zellige.dtypes import DType
from zellige.ir import Block, Call, Stmt, Store, Var, build, walk
from zellige.ir.blocks import parallel, when
from zellige.simt.ledger import Notes
from zellige.simt.loops import rewrite_outside_parallel

INSTRUCTIONS = {each.name: each for each in (wgmma.WGMMA, mma.MMA, fma.MULTIPLY_ADDS)}
"""The fastest first. The last takes anything."""


class GemmPlanner:
    def __init__(self, gemms: Planning, notes: Notes) -> None:
        self._gemms, self._notes = gemms, notes

    def run(self, body: Block, avoids_exchanges: bool) -> Block:
        """To avoid exchanges, a result that may become a left operand keeps each row within one warp."""
        lefts = [matrices(stmt)[1] for stmt in walk.statements(body) if is_gemm(stmt)]
        self._gemms.is_long = len(lefts) > MOST_UNROLLED_GEMMS
        if avoids_exchanges:
            self._gemms.unsplit = {left.shape for left in lefts if left.buffer.scope == "fragment"}
        return rewrite_outside_parallel(body, lambda s: self._plan(s) if is_gemm(s) else None)

    def _why_not(self, instruction: Instruction, call: Call) -> str | None:
        gemms = self._gemms
        if instruction.name not in gemms.target.features:
            return f"{gemms.target.arch} has none"
        if instruction.name in gemms.switched_off:
            return "it is switched off"
        return instruction.why_not(gemms, call)

    def _plan(self, call: Call) -> Block:
        gemms, c, why = self._gemms, matrices(call)[0], ""
        for chosen in INSTRUCTIONS.values():
            if not (obstacle := self._why_not(chosen, call)):
                break
            why = f", not {chosen.title}: {obstacle}"
        is_taken = chosen.issue and c.buffer in gemms.pinned and c.buffer not in gemms.grids
        if not c.is_whole_fragment or c.dtype != sum_dtype(c.dtype) or is_taken:
            return self._through_own_accumulator(call, c, sum_dtype(c.dtype))
        # An obstacle to all tensor cores needs no instruction's name.
        why = why if chosen.issue else why[why.index(":") :]
        self._notes.add(f"the gemm into {c.buffer.name} uses {chosen.title}{why}", call.span)
        return chosen.layouts(gemms, call)

    def _through_own_accumulator(self, call: Call, c: Matrix, dtype: DType) -> Block:
        own = build.buffer(c.buffer.name, dtype, c.shape, "fragment", span=call.span)

        def store_back(at: tuple[Var, ...]) -> Stmt:
            value = build.cast(build.load(own, *at), c.dtype)
            return Store(c.buffer, c.at(*at).indices, value, span=call.span)

        fetch = when(build.not_(call.scalar(3)), (fill(own, c.at, call.span),))
        product = self._plan(replace(call, args=(build.whole(own), *call.args[1:])))
        return (*fetch, *product, parallel(c.shape, store_back, call.span))


def issue_gemms(body: Block, held: Issuing) -> Block:
    def rule(stmt: Stmt) -> Block | None:
        if is_gemm(stmt):
            issue = INSTRUCTIONS[stmt.attrs["instruction"]].issue
            return issue and issue(held, stmt)
        if walk.is_call(stmt, "wgmma_wait", "keep_alive"):
            boxes = (stmt.region(position) for position in range(len(stmt.args)))
            args = (
                build.whole(held.registers(b.buffer)) if b.buffer.scope == "fragment" else b for b in boxes
            )
            return (replace(stmt, args=tuple(args)),)
        return None

    return rewrite_outside_parallel(body, rule)
