"""Asynchronous copies: cp.async and TMA.

Bytes move when a copy is issued. That cannot show, since any access before the wait is a race.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from zellige.cuda.isa import WARP, TensorMap
from zellige.cuda.sim import mbarriers, memory
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.machine import Machine
from zellige.cuda.sim.operands import Instruction, Operands
from zellige.cuda.sim.ordering import Actors
from zellige.errors import RaceError
from zellige.interpreter.memory import WORDS
from zellige.interpreter.scalars import Array, from_bits
from zellige.ir.patches import Patches

Ints = Sequence[int]
CHUNK_BYTES = 16
_TMA_SHARED_ALIGN_BYTES = 128
_MOST_TMA_AXES, _LONGEST_BOX = 5, 256


def swizzled(addresses: Array, swizzle_bytes: int) -> Array:
    """XOR address bits 7-9 into bits 4-6: all three for the 128-byte mode, two for 64 and one for 32."""
    return addresses ^ (addresses >> 3 & swizzle_bytes - CHUNK_BYTES) if swizzle_bytes else addresses


def _cp_async(op: Operands, group: Group) -> None:
    (dst, src), bits = op.regions, op.regions[0].bits
    assert bits == src.bits and bits in (32, 64, 128), f"{op.call} is not one cp.async"

    def actors(issuers: Group) -> Actors:
        return Actors(issuers.lanes, issuers.threads + group.machine.clocks.first_cp_async, True)

    words, reads = np.zeros(group.size, WORDS[bits]), group.spread(op.scalar(group, 2))
    if reads.any():
        readers = group if reads.all() else group.where(reads)
        words[reads] = src.read_memory(readers, actors(readers))[0]
    dst.write_memory(group, actors(group), words)


def _async_wait(op: Operands, group: Group) -> None:
    machine = group.machine
    machine.cp_asyncs.wait(group, op.attrs["pending"], group.threads + machine.clocks.first_cp_async)


def _fence_proxy_async(op: Operands, group: Group) -> None:
    clocks, warps = group.machine.clocks, group.warps
    clocks.learn(warps, clocks.first_fenced + group.threads, clocks.now)
    queues = group.threads + clocks.first_cp_async
    clocks.learn(warps, clocks.first_fenced + queues, clocks.known[warps, queues])
    # A cp.async that arrives at an mbarrier is finished only for those who waited there.
    warps, queues = group.distinct_warps[:, None], np.fromiter(group.machine.arriving_queues, int)
    clocks.learn(warps, clocks.first_fenced + queues, clocks.known[warps, queues])


def _why_not_encodable(tensor_map: TensorMap, address: int, shape: Ints, strides: Ints) -> str | None:
    bits, box = tensor_map.buffer.dtype.bits, tensor_map.box
    row_bytes = box[-1] * bits // 8
    if not 1 <= len(box) == len(shape) <= _MOST_TMA_AXES or not all(1 <= e <= _LONGEST_BOX for e in box):
        return f"its box is {box}"
    if bits < 8 or row_bytes % CHUNK_BYTES or tensor_map.swizzle_bytes not in (0, row_bytes):
        return f"its box has rows of {row_bytes} bytes and a swizzle of {tensor_map.swizzle_bytes}"
    # The launcher encodes a stride of its own choice for an axis with one element.
    steps = [stride for extent, stride in zip(shape[:-1], strides, strict=False) if extent > 1]
    if address % CHUNK_BYTES or strides[-1] != 1 or any(s < 0 or s * bits % 128 for s in steps):
        return f"its address or its strides {strides} are not multiples of {CHUNK_BYTES} bytes"
    return None


def _walk_pixels(patches: Patches, shape: Ints, corner: Ints, box: Ints) -> Array:
    """The indices of an im2col box. Windows step through a bounding box, whose corners the map holds."""
    (lower, upper), (n, h, w, c, *offsets), pixels = patches.corners, corner, []
    assert lower <= min(h, w) and h < shape[1] + upper and w < shape[2] + upper, "the first must lie in it"
    assert all(0 <= offset < _LONGEST_BOX for offset in offsets)
    for _ in range(box[0]):
        pixels.append((n, h + offsets[0], w + offsets[1]))
        if (w := w + patches.stride) >= shape[2] + upper:
            w, h = lower, h + patches.stride
        if h >= shape[1] + upper:
            h, n = lower, n + 1
    return np.broadcast_arrays(*np.array(pixels).T[..., None, None, None], c + np.arange(box[3]))


class _Box:
    """One thread's TMA copy: the chunks of shared memory, and the elements of the tensor in range."""

    def __init__(self, op: Operands, group: Group) -> None:
        call, machine, lane = op.call, group.machine, group.lanes[0]
        corner = [int(group.spread(op.scalar(group, position))[0]) for position in op.values]
        offset_bits = int(op.regions[0].offsets_bits(group)[0])
        tensor_map = machine.plan.program.tensor_maps[call.attrs["map"]]
        self.tensor = tensor = tensor_map.buffer
        self.memory, self.bits = machine.memories[tensor.root], tensor.dtype.bits
        sizes = [int(machine.plan.expressions.compile(e)(group)) for e in (*tensor.shape, *tensor.strides)]
        shape, strides = sizes[: len(tensor.shape)], sizes[len(tensor.shape) :]
        obstacle = _why_not_encodable(tensor_map, self.memory.places[tensor.root][0] // 8, shape, strides)
        if offset_bits // 8 % _TMA_SHARED_ALIGN_BYTES:
            obstacle = f"its shared address is not a multiple of {_TMA_SHARED_ALIGN_BYTES}"
        elif (innermost := corner[len(shape) - 1]) * self.bits % 128:
            obstacle = f"its innermost coordinate {innermost} is not a multiple of {CHUNK_BYTES} bytes"
        elif any(not -(2**31) <= start < 2**31 or (start < 0 and call.op == "tma_store") for start in corner):
            obstacle = f"it starts at {corner}"
        if obstacle:
            raise machine.fault(f"TMA cannot make this copy of {tensor.name}: {obstacle}", lane)
        self.shape = tensor_map.box
        self.size_bytes = math.prod(self.shape) * self.bits // 8
        addresses = offset_bits // 8 + np.arange(0, self.size_bytes, CHUNK_BYTES)
        self.chunks_bits = 8 * swizzled(addresses, tensor_map.swizzle_bytes)
        if tensor_map.patches:
            places = _walk_pixels(tensor_map.patches, shape, corner, self.shape)
        else:
            places = [start + steps for start, steps in zip(corner, np.indices(self.shape), strict=True)]
        self.inside = np.all([(at >= 0) & (at < size) for at, size in zip(places, shape, strict=True)], 0)
        indices = sum(at[self.inside] * stride for at, stride in zip(places, strides, strict=True))
        self.elements_bits = self.memory.offsets_bits(tensor, indices)

    def elements(self, chunks: Array) -> Array:
        return chunks.view(WORDS[self.bits]).reshape(self.shape)[self.inside]


def _one_by_one(group: Group) -> list[Group]:
    return [group] if group.size == 1 else [group.where(group.lanes == lane) for lane in group.lanes]


def _tma_load(op: Operands, issuers: Group) -> None:
    mask = op.attrs.get("mask", 0)
    ranks = [rank for rank in range(mask.bit_length()) if mask >> rank & 1]
    for group, rank in itertools.product(_one_by_one(issuers), ranks or (None,)):
        box, (barrier, _) = _Box(op, group), next(mbarriers.named_by(op, group, rank))
        actors = Actors(group.lanes, barrier.agent, True, True, rank)
        chunks = np.zeros(len(box.chunks_bits), WORDS[128])
        if box.inside.any():
            words = box.memory.read(box.tensor, box.elements_bits, box.bits, actors)[0]
            chunks.view(WORDS[box.bits]).reshape(box.shape)[box.inside] = words
        group.machine.shared.write(op.regions[0].buffer, box.chunks_bits, 128, actors, chunks)
        barrier.require_current_phase(group, group.lanes)
        barrier.last_load = group.machine.clocks.now
        barrier.advance(group, -box.size_bytes)


def _tma_store(op: Operands, issuers: Group) -> None:
    for group in _one_by_one(issuers):
        machine, box = group.machine, _Box(op, group)
        actors = Actors(group.lanes, machine.clocks.first_tma_store + group.threads // WARP, True, True)
        chunks, undefined = machine.shared.read(op.regions[0].buffer, box.chunks_bits, 128, actors)
        machine.last_tma_store[group.rows] = machine.clocks.now
        marks = None if undefined is None else box.elements(undefined)
        if op.attrs.get("adds") and box.inside.any():
            if marks is not None:
                machine.require_defined(marks.any()[None], group.lanes, "is added to a tensor")
            terms = from_bits(box.elements(chunks), box.tensor.dtype)
            box.memory.update(box.tensor, box.elements_bits, actors, memory.ATOMIC_ADD, terms)
        elif box.inside.any():
            box.memory.write(box.tensor, box.elements_bits, box.bits, actors, box.elements(chunks), marks)


def _tma_store_wait(op: Operands, group: Group) -> None:
    """Only the waiting thread learns of it, and only that shared memory has been read."""
    machine, stores = group.machine, group.machine.tma_stores
    assert machine.shared.shadow is not None
    machine.clocks.settle()
    for lane in group.lanes[machine.last_tma_store[group.rows] > 0]:
        agent = machine.clocks.first_tma_store + lane // WARP
        machine.shared.shadow.adopt_reads(lane, agent, stores.commits[0, lane])
        machine.last_tma_store[lane] *= machine.last_tma_store[lane] > stores.commits[0, lane]


def require_copies_finished(machine: Machine) -> None:
    """A block's shared memory goes to another block when it ends, so TMA must be done with it."""
    if not machine.plan.has_async_proxy:
        return
    known = machine.clocks.known.max(0)
    late = [time for time in machine.last_tma_store.tolist() if time]
    late += [b.last_load for b in machine.mbarriers.values() if b.last_load > known[b.agent]]
    if late:
        issuer, buffer = machine.clocks.happening(late[0])
        message = f"a race on {buffer.name}: the block ends while a TMA copy may still use it"
        notes = [f"in {machine.describe_block(0)}"]
        raise RaceError(message, issuer.span, notes=notes, hint="wait for the copy first")


INSTRUCTIONS: dict[str, Instruction] = {
    "cp_async": [_cp_async],
    "async_commit": [lambda op, group: group.machine.cp_asyncs.commit(group)],
    "async_wait": [_async_wait],
    "tma_load": [_tma_load],
    "tma_store": [_tma_store],
    "tma_store_commit": [lambda op, group: group.machine.tma_stores.commit(group)],
    "tma_store_wait": [_tma_store_wait],
    "fence_proxy_async": [_fence_proxy_async],
}
