import time

import pytest
import torch
from small_programs import add, copy_matrix, scale

import zellige
from zellige.entry.kernel import KernelParam
from zellige.errors import ArgumentError
from zellige.profiler import TensorSupplyType, do_bench, get_tensor_supply
from zellige.profiler.supply import private_copies
from zellige.testing import torch_assert_close


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_assert_allclose_tells_right_from_wrong(device):
    profiler = zellige.compile(scale(500, 2.0), out_idx=-1, target=device).get_profiler()
    profiler.assert_allclose(lambda x: 2 * x)
    profiler.assert_consistent(2)
    with pytest.raises(AssertionError, match=r"of 500 elements differ, and 5 may.*result 0 is"):
        profiler.assert_allclose(lambda x: 3 * x)
    with pytest.raises(AssertionError, match="the kernel gives 1 results, and the reference 2"):
        profiler.assert_allclose(lambda x: (x, x))


def test_a_kernel_that_returns_nothing_is_judged_by_what_it_writes():
    profiler = zellige.compile(scale(100, 2.0), target="interpreter").get_profiler()
    profiler.assert_allclose(lambda x, out: 2 * x)

    def in_place(factor):
        def reference(x, out):
            out.copy_(factor * x)

        return reference

    profiler.assert_allclose(in_place(2))
    with pytest.raises(AssertionError, match="differ"):
        profiler.assert_allclose(in_place(3))


def test_dynamic_sizes_must_be_given(device):
    profiler = zellige.compile(copy_matrix(16, is_strided=True), out_idx=-1, target=device).get_profiler()
    with pytest.raises(ArgumentError, match="'x', since 'rows' is not known"):
        profiler.do_bench()
    seen = set()
    for sizes in ({"rows": 5}, {"rows": 3, "pitch": 24}):
        profiler.do_bench(lambda x: seen.add((x.shape, x.stride())), 1, 1, dynamic_symbolic_constraints=sizes)
    assert seen == {((5, 16), (16, 1)), ((3, 16), (24, 1))}


@pytest.mark.parametrize(
    ("kind", "dtype", "mean", "values"),
    [
        ("Auto", "float16", 0, None),
        ("Auto", "int32", 0, {-2, -1, 0, 1, 2}),
        ("Auto", "uint8", 1, {0, 1, 2}),
        ("Auto", "bool", 0.5, {0, 1}),
        ("Integer", "bfloat16", 0, {-2, -1, 0, 1, 2}),
        ("Normal", "float32", -1, None),
        ("Randn", "float8_e4m3fn", 0, None),
        ("Zero", "int64", 0, {0}),
        ("One", "float32", 1, {1}),
    ],
)
def test_supplies_follow_their_distributions(kind, dtype, mean, values):
    param = KernelParam("x", zellige.dtypes.parse(dtype), [100, 100], True)
    tensor = get_tensor_supply(TensorSupplyType[kind])(param)
    assert (tensor.shape, tensor.dtype) == ((100, 100), getattr(torch, dtype))
    assert tensor.float().mean().item() == pytest.approx(mean, abs=0.06)
    assert values is None or set(tensor.flatten().tolist()) == values


def test_copies_keep_strides_and_overlaps():
    base, other = torch.arange(12.0), torch.ones(2)
    first, second, third, scalar = private_copies([base[1::2], base.view(3, 4).T, other, 5], only=[base])
    first.zero_()
    assert second.stride() == (1, 4) and second[1].tolist() == [0, 0, 0]
    assert base[1] == 1 and third.data_ptr() == other.data_ptr() and scalar == 5


def test_do_bench_reports_milliseconds(monkeypatch):
    clock, calls = [0.0], []

    def two_milliseconds():
        calls.append(None)
        clock[0] += 0.002

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert do_bench(two_milliseconds, warmup=20, rep=100, device="cpu") == pytest.approx(2)
    assert 58 <= len(calls) <= 62
    assert do_bench(two_milliseconds, quantiles=[0.5, 0.9], device="cpu") == pytest.approx([2, 2])
    assert len(do_bench(two_milliseconds, _n_repeat=7, return_mode="all", device="cpu")) == 7
    with pytest.raises(ArgumentError, match="return_mode"):
        do_bench(two_milliseconds, return_mode="mode")


@pytest.mark.parametrize("method", ["event", "cupti", "cudagraph"])
def test_every_method_times_a_kernel(device, method):
    profiler = zellige.compile(add(4096), out_idx=-1, target=device).get_profiler()
    assert profiler.do_bench(warmup=1, rep=5, backend=method) > 0


def test_the_allowed_share_of_mismatches_is_exact():
    want = torch.zeros(10, 100)
    got = want.clone()
    got[3, 4] = 1
    torch_assert_close(got, want)
    got[5, 6] = torch.nan
    with pytest.raises(
        AssertionError, match=r"2 of 1000 elements differ, and 1 may.*\[5, 6\], where LHS is nan"
    ):
        torch_assert_close(got, want)


@pytest.mark.parametrize("other", [torch.ones(4, 1), torch.ones(4, dtype=torch.float16)])
def test_another_shape_or_dtype_is_not_close(other):
    with pytest.raises(AssertionError, match=r"LHS has the (shape|dtype)"):
        torch_assert_close(torch.ones(4), other)


def test_by_default_one_wrong_element_is_too_many():
    def reference(a, b):
        return (a + b).index_fill(0, torch.tensor([7]), 9)

    profiler = zellige.compile(add(4096), out_idx=-1, target="cpu").get_profiler()
    profiler.assert_allclose(reference, max_mismatched_ratio=0.01)
    with pytest.raises(AssertionError, match=r"1 of 4096 elements differ.*\[7\]"):
        profiler.assert_allclose(reference)
