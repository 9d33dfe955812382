"""Refuses a call whose arguments overlap so that the result would depend on an order that nothing keeps.

Within a block, statements keep their order whatever overlaps. Blocks have none, and neither have the
elements of one tile operation or the iterations of one `T.Parallel`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zellige.errors import ArgumentError
from zellige.ir import Buffer, Expr, Kernel, Parallel, Region, Stmt, Var, While, arith, build, sampling, walk
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.sampling import Counter, Definitions, Path, Points
from zellige.runtime.host_code import HostCode, as_tuple
from zellige.runtime.signature import is_dense

_MOST_POINTS = 1 << 14
_MOST_REMEMBERED = 4096


@functools.lru_cache(maxsize=256)  # Each pair of a kernel's buffers asks.
def span_bytes(buffer: Buffer) -> Expr:
    """The distance from a buffer's first byte to the one after its last, if it is not empty."""
    last = arith.dot([arith.sub(extent, 1) for extent in buffer.shape], buffer.strides)
    elements = arith.product(buffer.shape) if is_dense(buffer) else arith.add(last, 1)
    return arith.ceildiv(arith.mul(elements, buffer.dtype.bits), 8)


def overlap_test(code: HostCode, a: Buffer, b: Buffer) -> str:
    below, above = code.expr(arith.mul(span_bytes(b), -1)), code.expr(span_bytes(a))
    return f"{below} < {code.name(b)} - {code.name(a)} < {above}"


def suspect_overlaps(
    code: HostCode, kernel: Kernel, buffers: Sequence[Buffer], tested: list[str]
) -> list[str]:
    """Tests of which one is true where `OverlapCheck` may object, but for those `tested` already."""
    accesses, tests = walk.accesses(kernel.body), []
    for a, b in itertools.combinations((b for b in buffers if b is not ADDRESS_SPACE), 2):
        own = [access for access in accesses if access.buffer.root in (a, b)]
        if any(access.is_write for access in own) and overlap_test(code, a, b) not in tested:
            forms = {(x.indices, x.extents, x.buffer.strides, x.buffer.dtype.bits) for x in own}
            in_place = f" and {code.name(a)} != {code.name(b)}" if len(forms) == 1 else ""
            tests.append(overlap_test(code, a, b) + in_place)
    return tests


class _Touch(NamedTuple):
    access: walk.Access
    path: Path
    loop: Stmt | None
    """The parallel loop or the tile operation that it is part of."""
    lanes: tuple[Var, ...]


def _touches(kernel: Kernel) -> Iterator[_Touch]:
    loops = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, Parallel)]
    around = {stmt: loop for loop in loops for stmt in walk.statements(loop.body)}
    for stmt, path in sampling.paths(kernel.body, sampling.launch_path(kernel)):
        loop, accesses = around.get(stmt), walk.own_accesses(stmt)
        certain = {(load.buffer, load.indices) for load in walk.certain_loads(stmt)}
        for access in accesses:
            if access.extents is None and (access.is_write or access[:2] in certain):
                yield _Touch(access, path, loop, loop.vars if loop else ())
        if walk.is_call(stmt, "copy", "atomic"):
            boxes = [box for box in stmt.args if isinstance(box, Region)]
            own = tuple(arith.counter("i", extent) for extent in boxes[0].tile_shape)
            inside = (*path, *(Counter(var, arith.lift(var.hi + 1)) for var in own))
            for box in boxes:
                access = walk.Access(box.buffer, build.element_indices(box, own), box is boxes[0], stmt)
                yield _Touch(access, inside, loop or stmt, loop.vars if loop else own)


class OverlapCheck:
    """Looks for a witness once for each way in which arguments overlap, and each magnitude of their sizes."""

    def __init__(self, kernel: Kernel, state: Sequence[Buffer | Var]) -> None:
        self._kernel, self._state = kernel, state
        self._passed: set[tuple[Any, ...]] = set()
        code, written = HostCode(), walk.written_roots(kernel.body)
        buffers = [item for item in state if isinstance(item, Buffer) and item is not ADDRESS_SPACE]
        self._pairs = [(a, b) for a, b in itertools.permutations(buffers, 2) if a in written]
        parts = [
            f"{code.name(b)} - {code.name(a)} if {overlap_test(code, a, b)} else None" for a, b in self._pairs
        ]
        parts += [f"{code.name(item)}.bit_length()" for item in state if isinstance(item, Var)]
        code.line(f"return {as_tuple(parts)}")
        self._key = code.finish(", ".join(map(code.name, state)))

    def __call__(self, *state: int) -> None:
        if (key := self._key(*state)) in self._passed:
            return
        given = {item: value for item, value in zip(self._state, state, strict=True) if isinstance(item, Var)}
        gaps = {pair: gap for pair, gap in zip(self._pairs, key, strict=False) if gap is not None}
        for write, other in itertools.permutations(_touches(self._kernel), 2):
            a, b = write.access.buffer.root, other.access.buffer.root
            if write.access.is_write and (a, b) in gaps and self._race(write, other, gaps[a, b], given):
                raise ArgumentError(
                    f"the arguments {a.name!r} and {b.name!r} overlap: {self._kernel.name} writes elements "
                    f"of {a.name} that it uses as {b.name} at the same time",
                    write.access.stmt.span,
                    hint="pass a copy of one of them",
                )
        if len(self._passed) >= _MOST_REMEMBERED:
            self._passed.clear()
        self._passed.add(key)

    def _race(self, write: _Touch, other: _Touch, gap_bytes: int, given: Mapping[Any, int]) -> bool:
        kernel, touches = self._kernel, (write, other)
        if other.access.is_write and all(walk.is_call(touch.access.stmt, "atomic") for touch in touches):
            return False
        # Blocks that can wait for each other may have put themselves in order.
        may_wait = walk.holds(kernel.body, While)
        lanes = write.lanes if write.loop is other.loop else ()
        units = lanes if may_wait else (*kernel.blocks, *lanes)
        widest_bits, sides = max(touch.access.buffer.dtype.bits for touch in touches), []
        for touch, origin_bytes in zip(touches, (0, gap_bytes), strict=True):
            buffer, indices = touch.access[:2]
            bits = arith.mul_add(walk.offset(touch.access), buffer.dtype.bits, 8 * origin_bytes)
            conditions = [step for step in touch.path if isinstance(step, Expr)]
            needed = self._definitions.inputs([bits, *conditions]).union(units)
            counters = [step for step in touch.path if isinstance(step, Counter) and step.var in needed]
            path: Path = *counters, *conditions, *build.bounds_checks(buffer, indices)
            points = Points(path, self._definitions, given, _MOST_POINTS)
            if not points.is_certain or (place := points.value(arith.floordiv(bits, widest_bits))) is None:
                return False
            sides.append(points.columns(place, *map(points.value, units)))
        return sampling.crosses(sides[0], sides[1], units=len(units))

    @functools.cached_property
    def _definitions(self) -> Definitions:
        return Definitions(self._kernel.body)
