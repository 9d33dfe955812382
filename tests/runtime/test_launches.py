"""Fault kind 27: streams, CUDA graphs, devices and threads."""

import gc
import multiprocessing
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from small_programs import add, copy_matrix

import zellige


def test_eight_threads_compile_and_launch_one_kernel_at_once(device):
    kernel = zellige.compile(add(), out_idx=-1)

    def work(number):
        # Odd threads pass misaligned views, so that variants are made under contention too.
        x = torch.full((5000 + number,), float(number), device=device)[number % 2 :]
        total = x
        for _ in range(50):
            total = kernel(total, x)
        return torch.equal(total, 51 * x)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_runs_a_kernel_that_its_parent_ran_on_threads():
    kernel, x = zellige.compile(add(), out_idx=-1), torch.ones(1 << 20).numpy()
    kernel(x, x)

    def child():
        assert (kernel(x, x) == 2).all()

    worker = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    worker.start()
    worker.join(30)
    assert worker.exitcode == 0


def test_launches_keep_neither_memory_nor_tensors(device):
    kernel, x = zellige.compile(add(), out_idx=-1), torch.ones(3000, device=device)
    kernel(x, x)
    tracemalloc.start()
    try:
        for n in range(3000):
            kernel(x[:n], x[:n])
        gc.collect()
        grown_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert grown_bytes < 30_000
    argument = weakref.ref(x)
    del x
    assert argument() is None


def test_torch_compile_breaks_its_graph_at_a_kernel_and_traces_none_of_zellige(device):
    factory, graphs = zellige.jit(out_idx=-1)(add), []

    def record(graph, inputs):
        graphs.append(graph)
        return graph.forward

    @torch.compile(backend=record)
    def model(x):
        return factory(100)(x * 2, x) + 1

    x = torch.arange(100.0, device=device)
    torch._dynamo.utils.counters.clear()
    assert all(torch.equal(model(x), 3 * x + 1) for _ in range(3))
    assert len(graphs) == 2 and torch._dynamo.utils.counters["frames"]["total"] < 8


@pytest.mark.gpu
def test_one_kernel_follows_its_arguments_from_device_to_device():
    kernel = zellige.compile(add(), out_idx=-1)
    for device in ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))] * 2:
        x = torch.arange(1000.0, device=device)
        out = kernel(x, x)
        assert out.device == x.device and torch.equal(out, 2 * x)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_a_launch_joins_the_current_stream_and_does_not_wait():
    kernel = zellige.compile(add())
    x, out = torch.zeros(2, 4096, device="cuda")
    kernel(x, x, out)
    x.fill_(1)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        x.fill_(3)
        kernel(x, x, out)
        assert not side.query()
    side.synchronize()
    assert torch.equal(out, torch.full_like(x, 6))


@pytest.mark.gpu
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_captured_launch_replays_on_new_values(is_warm):
    kernel = zellige.compile(copy_matrix(64), out_idx=-1)
    x, y = torch.zeros(2, 100, 64, dtype=torch.float16, device="cuda")
    if is_warm:
        kernel(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = kernel(x), kernel(y[:50])
    for _ in range(2):
        x.normal_()
        y.normal_()
        graph.replay()
        assert torch.equal(outputs[0], x) and torch.equal(outputs[1], y[:50])


@pytest.mark.gpu
def test_a_thread_that_never_touched_cuda_can_launch():
    kernel = zellige.compile(add())
    x, out = torch.ones(2, 1000, device="cuda")
    kernel(x, x, torch.empty_like(x))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel, x, x, out).result()
    assert torch.equal(out, 2 * x)
