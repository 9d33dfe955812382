"""Defining programs: annotations, dynamic sizes, launches and the two styles of jit."""

import pytest
import torch
from language.harness import SENTINEL, Out, assert_same, blank, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import ArgumentError, ProgramError, ZelligeWarning
from zellige.language.program import trace


@pytest.mark.parametrize("spelling", ["float32", "float", T.float32, T.float, torch.float32])
def test_a_dtype_has_many_spellings(spelling):
    @T.prim_func
    def program(
        a: T.Tensor((4,), spelling), b: T.Tensor[[4], spelling], c: T.Buffer(4, spelling), d: T.Buffer[4]
    ):
        assert a.dtype is b.dtype is c.dtype is d.dtype is T.float32
        assert a.shape == b.shape == c.shape == d.shape == (4,)

    assert [param.dtype for param in program.params] == ["float32"] * 4


def test_dtypes_are_strings_that_know_their_size():
    assert T.bfloat16 == "bfloat16" and isinstance(T.bfloat16, str)
    assert (T.int64.bits, T.float16.bytes, T.float4_e2m1fn.bits) == (64, 2, 4)
    assert T.float8_e4m3.as_torch() is torch.float8_e4m3fn
    assert T.dtype(torch.bool) is T.bool


def test_a_program_without_a_body_still_checks_its_arguments(backend):
    @zellige.jit
    def nothing(n, dtype):
        @T.prim_func
        def program(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype)):
            pass

        return program

    kernel = nothing(256, T.float32)
    assert kernel is nothing(256, T.float32)
    good = torch.zeros(256, device=backend.device)
    assert kernel(good, good) is None
    with pytest.raises(ArgumentError, match="'b'"):
        kernel(good, good[:255])


def test_one_kernel_serves_every_dynamic_size(backend):
    @T.prim_func
    def program(a: T.Tensor((T.dyn["n"],)), out: T.Tensor((2 * T.dynamic("n") + 1,))):
        n = a.shape[0]
        with T.Kernel(T.ceildiv(n, 64), threads=64) as block:
            for i in T.parallel(64):
                if block * 64 + i < T.dyn["n"]:
                    out[2 * (block * 64 + i) + 1] = a[block * 64 + i] + n

    for n in (0, 1, 200):
        a, expected = distinct(n), blank((2 * n + 1,))
        expected[1::2] = a + n
        assert_same(run(backend, program, a, Out(blank((2 * n + 1,)))), expected)


def test_a_program_prints_alike_whichever_symbols_were_made_first():
    def script(prefix, order):
        sizes = {name: T.dynamic(prefix + name) for name in order}

        @T.prim_func
        def program(a: T.Tensor((sizes["m"], sizes["n"])), b: T.Tensor(sizes["m"] + sizes["n"])):
            pass

        return program.script().replace(prefix, "")

    assert script("early", "mn") == script("later", "nm")


def test_two_extents_and_one_index_mean_blocks_and_threads(backend):
    with pytest.warns(ZelligeWarning, match="threads="):

        @T.prim_func
        def program(out: T.Tensor((3, 32), "int32")):
            with T.Kernel(3, 32) as block:
                out[block, T.get_thread_binding(0)] = block * T.get_thread_extent()

    assert_same(run(backend, program), torch.arange(3)[:, None].expand(3, 32) * 32)


def test_an_index_that_is_subscripted_keeps_its_grid(backend):
    @T.prim_func
    def program(out: T.Tensor((3, 2), "int32")):
        with T.Kernel(3, 2) as block:
            out[block[0], block[1]] = 2 * block[0] + block[1]

    assert_same(run(backend, program), torch.arange(6).view(3, 2))


def test_blocks_and_threads_have_three_axes(backend):
    @T.prim_func
    def program(out: T.Tensor((2, 3, 4, 2, 3, 8), "int32")):
        with T.Kernel(4, 3, 2, threads=(8, 3, 2)) as (bx, by, _):
            tx, ty, tz = (T.get_thread_binding(dim) for dim in (0, 1, 2))
            bz = T.get_block_binding(2)
            out[bz, by, bx, tz, ty, tx] = ((bz * 3 + by) * 4 + bx) * 48 + (tz * 3 + ty) * 8 + tx

    assert_same(run(backend, program).flatten(), torch.arange(24 * 48))


def test_kernels_launch_in_order_and_share_scratch(backend):
    n = T.dynamic("n")

    @T.prim_func
    def program(a: T.Tensor((n,)), repeats: T.int32, scale: T.float32, out: T.Tensor((n,))):
        scratch = T.alloc_global((n,), "float32")
        with T.Kernel(n, threads=32) as (i,):
            scratch[i] = a[i] * scale
        with T.Kernel(n, threads=32) as i:
            out[i] = scratch[n - 1 - i]
        for step in range(repeats):
            if step != 1:
                with T.Kernel(n, threads=1) as i:
                    out[i] += step

    a = distinct(5)
    assert_same(run(backend, program, a, 4, 0.5, Out(blank((5,)))), a.flip(0) / 2 + 5)


def test_a_grid_barrier_orders_all_blocks(backend):
    @T.prim_func
    def program(first: T.Tensor((4, 32), "int32"), second: T.Tensor((4, 32), "int32")):
        with T.Kernel(4, threads=32) as block:
            lane = T.get_thread_binding()
            bits, later = (lane | 64) + block, T.alloc_var("int32", block)
            first[block, lane] = bits
            T.sync_grid()
            second[block, lane] = first[3 - later, 31 - lane] - bits

    first, second = run(backend, program)
    assert_same(first, torch.arange(64, 96) + torch.arange(4)[:, None])
    assert_same(second, first.flip(0, 1) - first)


def test_annotations_may_be_strings_that_name_enclosing_variables():
    def make(rows, dtype):
        @T.prim_func
        def program(a: "T.Tensor((rows, 2), dtype)", count: "int64"):  # noqa: F821
            pass

        return program

    a, count = make(7, "float16").params
    assert (a.static_shape, a.dtype, count.hi) == ((7, 2), "float16", 2**63 - 1)


def test_a_list_of_annotations_gives_that_many_parameters(backend):
    @T.prim_func
    def program(terms: [T.Tensor((8,))] * 3, none: [], out: T.Tensor((8,))) -> None:
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                out[i] = sum(term[i] for term in terms + none)

    terms = distinct(3, 8)
    assert_same(run(backend, program, *terms), terms.sum(0))


def test_plain_python_can_generate_a_program(backend):
    def body(a, out):
        with T.Kernel(2, threads=32) as row:
            for column in T.Parallel(40):
                out[row, column] = T.if_then_else(a[row, column] > 0, a[row, column], column)

    a = distinct(2, 40)
    program = trace("generated", {"a": T.Tensor((2, 40)), "out": T.Tensor((2, 40))}, body)
    assert_same(run(backend, program, a), torch.where(a > 0, a, torch.arange(40)))


def test_strides_may_be_dynamic(backend):
    pitch = T.dynamic("pitch")

    @T.prim_func
    def program(a: T.StridedTensor[(6, 10), (pitch, 2), T.float16], out: T.Tensor((6, 10), T.float16)):
        with T.Kernel(1):
            T.copy(a, out)

    kernel = backend.compile(program, out_idx=-1)
    for width in (21, 32):
        a = distinct(6, width, dtype=torch.float16).to(backend.device)[:, 1:21:2]
        assert_same(kernel(a).cpu(), a.cpu())


@zellige.jit
def scale_and_count(x, factor: T.float32, bias=None, tile=32, with_bias=False):
    rows, columns = T.const("rows, columns")
    x: T.Tensor[[rows, columns], T.float32]
    bias: T.Tensor((columns,), T.float32)
    counts = T.empty((rows,), T.int32)
    y = T.empty(rows, columns, dtype=T.float32)
    with T.Kernel(rows, T.ceildiv(columns, tile), threads=32) as (row, part):
        for i in T.Parallel(tile):
            column = part * tile + i
            y[row, column] = x[row, column] * factor + (bias[column] if with_bias else 0)
        counts[row] = len([None] * columns)
    return y, counts


def test_an_eager_function_specialises_on_its_constants(backend):
    for shape in ((3, 50), (2, 7)):
        x, bias = distinct(*shape).to(backend.device), distinct(shape[1]).to(backend.device)
        y, counts = scale_and_count(x, 2.0)
        assert_same(y.cpu(), 2 * x.cpu())
        assert counts.tolist() == [shape[1]] * shape[0]
    assert_same(scale_and_count(x, -1.0, bias, with_bias=True)[0].cpu(), (bias - x).cpu())


def test_an_eager_function_compiles_from_named_constants():
    kernel = scale_and_count.compile(rows=4, columns=9, tile=8)
    assert [param.shape for param in kernel.params] == [[4, 9], [], [9], [4, 9], [4]]
    with pytest.raises(ArgumentError, match="'columns' is missing"):
        scale_and_count.compile(rows=4)
    with pytest.raises(ArgumentError, match="'colums'"):
        scale_and_count.compile(rows=4, columns=9, colums=9)
    with pytest.raises(ArgumentError, match="'x': expected rank 2"):
        scale_and_count(torch.zeros(3), 1.0)


def test_every_empty_tensor_must_be_returned():
    @zellige.jit
    def forgetful(x):
        x: T.Tensor((4,))
        y = T.empty((4,), T.float32)  # here
        with T.Kernel(1):
            T.copy(x, y)

    with refused(ProgramError, "'y' is made by T.empty but not returned"):
        forgetful.get_tir()


def test_a_constant_needs_a_slot_of_its_own():
    @zellige.jit
    def doubled(x):
        n = T.const("n")  # here
        x: T.Tensor((2 * n,))

    with refused(ProgramError, "exactly the T.const 'n'"):
        doubled(torch.zeros(4))


@pytest.mark.parametrize("threads", [-1, 0, 2048, (32, 64), (4, -1, -1), (1, 1, 1, 1)])
def test_impossible_thread_counts_are_refused(threads):
    with refused(ProgramError, "from 1 to 1024") as caught:

        @T.prim_func
        def program(a: T.Tensor((4,))):
            with T.Kernel(1, threads=threads):  # here
                a[0] = SENTINEL

    assert repr(threads) in str(caught.value)


def test_a_prim_func_may_declare_its_tensors_in_its_body(backend):
    @T.prim_func
    def program(a, scale: T.float32):
        rows = T.dynamic("rows")
        a: T.Tensor((rows,))
        out = T.empty((rows,))
        with T.Kernel(rows, threads=1) as row:
            out[row] = a[row] * scale
        return out

    a = distinct(5)
    assert_same(backend.compile(program)(a.to(backend.device), 2.0).cpu(), a * 2)
