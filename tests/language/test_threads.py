"""Code that names its threads: shared memory, warps, atomics and random numbers."""

import math

import pytest
import torch
from language.harness import SENTINEL, Out, assert_same, distinct, run

import zellige
import zellige.language as T


@pytest.mark.parametrize("explicit", [False, True])
def test_threads_exchange_through_shared_memory(backend, explicit):
    @T.prim_func
    def program(a: T.Tensor(96), out: T.Tensor(96)):
        with T.Kernel(1, threads=96):
            thread, ring = T.get_thread_binding(), T.alloc_shared(96, "float32")
            ring[thread] = a[thread]
            for _ in range(3):
                if explicit:
                    T.tvm_storage_sync("shared")
                ring[thread] = ring[(thread + 37) % 96] + 1
            out[thread] = ring[thread]

    assert_same(run(backend, program, distinct(96)), distinct(96).roll(-111) + 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.int8])
def test_shuffles_move_values_within_groups_of_lanes(backend, dtype):
    @T.prim_func
    def program(a: T.Tensor(64, dtype), out: T.Tensor((4, 64), dtype)):
        with T.Kernel(1, threads=64):
            thread = T.get_warp_idx() * 32 + T.get_lane_idx()
            out[0, thread] = T.shfl_xor(a[thread], 5)
            out[1, thread] = T.shfl_up(a[thread], 2, width=8)
            out[2, thread] = T.shfl_down(a[thread], 3, 16)
            out[3, thread] = T.shfl_sync(a[thread], 31 - T.get_lane_idx())

    a, i = distinct(64, dtype=dtype) * (2**33 + 1 if dtype == torch.int64 else 1), torch.arange(64)
    sources = i ^ 5, torch.where(i % 8 >= 2, i - 2, i), torch.where(i % 16 < 13, i + 3, i), i ^ 31
    assert_same(run(backend, program, a), a[torch.stack(sources)])


@pytest.mark.parametrize("threads", [48, 96])
def test_warp_reductions_count_each_lane_that_exists(backend, threads):
    @T.prim_func
    def program(a: T.Tensor(threads, "int64"), out: T.Tensor((3, threads), "int64")):
        with T.Kernel(1, threads=threads):
            thread = T.get_thread_binding()
            for row, reduce in enumerate((T.warp_reduce_sum, T.warp_reduce_max, T.warp_reduce_min)):
                out[row, thread] = reduce(a[thread])

    a = distinct(threads, dtype=torch.int64) * (2**35 + 3)
    expected = [
        torch.cat([f(warp).expand(len(warp)) for warp in a.split(32)])
        for f in (torch.sum, torch.max, torch.min)
    ]
    assert_same(run(backend, program, a), torch.stack(expected))


def test_votes_see_the_whole_warp_or_block(backend):
    @T.prim_func
    def program(a: T.Tensor(64, "int8"), out: T.Tensor((6, 64), "int64")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            T.sync_warp()
            out[0, thread] = T.any_sync(thread == 40)
            out[1, thread] = T.all_sync(thread != 40)
            out[2, thread] = T.ballot_sync(a[thread] == 1)
            out[3, thread] = T.match_any_sync(a[thread])
            out[4, thread] = T.syncthreads_or(thread == 40)
            out[5, thread] = T.syncthreads_and(thread != 40)

    a = distinct(64, dtype=torch.int8) % 5 - 2

    def lanes_with(value, thread):
        return sum(1 << lane for lane in range(32) if a[thread // 32 * 32 + lane] == value)

    expected = [[t >= 32, t < 32, lanes_with(1, t), lanes_with(a[t], t), 1, 0] for t in range(64)]
    assert_same(run(backend, program, a).T, expected)


@pytest.mark.parametrize("extent", [8, 6])
def test_an_allreduce_combines_along_one_thread_axis(backend, extent):
    @T.prim_func
    def program(a: T.Tensor((extent, 4)), out: T.Tensor((extent, 4))):
        with T.Kernel(1, threads=(4, extent)):
            x, y = T.thread_binding(0, 4, thread="threadIdx.x"), T.get_thread_binding(1)
            total = T.alloc_local(1, "float32")
            with T.attr(
                T.comm_reducer(lambda p, q: p + q, [0.0]),
                "reduce_scope",
                T.reinterpret(T.uint64(0), "handle"),
            ):
                T.evaluate(T.tvm_thread_allreduce(T.uint32(1), a[y, x], True, total[0], y, dtype="handle"))
            out[y, x] = total[0]

    assert_same(run(backend, program, distinct(extent, 4)), distinct(extent, 4).sum(0).expand(extent, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.float16])
def test_atomics_take_elements_and_tiles(backend, dtype):
    @T.prim_func
    def program(a: T.Tensor((5, 6, 10), dtype), out: T.Tensor((4, 6, 10), dtype)):
        with T.Kernel(5, threads=32) as block:
            tile = T.alloc_fragment((8, 10), dtype)
            T.copy(a[block, 0, 0], tile)
            T.atomic_add(out[0, 0, 0], tile)
            T.atomic_max(out[1, :, :], a[block, :, :])
            for i, j in T.Parallel(8, 10):
                T.atomic_min(out[2, i, j], tile[i, j], memory_order="relaxed")
            for i, j in T.Parallel(6, 5):
                T.atomic_addx2(out[3, i, 2 * j], a[block, i, 2 * j])

    a = distinct(5, 6, 10, dtype=dtype)
    total = SENTINEL + a.sum(0)
    assert_same(
        run(backend, program, a),
        torch.stack((total, a.amax(0).clamp(SENTINEL), a.amin(0).clamp(None, SENTINEL), total)),
    )


def test_a_tile_of_one_element_is_updated_once_for_the_block(backend):
    @T.prim_func
    def program(a: T.Tensor(1), out: T.Tensor(1)):
        with T.Kernel(1):
            T.atomic_add(out, a)
            T.atomic_add(out, 1, memory_order="release")

    assert_same(run(backend, program, torch.tensor([5.0])), [SENTINEL + 6])
    assert zellige.compile(program, target="cuda:sm_90a").get_kernel_source().count("__threadfence()") == 2


def test_an_atomic_hands_out_each_ticket_once(backend):
    @T.prim_func
    def program(owners: T.Tensor((2, 100), "int32"), count: T.Tensor(2, "int32")):
        with T.Kernel(2, threads=64) as block:
            next_ticket = T.alloc_shared(1, "int32")
            T.clear(next_ticket)
            for i in T.Parallel(100):
                owners[block, T.atomic_add(next_ticket[0], 1, return_prev=True)] = i
            T.sync_threads()
            if T.get_thread_binding() == 0:
                T.atomic_store(count[block], T.atomic_load(next_ticket[0]))

    owners, count = run(backend, program)
    assert_same(owners.sort().values, torch.arange(100).expand(2, 100))
    assert_same(count, [100, 100])


def test_random_bits_are_those_of_philox(backend):
    @T.prim_func
    def program(keys: T.Tensor((2, 3), "uint64"), out: T.Tensor((2, 4), "uint32")):
        with T.Kernel(2, threads=1) as row:
            T.rng_init(keys[row, 0], keys[row, 1], keys[row, 2])
            for i in range(4):
                out[row, i] = T.rng_rand()

    def philox(seed, sequence, position):
        words = [position >> 2 & 0xFFFFFFFF, position >> 34, sequence & 0xFFFFFFFF, sequence >> 32]
        for step in range(10):
            keys = (seed + step * 0x9E3779B9) & 0xFFFFFFFF, ((seed >> 32) + step * 0xBB67AE85) & 0xFFFFFFFF
            (h0, l0), (h1, l1) = (
                divmod(words[0] * 0xD2511F53, 1 << 32),
                divmod(words[2] * 0xCD9E8D57, 1 << 32),
            )
            words = [h1 ^ words[1] ^ keys[0], l1, h0 ^ words[3] ^ keys[1], l0]
        return words[position % 4]

    keys = [[0, 0, 0], [2**40 + 7, 2**33 + 1, 2**35 + 6]]
    got = run(backend, program, torch.tensor(keys, dtype=torch.uint64)).tolist()
    # The first row is the published test vector for a zero key and counter.
    assert got[0] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert got[1] == [philox(*keys[1][:2], keys[1][2] + i) for i in range(4)]


@pytest.mark.parametrize(
    ("dist", "mean", "deviation"), [("uniform", 0.5, math.sqrt(1 / 12)), ("normal", 0, 1)]
)
def test_random_floats_follow_their_distribution(backend, dist, mean, deviation):
    @T.prim_func
    def program(out: T.Tensor((4, 128, 8))):
        with T.Kernel(4) as block:
            T.rng_init(1234)
            for i in range(8):
                out[block, T.get_thread_binding(), i] = T.rng_rand_float(dist=dist)

    got = run(backend, program, Out(torch.zeros(4, 128, 8)))
    assert len(got.unique()) > 4090
    assert abs(got.mean() - mean) < 0.06 * deviation and abs(got.std() / deviation - 1) < 0.05


def test_tvm_spellings_of_shuffles_and_addresses(backend):
    @T.prim_func
    def program(a: T.Tensor((4, 16), "int32"), out: T.Tensor((3, 32), "int32")):
        with T.Kernel(1, threads=32):
            lane, tile = T.get_thread_binding(), T.alloc_shared((32, 2), "int32")
            source, target = (
                T.tvm_access_ptr(T.type_annotation("int32"), x.data, 2 * lane, 2, 3) for x in (a, tile)
            )
            with T.attr("default", "async_scope", 1):
                T.ptx_cp_async(target, source, 2)
            out[0, lane] = T.tvm_warp_shuffle_up(0xFFFFFFFF, tile[lane, 0], 1, 32, 32)
            out[1, lane] = T.tvm_warp_shuffle_down(0xFFFFFFFF, tile[lane, 1], 2, 32, 32)
            out[2, lane] = (T.match_all_sync(lane // 16) | T.match_all_sync(tile[0, 0]) << 1) & 7

    pairs, lanes = distinct(32, 2, dtype=torch.int32), torch.arange(32)
    up, down = pairs[(lanes - 1).clamp(min=0), 0], pairs[torch.where(lanes < 30, lanes + 2, lanes), 1]
    assert_same(run(backend, program, pairs.view(4, 16)), torch.stack((up, down, torch.full_like(up, 6))))


def test_a_kernel_for_processors_has_one_thread(backend):
    @T.prim_func
    def program(count: T.Tensor(1, "int32")):
        with T.Kernel(3, is_cpu=True):
            T.atomic_add(count[0], 1)

    assert_same(run(backend, program, Out(torch.zeros(1, dtype=torch.int32))), [3])


def test_votes_are_counted_over_the_block_and_bits_are_found(backend):
    @T.prim_func
    def program(a: T.Tensor((2, 70), "int32"), counts: T.Tensor((2, 70), "int32"), bits: T.Tensor((70,))):
        with T.Kernel(1, threads=70):
            thread = T.get_thread_binding()
            for row in T.serial(2):
                counts[row, thread] = T.syncthreads_count(T.__ldg(a[row, thread]) > 0)
            bits[thread] = T.__ffs(thread << 26)

    a = distinct(2, 70, dtype=torch.int32)
    counts, bits = run(backend, program, a)
    assert_same(counts, (a > 0).sum(1, keepdim=True).expand(2, 70))
    assert_same(bits, [((n & -n) << 26 & 0xFFFFFFFF).bit_length() for n in range(70)])
