"""ldmatrix, stmatrix, mma and wgmma, from the fragment tables and descriptor format of the PTX manual.

Nothing here comes from `zellige.layout`, or one mistake would pass on both sides. In every fragment,
lane `4 * g + t` of a warp holds the t-th 32 bits of row `g` of a matrix of 8 rows by 16 bytes.
"""

import functools

import numpy as np

from zellige import dtypes
from zellige.cuda.isa import WARP, WARPGROUP
from zellige.cuda.sim import barriers, copies
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.memory import Marked, arranged, as_bytes, filled
from zellige.cuda.sim.operands import CompiledRegion, Instruction, Operands
from zellige.cuda.sim.ordering import Actors
from zellige.dtypes import DType
from zellige.interpreter.memory import WORDS
from zellige.interpreter.scalars import Array, numpy_type
from zellige.ir import Call

_WARPS_PER_WARPGROUP = WARPGROUP // WARP
_WGMMA_ROWS = 64
_SWIZZLE_BYTES = (0, 128, 64, 32)
_DESCRIPTOR_FIELDS = 0x3FFF << 16 | 0x3FFF << 32 | 3 << 62
_TFLOAT32_BITS = np.uint32(0xFFFFE000)


def _require_whole_warps(op: Operands, group: Group) -> None:
    if not group.has_whole_warps:
        lane = group.lanes[np.argmax(np.bincount(group.warps)[group.warps] != WARP)]
        raise group.machine.fault(f"{op.call.op} needs all {WARP} threads of a warp", lane)


def _matrix_rows(address: CompiledRegion, words: CompiledRegion, group: Group) -> tuple[int, Array, Actors]:
    """The number of matrices, their rows' offsets, and who gives those: lanes 8 * m to 8 * m + 7 for m."""
    count = words.bits // 32
    assert count in (1, 2, 4), f"{group.machine.stmt} moves {words.bits} bits a thread"
    giving = slice(None) if count == 4 else group.threads % WARP < 8 * count
    return count, address.offsets_bits(group)[giving], Actors(group.lanes[giving], group.threads[giving])


def _ldmatrix(op: Operands, group: Group) -> None:
    (registers, address), clocks = op.regions, group.machine.clocks
    count, offsets, actors = _matrix_rows(address, registers, group)

    def to_registers(rows: Array) -> Array:
        matrices = as_bytes(rows).view(np.uint16).reshape(-1, count, 8, 8)
        matrices = matrices.swapaxes(2, 3) if op.attrs.get("transpose") else matrices
        by_lane = matrices.reshape(-1, count, WARP, 2).swapaxes(1, 2)
        return np.ascontiguousarray(by_lane).reshape(-1, 2 * count).view(np.uint8)

    # No lane has its registers before the whole warp has come and read, so this orders the lanes.
    clocks.learn(group.warps, group.threads, clocks.now)
    rows = group.machine.shared.read(address.buffer, offsets, 128, actors)
    clocks.known[group.warps, group.threads] = clocks.now
    registers.write_registers(group, arranged(to_registers, rows))


def _stmatrix(op: Operands, group: Group) -> None:
    """Each lane writes its own registers, in no order with the others."""
    (address, registers), machine, bits = op.regions, group.machine, 16 if op.attrs.get("transpose") else 32
    count, offsets, giving = _matrix_rows(address, registers, group)
    machine.shared.access(address.buffer, offsets, 128, giving, "write")

    def pieces(data: Array) -> Array:
        matrices = data.view(np.uint16).reshape(-1, WARP, count, 2).swapaxes(1, 2).reshape(-1, count, 8, 8)
        matrices = matrices.swapaxes(2, 3) if op.attrs.get("transpose") else matrices
        return np.ascontiguousarray(matrices).reshape(len(offsets), 8).view(WORDS[bits])

    lanes = pieces(np.repeat(group.lanes.astype(np.uint16), 2 * count)).astype(np.int64) & 0xFFFF
    writers = Actors(lanes, machine.clocks.thread_of[lanes])
    places, words = offsets[:, None] + np.arange(0, 128, bits), registers.read_registers(group)
    machine.shared.write(address.buffer, places, bits, writers, *arranged(pieces, words))


def _fragment(operand: CompiledRegion, group: Group, by_wgmma: bool, *registers: int) -> Marked:
    """Each warp's matrix. `registers` is the shape of a lane's elements: its parts of a row, of the row 8
    below if there is one, and the neighbours within each part."""

    def by_rows(data: Array) -> Array:
        elements = data.view(WORDS[operand.dtype.bits]).reshape(len(data) // WARP, 8, 4, *registers)
        return elements.transpose(0, 4, 1, 3, 2, 5).reshape(len(elements), 8 * registers[1], -1)

    return arranged(by_rows, operand.read_registers(group, by_wgmma))


def _a_matrix(operand: CompiledRegion, group: Group, by_wgmma: bool = False) -> Marked:
    """(warp, 16, K): registers 0 to 3 hold the top left, bottom left, top right and bottom right."""
    return _fragment(operand, group, by_wgmma, operand.bits // 64, 2, -1)


def _c_matrix(operand: CompiledRegion, group: Group, by_wgmma: bool = False) -> Marked:
    """(warp, 16, N): for each 8 columns, two of row g and then two of row g + 8."""
    return _fragment(operand, group, by_wgmma, -1, 2, 2)


def _spread_out(kept: Marked, dtype: DType, metadata: CompiledRegion, group: Group, by_wgmma: bool) -> Marked:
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

    field, undefined = arranged(fields, metadata.read_registers(group, by_wgmma))
    is_unknown = np.zeros(field.shape, bool) if undefined is None else undefined != 0
    is_valid = np.isin(field, (0b0100, 0b1110)) if dtype.bits == 32 else field & 3 != field >> 2
    if (is_wrong := ~is_valid & ~is_unknown).any():
        lane, bits = group.lanes[np.argmax(is_wrong.any(2)) // 16 * WARP], f"{field[is_wrong][0]:04b}"
        message = f"{metadata.buffer.name} holds the bits {bits}, which are no sparse metadata"
        raise group.machine.fault(message, lane)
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


def _multiply(a: Marked, b: Marked, c: Marked, keep: Array, types: tuple[DType, DType, DType]) -> Marked:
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


def _mma(op: Operands, group: Group) -> None:
    c, a, b, *metadata = op.regions
    types, shapes = _types(op.call), ((128, 128),) if metadata else ((128, 64), (64, 32))
    assert c.count == 4 and (a.bits, b.bits) in shapes, f"{op.call} has the wrong number of registers"
    left = _a_matrix(a, group)
    left = _spread_out(left, a.dtype, metadata[0], group, False) if metadata else left
    right = _fragment(b, group, False, b.bits // 32, 1, -1)  # Each register holds the next 16 bytes of K.
    total = _multiply(left, right, _c_matrix(c, group), np.True_, types)
    c.write_registers(group, arranged(_c_registers, total))


@functools.cache
def _chunks(descriptor: int, is_transposed: bool, rows: int, depth: int) -> Array:
    """The offsets of the 16-byte chunks that hold a wgmma operand of `rows` by `depth` bytes, unswizzled.

    A core matrix is 8 chunks, one swizzle span apart. With K contiguous, core matrices are a stride
    offset apart along the rows. With rows contiguous, they are that far apart along K, and spans are a
    leading offset apart along the rows. Without a swizzle, the leading offset is the step along K.
    """
    assert not descriptor & ~_DESCRIPTOR_FIELDS, f"{descriptor:#x} has an address or a base offset"
    leading, stride = (copies.CHUNK_BYTES * (descriptor >> shift & 0x3FFF) for shift in (16, 32))
    span = _SWIZZLE_BYTES[descriptor >> 62]
    if not is_transposed:
        assert not 0 < span < depth, f"{depth} bytes along K do not fit a swizzle of {span}"
        row, k = np.ogrid[:rows, : depth // copies.CHUNK_BYTES]
        row_step, k_step = (span, copies.CHUNK_BYTES) if span else (copies.CHUNK_BYTES, leading)
        return row // 8 * stride + row % 8 * row_step + k * k_step
    if span:
        k, byte = np.ogrid[: depth // 2, : 2 * rows : copies.CHUNK_BYTES]
        return k // 8 * stride + k % 8 * span + byte // span * leading + byte % span
    k, chunk = np.ogrid[: depth // 2, : rows // 8]
    return k // 8 * leading + k % 8 * copies.CHUNK_BYTES + chunk * stride


def _from_shared(op: Operands, group: Group, name: str, rows: int, depth: int) -> Marked:
    """The operand "a" or "b" as (warpgroup, rows, K). Each warp reads its own 16 rows of a, and all of b."""
    operand, descriptor = op.regions["cab".index(name)], op.attrs[f"{name}_descriptor"]
    is_transposed = op.attrs.get(f"transpose_{name}", False)
    assert operand.dtype.bits == 16 or not is_transposed, "only 16-bit operands can be transposed"
    starts = operand.offsets_bits(group).reshape(-1, WARPGROUP) // 8
    if (differs := starts != starts[:, :1]).any():
        message = f"the threads of a warpgroup give wgmma different parts of {operand.buffer.name}"
        raise group.machine.fault(message, group.lanes[np.argmax(differs)])
    addresses = starts[:, :1, None] + _chunks(descriptor, is_transposed, rows, depth)
    offsets = 8 * copies.swizzled(addresses, _SWIZZLE_BYTES[descriptor >> 62])
    lanes = group.lanes[::WARP].reshape(-1, _WARPS_PER_WARPGROUP)
    if name == "a":
        lanes = np.repeat(lanes, offsets.shape[1 + is_transposed] // _WARPS_PER_WARPGROUP, 1)
        lanes = np.expand_dims(lanes, 1 if is_transposed else 2)
    else:
        lanes = lanes.T[:, :, None, None]

    def by_rows(chunks: Array) -> Array:
        elements = chunks.view(WORDS[operand.dtype.bits])
        if is_transposed:
            return elements.reshape(len(chunks), -1, rows).swapaxes(1, 2)
        return elements.reshape(len(chunks), rows, -1)

    actors = Actors(lanes, group.machine.clocks.first_wgmma + lanes // WARP, True, True)
    return arranged(by_rows, group.machine.shared.read(operand.buffer, offsets, 128, actors))


def _wgmma(op: Operands, group: Group) -> None:
    (c, a, _, *metadata), machine = op.regions, group.machine
    types, columns, is_a_shared = _types(op.call), 2 * c.count, a.buffer.scope == "shared"
    is_valid = columns % (16 if columns > 24 and not a.dtype.is_float else 8) == 0 and 8 <= columns <= 256
    assert is_valid, f"there is no wgmma of {a.dtype} with N = {columns}"
    assert is_a_shared or a.bits == 128, f"{op.call} needs four registers of a"
    keep = group.spread(op.scalar(group, 3))[::WARPGROUP, None, None].astype(bool)
    if is_a_shared:
        left = _from_shared(op, group, "a", _WGMMA_ROWS, 32)
    else:
        left = arranged(lambda rows: rows.reshape(len(keep), _WGMMA_ROWS, -1), _a_matrix(a, group, True))
    left = _spread_out(left, a.dtype, metadata[0], group, True) if metadata else left
    old, right = _c_matrix(c, group, True), _from_shared(op, group, "b", columns, 64 if metadata else 32)
    c.write_registers(group, arranged(_c_registers, _multiply(left, right, old, keep, types)), by_wgmma=True)
    for operand in (c, *metadata) if is_a_shared else (c, a, *metadata):
        first, file = int(group.spread(operand.start(group))[0]), machine.registers[operand.buffer.root]
        file.claim(group, operand.buffer, first, operand.count)


def _wgmma_fence(op: Operands, group: Group) -> None:
    for file in group.machine.registers.values():
        file.fence(group)


def _wgmma_wait(op: Operands, group: Group) -> None:
    machine = group.machine
    machine.wgmmas.wait(group, op.attrs["pending"], machine.clocks.first_wgmma + group.threads // WARP)


INSTRUCTIONS: dict[str, Instruction] = {
    "ldmatrix": [barriers.CONVERGENCE, _require_whole_warps, _ldmatrix],
    "stmatrix": [barriers.CONVERGENCE, _require_whole_warps, _stmatrix],
    "mma": [barriers.CONVERGENCE, _require_whole_warps, _mma],
    "wgmma": [barriers.WARPGROUP_CONVERGENCE, _wgmma],
    "wgmma_fence": [barriers.CONVERGENCE, _wgmma_fence],
    "wgmma_commit": [barriers.CONVERGENCE, lambda op, group: group.machine.wgmmas.commit(group)],
    "wgmma_wait": [barriers.CONVERGENCE, _wgmma_wait],
}
