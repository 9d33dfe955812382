"""What one variant of a kernel assumes about its arguments, for the launcher to check."""

from collections.abc import Iterable, Sequence

from zellige.ir import Buffer, Const, Expr, Kernel, Var, arith, walk
from zellige.runtime.backend import Caveats, kernel_arguments
from zellige.simt.addresses import Addresses


class Assumptions:
    def __init__(self, kernel: Kernel, caveats: Caveats, addresses: Addresses) -> None:
        self.arguments, self._caveats, self._addresses = kernel_arguments(kernel), caveats, addresses
        self._positions = {argument: position for position, argument in enumerate(self.arguments)}
        self.alignments: dict[int, int] = {}
        self.disjoint: set[tuple[int, int]] = set()

    def can_align(self, buffer: Buffer, indices: Sequence[Expr], elems: int) -> bool:
        """Whether the element starts a naturally aligned run of `elems`, given `assume_aligned`."""
        if buffer.scope != "global":
            return arith.known_factor(self._addresses.offset(buffer, indices)) % elems == 0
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
            self.alignments[position] = max(self.alignments.get(position, 1), align_bytes)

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
        self.disjoint.add((first, second))
        return False

    def is_constant(self, buffer: Buffer, written: Iterable[Buffer]) -> bool:
        """Whether `buffer` is global memory that no write to `written` changes."""
        others = [root for root in written if root.scope == "global"]
        if buffer.scope != "global" or buffer.root in others:
            return False
        return not any(self.may_overlap(buffer, root) for root in others)
