"""Fault kinds 25 and 26: strided, misaligned, empty and mismatched arguments."""

import ml_dtypes
import numpy as np
import pytest
import torch
from small_programs import add, copy_matrix

import zellige
import zellige.language as T
from zellige.errors import ArgumentError, ProgramError


def distinct(*shape, dtype=torch.float16, device="cpu"):
    return (torch.arange(np.prod(shape), device=device) % 1021).reshape(shape).to(dtype)


@pytest.fixture(params=["first call", "after torch", "after NumPy"])
def adder(request):
    """A first call meets the full check, and a later one the generated launcher."""
    kernel = zellige.compile(add(), out_idx=-1, target="interpreter")
    if request.param != "first call":
        ones = torch.ones(4) if request.param == "after torch" else np.ones(4, np.float32)
        kernel(ones, ones)
    return kernel


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (torch.ones(4, dtype=torch.float16), "'b': expected dtype float32, got float16"),
        (torch.ones(4, 1), r"'b': expected rank 1, shape \(n,\), got rank 2, shape \(4, 1\)"),
        (torch.ones(()), "'b': expected rank 1.* got rank 0"),
        (torch.ones(5), r"'b': expected shape \(n = 4,\), got \(5,\)\n  n is 4, from axis 0 of 'a'"),
        (torch.ones(8)[::2], r"'b': expected strides \(1,\), got \(2,\)"),
        (torch.ones(1).expand(4), r"'b': expected strides \(1,\), got \(0,\)"),
        (torch.ones(4, device="meta"), "'b': expected device cpu or cuda or npu, got meta"),
        (torch.ones(4).to_sparse(), "'b': expected a dense tensor"),
        (None, "'b': expected a torch tensor, a NumPy array or a DLPack object, got None"),
        ([1.0] * 4, "'b': expected a torch tensor.* got list"),
        (np.ones(5, np.float32), r"'b': expected shape \(n = 4,\), got \(5,\)"),
        (np.ones(4), "'b': expected dtype float32, got float64"),
        (np.ones(4, ">f4"), "'b': expected dtype float32, got byte-swapped float32"),
        (np.ones(4, np.float32)[::-1], r"'b': expected strides \(1,\), got \(-1,\)"),
        (np.ones(17, np.uint8)[1:].view(np.float32), "'b': expected an address that is a multiple of 4"),
    ],
)
def test_a_mismatch_names_the_argument_and_both_values(adder, b, message):
    with pytest.raises(ArgumentError, match=message):
        adder(np.ones(4, np.float32) if isinstance(b, np.ndarray) else torch.ones(4), b)


@pytest.mark.parametrize("rows", [4, T.dynamic("rows")])
def test_a_launcher_that_has_seen_good_tensors_still_refuses_bad_ones(device, rows):
    @T.prim_func
    def double(a: T.Tensor((rows, 4)), out: T.StridedTensor((rows, 4), (8, 1))):
        with T.Kernel(rows, threads=32) as row:
            for j in T.Parallel(4):
                out[row, j] = 2 * a[row, j]

    kernel, a = zellige.compile(double), distinct(4, 4, dtype=torch.float32, device=device)
    wide = a.new_zeros(4, 8)
    kernel(a, wide[:, :4])
    for bad in (a.T, a.double(), a[:3], a[:, :3], a[None], a.view(-1), a.to("meta"), a.to_sparse()):
        with pytest.raises(ArgumentError):
            kernel(bad, wide[:, :4])
    for bad in (a.clone(), wide[:, ::2], wide[:3, :4], wide[:, :4]._neg_view()):
        with pytest.raises(ArgumentError, match="'out'"):
            kernel(a, bad)
    with torch.inference_mode():
        kernel(a + 1, wide[:, 4:])
    assert torch.equal(wide, torch.cat([2 * a, 2 * a + 2], dim=1))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_wrong_count_says_which_parameters_the_kernel_allocates(adder, count):
    with pytest.raises(ArgumentError, match=rf"add\(a, b\) takes 2 arguments, got {count}\n.*returns out"):
        adder(*[torch.ones(4)] * count)


def test_arguments_can_be_named(adder):
    a, b = torch.arange(4.0), torch.ones(4)
    assert torch.equal(adder(a, b=b), a + b)
    with pytest.raises(ArgumentError, match="'c'"):
        adder(a, b, c=b)


def test_parameters_and_tensors_that_need_gradients_are_taken(adder):
    a = torch.nn.Parameter(torch.arange(4.0))
    assert torch.equal(adder(a, a), 2 * a.detach())


def test_a_dynamic_size_never_recompiles(backend):
    kernel = backend.compile(add(), out_idx=-1)
    for n in (1, 300, 0, 256):
        a = distinct(n, dtype=torch.float32, device=backend.device)
        assert torch.equal(kernel(a, a * 3), a * 4)
    assert kernel.explain().count("kernel add") == 1


@pytest.mark.parametrize("offsets", [(1, 0, 0), (0, 0, 3), (4, 2, 1)])
def test_misaligned_vectors_give_the_same_values(backend, offsets):
    kernel = backend.compile(add(512, "float16"))
    a, b, padded = (distinct(520, device=backend.device) for _ in range(3))
    kernel(a[:512], b[:512], torch.empty_like(a)[:512])
    views = [each[start : start + 512] for each, start in zip((a, b, padded), offsets, strict=True)]
    want = padded.clone()
    want[offsets[2] : offsets[2] + 512] = views[0] + views[1]
    kernel(*views)
    assert torch.equal(padded, want)


def test_an_output_may_be_an_input(backend):
    a = distinct(700, dtype=torch.float32, device=backend.device)
    want = 2 * a
    backend.compile(add())(a, a, a)
    assert torch.equal(a, want)


def test_overlapping_arguments_see_the_order_of_the_statements(backend):
    @T.prim_func
    def write_then_read(
        a: T.Tensor((64,), "int32"), b: T.Tensor((64,), "int32"), out: T.Tensor((64,), "int32")
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                out[i] = b[i]
                a[i] = 1000
                out[i] += b[i]

    kernel = backend.compile(write_then_read, out_idx=-1)
    x = distinct(64, dtype=torch.int32, device=backend.device)
    assert torch.equal(kernel(x.clone(), x), 2 * x)
    shared = x.clone()
    assert torch.equal(kernel(shared, shared), x + 1000)


@pytest.mark.parametrize(("pitch", "start"), [(32, 0), (64, 8), (37, 0), (40, 3)])
def test_declared_strides_are_honoured(backend, pitch, start):
    kernel = backend.compile(copy_matrix(32, is_strided=True), out_idx=-1)
    kernel(distinct(8, 32, device=backend.device))
    x = distinct(11, pitch, device=backend.device)[:, start : start + 32]
    assert torch.equal(kernel(x), x)


@pytest.mark.parametrize("is_strided", [False, True])
def test_the_stride_of_a_unit_axis_is_ignored(backend, is_strided):
    kernel = backend.compile(copy_matrix(32, is_strided=is_strided), out_idx=-1)
    for stride in (32, 12345, 0, 2**40):
        x = distinct(32, device=backend.device).as_strided((1, 32), (stride, 1))
        assert torch.equal(kernel(x), x)


@pytest.mark.parametrize("is_strided", [False, True])
def test_a_transposed_view_is_refused_by_name(is_strided):
    kernel = zellige.compile(copy_matrix(32, is_strided=is_strided), out_idx=-1, target="interpreter")
    kernel(distinct(32, 32))
    with pytest.raises(ArgumentError, match=r"'x': expected strides .*got \(1, 32\)"):
        kernel(distinct(32, 32).T)


def test_no_rows_give_an_empty_result(backend):
    out = backend.compile(copy_matrix(32), out_idx=-1)(distinct(0, 32, device=backend.device))
    assert (out.shape, out.dtype, out.device.type) == ((0, 32), torch.float16, backend.device)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64])
def test_numpy_arrays_give_numpy_arrays(dtype):
    a = np.arange(100).astype(dtype)
    kernel = zellige.compile(add(dtype=np.dtype(dtype).name), out_idx=-1)
    for n in (100, 7, 0):
        out = kernel(a[:n], a[:n])
        assert type(out) is np.ndarray and out.dtype == dtype
        np.testing.assert_array_equal(out.astype(np.float32), 2 * np.arange(n))


class Exporter:
    """An array that speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldExporter(Exporter):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


@pytest.mark.parametrize("wrap", [Exporter, OldExporter])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dlpack_objects_are_written_in_place(device, wrap, dtype):
    a, out = distinct(2, 100, dtype=dtype, device=device)
    zellige.compile(add(dtype=dtype))(wrap(a), a, wrap(out))
    assert torch.equal(out, a + a)


@pytest.mark.parametrize("wrap", [lambda array: array, Exporter])
def test_a_read_only_array_can_be_read_but_not_written(wrap):
    kernel = zellige.compile(add(), target="interpreter")
    fixed, out = np.ones(4, np.float32), np.zeros(4, np.float32)
    fixed.flags.writeable = False
    kernel(wrap(fixed), wrap(fixed), out)
    assert out.tolist() == [2] * 4
    with pytest.raises(ArgumentError, match="'out': expected a writable array"):
        kernel(out, out, wrap(fixed))


def affine():
    @T.prim_func
    def affine(x: T.Tensor((8,), "float32"), gain: T.float32, shift: T.int32, out: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                out[i] = x[i] * gain + shift

    return affine


def test_scalars_of_any_library_are_taken(backend):
    kernel, x = backend.compile(affine(), out_idx=-1), torch.arange(8.0, device=backend.device)
    for gain, shift in [
        (0.5, -3),
        (2, True),
        (np.float32(4), np.int64(7)),
        (torch.tensor(3.0), torch.tensor(1)),
    ]:
        assert torch.equal(kernel(x, gain, shift), x * float(gain) + int(shift))


@pytest.mark.parametrize(
    ("gain", "shift", "message"),
    [
        ("1", 0, "'gain': expected a number, got str"),
        (1.0, 0.5, "'shift'.*got float"),
        (1.0, 2**31, "2147483648"),
    ],
)
def test_a_wrong_scalar_is_refused(gain, shift, message):
    kernel = zellige.compile(affine(), out_idx=-1, target="interpreter")
    kernel(torch.ones(8), 1.0, 1)
    with pytest.raises(ArgumentError, match=message):
        kernel(torch.ones(8), gain, shift)


def test_a_size_is_solved_from_an_expression():
    n = T.dynamic("n")

    @T.prim_func
    def evens(x: T.Tensor((2 * n + 1,), "int32"), out: T.Tensor((n + 1,), "int32")):
        with T.Kernel(n + 1, threads=1) as i:
            out[i] = x[2 * i]

    kernel = zellige.compile(evens, out_idx=-1, target="interpreter")
    assert kernel(torch.arange(7, dtype=torch.int32)).tolist() == [0, 2, 4, 6]
    for length in (6, 0):
        with pytest.raises(ArgumentError, match="argument 'x'"):
            kernel(torch.arange(length, dtype=torch.int32))


def test_a_size_that_no_input_decides_is_refused():
    with pytest.raises(ProgramError, match="no argument of 'add' decides the dynamic size 'n'"):
        zellige.compile(add(), out_idx=[0, 1, 2])


def test_only_an_untouched_tensor_may_be_none():
    @T.prim_func
    def fill(unused: T.Tensor((4,), "float32"), out: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            T.fill(out, 7)

    kernel = zellige.compile(fill, target="interpreter")
    for unused in (None, torch.ones(4), None):
        out = torch.zeros(4)
        kernel(unused, out)
        assert out.tolist() == [7] * 4
    with pytest.raises(ArgumentError, match=r"'out'.*got None"):
        kernel(torch.ones(4), None)


@pytest.mark.parametrize(("out_idx", "message"), [(3, "from -3 to 2"), ([2, -1], "twice"), ("a", "'a'")])
def test_a_wrong_out_idx_is_refused(out_idx, message):
    with pytest.raises(ArgumentError, match=f"out_idx: .*{message}"):
        zellige.compile(add(4), out_idx=out_idx)


def test_a_cuda_kernel_refuses_cpu_tensors():
    with pytest.raises(ArgumentError, match="'a': expected device cuda, for the target 'cuda', got cpu"):
        zellige.compile(add(4), out_idx=-1, target="cuda")(torch.ones(4), torch.ones(4))


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    kernel, on_gpu = zellige.compile(add(), out_idx=-1), torch.ones(4, device="cuda")
    kernel(on_gpu, on_gpu)
    with pytest.raises(ArgumentError, match="'b': expected device cuda:0, where 'a' is, got cpu"):
        kernel(on_gpu, torch.ones(4))
