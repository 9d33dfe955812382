"""The passes from tile IR to the form that the emitter takes, in their order.

That form has no threads and no jumps. Its only calls are "matmul" and "accumulate", which
is atomic on a tensor. A failed assertion sets its element of one more tensor, and the kernel goes on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from zellige import dtypes, ir
from zellige.ascend import loops, numbers, storage
from zellige.ascend.target import Chip
from zellige.cpu import threads, tiles
from zellige.cpu.lower import TaskLowering, on_body
from zellige.errors import UnsupportedError
from zellige.ir import addresses, blocks, build, folds, stages, walk
from zellige.ir.ops import CALLS, CallSpec
from zellige.ir.passes import Pass, PassList
from zellige.passes import simplify
from zellige.passes.expand import element_at, nest

FAILURES = build.buffer("failures", dtypes.int32, (1 << 20,), "global")
"""One element for each of a kernel's assertions, in order."""
_ATOMIC_OPERATIONS = "add", "min", "max"
_ATOMIC_TYPES = "float32", "float16", "bfloat16", "int32", "int16", "int8"

CALLS["matmul"] = CallSpec(
    "thread",
    "(total, left, right) -> (total plus the sum over k of left * right,), in a Parallel over (m, n, k).",
)


class Attempt(NamedTuple):
    """How many iterations of a `Parallel` run at once, whether loads have a second buffer to run ahead in,
    and whether `T.gemm` goes to the cube unit."""

    most_lanes: int = 1 << 15
    runs_ahead: bool = True
    has_cube: bool = True


ATTEMPTS = Attempt(), Attempt(runs_ahead=False), Attempt(1 << 11, runs_ahead=False, has_cube=False)
"""The second needs less memory. The last also spares Huawei's compiler joining two kinds of core."""


@dataclass
class Lowered(TaskLowering):
    chip: Chip
    attempt: Attempt


def _refuse(s: Lowered) -> Lowered:
    for call in walk.calls(s.kernel.body, "print", "print_tile"):
        raise UnsupportedError("a kernel cannot print on Ascend", call.span, hint="debug it on the CPU")
    for at in (at for at in walk.accesses(s.kernel.body) if at.buffer.root is addresses.ADDRESS_SPACE):
        raise UnsupportedError("a kernel cannot follow pointers on Ascend", at.stmt.span, hint="pass tensors")
    return s


def _record_failures(body: ir.Block) -> ir.Block:
    sites = iter(range(FAILURES.size))

    def record(call: ir.Call) -> ir.Block:
        failed = blocks.assign(build.load(FAILURES, next(sites)), build.const(1, dtypes.int32), call.span)
        return blocks.when(build.not_(call.scalar(0)), (failed,))

    return walk.expand_calls(body, record, "assert")


def _gemm(call: ir.Call, s: Lowered) -> ir.Block | None:
    """On the cube unit, with factors of a type that it takes; or else as a sum of outer products."""
    if call.op != "gemm":
        return None
    c, a, b = map(call.region, range(3))
    flips_a, flips_b = call.attrs.get("transpose_a"), call.attrs.get("transpose_b")
    m, n, k = blocks.counters((*c.extents[-2:], a.extents[-2 if flips_a else -1]))
    total = dtypes.float32 if c.dtype.is_float and c.dtype.bits <= 32 else c.dtype

    def each(target: ir.Load, value: ir.Expr) -> ir.Parallel:
        return tiles.parallel((m, n), blocks.assign(target, build.cast(value, target.dtype), call.span))

    left, right = element_at(a, m, k, transposed=flips_a), element_at(b, k, n, transposed=flips_b)
    result = element_at(c, m, n)
    cleared = blocks.when(call.scalar(3), (each(result, build.const(0, c.dtype)),))
    if 0 in (*c.extents, *a.extents):
        return () if 0 in c.extents else cleared
    has_types = total == dtypes.float32 or (a.dtype, b.dtype, total) == ("int8", "int8", "int32")
    if not (s.attempt.has_cube and has_types and m.hi and n.hi and k.hi):
        sums = build.load(build.buffer("sums", total, (m.hi + 1, n.hi + 1), "fragment"), m, n)
        product = build.op("mul", build.cast(left, total), build.cast(right, total))
        steps = blocks.counted(k, (each(sums, build.op("add", sums, product)),))
        return *cleared, each(sums, result), steps, each(result, sums)
    factor = dtypes.bfloat16 if max(a.dtype.bits, b.dtype.bits) <= 8 else dtypes.float32
    if a.dtype == b.dtype and (total == dtypes.int32 or numbers.element_type(a.dtype, s.chip)[0] != "i"):
        factor = a.dtype
    operands = build.cast(result, total), build.cast(left, factor), build.cast(right, factor)
    summed = ir.Var("summed", total)
    body = ir.Call("matmul", operands, results=(summed,)), blocks.assign(result, build.cast(summed, c.dtype))
    return *cleared, replace(tiles.parallel((m, n, k), *body), span=call.span)


def _atomic(call: ir.Call) -> ir.Block:
    op = call.attrs["op"]
    if not _takes_turns(call):
        return (replace(call, op="accumulate", attrs={"op": op}),)
    lets, early = blocks.with_early_reads(call)
    assert isinstance(early, ir.Call)
    element, value = early.region(0).origin, early.scalar(1)
    update = [blocks.assign(element, folds.updated(early, element, value), call.span)] if op != "load" else []
    return *lets, *(ir.Let(old, element) for old in call.results), *update


def _takes_turns(atomic: ir.Call) -> bool:
    """Whether it must be a load and a store, one iteration after another."""
    op, box = atomic.attrs["op"], atomic.region(0)
    if atomic.results or atomic.attrs.get("ordered") or op in ("exchange", "load", "cas"):
        return True
    if box.buffer.scope == "global":
        return op not in _ATOMIC_OPERATIONS or box.dtype not in _ATOMIC_TYPES
    return box.dtype.is_narrow_float


def needs_one_core(kernel: ir.Kernel) -> bool:
    """Whether it updates a tensor in a way that the chip cannot make atomic."""
    atomics = walk.calls(kernel.body, "atomic")
    return any(call.region(0).buffer.scope == "global" and _takes_turns(call) for call in atomics)


def _in_turns(loop: ir.Parallel) -> ir.Block | None:
    if not any(map(_takes_turns, walk.calls(loop.body, "atomic"))):
        return None
    lets, early = blocks.with_early_reads(loop)
    return *lets, *nest(loop.vars, walk.exprs_of(early), loop.body, loop)


def _each(kind: type, rule: Callable[..., ir.Block | None]) -> Callable[[Lowered], ir.Block]:
    return lambda s: walk.rewrite_statements(s.body, walk.only(kind, lambda stmt: rule(stmt, s)))


def _verify(s: Lowered, stage: str) -> None:
    stages.verify_stage(s.body, stage, s.bound_outside(stage), lambda stmt: True)


_PASSES: tuple[Pass[Lowered], ...] = (
    Pass("refuse", _refuse),
    on_body("record_failures", lambda s: _record_failures(s.body)),
    on_body("inline_integer_lets", lambda s: simplify.inline_integer_lets(s.body)),
    on_body("loop_over_threads", lambda s: threads.loop_over_threads(s.kernel, s.may_overlap), stage="loops"),
    on_body("remove_jumps", lambda s: loops.remove_jumps(s.body)),
    on_body("expand_tile_operations", lambda s: tiles.expand_tile_operations(s.body)),
    on_body("expand_gemms", _each(ir.Call, _gemm), after=("expand_tile_operations",)),
    on_body("take_turns", _each(ir.Parallel, lambda loop, _: _in_turns(loop)), after=("remove_jumps",)),
    on_body("lower_atomics", lambda s: walk.expand_calls(s.body, _atomic, "atomic"), after=("take_turns",)),
    on_body("pack_float4", lambda s: storage.pack_float4(s.body)),
    on_body("merge_views", lambda s: storage.merge_views(s.body)),
    on_body("as_lanes", _each(ir.Parallel, lambda loop, s: loops.as_lanes(loop, s.attempt.most_lanes))),
    on_body("remove_dead_lets", lambda s: walk.remove_dead_lets(s.body)),
)
PASSES = PassList("ascend", _PASSES, lambda s: s.kernel, _verify)


def lower(kernel: ir.Kernel, chip: Chip, aliased: bool, attempt: Attempt) -> Lowered:
    return PASSES.run(Lowered(kernel, kernel, aliased, chip, attempt))
