"""One seed gives the same numbers on every backend, and no draw repeats another."""

import pytest
import torch
from language.harness import refused, run

import zellige
import zellige.language as T
from zellige.errors import ProgramError

LEAP = 0xD1B54A32D192ED03


def philox(seed, sequence, position):
    words = [position >> 2 & 0xFFFFFFFF, position >> 34, sequence & 0xFFFFFFFF, sequence >> 32]
    for step in range(10):
        keys = (seed + step * 0x9E3779B9) & 0xFFFFFFFF, ((seed >> 32) + step * 0xBB67AE85) & 0xFFFFFFFF
        (h0, l0), (h1, l1) = divmod(words[0] * 0xD2511F53, 1 << 32), divmod(words[2] * 0xCD9E8D57, 1 << 32)
        words = [h1 ^ words[1] ^ keys[0], l1, h0 ^ words[3] ^ keys[1], l0]
    return words[position % 4]


def flat(tensor):
    return tensor.flatten().tolist()


@pytest.mark.parametrize(("dtype", "threads"), [("float32", 1), ("bfloat16", 128), ("int8", (16, 6))])
def test_iterations_take_the_blocks_numbers_in_order(backend, dtype, threads):
    @T.prim_func
    def program(x: T.Tensor((24, 16), dtype), out: T.Tensor((2, 2, 16, 24), "uint32")):
        with T.Kernel(1, 2, threads=threads) as (_, block):
            T.rng_init(7, off=3)
            for trip in range(2):
                for i, j in T.Parallel(16, 24):
                    out[block, trip, i, j] = T.rng_rand() + T.uint32(x[j, i])

    got = run(backend, program, torch.zeros(24, 16, dtype=getattr(torch, dtype)))
    assert flat(got) == [philox(7, block, 3 + n) for block in range(2) for n in range(768)]


def test_a_number_in_a_replicated_fragment_is_one_number(backend):
    @T.prim_func
    def program(out: T.Tensor((3, 256), "uint32")):
        with T.Kernel(1):
            T.rng_init(11, seq=5)
            of_row = T.alloc_fragment(3, "uint32")
            for i in T.Parallel(3):
                of_row[i] = T.rng_rand()
            for i, j in T.Parallel(3, 256):
                out[i, j] = of_row[i]

    assert run(backend, program).tolist() == [[philox(11, 5, row)] * 256 for row in range(3)]


def test_default_sequences_count_every_axis_of_the_grid_and_the_block(backend):
    @T.prim_func
    def program(out: T.Tensor((2, 3, 2, 2, 2, 8), "uint32")):
        with T.Kernel(2, 3, 2, threads=(8, 2, 2)) as (x, y, z):
            T.rng_init(3)
            tx, ty, tz = T.get_thread_bindings()
            out[z, y, x, tz, ty, tx] = T.rng_rand()

    assert flat(run(backend, program)) == [philox(3, thread, 0) for thread in range(384)]


def test_an_iteration_draws_as_often_as_it_likes_beside_the_threads(backend):
    @T.prim_func
    def program(count: T.int32, own: T.Tensor((2, 32), "uint32"), out: T.Tensor((50, 3), "uint32")):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            T.rng_init(9, seq=thread)
            own[0, thread] = T.rng_rand()
            for i in T.Parallel(count):
                for draw in range(i % 4):
                    out[i, draw] = T.rng_rand()
            own[1, thread] = T.rng_rand()

    own, out = run(backend, program, 45)
    assert own.tolist() == [[philox(9, thread, draw) for thread in range(32)] for draw in range(2)]
    assert out.tolist() == [
        [philox(9 + (draw + 1) * LEAP, 0, i) if draw < i % 4 and i < 45 else 77 for draw in range(3)]
        for i in range(50)
    ]


def test_loops_of_some_threads_continue_the_blocks_stream(backend):
    @T.prim_func
    def program(seeds: T.Tensor(64, "int64"), out: T.Tensor((3, 40), "uint32")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            seed = seeds[thread]
            T.rng_init(seed, seq=thread + 2)
            if thread >= 32:
                for i in T.Parallel(40):
                    out[0, i] = T.rng_rand()
            if thread < 32:
                for i in T.Parallel(40):
                    out[1, i] = T.rng_rand()
            for i in T.Parallel(40):
                out[2, i] = T.rng_rand()

    assert flat(run(backend, program, torch.arange(64) + 100)) == [philox(100, 2, n) for n in range(120)]


def test_an_iteration_may_start_a_stream_of_its_own(backend):
    @T.prim_func
    def program(named: T.Tensor((40, 2), "uint32"), default: T.Tensor((2, 200))):
        with T.Kernel(2, threads=32) as block:
            for i in T.Parallel(40):
                T.rng_init(5, seq=i, off=1)
                named[i, 0], named[i, 1] = T.rng_rand(), T.rng_rand()
            for i in T.Parallel(100):
                T.rng_init(5)
                for k in range(2):
                    default[block, 2 * i + k] = T.rng_rand_float(dist="normal")

    named, default = run(backend, program)
    assert named.tolist() == [[philox(5, i, 1), philox(5, i, 2)] for i in range(40)]
    assert len(default.unique()) == 400


def test_the_stream_of_an_iteration_ends_with_it():
    with refused(ProgramError, "T.rng_rand comes before T.rng_init"):

        @T.prim_func
        def program(out: T.Tensor(32, "uint32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(32):
                    T.rng_init(5, seq=i)
                for i in T.Parallel(32):
                    out[i] = T.rng_rand()  # here


def test_a_loop_that_fills_local_arrays_draws_from_each_threads_stream(backend):
    @T.prim_func
    def program(out: T.Tensor((32, 5), "uint32")):
        with T.Kernel(1, threads=32):
            T.rng_init(9)
            own = T.alloc_local(5, "uint32")
            for i in T.Parallel(4):
                own[i] = T.rng_rand()
            own[4] = T.rng_rand()
            T.copy(own, out[T.get_thread_binding(), :])

    assert run(backend, program).tolist() == [
        [philox(9, thread, n) for n in range(5)] for thread in range(32)
    ]


def test_a_seed_and_an_offset_alone_decide_a_number(backend):
    @T.prim_func
    def program(
        seed: T.Tensor((1,), "uint64"), row: T.int32, bits: T.Tensor((40,), "uint32"), u: T.Tensor((40,))
    ):
        with T.Kernel(2, threads=32) as block:
            for i in T.Parallel(20):
                bits[block * 20 + i] = T.random_bits(seed[0], row * 2**30 + block * 20 + i, sequence=-1)
            if T.get_thread_binding() < 20:
                place = block * 20 + T.get_thread_binding()
                u[place] = T.random_uniform(LEAP, place)

    bits, uniform = run(backend, program, torch.tensor([LEAP], dtype=torch.uint64), 21)
    assert flat(bits) == [philox(LEAP, 2**64 - 1, 21 * 2**30 + n) for n in range(40)]
    assert flat(uniform) == [(philox(LEAP, 0, n) >> 8 | 1) / 2**24 for n in range(40)]


def test_doubles_and_normal_numbers_have_their_distributions():
    @T.prim_func
    def program(out: T.Tensor((3, 8192), "float64")):
        with T.Kernel(1):
            T.rng_init(5)
            for i in T.Parallel(8192):
                out[0, i] = T.random_normal(9, i)
                out[1, i] = T.rng_rand_float(bit=64, dist="normal")
                out[2, i] = T.rng_rand_float(bit=64)

    out = zellige.compile(program, out_idx=0, target="interpreter")()
    uniform = torch.cat((torch.special.ndtr(out[:2]), out[2:]))
    assert (uniform.sort().values - torch.arange(8192) / 8192).abs().max() < 0.02
    assert torch.corrcoef(torch.cat((out[:, ::2], out[:, 1::2]))).triu(1).abs().max() < 0.06
