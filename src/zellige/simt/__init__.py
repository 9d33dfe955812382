"""Tile IR to thread IR, for any processor that runs threads in warps. `state` has what the passes share.

Thread IR is what one thread of one block runs. It has the nodes of tile IR, with these differences:

- There is no `Parallel`, tile operation or fragment. Threads run independently; only barriers and
  the warp operations order them.
- Every buffer is flat: one index, in elements, from the first byte of its root. Nothing is guarded,
  so an access outside the root's memory is a fault. The shape of a global one means nothing; its
  root is the kernel's argument and keeps the declared shape and strides.
- `local` buffers are registers. Like shared ones they may be seen through views of other dtypes.
  Their padding may be computed with before anything was written to it.
- A float4 store to shared or global memory changes its half of the byte atomically.
"""

from zellige.ir.ops import CALLS, CallSpec

CALLS["move"] = CallSpec(
    "thread",
    "(out dst, in src): one access of 1, 2, 4, 8 or 16 bytes between registers and shared or global memory. "
    "The regions have one dtype and extent, and each starts at a multiple of that size. With "
    "attrs['is_last_use'], caches drop the source first.",
)
CALLS["warp_reduce"] = CallSpec(
    "warp",
    "(value, mask) -> (attrs['op'], which is add, min or max, over an int32 or uint32 of all 32 lanes,).",
)
