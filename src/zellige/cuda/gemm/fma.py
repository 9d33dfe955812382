"""A gemm as register-blocked multiply-adds, for any dtypes, sizes and thread count."""

import math

from zellige.cuda.gemm.instruction import MOST_UNROLLED_GEMMS, Instruction, Planning, clear, fill
from zellige.cuda.gemm.operands import Matrix, matrices
from zellige.ir import Block, Buffer, Call, Expr, For, Load, Stmt, Var, arith, blocks, build, walk
from zellige.layout.spread import Layout, ThreadDigit
from zellige.layout.swizzle import PATTERN_ROWS

_VECTOR = 4
"""The float32 elements of the widest load."""
_FEW_SUMS = 16


def _accumulator(c: Matrix, a: Matrix, b: Matrix, threads: int) -> Layout:
    """Each thread gets a block of C as square as possible, whose operands it can load as vectors."""
    runs = [math.gcd(operand.shape[0], _VECTOR) if operand.is_transposed else 1 for operand in (a, b)]

    def block(shares: tuple[int, int]) -> list[int]:
        return [-(-n // (run * share)) * run for n, run, share in zip(c.shape, runs, shares, strict=True)]

    splits = [(threads // across, across) for across in range(threads, 0, -1) if threads % across == 0]
    down, across = min(splits, key=lambda shares: (math.prod(block(shares)), sum(block(shares))))
    # Each four lanes form a square: wide loads cost half where pairs of those lanes read the same address.
    side = math.gcd(down, across, 2)
    digits = (
        ThreadDigit(0, runs[0], side, side),
        ThreadDigit(0, runs[0] * side, down // side, across * side),
        ThreadDigit(1, runs[1], side, 1),
        ThreadDigit(1, runs[1] * side, across // side, side * side),
    )
    layout = Layout.around(c.shape, [digit for digit in digits if digit.extent > 1], threads)
    assert layout is not None
    return layout


def _loops(gemms: Planning, call: Call) -> Block:
    (c, a, b), span = matrices(call), call.span
    # Runs for transposed operands can leave threads idle, where an earlier result's layout does not.
    earlier = (layout for layout in gemms.pinned.values() if layout.shape == c.shape)
    best = min((_accumulator(c, a, b, gemms.threads), *earlier), key=lambda layout: layout.slots)
    gemms.pinned.setdefault(c.buffer, best)
    cleared = clear(call)
    k = a.shape[1]
    size = math.gcd(k, _VECTOR)
    # Over a whole period of the swizzle, addresses are constants. A large block of sums hides them anyway.
    copies = len(walk.calls(gemms.s.body, "gemm")) * PATTERN_ROWS  # ptxas takes long over many.
    is_small = best.slots <= _FEW_SUMS and copies <= MOST_UNROLLED_GEMMS
    period = PATTERN_ROWS if is_small and k % (size * PATTERN_ROWS) == 0 else 1
    turn, step, inner = map(arith.counter, ("turn", "step", "k"), (k // size // period, period, size))

    def copy(dst: Buffer, src: Matrix, start: Expr) -> Stmt:
        return fill(dst, lambda row, column: src.at(row, arith.add(start, column)), span)

    before, fetches, held = [], [], []
    for operand in (a, b):
        if operand.buffer.scope == "fragment":
            staged = build.buffer(operand.buffer.name, operand.dtype, operand.shape, "shared", span=span)
            before.append(copy(staged, operand, arith.ZERO))
            operand = Matrix(build.whole(staged))
        shape = operand.shape[0], size
        held.append(build.buffer(operand.buffer.name, c.dtype, shape, "fragment", span=span))
        fetches.append(copy(held[-1], operand, arith.mul(arith.mul_add(turn, period, step), size)))

    def accumulated(*at: Var) -> Expr:
        x, y = (build.load(fragment, row, inner) for fragment, row in zip(held, at, strict=True))
        old = Load(c.buffer, at)
        return build.op("fma", x, y, old) if c.dtype.is_float else build.op("add", old, build.op("mul", x, y))

    body = (*fetches, *blocks.unrolled((inner,), (fill(c.buffer, accumulated, span),)))
    return (*cleared, *before, For(turn, arith.lift(turn.hi + 1), blocks.unrolled((step,), body), span=span))


MULTIPLY_ADDS = Instruction("fma", "multiply-adds", lambda gemms, call: None, _loops)
