"""What every operation means, and what it reads and writes."""

import re
import sys
from dataclasses import KW_ONLY, dataclass
from typing import Literal

WARP = 32
"""The lanes that a shuffle or a vote spans, on every backend."""

MATH = frozenset(
    {"exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "tanh", "erf", "pow"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh"}
)
"""Float functions that are accurate to a few units in the last place, so backends may differ."""

SCALAR: dict[str, str] = {
    "add": "Integers wrap. A float add or sub may fuse with a mul that feeds it.",
    "sub": "As add.",
    "mul": "As add.",
    "ieee_add": "A float add that is rounded on its own.",
    "ieee_sub": "A float sub that is rounded on its own.",
    "ieee_mul": "A float mul that is rounded on its own.",
    "fma": "a * b + c with one rounding.",
    "div": "Float division, correctly rounded unless fast maths is on or `attr` is 'quick' (T.quick_div).",
    "floordiv": "Integer division as in Python. Dividing by zero gives 0, as does the remainder.",
    "floormod": "The remainder of floordiv.",
    "truncdiv": "Integer division as in C; zero as for floordiv.",
    "truncmod": "The remainder of truncdiv; on floats, C's fmod.",
    "neg": "Flips the sign of a float, zero included; wraps on integers.",
    "abs": "Clears the sign of a float; wraps on the least integer.",
    "min": "Ignores a NaN operand.",
    "max": "Ignores a NaN operand.",
    "min_nan": "NaN if either operand is.",
    "max_nan": "NaN if either operand is.",
    "copysign": "The magnitude of a with the sign of b.",
    "sqrt": "Correctly rounded unless fast maths is on.",
    "floor": "A float.",
    "ceil": "A float.",
    "trunc": "A float.",
    "round": "A float; ties go to even.",
    "bit_and": "On integers.",
    "bit_or": "On integers.",
    "bit_xor": "On integers, and on indices.",
    "bit_not": "On integers.",
    "shl": "A count that is negative, or the width or more, shifts every bit out.",
    "shr": "Arithmetic on signed types; counts as for shl.",
    "popcount": "The number of set bits.",
    "clz": "The number of leading zero bits.",
    "lt": "False if either operand is NaN.",
    "le": "False if either operand is NaN.",
    "eq": "False if either operand is NaN.",
    "ne": "True if either operand is NaN.",
    "and": "On booleans. b is not evaluated if a is false.",
    "or": "On booleans. b is not evaluated if a is true.",
    "not": "On booleans.",
    "select": "b if a, else c. The other side is not evaluated.",
    "cast": "Converts to the node's dtype, by the rule in zellige.dtypes.",
    "reinterpret": "The same bits as the node's dtype. float4 pairs with the low half of a uint8.",
    "pack": "Thread IR only. Casts float32 operands to the dtype `attr`; a uint32 holds them, first lowest.",
    **dict.fromkeys(("min_pairs", "max_pairs"), "Thread IR only. As fma_pairs, for a min or a max of two."),
    "fma_pairs": "Thread IR only. An fma of each half of three uint32, as the 16-bit floats `attr`.",
    "dot_bytes": "Thread IR only. c plus the products of the bytes of a and b, whose dtypes are `attr`.",
    **dict.fromkeys(sorted(MATH), "As in C."),
}
"""The operations of `Op`. Operands share one dtype, which is the result's unless the entry implies another.

Arithmetic on a narrow float is done in float32 and rounded back. Subnormals are kept.
"""

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
LAZY = frozenset({"select", "and", "or"})

Level = Literal["thread", "warp", "block", "tile"]
Ordered = Literal["warp", "block", "cluster", "grid", "named", "phase", "copies", "proxies"]
"""What an operation puts in order: the accesses of a warp, block, cluster or grid, of the threads at a named
barrier, or of those on either side of an mbarrier's phase; asynchronous copies; or the two proxies."""


_MOST_REGIONS = 32


@dataclass
class CallSpec:
    """An operation of `Call`.

    `level` says who runs it: each thread by itself, the threads of a warp or of a block together,
    or, for "tile", the block as one, with operands that are the same on every thread.
    `meaning` opens with its operands, and names its attributes as `attrs['name']`. The verifier holds calls
    to both. `in`, `out` or `inout` marks a `Region` that it reads, writes or both, and `?` an operand that
    may be left out. Those with `*` come any number of times, in turn.
    """

    level: Level
    meaning: str
    _: KW_ONLY
    has_effect: bool = False
    """Running it twice, or out of turn, can be seen even if its operands' memory ends up the same."""
    is_hint: bool = False
    """The program means the same without it."""
    blocks: bool = False
    """It may wait for other warps."""
    orders: Ordered | None = None
    proxy: Literal["generic", "async"] = "generic"
    """The path by which it reaches shared memory. Only a fence orders one with the other."""
    completed_by: str | None = None
    """The operation that waits for it, if its accesses go on after it returns."""
    address_bits: int | None = None
    """The narrowest access through an operand that only stands for an address in shared memory."""

    def __post_init__(self) -> None:
        names = re.findall(r"[^, ][^,]*", self.meaning[1 : self.meaning.index(")")])
        repeated = [name for name in names if "*" in name]
        marks = [name.split()[0] for name in names + repeated * _MOST_REGIONS]
        self.reads = {position for position, mark in enumerate(marks) if mark in ("in", "inout")}
        self.writes = {position for position, mark in enumerate(marks) if mark in ("out", "inout")}
        least = sum(name.split()[-1].isidentifier() for name in names)
        self.operands = range(least, sys.maxsize if repeated else len(names) + 1)
        """How many it may have."""
        self.attrs = frozenset(re.findall(r"attrs\['(\w+)'\]", self.meaning))

    @property
    def reports(self) -> bool:
        """Whether its effect is outside memory, as that of a print or an assertion is."""
        return self.has_effect and not self.writes

    @property
    def is_handshake(self) -> bool:
        """Whether it is one of the cheap steps by which a warp takes or hands back a buffer."""
        return self.orders in ("warp", "phase", "proxies")


MOST_EXTERN_OPERANDS = 16

CALLS: dict[str, CallSpec] = {
    "copy": CallSpec(
        "tile",
        "(out dst, in src), with equal tile shapes, distinct storage and neither local. Casts to dst's "
        "dtype. If attrs['async'], dst may be used only after an async_wait that covers its group. "
        "attrs['vector_width'] is a hint, as for Parallel; so is attrs['mask'], of ranks that copy one tile.",
    ),
    "reduce": CallSpec(
        "tile",
        "(inout dst, in src), both on chip. Folds src along its axis attrs['axis'] with attrs['op'] (add, "
        "min, max, min_nan, max_nan, bit_and, bit_or, bit_xor), in any order; the other axes pair with dst's "
        "as in a copy. Each element is first made absolute, without wrapping, if attrs['abs'], then cast to "
        "dst's dtype, or to float32 if that is a narrow float, which is then rounded once. Unless "
        "attrs['clear'], the old dst joins in.",
    ),
    "gemm": CallSpec(
        "tile",
        "(inout c, in a, in b, clear): c = (0 if clear else c) + op(a) @ op(b) on the last two axes of each "
        "region, with attrs['transpose_a'], attrs['transpose_b'] and the hint attrs['policy'] (square, rows, "
        "columns). Products are summed in any order, with at least the precision of c's dtype.",
    ),
    "print_tile": CallSpec("tile", "(in src): prints attrs['message'] and each element.", has_effect=True),
    "print": CallSpec(
        "thread",
        "(*values): prints the strings attrs['texts'] with the values between them.",
        has_effect=True,
    ),
    "assert": CallSpec(
        "thread",
        "(condition): stops the program with attrs['message'] unless it holds. If attrs['terse'], a GPU "
        "stops without the message.",
        has_effect=True,
    ),
    "assume": CallSpec("thread", "(condition): the user promises that it holds.", is_hint=True),
    "address": CallSpec("thread", "(tensor) -> (the address of its first byte,). On the host only."),
    "atomic": CallSpec(
        "thread",
        "(inout element, value, expected?) -> (old,) or (): combines one shared or global element with value "
        "by attrs['op'] (add, min, max, bit_or, bit_and, bit_xor, exchange), only reads it (load), or "
        "exchanges it if it has the bits of expected (cas). Out of range it does nothing and gives zero. If "
        "attrs['ordered'], no access of this thread moves across it.",
        has_effect=True,
    ),
    "extern": CallSpec(
        "thread",
        "(inout *operands) -> (result,) or (): calls the CUDA function attrs['name'], which attrs['source'] "
        "may define. A region is passed as its address. Other backends refuse it.",
        has_effect=True,
    ),
    "extern_reading": CallSpec(
        "thread",
        "(in *operands): as extern, with attrs['name'] and attrs['source'], but it writes through no "
        "address.",
        has_effect=True,
    ),
    "barrier": CallSpec(
        "block",
        "(): waits for the block's live threads, and orders their accesses. With attrs['id'] and "
        "attrs['count'], waits for that many threads at that named barrier.",
        blocks=True,
        orders="block",
    ),
    "block_any": CallSpec(
        "block",
        "(condition) -> (whether it holds on any live thread,). Also a barrier.",
        blocks=True,
        orders="block",
    ),
    "async_commit": CallSpec(
        "thread", "(): closes a group of the asynchronous copies issued so far.", orders="copies"
    ),
    "async_wait": CallSpec(
        "thread", "(): waits until at most attrs['pending'] groups are unfinished.", orders="copies"
    ),
    "warp_barrier": CallSpec(
        "warp", "(mask): waits for the lanes in the uint32 mask; orders their accesses.", orders="warp"
    ),
    "shuffle": CallSpec(
        "warp",
        "(value, lane, mask) -> (value on another lane,), as CUDA's shfl.sync with attrs['mode'] (idx, "
        "xor, up, down) and attrs['width'].",
    ),
    "ballot": CallSpec(
        "warp",
        "(condition, mask) -> (a uint32 with the lanes of mask where it holds,). If attrs['present'], it "
        "waits for no lane, and only those that are here vote.",
    ),
}
"""Backends add the instructions of their thread IR to this table."""
