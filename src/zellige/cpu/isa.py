"""What the CPU's passes add to the IR, and the form that the emitter takes.

In that form a `Parallel` has one variable, from `lane_of`, and its iterations are the lanes of one
vector. Its body has no `While` and no `Jump`, and its loops have the same extent on every lane.
A local buffer that it writes has one copy for each lane. All other statements run once per block.
"""

from dataclasses import dataclass

from zellige.ir import Block, Buffer, Expr, For, If, Load, Op, Parallel, Region, Stmt, Store, Var, arith, walk
from zellige.ir.ops import CALLS, CallSpec
from zellige.passes.dependence import tabulate

MOST_INTERLEAVED = 8

INSTRUCTIONS = {
    "accumulate": CallSpec(
        "thread",
        "(inout element, value): combines an on-chip element with value by attrs['op'], in any order. Many "
        "iterations of a Parallel may name one element. If attrs['abs'], the value is not negative.",
    ),
    "fold_lanes": CallSpec(
        "warp", "(value) -> (its lanes combined by attrs['op'],). For min and max no lane holds a NaN."
    ),
    "store_run": CallSpec(
        "thread", "(out *operands): elements that are neighbours in memory, then a value to store to each."
    ),
    "prefetch": CallSpec(
        "thread",
        "(in element): starts to load the line attrs['ahead_bytes'] after an element, in range or not, into "
        "the cache of attrs['level'].",
        is_hint=True,
    ),
    "multiply_tiles": CallSpec(
        "tile",
        "(inout c, in a, in b, clear): a gemm on AMX tiles, of words that hold bfloat16 if c is float32, "
        "else int8. c has 16 or 32 rows and columns, and a has a multiple of 16 columns.",
    ),
    "transpose_words": CallSpec(
        "tile",
        "(out dst, in src): dst[j, i] = src[i, j] on square regions of 32-bit elements, one vector register "
        "wide.",
    ),
}
CALLS.update(INSTRUCTIONS)


def dot(name: str, total: Expr, a: Expr, b: Expr) -> Expr:
    """The parts of the int32 words `a` and `b` are multiplied and added to `total`."""
    assert name in ("dot_bfloat16", "dot_int16", "dot_int8", "dot_uint8_int8")
    return Op("dot", (total, a, b), total.dtype, attr=name)


def extreme_or_second(name: str, a: Expr, b: Expr) -> Expr:
    """`min` or `max` of floats, and `b` if either is NaN: one instruction on x86."""
    return Op("extreme", (a, b), a.dtype, attr=f"{name}_or_second")


_lanes: dict[int, Var] = {}


def lane_of(width: int) -> Var:
    """All threads get the same one, which `functools.cache` would not ensure."""
    return _lanes.get(width) or _lanes.setdefault(width, arith.counter("lane", width))


def vector(width: int, body: Block) -> Parallel:
    return Parallel((lane_of(width),), (arith.lift(width),), body)


def is_vector(loop: Parallel) -> bool:
    return [var.name for var in loop.vars] == ["lane"] and loop.vars[0] is lane_of(loop.vars[0].hi + 1)


def stride(element: walk.Access | Load | Store, var: Var) -> int | None:
    """How many elements apart the accesses of neighbouring iterations lie, if that is a constant."""
    return arith.stride_along(walk.offset(element), var)


def written_locals(block: Block) -> list[Buffer]:
    """In a vector, each lane has its own copy of these."""
    return [root for root in walk.roots(walk.writes(block)) if root.scope == "local"]


def counts_runs(stmt: Stmt) -> bool:
    """Whether it shows how often `stmt` runs. A failed assertion ends the program the first time."""
    return walk.spec(stmt).has_effect and not walk.is_call(stmt, "assert")


class Products(For):
    """The innermost loop of a microkernel."""

    admitted_in = ("loops", "vector")


class Run(For):
    """Copies the bits of a few neighbouring elements into a local buffer of uint32, with one `Store`."""

    admitted_in = ("loops", "vector")


class Exitable(For):
    """A loop that an `exit` leaves, in place of the kernel."""

    admitted_in = ("vector",)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Refill(If):
    """Fills one slot of a kept tile if it is stale. `following` is the slot that comes next, as bytes."""

    admitted_in = ("loops", "vector")
    following: Region


class Lasting(Buffer):
    """A tile that is zero when a worker starts, and keeps its values from one of its blocks to the next."""

    admitted_in = ("loops", "vector")


def lane_pattern(value: Expr, lane: Var, varying: frozenset[Var]) -> tuple[Expr, tuple[int, ...]] | None:
    """An index as a part that all lanes share and a constant for each lane, if it has that form."""
    terms, offset = arith.linear(value)
    shared, offsets = [], [0] * (lane.hi + 1)
    for atom, coefficient in terms:
        if varying.isdisjoint(atom.vars) and not any(b.scope == "local" for b in atom.buffers):
            shared.append((atom, coefficient))
        elif (table := tabulate(atom, lane)) is not None:
            offsets = [total + coefficient * entry for total, entry in zip(offsets, table, strict=True)]
        else:
            return None
    return arith.from_terms(shared, offset), tuple(offsets)
