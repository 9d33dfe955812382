"""Addresses, and what one variant of a kernel assumes about its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from zellige.dtypes import DType
from zellige.errors import Located, Span
from zellige.ir import Buffer, Const, Expr, Kernel, Stmt, Var, arith, build, walk
from zellige.layout.swizzle import Swizzle
from zellige.runtime.backend import Caveats, kernel_arguments

VECTOR_BITS = 128
WORD_BITS = 32


class Memory:
    """Turns indices into flat offsets, and records each assumption that the launcher must check."""

    def __init__(self, kernel: Kernel, caveats: Caveats) -> None:
        self.arguments = kernel_arguments(kernel)
        self.swizzles: dict[Buffer, Swizzle] = {}
        self.shared_alignments: dict[Buffer, int] = {}
        self._caveats = caveats
        self._positions = {argument: position for position, argument in enumerate(self.arguments)}
        self._alignments: dict[int, int] = {}
        self._disjoint: set[tuple[int, int]] = set()
        self._flat: dict[tuple[Buffer, DType], Buffer] = {}
        self._register_roots: dict[Buffer, Buffer] = {}
        self._notes: dict[tuple[str, Span | None], None] = {}
        self.stages: dict[Buffer, int] = {}
        """How many copies a pipeline keeps of each tile that it loads ahead."""

    @property
    def alignments(self) -> tuple[tuple[int, int], ...]:
        return tuple(sorted(self._alignments.items()))

    @property
    def disjoint(self) -> tuple[tuple[int, int], ...]:
        return tuple(sorted(self._disjoint))

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(Located(*note) for note in self._notes)

    def note(self, text: str, span: Span | None = None) -> None:
        """Record a choice for `explain`."""
        self._notes[text, span] = None

    def flat(self, buffer: Buffer, dtype: DType | None = None) -> Buffer:
        """The one-dimensional view of `buffer`'s storage that thread IR accesses."""
        root, dtype = buffer.root, dtype or buffer.dtype
        if root.scope in ("fragment", "local"):
            if root not in self._register_roots:
                registers = register_array(root.name, root.dtype, root.size, root.span)
                self._register_roots[root] = self._register_roots[registers] = registers
            root = self._register_roots[root]
            if dtype == root.dtype:
                return root
        if (root, dtype) not in self._flat:
            size = 1 if root.scope == "global" else root.size_bytes * 8 // dtype.bits
            self._flat[root, dtype] = build.buffer(root.name, dtype, (size,), root.scope, root, root.span)
        return self._flat[root, dtype]

    def is_flat(self, buffer: Buffer) -> bool:
        return self._flat.get((buffer.root, buffer.dtype)) is buffer

    def offset(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        if swizzle := self.swizzles.get(buffer):
            return swizzle.offset(buffer, indices)
        return arith.dot(indices, buffer.strides)

    def can_align(self, buffer: Buffer, indices: Sequence[Expr], elems: int) -> bool:
        """Whether the element starts a naturally aligned run of `elems`, given `assume_aligned`."""
        if buffer.scope != "global":
            return arith.known_factor(self.offset(buffer, indices)) % elems == 0
        if self._positions[buffer.root] in self._caveats.unaligned:
            return False
        return all(
            arith.known_factor(arith.mul(index, stride)) % elems == 0 or self._is_checked(buffer, stride)
            for index, stride in zip(indices, buffer.strides, strict=True)
        )

    def _is_checked(self, buffer: Buffer, stride: Expr) -> bool:
        root = buffer.root
        return not isinstance(stride, Const) and stride in root.strides and buffer.dtype == root.dtype

    def assume_aligned(self, buffer: Buffer, elems: int) -> None:
        if buffer.scope == "global":
            position = self._positions[buffer.root]
            align_bytes = -(-elems * buffer.dtype.bits // 8)
            self._alignments[position] = max(self._alignments.get(position, 1), align_bytes)

    def as_aligned(self, buffer: Buffer, condition: Expr, elems: int) -> Expr:
        """`condition`, with the strides that `assume_aligned` has checked written as multiples of `elems`."""
        multiples = {
            stride: arith.mul(arith.floordiv(stride, elems), elems)
            for stride in buffer.strides
            if isinstance(stride, Var) and self._is_checked(buffer, stride)
        }
        return walk.substitute(condition, multiples)

    def may_overlap(self, a: Buffer, b: Buffer) -> bool:
        """Whether two global buffers may share memory. A "no" becomes a check at every launch."""
        if a.root is b.root or self._caveats.aliased:
            return True
        first, second = sorted((self._positions[a.root], self._positions[b.root]))
        self._disjoint.add((first, second))
        return False

    def is_constant(self, buffer: Buffer, written: Sequence[Buffer]) -> bool:
        """Whether `buffer` is global memory that no write to `written` changes."""
        others = [root for root in written if root.scope == "global"]
        if buffer.scope != "global" or buffer.root in others:
            return False
        return not any(self.may_overlap(buffer, root) for root in others)


def register_array(name: str, dtype: DType, size: int, span: Span | None = None) -> Buffer:
    """A local buffer of whole registers, so that it can be viewed as words."""
    per_word = max(WORD_BITS // dtype.bits, 1)
    return build.buffer(
        name, dtype, (size if size == 1 else -(-size // per_word) * per_word,), "local", span=span
    )


def written_in_order(block: Sequence[Stmt]) -> list[Buffer]:
    return list(dict.fromkeys(access.buffer.root for access in walk.accesses(block) if access.is_write))
