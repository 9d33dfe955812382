"""Tables of addresses, and calls to CUDA functions."""

import pytest
import torch
from language.harness import Out, assert_same, blank, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import ProgramError, UnsupportedError


@T.prim_func
def scale_each(table: T.Tensor((3, 2), T.ptr), rows: T.Tensor((3,), "int32")):
    with T.Kernel(4, threads=32) as which:
        source = T.make_tensor(table[which, 0], (rows[which], 10), "float16")
        target = T.make_tensor(table[which, 1], (rows[which], 10), "float32", strides=(12, 1))
        tile = T.alloc_shared((8, 16), "float32")
        T.copy(source[0, 0], tile)
        for i, j in T.Parallel(8, 16):
            target[i, j] = tile[i, j] * source.shape[0] + source[i, j + 1]


def test_tensors_are_reached_through_a_table_of_addresses(backend):
    if backend.name == "simulator":
        with pytest.raises(UnsupportedError, match=r"T\.make_tensor"):
            backend.compile(scale_each)
        assert "address_space" in zellige.compile(scale_each, target="cuda:sm_90a").get_kernel_source()
        return
    rows = [3, 0, 8]
    sources = [distinct(count, 10, dtype=torch.float16).to(backend.device) for count in rows]
    targets = [blank((9, 12)).to(backend.device) for _ in rows]
    table = torch.tensor([[a.data_ptr(), b.data_ptr()] for a, b in zip(sources, targets, strict=True)])
    run(backend, scale_each, table, torch.tensor(rows, dtype=torch.int32))
    for count, source, target in zip(rows, sources, targets, strict=True):
        expected, wide = blank((9, 12)), source.cpu().float()
        expected[:count, :10] = wide * count + torch.nn.functional.pad(wide[:, 1:], (0, 1))
        assert_same(target.cpu(), expected)


@T.prim_func
def double_each(table: T.Tensor((4, 2), T.ptr), size: T.int32):
    with T.Kernel(4, threads=32) as which:
        source = T.make_tensor(table[which, 0], (256,), "float16")
        target = T.make_tensor(table[which, 1], (size,), "float16")
        tile = T.alloc_shared(256, "float16")
        T.async_copy(source[0], tile)
        T.ptx_wait_group(0)
        for i in T.Parallel(256):
            target[i] = tile[i] * 2


@pytest.mark.parametrize("size", [256, 43])
def test_an_address_need_not_be_aligned(backend, size):
    if backend.name == "simulator":
        code = zellige.compile(double_each, target="cuda:sm_90a").get_kernel_source()
        assert "cp.async.cg" in code and "st.global.v4" in code
        return
    x, out = (
        t.to(backend.device) for t in (distinct(4, 272, dtype=torch.float16), torch.zeros(4, 272).half())
    )
    pairs = [
        (x[i, a : a + size], out[i, b : b + size])
        for i, (a, b) in enumerate([(0, 8), (1, 0), (8, 3), (4, 4)])
    ]
    table = torch.tensor([[t.data_ptr() for t in pair] for pair in pairs], device=backend.device)
    backend.compile(double_each)(table, size)
    for source, target in pairs:
        assert torch.equal(target, source * 2)
        target.zero_()
    assert not out.any()


def test_a_gemm_through_addresses_is_pipelined(backend):
    @T.prim_func
    def program(table: T.Tensor((2,), T.ptr), out: T.Tensor((64, 64))):
        with T.Kernel(1):
            sources = [T.make_tensor(table[side], (60, 256), "float16") for side in (0, 1)]
            a, b = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(sources[0][0, k * 64], a)
                T.copy(sources[1][0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, out)

    if backend.name == "simulator":
        assert "a, b: prefetched" in str(zellige.compile(program).explain(target="cuda:sm_90a"))
        return
    memory = (torch.arange(2 * 60 * 256 + 1) % 7 - 3).half().to(backend.device)
    a, b = memory[: 60 * 256].view(60, 256), memory[-60 * 256 :].view(60, 256)
    out = backend.compile(program, out_idx=-1)(
        torch.tensor([a.data_ptr(), b.data_ptr()], device=backend.device)
    )
    assert torch.equal(out, torch.nn.functional.pad(a.float() @ b.float().T, (0, 4, 0, 4)))


def test_a_pointer_parameter_is_declared_in_the_body(backend):
    @T.prim_func
    def program(source: T.ptr, target: T.handle, rows: T.int32):
        columns = T.int32()
        a, out = T.make_tensor(source, (rows, columns), "int32"), T.match_buffer(target, (columns,))
        with T.Kernel(columns, threads=1) as column:
            out[column] = a[rows - 1, column]

    a = distinct(3, 5, dtype=torch.int32)
    assert_same(run(backend, program, a, Out(blank((5,))), 3), a[2])


def test_the_maths_functions_of_c_run_anywhere(backend):
    @T.prim_func
    def program(a: T.Tensor(32), out: T.Tensor(32)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                grown = T.call_extern("float32", "__expf", a[i])
                out[i] = T.call_extern("float32", "__fdividef", T.call_extern("float32", "erff", a[i]), grown)

    a = distinct(32) / 100
    torch.testing.assert_close(run(backend, program, a), a.erf() / a.exp())


SOURCE = """
__device__ float pair_sum(const float* pair, int weight) { return (pair[0] + pair[1]) * weight; }
template <typename Byte> __device__ void put(Byte* place, uint value) { *(uint*)place = value; }
"""


@T.prim_func
def calls_cuda(a: T.Tensor((32, 2)), out: T.Tensor(32)):
    with T.Kernel(1, threads=32):
        T.import_source(SOURCE)
        thread = T.get_thread_binding()
        total = T.call_extern("float32", "pair_sum", T.address_of(a[thread, 0]), thread)  # here
        word = T.alloc_local(4, "int8")
        T.call_extern("put", T.access_ptr(word, "w"), T.reinterpret(total, "uint32"), dtype="int8")
        out[thread] = T.view(word, 1, "float32")[0]


def test_imported_functions_run_on_a_gpu_only(backend):
    if backend.name == "cuda":
        assert_same(run(backend, calls_cuda, distinct(32, 2)), distinct(32, 2).sum(1) * torch.arange(32))
        return
    with refused(UnsupportedError, "pair_sum is a CUDA function"):
        backend.compile(calls_cuda)


def test_imported_functions_compile_without_a_gpu():
    source = zellige.compile(calls_cuda, target="cuda:sm_90a").get_kernel_source()
    assert source.count("pair_sum(") == source.count("put(") == 2


def test_a_function_that_nvrtc_does_not_know_is_the_programs_fault():
    @T.prim_func
    def program():
        with T.Kernel(1):
            T.call_extern("handle", "undefined_function", 1)  # here

    with refused(ProgramError, "undefined_function"):
        zellige.compile(program, target="cuda:sm_90a")


def test_the_name_of_a_function_cannot_carry_code():
    with refused(ProgramError, "not the name of a function"):

        @T.prim_func
        def program():
            with T.Kernel(1):
                T.call_extern("handle", "f(); g")  # here


def test_common_cuda_intrinsics_run_on_every_backend(backend):
    @T.prim_func
    def program(a: T.Tensor((32,)), halves: T.Tensor((32,), "float16"), out: T.Tensor((3, 32), "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            halves[lane] = T.call_extern(T.float16, "__float2half_rz", a[lane])
            peers = T.call_extern(T.uint32, "__match_any_sync", 0xFFFFFFFF, lane % 5)
            out[0, lane] = T.call_extern("int32", "__popc", peers)
            out[1, lane] = T.call_extern("int32", "__shfl_xor_sync", 0xFFFFFFFF, lane, 3)
            T.call_extern("handle", "__syncwarp")
            out[2, lane] = T.call_extern("int32", "__float_as_int", a[lane])

    a = torch.tensor([2049.9, -2051.0, 1e9, -torch.inf, 1.9 * 2**-24, 0.0, 3.0, -1e-9] * 4)
    halves, out = run(backend, program, a)
    assert_same(halves, [2048, -2050, 65504, -torch.inf, 2**-24, 0, 3, 0] * 4)
    lanes = torch.arange(32)
    assert_same(out, torch.stack((6 + (lanes % 5 < 2), lanes ^ 3, a.view(torch.int32))))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_copy_to_an_address_in_its_source_reads_first(backend):
    @T.prim_func
    def shift(table: T.Tensor((1,), T.ptr), x: T.Tensor((1000,))):
        with T.Kernel(1):
            T.copy(x[0:996], T.make_tensor(table[0], (1000,))[4:1000])

    x = torch.arange(1000.0, device=backend.device)
    backend.compile(shift)(torch.tensor([x.data_ptr()], device=backend.device), x)
    assert torch.equal(x[4:].cpu(), torch.arange(996.0))


def _moves(kind, shape, strides, operation=T.copy):
    """`table` has the addresses of both sides. `kind` says which of them is the parameter instead."""

    @T.prim_func
    def program(table: T.Tensor((2,), T.ptr), x: T.Tensor(shape, "int32")):
        with T.Kernel(1):
            source = x if kind == "from" else T.make_tensor(table[0], shape, "int32")
            operation(source, x if kind == "to" else T.make_tensor(table[1], shape, "int32", strides))

    return program


ADDRESSED = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@ADDRESSED
@pytest.mark.parametrize(
    ("kind", "shape", "strides"),
    [("from", (70, 99), (101, 1)), ("to", (5000,), (1,)), ("made", (2**20,), (1,))],
)
def test_a_large_copy_reads_first_wherever_it_points(backend, kind, shape, strides):
    kernel, size = backend.compile(_moves(kind, shape, strides)), torch.Size(shape).numel()
    for shift in (-size, -700, -150, 0, 1, 700, size - 1, size):
        memory = torch.arange(4 * size, dtype=torch.int32, device=backend.device)
        source, want = memory[size : 2 * size].view(shape), memory.clone()
        target = memory.as_strided(shape, strides, size + shift)
        want.as_strided(shape, strides, size + shift).copy_(source)
        table = torch.tensor([source.data_ptr(), target.data_ptr()], device=backend.device)
        kernel(table, target if kind == "to" else source)
        assert torch.equal(memory, want), shift


@pytest.mark.parametrize(("operation", "strides"), [(T.copy, (1, 80)), (T.transpose, (80, 1))])
def test_a_large_overlap_with_no_safe_order_raises(operation, strides):
    kernel, x = zellige.compile(_moves("from", (80, 80), strides, operation)), distinct(2, 80, 80).int()
    kernel(torch.tensor([0, x[1].data_ptr()]), x[0])
    assert torch.equal(x[1], x[0].T)
    with pytest.raises(zellige.errors.ExecutionError, match="overlap"):
        kernel(torch.tensor([0, x.data_ptr()]), x[0])


def test_a_copy_of_any_size_compiles_for_a_gpu():
    code = zellige.compile(_moves("made", (2**20,), (1,)), target="cuda:sm_90a").get_kernel_source()
    assert "st.global.v4" in code and len(code) < 20000
