"""ldmatrix, stmatrix, mma and wgmma, from the fragment tables and descriptor format of the PTX manual.

Nothing here comes from `zellige.layout`, or one mistake would pass on both sides. In every fragment,
lane `4 * g + t` of a warp holds the t-th 32 bits of row `g` of a matrix of 8 rows by 16 bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from zellige import dtypes
from zellige.cuda.isa import WARP, WARPGROUP
from zellige.cuda.sim.collectives import CONVERGENCE, WARPGROUP_CONVERGENCE, require_whole_warps
from zellige.cuda.sim.copies import CHUNK_BYTES, swizzled
from zellige.cuda.sim.expressions import Expressions
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.memory import WORDS, as_bytes, as_words, filled
from zellige.cuda.sim.operands import CompiledRegion, Instruction, Parts, region_operands, scalar_operand
from zellige.cuda.sim.ordering import Actors
from zellige.dtypes import DType
from zellige.interpreter.scalars import Array, numpy_type
from zellige.ir import Call

_WARPS_PER_WARPGROUP = WARPGROUP // WARP
_WGMMA_ROWS = 64
_SWIZZLE_BYTES = (0, 128, 64, 32)
_DESCRIPTOR_FIELDS = 0x3FFF << 16 | 0x3FFF << 32 | 3 << 62
_TFLOAT32_BITS = np.uint32(0xFFFFE000)

Matrix = tuple[Array, Array]
"""Elements as unsigned words, and their undefined bits or None."""


def _both(arrange: Callable[[Array], Array], pair: Matrix) -> Matrix:
    return arrange(pair[0]), None if pair[1] is None else arrange(pair[1])


def _matrix_move(expressions: Expressions, call: Call) -> Parts:
    is_load, transposes = call.op == "ldmatrix", call.attrs.get("transpose", False)
    first, second = region_operands(expressions, call)
    registers, address = (first, second) if is_load else (second, first)
    count = registers.bits // 32
    assert count in (1, 2, 4), f"{call} moves {registers.bits} bits a thread"

    def to_registers(rows: Array) -> Array:
        matrices = as_bytes(rows).view(np.uint16).reshape(-1, count, 8, 8)
        matrices = matrices.swapaxes(2, 3) if transposes else matrices
        by_lane = matrices.reshape(-1, count, WARP, 2).swapaxes(1, 2)
        return np.ascontiguousarray(by_lane).reshape(-1, 2 * count).view(np.uint8)

    def to_rows(data: Array) -> Array:
        matrices = data.view(np.uint16).reshape(-1, WARP, count, 2).swapaxes(1, 2).reshape(-1, count, 8, 8)
        matrices = matrices.swapaxes(2, 3) if transposes else matrices
        return as_words(np.ascontiguousarray(matrices).reshape(-1, 8).view(np.uint8))

    def rows_of(group: Group) -> tuple[Array, Actors]:
        """Lanes 8 * m to 8 * m + 7 give the rows of matrix m."""
        require_whole_warps(group, call.op)
        giving = slice(None) if count == 4 else group.threads % WARP < 8 * count
        return address.offsets_bits(group)[giving], Actors(group.lanes[giving], group.threads[giving])

    def load(group: Group) -> None:
        # No lane has its registers before the whole warp has come and read, so this orders the lanes.
        clocks, (offsets, actors) = group.machine.clocks, rows_of(group)
        clocks.learn(group.warps, group.threads, clocks.now)
        rows = address.read_memory(group, offsets, 128, actors)
        clocks.known[group.warps, group.threads] = clocks.now
        registers.write_registers(group, *_both(to_registers, rows))

    def store(group: Group) -> None:
        """Each lane writes its own registers, in no order with the others."""
        machine, (offsets, giving) = group.machine, rows_of(group)
        machine.shared.locate(address.buffer, offsets, 128, giving.lanes, "write")
        machine.count_traffic(address.buffer, offsets, 128, giving)
        bits = 16 if transposes else 32

        def pieces(data: Array) -> Array:
            return to_rows(data).view(WORDS[bits]).reshape(len(offsets), -1)

        lanes = pieces(np.repeat(group.lanes.astype(np.uint16), 2 * count)).astype(np.int64) & 0xFFFF
        writers = Actors(lanes, machine.clocks.thread_of[lanes])
        places = offsets[:, None] + np.arange(0, 128, bits)
        address.write_memory(group, places, bits, writers, *_both(pieces, registers.read_registers(group)))

    return [CONVERGENCE, load if is_load else store]


def _a_matrix(operand: CompiledRegion, data: Array) -> Array:
    """(warp, 16, K): registers 0 to 3 hold the top left, bottom left, top right and bottom right."""
    elements = data.view(WORDS[operand.dtype.bits]).reshape(
        len(data) // WARP, 8, 4, operand.bits // 64, 2, -1
    )
    return elements.transpose(0, 4, 1, 3, 2, 5).reshape(len(elements), 16, -1)


def _b_matrix(operand: CompiledRegion, data: Array) -> Array:
    """(warp, 8, K): each register holds the next 16 bytes of K."""
    elements = data.view(WORDS[operand.dtype.bits]).reshape(len(data) // WARP, 8, 4, operand.bits // 32, -1)
    return elements.transpose(0, 1, 3, 2, 4).reshape(len(elements), 8, -1)


def _c_matrix(operand: CompiledRegion, data: Array) -> Array:
    """(warp, 16, N): for each 8 columns, two of row g and then two of row g + 8."""
    elements = data.view(WORDS[operand.dtype.bits]).reshape(len(data) // WARP, 8, 4, -1, 2, 2)
    return elements.transpose(0, 4, 1, 3, 2, 5).reshape(len(elements), 16, -1)


def _spread_out(kept: Matrix, dtype: DType, metadata: CompiledRegion, group: Group, by_wgmma: bool) -> Matrix:
    """The dense rows of a sparse matrix. A group of four places, or two of 32 bits, has 4 bits of metadata.

    With 8-bit elements, lanes `4 * g` and `4 * g + 2` describe row g, and the odd lanes row g + 8. Otherwise
    lanes `4 * g` and `4 * g + 1` do, with row g in their low halves.
    """

    def fields(data: Array) -> Array:
        nibbles = np.stack((data & 15, data >> 4), -1).reshape(-1, 8, 4, 8)
        if dtype.bits == 8:
            by_row = nibbles.reshape(-1, 8, 2, 2, 8).transpose(0, 3, 1, 2, 4)
        else:
            by_row = nibbles[:, :, :2].reshape(-1, 8, 2, 2, 4).transpose(0, 3, 1, 2, 4)
        return by_row.reshape(*kept[0].shape[:2], -1)

    field, undefined = _both(fields, metadata.read_registers(group, by_wgmma))
    is_unknown = np.zeros(field.shape, bool) if undefined is None else undefined != 0
    is_valid = np.isin(field, (0b0100, 0b1110)) if dtype.bits == 32 else field & 3 != field >> 2
    if (is_wrong := ~is_valid & ~is_unknown).any():
        message = (
            f"{metadata.buffer.name} holds the bits {field[is_wrong][0]:04b}, which are no sparse metadata"
        )
        raise group.machine.fault(message, group.lanes[np.argmax(is_wrong.any(2)) // 16 * WARP])
    places = (field[..., None] >> 1 & 1) if dtype.bits == 32 else np.stack((field & 3, field >> 2), -1)
    dense = np.zeros((*field.shape, 2 * places.shape[-1]), kept[0].dtype)
    np.put_along_axis(dense, places, kept[0].reshape(places.shape), -1)
    unknown = is_unknown if kept[1] is None else np.concatenate((is_unknown, kept[1] != 0), -1)
    return dense.reshape(*field.shape[:2], -1), unknown if unknown.any() else None


def _c_registers(matrix: Array) -> Array:
    by_lane = matrix.reshape(-1, 2, 8, matrix.shape[-1] // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    return np.ascontiguousarray(by_lane).reshape(len(by_lane) * WARP, -1).view(np.uint8)


@functools.cache
def _value_table(dtype: DType) -> Array:
    return np.arange(1 << dtype.bits).astype(WORDS[dtype.bits]).view(numpy_type(dtype)).astype(np.float32)


def _values(words: Array, dtype: DType) -> Array:
    return (words & _TFLOAT32_BITS).view(np.float32) if dtype.bits == 32 else _value_table(dtype).take(words)


def _multiply(a: Matrix, b: Matrix, c: Matrix, keep: Array, types: tuple[DType, DType, DType]) -> Matrix:
    """`c * keep + a @ b.T` on stacks of matrices. Sums of 32 products of 8-bit integers fit in float32."""
    product = _values(a[0], types[0]) @ _values(b[0], types[1]).swapaxes(1, 2)
    old = c[0].reshape(product.shape).view(numpy_type(types[2]))
    product = product if types[2].is_float else product.astype(old.dtype)
    total = (product + (old if keep.all() else np.where(keep, old, 0))).astype(old.dtype, copy=False)
    undefined = np.False_ if c[1] is None else (c[1].reshape(product.shape) != 0) & keep
    if a[1] is not None:
        undefined = undefined | a[1].any(2)[:, :, None]
    if b[1] is not None:
        undefined = undefined | b[1].any(2)[:, None, :]
    return total, filled(np.broadcast_to(undefined, total.shape), types[2].bits) if undefined.any() else None


def _types(call: Call) -> tuple[DType, DType, DType]:
    c, a, b = (call.region(position).dtype for position in range(3))
    fits = a.bits == b.bits and a.is_float == b.is_float and (a.bits == 8 or a == b or a.bits == 32)
    sums = dtypes.float32 if a.is_float else dtypes.int32
    is_narrow = call.op == "mma" and c == a == dtypes.float16
    assert fits and (c == sums or is_narrow), f"no {call.op} gives {c} from {a}, {b}"
    return a, b, c


def _mma(expressions: Expressions, call: Call) -> Parts:
    c, a, b, *metadata = region_operands(expressions, call)
    types, shapes = _types(call), ((128, 128),) if metadata else ((128, 64), (64, 32))
    assert c.count == 4 and (a.bits, b.bits) in shapes, f"{call} has the wrong number of registers"

    def run(group: Group) -> None:
        require_whole_warps(group, "mma")
        left = _both(functools.partial(_a_matrix, a), a.read_registers(group))
        left = _spread_out(left, a.dtype, metadata[0], group, False) if metadata else left
        right = _both(functools.partial(_b_matrix, b), b.read_registers(group))
        old = _both(functools.partial(_c_matrix, c), c.read_registers(group))
        c.write_registers(group, *_both(_c_registers, _multiply(left, right, old, np.True_, types)))

    return [CONVERGENCE, run]


class _Descriptor:
    """A wgmma operand of `rows` by `depth` bytes in shared memory, as the 16-byte chunks that hold it.

    A core matrix is 8 chunks, one swizzle span apart. With K contiguous, core matrices are a stride
    offset apart along the rows. With rows contiguous, they are that far apart along K, and spans are a
    leading offset apart along the rows. Without a swizzle, the leading offset is the step along K.
    """

    def __init__(
        self, operand: CompiledRegion, bits: int, is_transposed: bool, rows: int, depth: int
    ) -> None:
        assert not bits & ~_DESCRIPTOR_FIELDS, f"the descriptor {bits:#x} has an address or a base offset"
        assert operand.dtype.bits == 16 or not is_transposed, "only 16-bit operands can be transposed"
        self.operand, self.is_transposed, self.rows = operand, is_transposed, rows
        leading, stride = (CHUNK_BYTES * (bits >> shift & 0x3FFF) for shift in (16, 32))
        self.swizzle_bytes = span = _SWIZZLE_BYTES[bits >> 62]
        if not is_transposed:
            assert not 0 < span < depth, f"{depth} bytes along K do not fit a swizzle of {span}"
            row, k = np.ogrid[:rows, : depth // CHUNK_BYTES]
            row_step, k_step = (span, CHUNK_BYTES) if span else (CHUNK_BYTES, leading)
            offsets = row // 8 * stride + row % 8 * row_step + k * k_step
        elif span:
            k, byte = np.ogrid[: depth // 2, : 2 * rows : CHUNK_BYTES]
            offsets = k // 8 * stride + k % 8 * span + byte // span * leading + byte % span
        else:
            k, chunk = np.ogrid[: depth // 2, : rows // 8]
            offsets = k // 8 * leading + k % 8 * CHUNK_BYTES + chunk * stride
        self.offsets = offsets

    def _arrange(self, chunks: Array) -> Array:
        elements = chunks.view(WORDS[self.operand.dtype.bits])
        if self.is_transposed:
            return elements.reshape(len(chunks), -1, self.rows).swapaxes(1, 2)
        return elements.reshape(len(chunks), self.rows, -1)

    def read(self, group: Group, is_split: bool) -> Matrix:
        """(warpgroup, rows, K). Each warp reads all of it, or if `is_split` its own 16 rows."""
        starts = self.operand.offsets_bits(group).reshape(-1, WARPGROUP) // 8
        if (differs := starts != starts[:, :1]).any():
            message = f"the threads of a warpgroup give wgmma different parts of {self.operand.buffer.name}"
            raise group.machine.fault(message, group.lanes[np.argmax(differs)])
        offsets = 8 * swizzled(starts[:, :1, None] + self.offsets, self.swizzle_bytes)
        lanes = group.lanes[::WARP].reshape(-1, _WARPS_PER_WARPGROUP)
        if is_split:
            lanes = np.repeat(lanes, offsets.shape[1 + self.is_transposed] // _WARPS_PER_WARPGROUP, 1)
            lanes = np.expand_dims(lanes, 1 if self.is_transposed else 2)
        else:
            lanes = lanes.T[:, :, None, None]
        actors = Actors(lanes, group.machine.clocks.first_wgmma + lanes // WARP, True, True)
        return _both(self._arrange, self.operand.read_memory(group, offsets, 128, actors))


def _wgmma(expressions: Expressions, call: Call) -> Parts:
    c, a, b, *metadata = region_operands(expressions, call)
    accumulate, types, columns = scalar_operand(expressions, call, 3), _types(call), 2 * c.count
    is_valid = columns % (16 if columns > 24 and not a.dtype.is_float else 8) == 0 and 8 <= columns <= 256
    assert is_valid, f"there is no wgmma of {a.dtype} with N = {columns}"
    assert a.buffer.scope == "shared" or a.bits == 128, f"{call} needs four registers of a"

    def descriptor(operand: CompiledRegion, name: str, rows: int, depth: int) -> _Descriptor:
        is_transposed = call.attrs.get(f"transpose_{name}", False)
        return _Descriptor(operand, call.attrs[f"{name}_descriptor"], is_transposed, rows, depth)

    left = descriptor(a, "a", _WGMMA_ROWS, 32) if a.buffer.scope == "shared" else None
    right = descriptor(b, "b", columns, 64 if metadata else 32)

    def stacked(data: Array) -> Array:
        return _a_matrix(a, data).reshape(len(data) // WARPGROUP, _WGMMA_ROWS, -1)

    def run(group: Group) -> None:
        machine = group.machine
        keep = group.spread(accumulate(group))[::WARPGROUP, None, None].astype(bool)
        rows = left.read(group, True) if left else _both(stacked, a.read_registers(group, True))
        rows = _spread_out(rows, a.dtype, metadata[0], group, True) if metadata else rows
        old = _both(functools.partial(_c_matrix, c), c.read_registers(group, True))
        total = _multiply(rows, right.read(group, False), old, keep, types)
        c.write_registers(group, *_both(_c_registers, total), by_wgmma=True)
        for operand in (c, *metadata) if left else (c, a, *metadata):
            first = int(group.spread(operand.start(group))[0])
            file = machine.registers[operand.buffer.root]
            file.claim(group, operand.buffer, first, operand.count, machine.clocks.now)

    return [WARPGROUP_CONVERGENCE, run]


def _wgmma_fence(group: Group) -> None:
    for file in group.machine.registers.values():
        file.fence(group)


def _wgmma_wait(call: Call, group: Group) -> None:
    machine = group.machine
    machine.wgmmas.wait(group, call.attrs["pending"], machine.clocks.first_wgmma + group.threads // WARP)


INSTRUCTIONS: dict[str, Instruction] = {
    **{"ldmatrix": _matrix_move, "stmatrix": _matrix_move, "mma": _mma, "wgmma": _wgmma},
    "wgmma_fence": lambda expressions, call: [CONVERGENCE, _wgmma_fence],
    "wgmma_commit": lambda expressions, call: [CONVERGENCE, lambda group: group.machine.wgmmas.commit(group)],
    "wgmma_wait": lambda expressions, call: [CONVERGENCE, functools.partial(_wgmma_wait, call)],
}
