"""From the indices of a buffer to an offset in its flat storage."""

from collections.abc import Sequence

from zellige.dtypes import DType
from zellige.errors import Span
from zellige.ir import Buffer, Expr, arith, build
from zellige.layout.swizzle import Swizzle

VECTOR_BITS = 128
WORD_BITS = 32


class Addresses:
    def __init__(self) -> None:
        self.swizzles: dict[Buffer, Swizzle] = {}
        self.shared_alignments: dict[Buffer, int] = {}
        self.stages: dict[Buffer, int] = {}
        """How many copies a pipeline keeps of each tile that it loads ahead."""
        self._flat: dict[tuple[Buffer, DType], Buffer] = {}
        self._register_roots: dict[Buffer, Buffer] = {}

    def flat(self, buffer: Buffer, dtype: DType | None = None) -> Buffer:
        """The one-dimensional view of `buffer`'s storage that thread IR accesses."""
        root, dtype = buffer.root, dtype or buffer.dtype
        if not root.in_memory:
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
        swizzle = self.swizzles.get(buffer)
        return swizzle.offset(buffer, indices) if swizzle else arith.dot(indices, buffer.strides)

    def unpermuted_offset(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        """For an instruction that applies the swizzle by itself."""
        swizzle = self.swizzles.get(buffer)
        return swizzle.unpermuted_offset(buffer, indices) if swizzle else arith.dot(indices, buffer.strides)


def register_array(name: str, dtype: DType, size: int, span: Span | None = None) -> Buffer:
    """A local buffer of whole registers, so that it can be viewed as words."""
    per_word = max(WORD_BITS // dtype.bits, 1)
    padded = size if size == 1 else -(-size // per_word) * per_word
    return build.buffer(name, dtype, (padded,), "local", span=span)
