"""Gradients, windows, skipped tiles, packed sequences and paged caches, against a float64 softmax."""

import subprocess
import sys

import pytest
import torch
from attention_calls import (
    BF16,
    F16,
    F32,
    KINDS,
    assert_close,
    check_batch,
    check_packed,
    check_paged,
    check_random,
    paged_inputs,
    reference,
)  # fmt: skip

import zellige
import zellige.language as T
from zellige import kernels
from zellige.cuda.backend import CudaBackend
from zellige.cuda.lower import lower
from zellige.errors import ArgumentError, ExecutionError, UnsupportedError
from zellige.ir import Kernel
from zellige.kernels._attention import operators
from zellige.kernels._calls import traced
from zellige.runtime.backend import Caveats, Options
from zellige.templates import attention_schedules as schedules
from zellige.templates.attention import attend
from zellige.templates.attention_gradient import Forward, differentiate
from zellige.templates.grids import launch
from zellige.templates.machines import machine_for

FP8 = torch.float8_e4m3fn


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.fixture
def interpreted():
    torch.manual_seed(0)
    with zellige.target("interpreter"):
        yield


@pytest.mark.parametrize(
    ("kind", "target", "seed"),
    [("packed", "cpu", 1), ("paged", "cpu", 1), *((kind, "simulator", 5) for kind in KINDS)],
)
def test_random_calls(kind, target, seed):
    with zellige.target(target):
        check_random(kind, seed, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_random_calls_on_a_gpu(kind, seed):
    check_random(kind, seed, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [64, 128])
def test_many_waves_of_blocks_on_a_gpu(kind, size):
    if kind == "packed":
        lengths = [1500, 1, 700, 0, 129, 1024]
        check_packed("cuda", lengths, lengths, (16, 4), (size, size), BF16, causal=True)
    elif kind == "paged":
        for lengths in ([5000, 1, 0, *range(30, 900, 23)], [9000, 200]):
            check_paged("cuda", lengths, 1, 16, (32, 8), (size, size), BF16)
    else:
        check_batch(*torch.randn(3, 2, 16, 1100, size, device="cuda", dtype=BF16), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("keys", "dtype"), [(600, torch.bool), (601, torch.bool), (601, BF16), (600, F32)])
def test_a_mask_with_ragged_tiles_on_a_gpu(keys, dtype):
    q, k, v = (torch.randn(2, 2, length, 64, device="cuda", dtype=BF16) for length in (200, keys, keys))
    check_batch(q, k, v, mask=torch.randn(2, 1, 200, keys, device="cuda").relu().to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [None, FP8])
def test_latent_heads_on_a_gpu(cache_dtype):
    check_paged("cuda", [3000, 70], 2, 64, (128, 1), (576, 512), BF16, cache_dtype=cache_dtype, shares=True)


@pytest.mark.gpu
def test_one_cuda_graph_serves_any_lengths():
    (q, k, v, table, lengths), _ = paged_inputs("cuda", [900, 900, 900], 1, 16, (8, 2), (128, 128), BF16)
    x, starts = torch.randn(700, 4, 64, device="cuda", dtype=BF16), ints([0, 300, 700], "cuda")

    def both():
        return kernels.paged_attention(q, k, v, table, lengths), kernels.varlen_attention(x, x, x, starts)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both()
    lengths.copy_(ints([3, 777, 0]))
    starts.copy_(ints([0, 5, 450]))
    graph.replay()
    torch.testing.assert_close(results, both(), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_bad_page_fails_an_assertion_on_a_gpu():
    script = """
import torch; from zellige import kernels
x, one = torch.ones(1, 1, 1, 64, device="cuda").half(), torch.ones(1, 1, device="cuda").int()
kernels.paged_attention(x, x, x, one, one[0]); torch.cuda.synchronize()"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert ended.returncode and "a page is out of range" in ended.stdout + ended.stderr


def paged_program(tiles, q, k, v, causal=False):
    pages = torch.zeros(1, 1, dtype=torch.int32)
    rest = pages, pages[0], None, None, (causal, 0.1, None, None), False
    return traced(operators.paged_attention, q, k, v, *rest, schedule=tiles)


def gradient_program(tiles, q, k, causal=False):
    rest = None, None, (q, q[..., 0].float(), None, q, None), (causal, 0.1, None, None), False
    return traced(operators.attention_backward, (q, k, k), *rest, schedule=tiles)


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90a", BF16), ("sm_86", F32)])
def test_latent_heads_in_an_fp8_cache_fit_shared_memory(arch, dtype):
    machine, cache = machine_for(f"simulator:{arch}"), torch.empty(1, 64, 1, 576, dtype=FP8)
    tiles = schedules.choose_for_pages(machine, 1, (1, 128, 1, 4096, 576, 512, dtype.itemsize), True, 1)
    body = paged_program(tiles, torch.empty(1, 1, 128, 576, dtype=dtype), cache, cache[..., :512]).func.body
    main = [stmt for stmt in body if isinstance(stmt, Kernel)][1]
    assert lower(main, machine.gpu, Options(), Caveats()).shared_bytes <= machine.gpu.shared_bytes_per_block


def test_latent_heads_share_their_cache(interpreted):
    check_paged(
        "cpu", [150, 3], 2, 1, (2, 1), (576, 512), BF16, cache_dtype=FP8, shares=True, scales=(0.5, 2)
    )


def test_one_long_sequence_among_short_ones_is_merged_in_several_turns(interpreted, monkeypatch):
    tiles = schedules.Tiles(4, 16, packed=True, workers=16, is_planned=True, merged=4)
    monkeypatch.setattr(operators, "choose_for_pages", lambda *_: tiles)
    check_paged("cpu", [3, 400, 0, 70], 1, 4, (2, 1), (8, 8), F32)


def test_more_sequences_than_a_plan_takes_at_once():
    torch.manual_seed(0)
    q, cache, lengths = torch.randn(300, 1, 8), torch.randn(300, 8, 1, 8), torch.arange(300).int() % 9
    want = reference(
        q[:, :, None],
        cache.transpose(1, 2),
        cache.transpose(1, 2),
        (torch.arange(8) < lengths[:, None])[:, None, None],
    )[0]
    tokens, starts = cache[torch.arange(8) < lengths[:, None]], ints([0, *lengths.cumsum(0)])
    got = kernels.varlen_attention(q, tokens, tokens, torch.arange(301).int(), starts)
    assert_close([got], [want[:, :, 0]], F32)


@pytest.mark.parametrize("dtype", [torch.bool, F32])
def test_tiles_that_a_mask_hides_are_not_read(interpreted, dtype):
    q, k, v = (torch.randn(1, 1, length, 8, requires_grad=True) for length in (5, 640, 640))
    seen = torch.ones(640, dtype=torch.bool)
    seen[100:420] = False
    mask = seen if dtype == torch.bool else seen.float().log()
    is_unread = (torch.arange(640) // 128 == 2)[:, None]
    got = kernels.attention(q, k, v.masked_fill(is_unread, torch.nan), mask)
    want = reference(q, k, v, mask)[0]
    assert_close(*([out, *torch.autograd.grad(out.sum(), (q, k, v))] for out in (got, want)), F32)


@pytest.mark.parametrize("shape", [(), (5, 70)])
def test_a_mask_has_no_axes_or_dense_rows_that_end_within_a_tile(shape):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 1, length, 32, dtype=F16) for length in (5, 70, 70))
    mask = torch.rand(shape) < 0.6
    with zellige.target("simulator"):
        assert_close([kernels.attention(q, k, v, mask)], reference(q, k, v, mask)[:1], F16)


def test_a_query_that_a_finite_mask_hides_wholly_has_a_gradient(interpreted):
    mask = torch.zeros(3, 4)
    mask[1] = torch.finfo(F32).min
    check_batch(torch.randn(1, 1, 3, 8), *torch.randn(2, 1, 1, 4, 8), with_lse=False, mask=mask)


def test_deterministic_gradients_use_no_atomics():
    machine, q = machine_for("simulator:sm_90a"), torch.empty(1, 2, 1, 64, dtype=F16)
    for in_order in (False, True):
        tiles = schedules.choose_for_gradient(machine, 1, 64, 64, 2, in_order)
        assert ("atomic(" in gradient_program(tiles, q, q[:, :1]).script()) != in_order


def test_the_librarys_own_switch_asks_for_deterministic_gradients(interpreted, monkeypatch):
    orders, choose = [], schedules.choose_for_gradient
    monkeypatch.setattr(
        "zellige.kernels._attention.operators.choose_for_gradient",
        lambda *args: orders.append(args[-1]) or choose(*args),
    )
    kernels.use_deterministic_algorithms(True)
    try:
        check_batch(torch.randn(1, 1, 3, 8), *torch.randn(2, 1, 1, 4, 8), with_lse=False)
    finally:
        kernels.use_deterministic_algorithms(False)
    assert set(orders) == {True}


@pytest.mark.parametrize(
    ("table", "lengths", "message"),
    [([0, 2], 5, "page"), ([-1, 0], 1, "page"), ([0, 1], 9, "length"), ([0, 1], -1, "length")],
)
def test_a_page_or_a_length_out_of_range_raises(table, lengths, message):
    cache = torch.ones(2, 4, 1, 8)
    with pytest.raises(ExecutionError, match=f"a {message} is"):
        kernels.paged_attention(torch.ones(1, 1, 8), cache, cache, ints([table]), ints([lengths]))


@pytest.mark.parametrize("starts", [[1, 4], [0, 3, 2], [0, 5], [0, -1]])
def test_starts_out_of_order_raise(starts):
    x = torch.ones(4, 1, 8)
    with pytest.raises(ExecutionError, match="key_starts must begin at 0"):
        kernels.varlen_attention(x, x, x, ints([0] * len(starts)), ints(starts))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"k_cache": torch.ones(2, 4, 1, 8).half()}, "k_cache"),
        ({"v_cache": torch.ones(2, 3, 1, 8)}, "v_cache"),
        ({"page_table": torch.zeros(1, 2).long()}, "page_table"),
        ({"lengths": ints([1, 1])}, "lengths"),
        ({"k_scale": torch.ones(3)}, "k_scale"),
    ],
)
def test_a_bad_cache_is_named(interpreted, change, name):
    given = dict.fromkeys(("k_cache", "v_cache"), torch.ones(2, 4, 1, 8))
    given |= {"page_table": ints([[0, 1]]), "lengths": ints([5])}
    with pytest.raises(ArgumentError, match=name):
        kernels.paged_attention(torch.ones(1, 1, 8), **given | change)


def all_three(x, starts, table):
    packed, lse = kernels.varlen_attention(x, x, x, starts, causal=True, return_lse=True)
    batch = x.transpose(0, 1)[None]
    plain = kernels.attention(batch, batch, batch, x[:, 0, 0] > -1, window=3, softcap=2.0)
    cache = x.detach()[:, None]
    paged = kernels.paged_attention(cache[:1, 0], cache, cache, table, starts[1:2], k_scale=0.5)
    return packed.sum() + lse.sum() + plain.square().sum() + paged.sum()


def test_a_full_graph_has_the_results_and_gradients_of_eager_calls(interpreted):
    x, rest = torch.randn(6, 2, 8, requires_grad=True), (ints([0, 2, 6]), ints([[3, 1]]))
    compiled = torch.compile(all_three, fullgraph=True, backend="aot_eager")
    losses = compiled(x, *rest), all_three(x, *rest)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, x)) for loss in losses))


def test_second_derivatives_and_those_of_a_mask_raise(interpreted):
    x, bias = torch.randn(1, 1, 4, 8, requires_grad=True), torch.zeros(4, 4, requires_grad=True)
    (first,) = torch.autograd.grad(kernels.attention(x, x, x).sum(), x, create_graph=True)
    for loss in (first.sum(), kernels.attention(x, x, x, bias).sum()):
        with pytest.raises(UnsupportedError, match="has no gradient"):
            (loss + x.sum()).backward()


def test_the_templates_take_a_score_function_a_mask_function_and_dropout(interpreted):
    rules = {
        "scale": 0.3,
        "modify": lambda score, _, head, query, key: score * (head + 1) + (key - query) * 0.1,
        "slope": lambda score, _, head, query, key: head + 1,
        "visible": lambda _, head, query, key: query // 20 == key // 20,
        "keep": lambda _, head, query, key: (query + key) % 3 * 0.75,
        "skips": (False, False),
    }
    shape = 1, 2, 40, 8

    @T.prim_func
    def program(given: [T.Tensor(shape)] * 4, results: [T.Tensor(shape)] * 4):
        (*inputs, seed), (out, *gradients), lse = given, results, T.alloc_global(shape[:3], T.float32)
        launch(*attend(*inputs, out, schedules.Tiles(16, 16), lse=lse, **rules))
        tiles = schedules.GradientTiles(16, 16)
        launch(*differentiate(Forward(*inputs, out, lse), Forward(*gradients, seed), tiles, **rules))

    q, k, v = (torch.randn(shape, requires_grad=True) for _ in range(3))
    seed, got = torch.randn(shape), [torch.empty(shape) for _ in range(4)]
    zellige.compile(program)(q.detach(), k.detach(), v.detach(), seed, *got)
    place = 0, torch.arange(2)[:, None, None], torch.arange(40)[:, None], torch.arange(40)
    scores = rules["modify"](q @ k.mT * 0.3, *place).masked_fill(~rules["visible"](*place), -torch.inf)
    want = (scores.softmax(-1) * rules["keep"](*place)) @ v
    assert_close(got, [want, *torch.autograd.grad(want, (q, k, v), seed)], F32)


def hopper_program(kind, size):
    machine = machine_for("simulator:sm_90a")
    q, k, v = (torch.empty(16, heads, size, dtype=BF16) for heads in (32, 8, 8))
    if kind == "gradient":
        tiles = schedules.choose_for_gradient(machine, 8, size, size, 2, False)
        return gradient_program(tiles, q[:, :, None], k[:, :, None], True)
    if kind == "packed":
        tiles = schedules.choose(machine, 80, 4, 1024, 4096, size, size, 2)
        starts, options = [torch.zeros(2, dtype=torch.int32)] * 2, (True, 0.1, None, None)
        return traced(operators.varlen_attention, q, k, v, None, starts, options, False, schedule=tiles)
    tiles = schedules.choose_for_pages(machine, 1, (8, 4, 1, 4096, size, size, 2), False, 2)
    return paged_program(tiles, q[None], k[None], v[None], True)


@pytest.mark.parametrize(
    ("kind", "size", "expected"),
    [
        ("gradient", 128, ["grad_tile: loaded by TMA", "shared_of_q is added by TMA"]),
        ("packed", 128, ["q_tile: loaded by TMA from a producer warp, in 2", "stored by TMA", "in turn"]),
        ("paged", 128, ["k_tile: loaded by TMA", "v_tile: loaded by TMA"]),
    ],
)
def test_hopper_gets_tma_and_wgmma_without_spills(kind, size, expected):
    launches = [stmt for stmt in hopper_program(kind, size).func.body if isinstance(stmt, Kernel)]
    main = launches[-1 if kind == "packed" else -2]
    binary = CudaBackend("sm_90a").compile(main, Options(fast_math=True), Caveats())
    assert (binary.meta["stack_bytes"], binary.meta["spill_bytes"], binary.meta["warnings"]) == (0, 0, [])
    assert all(text in str(binary.notes) for text in expected) and "mma.sync" not in binary.source
    assert "red.global" not in binary.source
