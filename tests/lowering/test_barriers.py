"""Every hazard between threads gets a barrier, and every barrier or wait that is emitted is needed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tile_programs import attention, matmul

import zellige
import zellige.language as T
from zellige.cuda.lower import lower
from zellige.cuda.sim import simulate
from zellige.cuda.target import gpu as gpu_target
from zellige.errors import ExecutionError
from zellige.ir import Call, static, walk
from zellige.runtime.backend import Caveats, Options

N = 128
Vector = T.Tensor((N,), "int32")
SYNCHRONISING = {"barrier", "warp_barrier", "mbarrier_wait", "wgmma_wait", "async_wait", "tma_store_wait"}
SYNCHRONISING |= {"fence_proxy_async", "wgmma_fence"}


@T.prim_func
def write_then_read(x: Vector, out: Vector):
    with T.Kernel(1, threads=N):
        s, tx = T.alloc_shared((N,), "int32"), T.get_thread_binding()
        s[tx] = x[tx]
        out[tx] = s[N - 1 - tx]


@T.prim_func
def in_one_statement_and_across_trips(x: Vector, out: Vector):
    with T.Kernel(1, threads=N):
        s, tx = T.alloc_shared((N,), "int32"), T.get_thread_binding()
        T.copy(x, s)
        for _ in T.serial(3):
            s[tx] = s[(tx + 37) % N] + 1
        T.copy(s, out)


@T.prim_func
def through_an_atomic(x: Vector, out: Vector):
    with T.Kernel(1, threads=N):
        s, tx = T.alloc_shared((2,), "int32"), T.get_thread_binding()
        T.clear(s)
        T.atomic_add(s[tx % 2], x[tx])
        out[tx] = s[1 - tx % 2]


@T.prim_func
def through_a_view(x: Vector, out: Vector):
    with T.Kernel(1, threads=N):
        s = T.alloc_shared((N,), "int32")
        square = T.reshape(s, (8, 16))
        T.copy(x, s)
        for i, j in T.Parallel(16, 8):
            out[i * 8 + j] = square[j, i]


@T.prim_func
def through_global_memory(x: Vector, out: Vector):
    with T.Kernel(1, threads=N):
        held = T.alloc_fragment((N,), "int32")
        T.copy(x, out)
        for i in T.Parallel(N):
            held[i] = out[N - 1 - i]
        T.copy(held, out)


@T.prim_func
def through_reused_space(x: Vector, out: Vector):
    with T.Kernel(1, threads=N):
        first, second = T.alloc_shared((64, N), "int32"), T.alloc_shared((64, N), "int32")
        held = T.alloc_fragment((N,), "int32")
        for i, j in T.Parallel(64, N):
            first[i, j] = x[j] + i
        for j in T.Parallel(N):
            held[j] = first[j % 64, N - 1 - j]
        for i, j in T.Parallel(64, N):
            second[i, j] = i - j
        for j in T.Parallel(N):
            out[j] = held[j] + second[63 - j % 64, j]


@T.prim_func
def under_a_thread_condition(x: Vector, out: Vector):
    with T.Kernel(1, threads=N):
        s, tx = T.alloc_shared((48,), "int32"), T.get_thread_binding()
        out[tx] = 0
        if tx < 48:
            s[tx] = x[tx]
            out[tx] = s[47 - tx]


@T.prim_func
def in_a_loop_of_loaded_length(x: Vector, out: Vector):
    with T.Kernel(1, threads=N):
        s, tx = T.alloc_shared((N,), "int32"), T.get_thread_binding()
        s[tx] = x[tx]
        for _ in T.serial(x[tx] % 4):
            s[tx] = s[(tx + 33) % N] + 1
        out[tx] = s[tx]


@pytest.mark.parametrize(
    "program",
    [
        write_then_read,
        in_one_statement_and_across_trips,
        through_an_atomic,
        through_a_view,
        through_global_memory,
        through_reused_space,
        under_a_thread_condition,
        in_a_loop_of_loaded_length,
    ],
    ids=lambda program: program.func.name,
)
def test_threads_that_meet_in_memory_are_ordered(backend, program):
    x = torch.randperm(N, generator=torch.Generator().manual_seed(0)).int()
    want = zellige.compile(program, out_idx=-1, target="interpreter")(x)
    assert torch.equal(backend.compile(program, out_idx=-1)(x.to(backend.device)).cpu(), want)
    assert "__syncthreads" in zellige.compile(program, target="cuda:sm_90a").get_kernel_source()


def test_a_thread_that_keeps_to_its_own_elements_needs_no_barrier():
    @T.prim_func
    def program(x: T.Tensor((8, 1024), "float32")):
        with T.Kernel(1):
            s = T.alloc_shared((1024,), "float32")
            for row in T.serial(8):
                T.copy(x[row, :], s)
                for i in T.Parallel(1024):
                    x[row, i] = s[i] * 2

    assert "__syncthreads" not in zellige.compile(program, target="cuda:sm_90a").get_kernel_source()


def _without(program, victim):
    return replace(program, body=walk.rewrite_statements(program.body, lambda s: () if s is victim else None))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    "prim_func",
    [
        matmul((384, 256, 320), (128, 256, 64), dtype="float16", sums="float16", threads=256, out="shared"),
        attention(2, 384, 128, block=128, threads=256),
    ],
    ids=["matmul", "attention"],
)
def test_deleting_any_barrier_or_wait_is_caught(prim_func, arch):
    (kernel,) = prim_func.func.body
    program = lower(kernel, gpu_target(arch, multiprocessors=1), Options(), Caveats())
    grid = [static(extent) for extent in kernel.grid]
    arguments = [np.ones(buffer.static_shape, np.float16) for buffer in program.arguments]
    simulate(program, grid, arguments)
    victims = [s for s in walk.statements(program.body) if isinstance(s, Call) and s.op in SYNCHRONISING]
    assert len(victims) >= 3
    survivors = []
    for victim in victims:
        try:
            simulate(_without(program, victim), grid, arguments)
        except ExecutionError:
            continue
        survivors.append(f"{victim} from {victim.span}")
    assert not survivors
