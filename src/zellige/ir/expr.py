"""Expressions and the buffers they read.

Expressions are pure and immutable. They compare by structure; variables and buffers by identity.
Make them with `zellige.ir.build` and `zellige.ir.arith`, which keep them in normal form.
Subexpressions are shared, so a recursive walk should memoise.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

from zellige import dtypes
from zellige.dtypes import DType
from zellige.errors import Span

_NOTHING: frozenset[Any] = frozenset()
_serial = itertools.count()
Bounds = tuple[int, int]


class Expr:
    """A scalar value.

    `lo` and `hi` bound an integer or boolean value, inclusively, wherever the expression is
    evaluated. `vars` and `buffers` are what it mentions and loads from; being sets, they must not
    decide any order. `size` counts its nodes as a tree. `key` identifies it, in a deterministic order.
    """

    __slots__ = ("_hash", "args", "buffers", "dtype", "hi", "key", "lo", "size", "vars")

    dtype: DType
    args: tuple[Expr, ...]
    lo: int
    hi: int
    vars: frozenset[Var]
    buffers: frozenset[Buffer]
    size: int
    key: tuple[Any, ...]
    _hash: int

    def _adopt(self, dtype: DType, args: tuple[Expr, ...], bounds: Bounds | None) -> None:
        self.dtype, self.args = dtype, args
        self.lo, self.hi = bounds or ((0, 0) if dtype.kind == "float" else (dtype.lowest, dtype.highest))
        variables, buffers, size = _NOTHING, _NOTHING, 1
        for arg in args:
            size += arg.size
            if arg.vars:
                variables = variables | arg.vars if variables else arg.vars
            if arg.buffers:
                buffers = buffers | arg.buffers if buffers else arg.buffers
        self.vars, self.buffers, self.size = variables, buffers, size

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Expr) and self._hash == other._hash and self.key == other.key

    def __repr__(self) -> str:
        from zellige.ir.printer import show

        return show(self)


class Const(Expr):
    """A literal. A float's `value` is already rounded to its dtype."""

    __slots__ = ("value",)
    __match_args__ = ("value",)

    def __init__(self, value: Any, dtype: DType) -> None:
        self.value = value
        is_float = dtype.kind == "float"
        self._adopt(dtype, (), None if is_float else (int(value), int(value)))
        self.key = (0, str(dtype), value.hex() if is_float else value)
        self._hash = hash(self.key)


class Var(Expr):
    """A name bound once: by a `Let`, a loop, a kernel, a call's result or the function's signature."""

    __slots__ = ("is_data", "name")

    def __init__(self, name: str, dtype: DType = dtypes.index, bounds: Bounds | None = None) -> None:
        self._adopt(dtype, (), bounds)
        self.name, self.is_data = name, dtype != dtypes.index or self.lo < 0
        """Whether it may really reach its bounds, as a size or a counter does not."""
        self.key = (1, next(_serial))
        self._hash = hash(self.key)
        self.vars = frozenset((self,))


class Op(Expr):
    """A scalar operation from the table `zellige.ir.ops.SCALAR`."""

    __slots__ = ("attr", "op")
    __match_args__ = ("op", "args")

    def __init__(
        self,
        op: str,
        args: tuple[Expr, ...],
        dtype: DType,
        bounds: Bounds | None = None,
        attr: str | None = None,
    ) -> None:
        self.op, self.attr = op, attr
        self._adopt(dtype, args, bounds)
        self.key = (2, tuple(arg.key for arg in args), op, str(dtype), attr or "")
        self._hash = hash((op, args, dtype, attr))


class Sum(Expr):
    """The index `offset + Σ coefficient · atom`. Atoms are distinct, sorted, and no sum or constant."""

    __slots__ = ("offset", "terms")
    __match_args__ = ("terms", "offset")

    def __init__(self, terms: tuple[tuple[Expr, int], ...], offset: int) -> None:
        self.terms, self.offset = terms, offset
        lo = hi = offset
        for atom, coefficient in terms:
            lo += coefficient * (atom.lo if coefficient > 0 else atom.hi)
            hi += coefficient * (atom.hi if coefficient > 0 else atom.lo)
        self._adopt(dtypes.index, tuple(atom for atom, _ in terms), (lo, hi))
        self.key = (3, tuple((atom.key, coefficient) for atom, coefficient in terms), offset)
        self._hash = hash((terms, offset))


class Load(Expr):
    """One element of a buffer, read when the statement that holds the expression runs.

    In tile IR a global load that is out of range on any axis gives zero.
    """

    __slots__ = ("buffer",)
    __match_args__ = ("buffer", "args")

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...]) -> None:
        self.buffer = buffer
        self._adopt(buffer.dtype, indices, None)
        self.buffers = self.buffers | {buffer}
        self.key = (4, buffer.serial, tuple(index.key for index in indices))
        self._hash = hash((buffer.serial, indices))

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.args


Scope = Literal["global", "shared", "fragment", "local"]


class Buffer:
    """An array. Strides count elements; two float4 elements share a byte, the even one in the low half.

    A `shared` or `fragment` buffer is one tile per block and a `local` one is private to each
    thread. These three are dense, have constant shapes, start uninitialised and need no declaration.
    A view names its `base`, whose storage it shares from the first byte on.
    """

    __slots__ = ("base", "dtype", "name", "scope", "serial", "shape", "span", "strides")

    def __init__(
        self,
        name: str,
        dtype: DType,
        shape: tuple[Expr, ...],
        strides: tuple[Expr, ...],
        scope: Scope,
        base: Buffer | None = None,
        span: Span | None = None,
    ) -> None:
        self.name, self.dtype, self.shape, self.strides, self.scope = name, dtype, shape, strides, scope
        self.base = base and base.root
        self.span = span
        self.serial = next(_serial)

    @property
    def root(self) -> Buffer:
        """The buffer that owns the storage."""
        return self.base or self

    @property
    def in_memory(self) -> bool:
        """Whether other threads can reach it."""
        return self.scope in ("shared", "global")

    def twin(self, name: str, base: Buffer | None) -> Buffer:
        """Another buffer of this form. If this is a view, `base` is what the twin views."""
        return Buffer(name, self.dtype, self.shape, self.strides, self.scope, base, self.span)

    @property
    def static_shape(self) -> tuple[int, ...]:
        return tuple(static(extent) for extent in self.shape)

    @property
    def size(self) -> int:
        """The number of elements, for a constant shape."""
        return math.prod(self.static_shape)

    @property
    def size_bytes(self) -> int:
        return -(-self.size * self.dtype.bits // 8)

    def __repr__(self) -> str:
        return f"<{self.scope} {self.name}: {self.dtype}{list(self.shape)}>"


@dataclass(frozen=True, slots=True)
class Region:
    """A box in a buffer: along each axis, `extent` elements from `start`, `step` apart."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    extents: tuple[int, ...]
    steps: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def origin(self) -> Load:
        return Load(self.buffer, self.starts)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The extents other than 1. Copies pair these axes in order."""
        return tuple(extent for extent in self.extents if extent != 1)


def static(expr: Expr) -> int:
    """The value of an index that must be constant by now."""
    assert isinstance(expr, Const), f"{expr} is not a constant"
    return int(expr.value)
