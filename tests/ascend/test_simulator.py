"""Programs that Huawei's compiler must accept, and whose MLIR must give the right values."""

from types import SimpleNamespace

import pytest
import torch
from fuzz.ascend import AscendCase
from fuzz.programs import generate
from library_calls import CALLS, Draw, resolve

import zellige
import zellige.language as T
from zellige import kernels
from zellige.errors import ArgumentError, ExecutionError, ResourceError, UnsupportedError
from zellige.profiler.timing import Stopwatch

SIMULATOR = "simulator:ascend950"


def agrees(program, *arguments, target=SIMULATOR, **tolerance):
    """Runs it on copies, here and in the interpreter, and returns what `explain` says."""
    ours, theirs = ([x.clone() if torch.is_tensor(x) else x for x in arguments] for _ in range(2))
    kernel = zellige.compile(program, target=target)
    kernel(*ours)
    zellige.compile(program, target="interpreter")(*theirs)
    torch.testing.assert_close(ours, theirs, equal_nan=True, **{"rtol": 0, "atol": 0, **tolerance})
    return kernel


@pytest.mark.parametrize("target", [SIMULATOR, "simulator:ascend910b"])
def test_a_ragged_tile_is_one_slice_and_writes_nothing_past_the_edge(target):
    rows = T.dynamic("rows")

    @T.prim_func
    def scale(x: T.Tensor((rows, 100)), out: T.Tensor((rows, 100)), factor: T.float32):
        with T.Kernel(T.ceildiv(rows, 4), 2) as (down, across):
            for i, j in T.Parallel(4, 64):
                out[down * 4 + i, across * 64 + j] = factor * x[down * 4 + i - 1, across * 64 + j]

    # More blocks than cores.
    x, out = torch.randn(301, 100), torch.zeros(303, 100)
    kernel = zellige.compile(scale, target=target)
    kernel(x, out[:301], 2.0)
    assert torch.equal(out[1:301], 2 * x[:-1]) and not out[0].any() and not out[301:].any()
    assert kernel.get_kernel_source().count("scf.for") == 1


def test_only_the_counter_of_an_indirect_index_becomes_a_loop():
    @T.prim_func
    def gather(x: T.Tensor((20, 64)), rows: T.Tensor((8,), T.int32), out: T.Tensor((8, 64))):
        with T.Kernel(1):
            for i, j in T.Parallel(8, 64):
                if rows[i] != 7:
                    out[7 - i, j] = x[rows[i], j]

    rows = torch.tensor([3, 19, 20, 7, 3, 0, 99, 1], dtype=torch.int32)
    notes = agrees(gather, torch.randn(20, 64), rows, torch.ones(8, 64)).explain()
    assert "x is accessed in a loop over i" in notes and "over j" not in notes


def test_iterations_leave_a_loop_at_different_times():
    @T.prim_func
    def collatz(x: T.Tensor((64,), T.int32), steps: T.Tensor((64,), T.int32)):
        with T.Kernel(1):
            for i in T.Parallel(64):
                n, count = T.alloc_var(T.int32, init=x[i]), T.alloc_var(T.int32, init=0)
                while n != 1:
                    n = T.if_then_else(n % 2 == 0, n // 2, 3 * n + 1)
                    count += 1
                    if count == 20:
                        break
                steps[i] = count

    agrees(collatz, torch.arange(1, 65, dtype=torch.int32), torch.zeros(64, dtype=torch.int32))


def test_functions_that_the_compiler_lacks_are_accurate():
    functions = [T.log1p, T.expm1, T.asin, T.acos, T.sinh, T.cosh, T.exp10, T.trunc, T.nearbyint]
    functions += [lambda x: T.atan2(x, 0.5 - x), lambda x: T.copysign(2.0, x)]

    @T.prim_func
    def apply(x: T.Tensor((16,)), out: T.Tensor((len(functions), 16))):
        with T.Kernel(1):
            for i in T.Parallel(16):
                for row, function in enumerate(functions):
                    out[row, i] = function(x[i])

    x = torch.tensor([0, 1e-30, 1e-6, 0.5, 1, 2.5, 89, torch.inf])
    agrees(apply, torch.cat((x, -x)), torch.zeros(len(functions), 16), rtol=1e-6)


def test_a_sum_of_booleans_is_true_if_any_is():
    @T.prim_func
    def any_in_row(x: T.Tensor((4, 32), T.bool), out: T.Tensor((4,), T.bool)):
        with T.Kernel(1):
            terms, totals = T.alloc_fragment((4, 32), T.bool), T.alloc_fragment((4,), T.bool)
            T.copy(x, terms)
            T.copy(out, totals)
            T.reduce_sum(terms, totals, dim=1, clear=False)
            T.copy(totals, out)

    agrees(any_in_row, torch.arange(128).view(4, 32) < 64, torch.tensor([True, False, True, False]))


def test_a_long_integer_rounds_once_to_bfloat16():
    @T.prim_func
    def convert(x: T.Tensor((330,), T.int64), out: T.Tensor((330,), T.bfloat16)):
        with T.Kernel(1):
            T.copy(x, out)

    ties = [sign * ((257 << shift) + off) for shift in range(55) for off in (-1, 0, 1) for sign in (1, -1)]
    agrees(convert, torch.tensor(ties), torch.zeros(330, dtype=torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_atomic_that_the_chip_lacks_runs_on_one_core(dtype):
    @T.prim_func
    def count(x: T.Tensor((100, 32), dtype), sums: T.Tensor((32,), dtype)):
        with T.Kernel(100) as row:
            for j in T.Parallel(32):
                T.atomic_add(sums[j], x[row, j])

    kernel = agrees(count, torch.randint(99, (100, 32), dtype=dtype), torch.ones(32, dtype=dtype))
    is_native = "atomic = <add>" in kernel.get_kernel_source()
    assert is_native == (dtype == torch.int32) != ("one core" in kernel.explain())


def test_the_iterations_of_an_atomic_add_are_summed_first():
    @T.prim_func
    def total(x: T.Tensor((8, 32), T.float16), sums: T.Tensor((32,), T.float16)):
        with T.Kernel(1):
            for i, j in T.Parallel(8, 32):
                T.atomic_add(sums[j], x[i, j])

    assert (
        "in a loop"
        not in agrees(total, (torch.randint(9, (8, 32)) / 4).half(), torch.ones(32).half()).explain()
    )


def test_one_iteration_wins_a_compare_and_swap():
    @T.prim_func
    def claim(owners: T.Tensor((4,), T.int32), wins: T.Tensor((4,), T.int32)):
        with T.Kernel(70):
            for i in T.Parallel(8):
                if T.atomic_cas(owners[i % 4], 0, 5) == 0:
                    T.atomic_add(wins[i % 4], 1)

    agrees(claim, torch.tensor([0, 1, 0, 5], dtype=torch.int32), torch.zeros(4, dtype=torch.int32))


def test_a_failed_assertion_names_its_line():
    @T.prim_func
    def check(x: T.Tensor((64,))):
        with T.Kernel(1):
            for i in T.Parallel(64):
                T.device_assert(x[i] < 100, "too large")
                T.device_assert(x[i] >= 0, "negative")

    kernel = zellige.compile(check, target=SIMULATOR)
    kernel(torch.arange(64.0))
    with pytest.raises(ExecutionError, match=r"(?s)failed: negative.*x\[i\] >= 0"):
        kernel(torch.arange(64.0) - 1)


def test_an_index_past_an_on_chip_buffer_raises():
    @T.prim_func
    def pick(x: T.Tensor((64,)), at: T.int32, out: T.Tensor((1,))):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared((64,), T.float32)
            T.copy(x, tile)
            out[0] = tile[at]

    kernel = zellige.compile(pick, out_idx=-1, target=SIMULATOR)
    assert kernel(torch.arange(64.0), 63) == 63
    with pytest.raises(ExecutionError, match="an index of tile is out of range"):
        kernel(torch.arange(64.0), 64)


@pytest.mark.parametrize("function", [lambda x: x, T.trunc])
def test_arithmetic_in_float64_is_refused(function):
    @T.prim_func
    def widen(x: T.Tensor((8,)), out: T.Tensor((8,), T.int32)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                out[i] = T.cast(function(T.cast(x[i], T.float64) / 3), T.int32)

    with pytest.raises(UnsupportedError, match="no float64"):
        zellige.compile(widen, target="ascend:950")


def test_what_cannot_be_lowered_is_refused_by_its_line():
    def program(dtype, size):
        @T.prim_func
        def reverse(x: T.Tensor((size,), dtype), out: T.Tensor((size,), dtype)):
            with T.Kernel(1):
                tile = T.alloc_shared((size,), dtype)
                T.copy(x, tile)
                for i in T.Parallel(size):
                    out[i] = tile[size - 1 - i]

        return reverse

    with pytest.raises(UnsupportedError, match=r"(?s)no float64.*T.copy\(x, tile\)"):
        zellige.compile(program(T.float64, 64), target="ascend:950")
    with pytest.raises(ResourceError, match=r"(?s)do not fit.*with T.Kernel.*248 KiB"):
        zellige.compile(program(T.float32, 1 << 17), target="ascend:950")
    with pytest.raises(ArgumentError, match="ascend:950"):
        zellige.compile(program(T.float32, 64), target="ascend:310")


@pytest.mark.parametrize("name", ["transform.apply_rotary", "moe.topk_gate"])
def test_a_library_function_agrees_with_its_reference(name):
    with zellige.target(SIMULATOR):
        CALLS[name](Draw("cpu", tokens=9, hidden=256)).check(resolve(kernels, name))


def test_float4_is_written_and_read_in_pairs():
    def there_and_back(x):
        codes = kernels.quant.per_token_cast(x, "e2m1", 32)
        return *codes, kernels.quant.per_token_cast_back(codes, "fp32", 32)

    x = torch.randn(5, 128)
    with zellige.target(SIMULATOR):
        ours = there_and_back(x)
    assert all(map(torch.equal, ours, there_and_back(x)))


def test_gemm_and_attention_use_the_cube_unit(monkeypatch):
    from zellige.ascend import lower

    monkeypatch.setattr("zellige.ascend.backend.ATTEMPTS", [each for each in lower.ATTEMPTS if each.has_cube])
    q, k, v = torch.randn(3, 1, 2, 70, 64).half()
    with zellige.target(SIMULATOR):
        product, attended = kernels.gemm(q[0, 0], k[0, 0].T), kernels.attention(q, k, v, causal=True)
    torch.testing.assert_close(product, q[0, 0] @ k[0, 0].T, rtol=2e-3, atol=1e-3)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(attended, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("kind", ["edges", "other_width", "per_thread", "tally"])
def test_a_random_program_agrees_with_the_interpreter(kind):
    source = generate(4, left_out=("gemm", "pipeline"), first=kind)
    assert AscendCase(source).outcome() == ("agrees", ""), source


def test_a_tensor_is_read_and_added_to_atomically():
    @T.prim_func
    def update(x: T.Tensor((2, 70)), sums: T.Tensor((2, 70))):
        with T.Kernel(2) as row:
            for i in T.Parallel(70):
                before = sums[row, i]
                T.atomic_add(sums[row, i], x[row, i])
                x[row, i] = sums[row, i] * before

    assert "one core" not in agrees(update, *torch.randint(9, (2, 2, 70)).float()).explain()


def test_a_long_row_is_summed_in_lanes():
    @T.prim_func
    def total(x: T.Tensor((2, 7001)), sums: T.Tensor((2,))):
        with T.Kernel(1):
            T.reduce_sum(x, sums, dim=1)

    x, sums = torch.full((2, 7001), 0.1), torch.zeros(2)
    zellige.compile(total, target=SIMULATOR)(x, sums)
    torch.testing.assert_close(sums.double(), x.double().sum(1), rtol=2e-6, atol=0)  # One chain errs by 6e-5.


def here_and_on_the_cpu(function):
    with zellige.target(SIMULATOR):
        ours = function()
    return ours, function()


def test_narrow_weights_are_packed_to_int8():
    weight = torch.randn(16, 32).bfloat16()
    assert torch.equal(*here_and_on_the_cpu(lambda: kernels.pack_weight(weight, "int8", 32).words))


def test_the_fused_loss_fits_and_needs_no_float64():
    x, weight, labels = torch.randn(5, 64), torch.randn(300, 64), torch.randint(300, (5,))
    with zellige.target(SIMULATOR):
        loss = kernels.linear_cross_entropy(x, weight, labels)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(x @ weight.T, labels))


def test_the_tiles_of_attentions_gradient_fit():
    q = torch.randn(1, 1, 20, 64, requires_grad=True)
    out = kernels.attention(q, q, q)
    gradients = here_and_on_the_cpu(lambda: torch.autograd.grad(out.sum(), q, retain_graph=True))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_the_profiler_refuses_a_card():
    @T.prim_func
    def clear(x: T.Tensor((64,))):
        with T.Kernel(1):
            T.clear(x)

    with pytest.raises(UnsupportedError, match="no npu tensors"):
        zellige.compile(clear, target="ascend:950").run_once()
    with pytest.raises(UnsupportedError, match="cannot time"):
        Stopwatch(SimpleNamespace(type="npu"))
