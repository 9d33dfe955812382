"""Replays of a graph's launches, beside whatever else the process does on the GPU."""

import gc
import threading

import pytest
import torch
from torch.testing import assert_close

from zellige import graph
from zellige.cuda import graphs
from zellige.graph import R

pytestmark = pytest.mark.gpu


def built(depth, dtype):
    shapes = (graph.Symbol("rows"), depth), (depth, 128)
    x, w = (graph.Var(name, R.Tensor(shape, dtype)) for name, shape in zip("xw", shapes, strict=True))
    builder = graph.BlockBuilder()
    with builder.function("main", [x, w]):
        builder.emit_func_output(builder.emit(R.nn.softmax(x @ w)))
    return graph.build(builder.get()["main"])


class Model:
    """At a great depth its product is split, and needs scratch memory."""

    def __init__(self, depth=64, dtype="float32"):
        self.run = built(depth, dtype)
        shapes = (200, depth), (depth, 128)
        self.x, self.w = (
            torch.randn(s, device="cuda").mul(depth**-0.25).to(getattr(torch, dtype)) for s in shapes
        )
        self.expected = (self.x.double() @ self.w.double()).softmax(-1).to(self.x.dtype)
        self(200)

    def __call__(self, rows, times=1):
        for _ in range(times):
            result = None  # So that the next one gets its address.
            result = self.run(self.x[:rows], self.w)
        return result

    def check(self, rows, times=5):
        assert_close(self(rows, times), self.expected[:rows], rtol=0.03, atol=1e-4)


@pytest.fixture
def replays(monkeypatch):
    """The stream of each replay."""
    streams, launch = [], graphs.Graph.launch
    monkeypatch.setattr(
        graphs.Graph, "launch", lambda self, stream: (streams.append(stream), launch(self, stream))
    )
    return streams


@pytest.mark.parametrize(("depth", "dtype"), [(64, "float32"), (512, "float16"), (8192, "bfloat16")])
def test_a_steady_loop_is_replayed_on_the_current_stream_with_new_values(replays, depth, dtype):
    model, side = Model(depth, dtype), torch.cuda.Stream()
    model.check(100, times=10)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.inference_mode():
        model.check(100, times=10)
        model.x.zero_()
        assert (model(100, times=4) == 1 / 128).all()
    side.synchronize()
    assert replays.count(0) >= 6 and replays.count(side.cuda_stream) >= 6


def test_replays_keep_no_memory():
    model = Model(8192, "bfloat16")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for rows in range(70, 100):
        model.check(rows)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before <= 2 << 20


def test_a_call_is_captured_by_the_user_while_old_replays_are_freed(replays):
    model, old, recorded = Model(), Model(), torch.cuda.CUDAGraph()
    old.check(100)
    count = len(replays)
    with torch.cuda.graph(recorded):
        del old
        gc.collect()
        result = model(200, times=4)
    model.x.zero_()
    recorded.replay()
    assert (result == 1 / 128).all() and len(replays) == count > 0


def test_replays_are_built_while_another_thread_captures(replays):
    model, total, recorded = Model(), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    side, results = torch.cuda.Stream(), []

    def replay_aside(*sizes):
        with torch.cuda.stream(side):
            results[:] = [model(rows, times=5) for rows in sizes]

    replay_aside(200, 199)  # torch's allocator may not grow during a capture.
    results.clear()
    replays.clear()
    with torch.cuda.graph(recorded, capture_error_mode="relaxed"):
        total += 1
        (thread := threading.Thread(target=replay_aside, args=(198,))).start()
        thread.join()
    recorded.replay()
    torch.cuda.synchronize()
    assert total.item() == 1 and replays
    assert_close(results[0], model.expected[:198], rtol=0.03, atol=1e-4)


def test_other_threads_keep_their_streams_and_generators():
    model, stop, counts = Model(), threading.Event(), {}

    def count(stream):
        with torch.cuda.stream(stream):
            total, additions = torch.zeros(1, device="cuda"), 0
            while not stop.is_set():
                total += torch.rand(1, device="cuda") < 2
                additions += 1
                torch.cuda.synchronize()
            counts[stream] = total.item() == additions

    threads = [threading.Thread(target=count, args=(torch.cuda.Stream(),)) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for rows in range(140, 180):
            model.check(rows)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert list(counts.values()) == [True, True]


def test_work_in_a_green_context_stays_there(replays):
    from torch.cuda.green_contexts import GreenContext

    model, green = Model(), GreenContext.create(num_sms=16, device_id=0)
    model.check(100)
    torch.cuda.synchronize()
    replays.clear()
    green.set_context()
    try:
        model.check(100)
    finally:
        green.pop_context()
    assert not replays
