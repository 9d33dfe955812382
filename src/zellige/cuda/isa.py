"""The CUDA instructions of thread IR. The emitter prints them and the simulator runs them.

A region of shared or global memory with extent 1 stands for an address. A register region covers
all the registers that the instruction names, in the order of the PTX manual; a 32-bit register
holds several narrow elements, the first lowest. An mbarrier is an element of a shared uint64 buffer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from zellige.ir import Block, Buffer, Var
from zellige.ir.ops import CALLS, WARP, CallSpec
from zellige.ir.patches import Patches
from zellige.layout.spread import Layout
from zellige.simt.grid import GridMap

WARPGROUP = 4 * WARP
NAMED_BARRIERS = 16
MOST_AWAITED_OPERANDS = 32

_on_mbarrier = partial(CallSpec, "thread", orders="phase")
_on_async_proxy = partial(CallSpec, proxy="async", address_bits=128)

INSTRUCTIONS = {
    "cp_async": CallSpec(
        "thread",
        "(out shared, in global, valid): cp.async of the regions' 4, 8 or 16 bytes; zeros, with no read, "
        "unless valid. It belongs to the group that this thread's next async_commit closes.",
        completed_by="async_wait",
    ),
    "atomic_add_run": CallSpec(
        "thread",
        "(inout global, in registers): red.add of 4, 8 or 16 aligned bytes of floats, each element "
        "atomically.",
        has_effect=True,
    ),
    "ldmatrix": CallSpec(
        "warp",
        "(out registers, in address): m8n8.b16 with .x1, .x2 or .x4 by the number of registers, and .trans "
        "if attrs['transpose'].",
        address_bits=128,
    ),
    "stmatrix": CallSpec(
        "warp",
        "(out address, in registers): the inverse of ldmatrix, with its attrs['transpose'].",
        address_bits=16,
    ),
    "mma": CallSpec(
        "warp",
        "(inout c, in a, in b, in metadata?): c += a @ b by mma.sync.m16n8kK.row.col, where K is four times "
        "b's extent. a and b are float16, bfloat16, tfloat32, fp8, int8 or uint8; c is float32, int32 or, "
        "from float16, float16. With a register of metadata it is mma.sp with the selector 0.",
    ),
    "mbarrier_init": CallSpec(
        "thread", "(out barrier): expects attrs['count'] arrivals a phase.", orders="phase"
    ),
    "mbarrier_arrive": _on_mbarrier(
        "(in barrier, rank?): first adds attrs['expect_bytes'], if any, to the bytes it awaits. With a rank "
        "it is that block's, and releases accesses to it if attrs['across_blocks']."
    ),
    "mbarrier_expect": _on_mbarrier("(in barrier, bytes): adds to the bytes that the phase awaits."),
    "cp_async_arrive": _on_mbarrier("(in barrier): the phase also awaits this thread's cp_asyncs so far."),
    "mbarrier_wait": _on_mbarrier(
        "(in barrier, parity): returns once the current phase's parity differs from it. It acquires from "
        "other blocks if attrs['across_blocks'].",
        blocks=True,
    ),
    "fence_proxy_async": CallSpec(
        "thread",
        "(): orders this thread's earlier ordinary accesses to shared memory, mbarrier_init and finished "
        "cp_async included, before TMA and wgmma accesses that are ordered after the fence. With "
        "attrs['across_blocks'], also those to other blocks' shared memory.",
        orders="proxies",
    ),
    "tma_load": _on_async_proxy(
        "thread",
        "(out address, in barrier, *coordinates): copies the box of tensor_maps[attrs['map']] at the "
        "coordinates, outermost first, into shared memory, with zeros out of range. Completes the box's "
        "bytes on barrier. If attrs['im2col'], the offsets of a tap's row and column follow the coordinates. "
        "With attrs['mask'], it lands at the same places in the blocks whose ranks are its bits.",
        completed_by="mbarrier_wait",
    ),
    "prefetch_to_l2": CallSpec(
        "thread", "(global): in a grid of at most attrs['most_blocks'], a hint to L2.", is_hint=True
    ),
    "prefetch_tensor_map": CallSpec(
        "thread", "(): a hint that tensor_maps[attrs['map']] is needed soon.", is_hint=True
    ),
    "tma_store": _on_async_proxy(
        "thread",
        "(in address, *coordinates): the reverse, to tensor_maps[attrs['map']]; clipped to the tensor. "
        "If attrs['adds'], each element is added atomically.",
        completed_by="tma_store_wait",
    ),
    "tma_store_commit": CallSpec("thread", "(): closes a group of this thread's tma_stores."),
    "tma_store_wait": CallSpec(
        "thread",
        "(in source?): waits until all this thread's closed groups have read shared memory. The operand only "
        "tells barrier placement which buffer that frees; nothing is accessed.",
        address_bits=128,
    ),
    "wgmma_fence": CallSpec(
        "warp",
        "(inout *registers): wgmma.fence. The operands are only pinned, so that the compiler moves no use of "
        "them across it; the same goes for wgmma_wait.",
    ),
    "wgmma": _on_async_proxy(
        "warp",
        "(inout c, in a, in b, accumulate, in metadata?): wgmma.mma_async.m64nNkK by a whole warpgroup. N is "
        "twice c's extent and K is 32 bytes of b's dtype, or 64 with a register of metadata (.sp, selector "
        "0). b is an address, and attrs['b_descriptor'] holds the other bits of its descriptor; "
        "attrs['transpose_b'] is imm-trans-b. a is four registers, or the same with attrs['a_descriptor'] "
        "and attrs['transpose_a'].",
        completed_by="wgmma_wait",
    ),
    "wgmma_commit": CallSpec("warp", "(): closes a group of this warp's wgmmas."),
    "wgmma_wait": CallSpec(
        "warp",
        "(inout first?, in *others): waits until at most attrs['pending'] groups are unfinished. Nothing is "
        "accessed.",
        address_bits=128,
    ),
    "fix_arena": CallSpec(
        "thread", "(): stops unless the arena follows the reserved shared memory. Descriptors count on it."
    ),
    "keep_alive": CallSpec("thread", "(in registers): a use that never runs, unknown to ptxas."),
    "set_max_registers": CallSpec(
        "warp",
        "(): setmaxnreg to attrs['count'] by a whole warpgroup; .inc if attrs['increase'], else .dec.",
        blocks=True,
    ),
    "barrier_arrive": CallSpec(
        "warp", "(id): bar.arrive at a named barrier of attrs['count'] threads.", orders="named"
    ),
    "barrier_wait": CallSpec(
        "warp", "(id): bar.sync at a named barrier of attrs['count'] threads.", blocks=True, orders="named"
    ),
    "grid_meeting": CallSpec(
        "thread",
        "(): waits for one thread of every block, and releases and acquires all that these have seen. The "
        "kernel needs a cooperative launch.",
        has_effect=True,
        blocks=True,
        orders="grid",
    ),
    "await_earlier_kernels": CallSpec(
        "thread",
        "(): waits until the stream's earlier kernels have finished and their writes are visible, then lets "
        "the next one start, unless the grid exceeds attrs['most_blocks'] or else the multiprocessors. It "
        "comes before any global access, but to settled tensors.",
    ),
    "release_next_kernel": CallSpec("thread", "(): lets the next kernel start, once every block has."),
}
CALLS.update(INSTRUCTIONS)


@dataclass(frozen=True)
class TensorMap:
    """A tiled view of the kernel argument `buffer`, with its declared shape and strides.

    `box` has an extent for each axis, outermost first, and lands densely in shared memory.
    `swizzle_bytes` is 0, 32, 64 or 128. With `patches` it is an im2col map, and `box[0]` counts pixels.
    """

    buffer: Buffer
    box: tuple[int, ...]
    swizzle_bytes: int
    patches: Patches | None = None


@dataclass(frozen=True)
class CudaProgram:
    """What `zellige.cuda.lower.lower` gives. The last three fields go into the `Binary` as they are.

    `blocks` are the hardware's block indices x, y and z in the grid `grid.hardware_extents(...)`.
    `thread` is below `threads`, which may exceed the user's count. `shared_offsets` places each
    shared root in the block's one arena, in bytes; buffers that are never live together overlap.
    `min_blocks` is the second launch bound, or 0. With it, a thread starts with
    `65536 // (min_blocks * threads)` registers, rounded down to a multiple of 8.
    `layouts` of fragments and `stages` of pipelined tiles are only for `explain` to draw.
    """

    name: str
    arguments: tuple[Buffer | Var, ...]
    grid: GridMap
    blocks: tuple[Var, ...]
    thread: Var
    threads: int
    body: Block
    shared_offsets: Mapping[Buffer, int]
    shared_bytes: int
    tensor_maps: tuple[TensorMap, ...] = ()
    min_blocks: int = 0
    cluster_size: int = 1
    layouts: Mapping[Buffer, Layout] = field(default_factory=dict)
    stages: Mapping[Buffer, int] = field(default_factory=dict)
    alignments: tuple[tuple[int, int], ...] = ()
    disjoint: tuple[tuple[int, int], ...] = ()
    notes: tuple[str, ...] = ()
