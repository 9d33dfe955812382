"""The tile language, by custom imported as `T`. docs/tile-language.md describes it."""

# ruff: noqa: F401, I001
from types import ModuleType as _Module
from typing import Any as _Any

from zellige.language import foreign, hints, maths, types, unknown, values, vectors
from zellige.language.atomics import (
    atomic_add, atomic_addx2, atomic_addx4, atomic_cas, atomic_load, atomic_max, atomic_min, atomic_or,
    atomic_store,
)  # fmt: skip
from zellige.language.checks import assume, device_assert, evaluate, print
from zellige.language.copies import async_copy, clear, copy, fill, ptx_commit_group, ptx_wait_group, transpose
from zellige.language.eager import const, empty
from zellige.language.foreign import (
    access_ptr, address_of, call_extern, import_source, make_tensor, tvm_access_ptr,
)  # fmt: skip
from zellige.language.frames import Else, If, Then
from zellige.language.hints import (
    annotate_compile_flags, annotate_even_blocks, annotate_min_blocks_per_sm, annotate_pass_configs,
    annotate_safe_value, func_attr, use_swizzle,
)  # fmt: skip
from zellige.language.hopper import (
    alloc_barrier, copy_cluster, cp_async_barrier_noinc, dec_max_nreg, inc_max_nreg, mbarrier_arrive,
    mbarrier_arrive_expect_tx, mbarrier_expect_tx, mbarrier_wait_parity, set_max_nreg, shuffle_elect,
    tma_copy, wait_wgmma, warpgroup_commit_batch, warpgroup_wait, ws,
)  # fmt: skip
from zellige.language.launch import (
    Kernel, block_rank_in_cluster, get_block_binding, get_block_bindings, get_block_extent, get_block_extents,
    get_cluster_dims, get_cluster_extent, get_cluster_extents, get_cluster_id, get_cluster_ids,
    get_cluster_size, get_thread_binding, get_thread_bindings, get_thread_extent, get_thread_extents,
)  # fmt: skip
from zellige.language.layouts import Fragment, annotate_layout
from zellige.language.layouts import StatedLayout as Layout
from zellige.language.loops import (
    Parallel, Persistent, Pipelined, grid, loop_break, serial, thread_return, unroll, vectorized,
)  # fmt: skip
from zellige.language.maths import (
    Cast, Not, abs, acos, acosh, align_up, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_not,
    bitwise_or, bitwise_xor, cast, ceil, ceildiv, clamp, clz, copysign, cos, cosh, erf, exp, exp2, exp10,
    expm1, floor, floordiv, floormod, fmod, ieee_add, ieee_fdiv, ieee_fmaf, ieee_frcp, ieee_fsqrt, ieee_mul,
    ieee_sub, if_then_else, index_to_coordinates, infinity, isfinite, isinf, isnan, likely, log, log1p, log2,
    log10, max, max_value, min, min_value, popcount, pow, quick_div, reinterpret, round, rsqrt, shift_left,
    shift_right, sigmoid, sin, sinh, sqrt, tan, tanh, trunc, truncdiv, truncmod,
)  # fmt: skip
from zellige.language.memory import (
    alloc_buffer, alloc_fragment, alloc_global, alloc_local, alloc_shared, alloc_var, reshape, view,
)  # fmt: skip
from zellige.language.parameters import (
    FragmentBuffer, LocalBuffer, Ref, SharedBuffer, StridedTensor, Tensor, dyn, dynamic,
)  # fmt: skip
from zellige.language.products import GemmWarpPolicy, gemm, gemm_sp, wgmma_gemm
from zellige.language.program import PrimFunc, macro, meta_class, prim_func
from zellige.language.random import (
    random_bits, random_normal, random_uniform, rng_init, rng_rand, rng_rand_float,
)  # fmt: skip
from zellige.language.recipes import (
    PersistentTileScheduler, attr, comm_reducer, dp4a, im2col, let, ptx_cp_async, thread_binding,
    tvm_thread_allreduce, tvm_warp_shuffle, tvm_warp_shuffle_down, tvm_warp_shuffle_up,
)  # fmt: skip
from zellige.language.reductions import (
    all_of, alloc_reducer, any_of, finalize_reducer, reduce, reduce_absmax, reduce_abssum, reduce_bitand,
    reduce_bitor, reduce_bitxor, reduce_max, reduce_min, reduce_sum, reducer_init, reducer_update,
)  # fmt: skip
from zellige.language.scans import associative_scan, cummax, cumsum
from zellige.language.sorting import argmax, argmin, sort, topk
from zellige.language.threads import (
    activemask, all_sync, any_sync, ballot_sync, cluster_arrive, cluster_sync, cluster_wait, get_lane_idx,
    get_warp_group_idx, get_warp_idx, match_all_sync, match_any_sync, named_barrier_arrive, shfl_down,
    shfl_sync, shfl_up, shfl_xor, sync_grid, sync_threads, sync_warp, syncthreads_and, syncthreads_count,
    syncthreads_or, tvm_storage_sync, warp_reduce_bitand, warp_reduce_bitor, warp_reduce_max, warp_reduce_min,
    warp_reduce_sum,
)  # fmt: skip
from zellige.language.types import (
    bfloat16, dtype, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu, float16, float32, float64,
    int4, int8, int16, int32, int64, ptr, tfloat32, uint8, uint16, uint32, uint64,
)  # fmt: skip
from zellige.language.vectors import Broadcast, Ramp, abs2, add2, extract_lane, fma2, max2, min2, mul2, sub2
from zellige.language.warp_matrices import ptx_ldmatrix, ptx_mma

# Other spellings that TileLang programs use.
Buffer = Tensor
ClusterKernel = Kernel
symbolic = dynamic
parallel = Parallel
Serial = serial
Unroll = unroll
Vectorized = vectorized
Select = if_then_else
c2d_im2col = im2col
cdiv = ceildiv
And = all_of
Or = any_of
nearbyint = round
fabs = abs
fma = ieee_fmaf
fmul = ieee_mul
fast_rcp = ieee_frcp
ieee_frsqrt = rsqrt
ballot = ballot_sync
get_warp_idx_sync = get_warp_idx
float8_e4m3 = float8_e4m3fn
half = float16
float = float32
double = float64
int = int32
uint = uint32
long = int64
short = int16
bool = types.bool_
PrimExpr = Var = values.Value
DataType = type_annotation = dtype
handle = ptr
match_buffer = make_tensor_from_addr = make_tensor
barrier_arrive = ptx_arrive_cluster_barrier = mbarrier_arrive
alloc_cluster_barrier = alloc_barrier
cluster_arrive_relaxed = cluster_arrive
barrier_wait = mbarrier_wait_parity
inline = macro
IntImm = FloatImm = Cast
call_pure_extern = call_extern
FloorDiv = floordiv
FloorMod = floormod
Min = min
Max = max
__ldg = foreign.load_read_only
__ffs, __fns = maths.find_first_set, maths.find_nth_set
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan

ldg32, ldg64, ldg128, ldg256 = map(vectors.wide_load, (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = map(vectors.wide_store, (32, 64, 128, 256))
lds32, lds64, lds128 = ldg32, ldg64, ldg128
sts32, sts64, sts128 = stg32, stg64, stg128

pdl_sync = pdl_trigger = annotate_l2_hit_ratio = annotate_restrict_buffers = hints.ignored_hint
disable_warp_group_reg_alloc = no_set_max_nreg = hints.ignored_hint
annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = hints.ignored_hint
fence_proxy_async = tma_store_arrive = tma_store_wait = hints.ignored_hint
warpgroup_arrive = warpgroup_fence_operand = hints.ignored_hint

__all__ = sorted(
    name for name, value in globals().items() if name[0] != "_" and not isinstance(value, _Module)
)


def __getattr__(name: str) -> _Any:
    if (vector := types.vector_type(name)) is not None:
        return vector
    raise unknown.missing_name(name, __all__)
