"""`T.sync_grid`: what lasts across it, and the loops and branches that may hold it."""

import pytest
import torch
from language.harness import Out, assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige import export
from zellige.cuda.sim import dispatch
from zellige.cuda.target import gpu
from zellige.errors import UnsupportedError


def test_everything_on_chip_lasts_across_a_grid_barrier(backend):
    blocks = T.dynamic("blocks")

    @T.prim_func
    def program(a: T.Tensor((blocks, 64)), out: T.Tensor((blocks, 64))):
        with T.Kernel(blocks, threads=64) as block:
            thread, half_written = T.get_thread_binding(), T.alloc_shared((2, 64), "float32")
            row, total = T.alloc_fragment(64, "float32"), T.alloc_fragment(1, "float32")
            mine, first = T.alloc_var("float32", a[block, thread] * 2), a[block, 0]
            neighbour = T.shfl_xor(a[block, thread], 1)
            T.copy(a[block, :], half_written[1, :])
            T.copy(a[block, :], row)
            T.sync_threads()
            a[block, thread] = block
            T.sync_grid()
            mine += a[blocks - 1 - block, thread]
            T.clear(total)
            if first > 0:
                T.reduce_sum(row, total, dim=0)
            T.sync_grid()
            out[block, thread] = mine + neighbour + T.view(half_written, 128)[127 - thread] + total[0]

    a = distinct(5, 64)
    sums = a.sum(1, keepdim=True) * (a[:, :1] > 0)
    expected = 2 * a + torch.arange(5).flip(0)[:, None] + a[:, torch.arange(64) ^ 1] + a.flip(1) + sums
    assert_same(run(backend, program, a, Out(torch.zeros(5, 64))), expected)


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_loop_on_a_parameter_may_hold_grid_barriers(backend, steps):
    @T.prim_func
    def program(a: T.Tensor((96,)), count: T.int32, out: T.Tensor((96,))):
        with T.Kernel(3, threads=32) as block:
            place, seen = block * 32 + T.get_thread_binding(), T.alloc_var("float32", 1)
            for step in T.serial(count):
                moved = a[(place + 40) % 96]
                T.sync_grid()
                a[place] = moved
                seen += moved * step
                if step < count - 1:
                    T.sync_grid()
            out[place] = seen

    a = distinct(96)
    moved, seen = run(backend, program, Out(a), steps)
    assert_same(moved, a.roll(-40 * steps))
    assert_same(seen, sum((a.roll(-40 * (step + 1)) * step for step in range(steps)), torch.ones(96)))


def under_data(a):
    if a[0] > 0:
        T.sync_grid()  # here


def in_a_loop_that_breaks(a):
    for step in range(4):
        T.sync_grid()  # here
        if a[step] > 0:
            break


def in_a_parallel_loop(a):
    for _ in T.Parallel(4):
        T.sync_grid()  # here


def after_a_return(a):
    if a[0] > 0:
        T.thread_return()
    T.sync_grid()  # here


@pytest.mark.parametrize("body", [under_data, in_a_loop_that_breaks, in_a_parallel_loop, after_a_return])
def test_a_grid_barrier_that_the_host_cannot_follow_is_refused(body):
    with refused(UnsupportedError, "T.sync_grid"):

        @T.prim_func
        def program(a: T.Tensor((4,))):
            with T.Kernel(2):
                T.macro(body)(a)


def test_a_count_of_trips_that_threads_leave_apart_lasts_for_each(backend):
    @T.prim_func
    def program(out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            thread, trips = T.get_thread_binding(), T.alloc_var("int32")
            for trip in T.serial(8):
                if trip == thread:
                    break
                trips += 1
            T.sync_grid()
            out[thread] = trips

    assert_same(run(backend, program), torch.arange(32).clamp(max=8))


def rotation(threads=32):
    blocks = T.dynamic("blocks")

    @T.prim_func
    def program(a: T.Tensor((blocks, 32)), out: T.Tensor((blocks, 32))):
        with T.Kernel(blocks, threads=threads) as block:
            row = T.alloc_shared(32, "float32")
            T.copy(a[(block + 1) % blocks, :], row)
            T.sync_grid()
            T.copy(row, out[block, :])

    return program


@pytest.fixture
def simulated(monkeypatch):
    """The names of the kernels that the simulator ran to their end, on a GPU with room for four blocks."""
    names, usual = [], dispatch.Dispatcher.run
    monkeypatch.setattr(dispatch, "_GPU", gpu("sm_90a", multiprocessors=2))
    monkeypatch.setattr(dispatch, "_MOST_BLOCKS", 2)
    monkeypatch.setattr(
        dispatch.Dispatcher, "run", lambda run, seed: usual(run, seed) or names.append(run.plan.program.name)
    )
    return names


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_grid_is_one_launch_if_it_fits_and_is_cut_if_not(simulated, arch):
    kernel = zellige.compile(rotation(), out_idx=-1, target=f"simulator:{arch}")
    for blocks in (4, 5, 1):
        assert_same(kernel(distinct(blocks, 32)), distinct(blocks, 32).roll(-1, 0))
    assert simulated == ["program", "program_1", "program_2", "program"]


def test_arguments_may_overlap_across_a_grid_barrier(backend):
    a = distinct(4, 32).to(backend.device)
    backend.compile(rotation())(a, a)
    assert_same(a.cpu(), distinct(4, 32).roll(-1, 0))


def test_pipelined_products_meet_at_a_grid_barrier(backend):
    @T.prim_func
    def program(a: T.Tensor((192, 128), "float16"), first: T.Tensor((192, 64)), out: T.Tensor((192, 64))):
        with T.Kernel(3, threads=128) as block:
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for half in T.serial(2):
                for step in T.Pipelined(2, num_stages=2):
                    T.copy(a[64 * block, 64 * half + 32 * step], left)
                    T.copy(a[0, 64 * half + 32 * step], right)
                    T.gemm(left, right, total, transpose_B=True)
                T.copy(total, first[64 * block, 0])
                T.sync_grid()
                T.copy(first[64 * (2 - block) : 64 * (3 - block), :], out[64 * block : 64 * block + 64, :])
                T.sync_grid()

    a = distinct(192, 128, dtype=torch.float16)
    assert_same(
        run(backend, program, a)[1], (a.float() @ a[:64].float().T).view(3, 64, 64).flip(0).flatten(0, 1)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [100, 264, 20_000])
def test_a_grid_of_any_size_meets_in_a_capture_and_in_an_export(blocks, tmp_path):
    kernel, a = zellige.compile(rotation(1024), out_idx=-1), distinct(blocks, 32).cuda()
    export.save(kernel, tmp_path / "kernel")
    results, graph = [kernel(a), export.load(tmp_path / "kernel")(a)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results.append(kernel(kernel(a).roll(1, 0)))
    graph.replay()
    assert all(torch.equal(result, a.roll(-1, 0)) for result in results)
