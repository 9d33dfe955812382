"""Terms of one sign and size drift the most, since all their roundings go the same way."""

import pytest
import torch
from gemm_checks import traced_gemm
from graph_programs import assert_close, function_of

import zellige
from zellige import export, graph, kernels
from zellige.graph import R
from zellige.graph.lowering import schedules
from zellige.templates import attention_schedules, matmul_schedules

LONG = 300_007
TERM = torch.tensor(0.1).item()

SUMS = {
    "along_rows": ([(2, "n")], lambda x: R.sum(x, 1), 10 * LONG, lambda n: n * TERM),
    "down_columns": ([("n", 3)], lambda x: R.mean(x, 0), LONG, lambda n: TERM),
    "of_a_constant_length": ([(LONG, 3)], lambda x: R.sum(x, 0), LONG, lambda n: n * TERM),
    "in_a_softmax": ([("n", 2)], lambda x: R.nn.softmax(x * x, 0), LONG, lambda n: 1 / n),
    "dot": ([("n",)], lambda x: x @ x, LONG, lambda n: n * TERM**2),
    "rows_by_a_vector": ([(3, "n"), ("n",)], R.matmul, LONG, lambda n: n * TERM**2),
    "matrices": ([(8, "n"), ("n", 5)], R.matmul, LONG, lambda n: n * TERM**2),
}


def tenths(shapes, length, device="cpu"):
    return [torch.full([length if d == "n" else d for d in shape], TERM, device=device) for shape in shapes]


def assert_all_near(found, expected):
    torch.testing.assert_close(found, torch.full_like(found, expected), rtol=3e-5, atol=0)


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_is_as_accurate_as_a_short_one(name, device):
    shapes, body, length, expected = SUMS[name]
    assert_all_near(graph.build(function_of(shapes, body))(*tenths(shapes, length, device)), expected(length))


@pytest.mark.parametrize("name", ["down_columns", "dot"])
def test_an_export_that_saw_only_short_sums_is_accurate_for_long_ones(name, tmp_path):
    shapes, body, length, expected = SUMS[name]
    built = graph.build(function_of(shapes, body))
    short = built(*tenths(shapes, 100))
    export.save(built, tmp_path / "sum")
    loaded = export.load(tmp_path / "sum")
    assert torch.equal(loaded(*tenths(shapes, 100)), short)
    assert_all_near(loaded(*tenths(shapes, length)), expected(length))


def test_a_long_sum_of_constants_is_folded_accurately():
    function = function_of([()], lambda x: x + R.sum(R.const(torch.full((LONG, 2), TERM)), 0))
    assert_all_near(graph.build(function)(torch.zeros(())), LONG * TERM)


def test_gemm_is_accurate_at_any_depth(device):
    a, b = tenths([(6, "n"), (7, "n")], LONG, device)
    assert_all_near(kernels.gemm(a, b, transpose_b=True), LONG * TERM**2)


@pytest.mark.parametrize("queries", [1, 40])
def test_attention_is_accurate_over_any_number_of_keys(queries, device):
    shapes = [(1, queries, 1, 8), (1, "n", 1, 8), (1, "n", 1, 8)]
    built = graph.build(function_of(shapes, R.nn.attention))
    assert_all_near(built(*tenths(shapes, LONG, device)), TERM)


@pytest.mark.parametrize(("target", "dtype"), [("cpu", torch.float32), ("simulator", torch.float16)])
def test_runs_of_keys_follow_a_rising_score(target, dtype, monkeypatch):
    monkeypatch.setattr(
        schedules, "_attention_schedule", lambda *_: attention_schedules.Tiles(64, 32, 2, run=2)
    )
    q, k, v = (torch.randn(1, 150, 1, 32).to(dtype) for _ in range(3))
    k *= torch.linspace(0, 3, 150)[:, None, None]
    operands = [((1, 150, 1, 32), dtype)] * 3
    function = function_of(operands, lambda *qkv: R.nn.attention(*qkv, causal_mask="TopLeft"))
    assert_close(graph.build(function, target)(q, k, v), graph.evaluate(function, q, k, v))


def test_a_long_sum_keeps_infinities():
    x = torch.ones(5000, 2)
    x[7, 0] = torch.inf
    assert graph.build(function_of([("n", 2)], lambda x: R.sum(x, 0)))(x).tolist() == [torch.inf, 5000]


@pytest.mark.parametrize(
    ("schedule", "dtype"),
    [
        (matmul_schedules.Tiles(64, 32, 64, stages=3, staged=True, run=2), torch.float16),
        (matmul_schedules.Tiles(64, 64, 32, stages=2, in_halves=True, splits=2, run=2), torch.float32),
        (matmul_schedules.Sweep(2, 2, 128, 32, run=2), torch.float32),
    ],
)
def test_a_gpus_products_count_each_step_of_each_run_once(schedule, dtype):
    a, b = (torch.randint(-2, 3, (rows, 320)).to(dtype) for rows in (2, 8))
    kernel = zellige.compile(traced_gemm(schedule, dtype, 8, 320), target="simulator")
    kernel(a, b, out := torch.empty(2, 8, dtype=dtype))
    assert torch.equal(out, a @ b.T)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gpus_reductions_count_each_step_of_each_run_once(axis, monkeypatch):
    monkeypatch.setattr(schedules, "_LONGEST_CHAIN", 2)
    x = torch.randint(-9, 10, (2, 1100)).float().movedim(1, axis)
    built = graph.build(function_of([("n", "m")], lambda x: R.sum(x, axis)), "simulator")
    assert torch.equal(built(x), x.sum(axis))
