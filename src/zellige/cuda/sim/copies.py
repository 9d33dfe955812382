"""Asynchronous copies: cp.async, TMA and the mbarriers that TMA completes on.

Bytes move when a copy is issued. That cannot show, since any access before the wait is a race.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from zellige.cuda.isa import WARP, TensorMap
from zellige.cuda.sim import findings, operands
from zellige.cuda.sim.barriers import MBarrier
from zellige.cuda.sim.expressions import Expressions
from zellige.cuda.sim.groups import Group, varies
from zellige.cuda.sim.memory import WORDS
from zellige.cuda.sim.operands import CompiledRegion, Instruction, Parts, Wait, scalar_operand
from zellige.cuda.sim.ordering import Actors
from zellige.interpreter.scalars import Array, from_bits
from zellige.ir import Call
from zellige.ir.patches import Patches

if TYPE_CHECKING:
    from zellige.cuda.sim.machine import Machine

Ints = Sequence[int]
CHUNK_BYTES = 16
_TMA_SHARED_ALIGN_BYTES = 128
_MOST_TMA_AXES, _LONGEST_BOX = 5, 256


def swizzled(addresses: Array, swizzle_bytes: int) -> Array:
    """XOR address bits 7-9 into bits 4-6: all three for the 128-byte mode, two for 64 and one for 32."""
    return addresses ^ (addresses >> 3 & swizzle_bytes - CHUNK_BYTES) if swizzle_bytes else addresses


def _cp_async(expressions: Expressions, call: Call) -> Parts:
    dst, src = operands.region_operands(expressions, call)
    valid, bits = scalar_operand(expressions, call, 2), dst.bits
    assert bits == src.bits and bits in (32, 64, 128), f"{call} is not one cp.async"

    def actors(group: Group) -> Actors:
        return Actors(group.lanes, group.threads + group.machine.clocks.first_cp_async, True)

    def run(group: Group) -> None:
        words, reads = np.zeros(group.size, WORDS[bits]), group.spread(valid(group))
        if reads.any():
            readers = group if reads.all() else group.where(reads)
            words[reads] = src.read_memory(readers, src.offsets_bits(readers), bits, actors(readers))[0]
        dst.write_memory(group, dst.offsets_bits(group), bits, actors(group), words)

    return [run]


def _async_wait(call: Call, group: Group) -> None:
    machine = group.machine
    machine.cp_asyncs.wait(group, call.attrs["pending"], group.threads + machine.clocks.first_cp_async)


def _fence_proxy_async(group: Group) -> None:
    clocks, warps = group.machine.clocks, group.warps
    clocks.learn(warps, clocks.first_fenced + group.threads, clocks.now)
    queues = group.threads + clocks.first_cp_async
    clocks.learn(warps, clocks.first_fenced + queues, clocks.known[warps, queues])
    # A cp.async that arrives at an mbarrier is finished only for those who waited there.
    warps, queues = group.distinct_warps[:, None], np.fromiter(group.machine.barriers.arriving_queues, int)
    clocks.learn(warps, clocks.first_fenced + queues, clocks.known[warps, queues])


class _MBarrierOperand(CompiledRegion):
    def each(self, group: Group, ranks: Array = None) -> Iterator[tuple[tuple[int, int], str, Array]]:
        """The place and name of each mbarrier that lanes name, and which lanes those are."""
        starts, machine = self.start(group), group.machine
        ranks = machine.home_of[group.rows] if ranks is None else group.spread(ranks)
        for start in np.unique(starts).tolist() if varies(starts) else (starts,):
            offset = np.array([machine.shared.offsets_bits(self.buffer, start)])
            machine.shared.locate(self.buffer, offset, 64, group.lanes[:1], "use")
            for rank in range(machine.ranks):
                if (chosen := (starts == start) & (ranks == rank)).any():
                    name = f"{self.buffer.name}[{start}]" + f" of rank {rank}" * (machine.ranks > 1)
                    yield (rank, int(offset[0])), name, chosen

    def barriers(
        self, group: Group, by_tma: bool = False, ranks: Array = None
    ) -> Iterator[tuple[MBarrier, Array]]:
        for place, name, chosen in self.each(group, ranks):
            yield group.machine.barriers.mbarrier(place, name, group.lanes[chosen], by_tma), chosen


def _mbarrier_init(expressions: Expressions, call: Call) -> Parts:
    operand = _MBarrierOperand(expressions, call.region(0))

    def run(group: Group) -> None:
        operand.write_memory(group, operand.offsets_bits(group), 64, group.actors, np.uint64(0))
        for place, name, chosen in operand.each(group):
            group.machine.barriers.initialise(place, name, call.attrs["count"], int(group.lanes[chosen][0]))

    return [run]


def _mbarrier_arrive(expressions: Expressions, call: Call) -> Parts:
    operand = _MBarrierOperand(expressions, call.region(0))
    rank = scalar_operand(expressions, call, 1) if call.args[1:] else lambda group: None

    def run(group: Group) -> None:
        for barrier, chosen in operand.barriers(group, ranks=rank(group)):
            group.machine.barriers.arrive(barrier, group.lanes[chosen], call.attrs.get("expect_bytes", 0))

    return [run]


def _mbarrier_expect(expressions: Expressions, call: Call) -> Parts:
    operand, is_bytes = _MBarrierOperand(expressions, call.region(0)), call.op == "mbarrier_expect"
    size = scalar_operand(expressions, call, 1) if is_bytes else lambda group: 0

    def run(group: Group) -> None:
        for barrier, chosen in operand.barriers(group):
            size_bytes = int(group.spread(size(group))[chosen].sum())
            group.machine.barriers.expect(barrier, group.lanes[chosen], size_bytes, not is_bytes)

    return [run]


def _mbarrier_wait(expressions: Expressions, call: Call) -> Parts:
    operand, parity = _MBarrierOperand(expressions, call.region(0)), scalar_operand(expressions, call, 1)

    def is_over(group: Group) -> Array:
        over, parities = np.zeros(group.size, bool), parity(group)
        if np.any(bad := (parities < 0) | (parities > 1)):
            raise group.machine.fault("a phase parity must be 0 or 1", group.lanes[np.argmax(bad)])
        for barrier, chosen in operand.barriers(group):
            if (passing := chosen & (parities != barrier.phase % 2)).any():
                warps = group.distinct_warps if passing.all() else np.unique(group.warps[passing])
                group.machine.clocks.acquire(warps, barrier.published)
                over |= passing
        return over

    return [Wait(is_over, lambda group: f"an mbarrier: {next(operand.barriers(group))[0]}")]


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

    def __init__(self, group: Group, call: Call, offset_bits: int, corner: list[int]) -> None:
        machine, lane = group.machine, group.lanes[0]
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
        self.is_empty = not self.inside.any()
        indices = sum(at[self.inside] * stride for at, stride in zip(places, strides, strict=True))
        self.elements_bits = self.memory.offsets_bits(tensor, indices)

    def elements(self, chunks: Array) -> Array:
        return chunks.view(WORDS[self.bits]).reshape(self.shape)[self.inside]


def _tma(expressions: Expressions, call: Call) -> Parts:
    is_load, tile = call.op == "tma_load", CompiledRegion(expressions, call.region(0))
    signal = _MBarrierOperand(expressions, call.region(1)) if is_load else None
    corner = [scalar_operand(expressions, call, position) for position in range(1 + is_load, len(call.args))]

    def box_of(group: Group) -> _Box:
        starts = [int(group.spread(start(group))[0]) for start in corner]
        return _Box(group, call, int(tile.offsets_bits(group)[0]), starts)

    def load(group: Group, rank: int | None) -> None:
        assert signal is not None
        machine, box, (barrier, _) = group.machine, box_of(group), next(signal.barriers(group, True, rank))
        actors = Actors(group.lanes, barrier.agent, True, True, rank)
        chunks = np.zeros(len(box.chunks_bits), WORDS[128])
        if not box.is_empty:
            words = box.memory.read(box.tensor, box.elements_bits, box.bits, actors)[0]
            chunks.view(WORDS[box.bits]).reshape(box.shape)[box.inside] = words
        tile.write_memory(group, box.chunks_bits, 128, actors, chunks)
        machine.barriers.complete_bytes(barrier, group.lanes[0], box.size_bytes)

    def store(group: Group) -> None:
        machine, box = group.machine, box_of(group)
        actors = Actors(group.lanes, machine.clocks.first_tma_store + group.threads // WARP, True, True)
        chunks, undefined = tile.read_memory(group, box.chunks_bits, 128, actors)
        machine.tma_stores.last_issue[group.rows] = machine.clocks.now
        marks = None if undefined is None else box.elements(undefined)
        if call.attrs.get("adds") and not box.is_empty:
            if marks is not None:
                findings.require_defined(machine, marks.any()[None], group.lanes, "is added to a tensor")
            terms, add = from_bits(box.elements(chunks), box.tensor.dtype), Call("atomic", (), {"op": "add"})
            box.memory.update(box.tensor, box.elements_bits, actors, add, terms)
        elif not box.is_empty:
            box.memory.write(box.tensor, box.elements_bits, box.bits, actors, box.elements(chunks), marks)

    def run(group: Group) -> None:
        for lane in group.lanes:
            one, mask = (
                group if group.size == 1 else group.where(group.lanes == lane),
                call.attrs.get("mask", 0),
            )
            for rank in [rank for rank in range(mask.bit_length()) if mask >> rank & 1] or (None,):
                load(one, rank) if is_load else store(one)

    return [run]


def _tma_store_wait(group: Group) -> None:
    """Only the waiting thread learns of it, and only that shared memory has been read."""
    machine, stores = group.machine, group.machine.tma_stores
    assert machine.shared.shadow is not None
    machine.clocks.settle()
    for lane in group.lanes[stores.last_issue[group.rows] > 0]:
        agent = machine.clocks.first_tma_store + lane // WARP
        machine.shared.shadow.adopt_reads(lane, agent, stores.commits[0, lane])
        stores.last_issue[lane] *= stores.last_issue[lane] > stores.commits[0, lane]


def require_copies_finished(machine: Machine) -> None:
    """A block's shared memory goes to another block when it ends, so TMA must be done with it."""
    if not machine.plan.has_async_proxy:
        return
    known = machine.clocks.known.max(0)
    late = [time for time in machine.tma_stores.last_issue.tolist() if time]
    late += [b.last_load for b in machine.barriers.mbarriers.values() if b.last_load > known[b.agent]]
    if late:
        raise findings.abandoned(machine, int(late[0]))


INSTRUCTIONS: dict[str, Instruction] = {
    **{"cp_async": _cp_async, "tma_load": _tma, "tma_store": _tma},
    "async_wait": lambda expressions, call: [functools.partial(_async_wait, call)],
    **{"mbarrier_init": _mbarrier_init, "mbarrier_arrive": _mbarrier_arrive, "mbarrier_wait": _mbarrier_wait},
    **dict.fromkeys(("mbarrier_expect", "cp_async_arrive"), _mbarrier_expect),
    "async_commit": lambda expressions, call: [lambda group: group.machine.cp_asyncs.commit(group)],
    "tma_store_commit": lambda expressions, call: [lambda group: group.machine.tma_stores.commit(group)],
    "tma_store_wait": lambda expressions, call: [_tma_store_wait],
    "fence_proxy_async": lambda expressions, call: [_fence_proxy_async],
}
