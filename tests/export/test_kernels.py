import struct
from pathlib import Path

import pytest
import torch
from export_without_compilers import run_in_new_process
from small_programs import add, copy_matrix

import zellige
import zellige.language as T
from zellige import export
from zellige.entry.targets import gpu_count
from zellige.errors import ArgumentError, DeviceError, ExecutionError
from zellige.export.programs import Decoder, Encoder
from zellige.ir.printer import show

FIXTURES = Path(__file__).parent / "fixtures"


def matmul(n=128, k=192):
    m = T.dynamic("m")

    @T.prim_func
    def matmul(
        a: T.Tensor((m, k), "bfloat16"),
        b: T.Tensor((k, n), "bfloat16"),
        alpha: T.float32,
        c: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(n // 64, T.ceildiv(m, 64), threads=128) as (x, y):
            left, right = T.alloc_shared((64, 64), "bfloat16"), T.alloc_shared((64, 64), "bfloat16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(k // 64, num_stages=2):
                T.copy(a[y * 64, step * 64], left)
                T.copy(b[step * 64, x * 64], right)
                T.gemm(left, right, total)
            for i, j in T.Parallel(64, 64):
                c[y * 64 + i, x * 64 + j] = T.exp(total[i, j] * alpha)

    return matmul


@pytest.fixture
def saved(tmp_path):
    export.save(zellige.compile(add(), out_idx=-1), tmp_path / "add.zellige", target="cpu")
    return tmp_path / "add.zellige"


def test_a_new_process_without_compilers_gives_the_same_bits(device, tmp_path):
    kernel = zellige.compile(matmul(), out_idx=-1)
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((70, 192), (192, 128))]
    expected = kernel(*inputs, 0.1)
    export.save(kernel, tmp_path / "kernel")
    assert torch.equal(run_in_new_process(tmp_path / "kernel", *inputs, 0.1), expected)


def test_a_kernel_that_follows_addresses_is_exported(device, tmp_path):
    @T.prim_func
    def gather(table: T.Tensor((2,), T.ptr), out: T.Tensor((2, 8192), "float32")):
        with T.Kernel(2, threads=128) as row:
            T.copy(T.make_tensor(table[row], (8192,), "float32"), out[row, :])

    export.save(zellige.compile(gather, out_idx=-1), tmp_path / "gather", target=device)
    rows = torch.randn(2, 8192, device=device)
    table = torch.tensor([rows[1].data_ptr(), rows[0].data_ptr()], device=device)
    assert torch.equal(export.load(tmp_path / "gather")(table), rows.flip(0))


def test_unaligned_and_overlapping_arguments_need_no_compiler(device, tmp_path, monkeypatch):
    export.save(zellige.compile(add()), tmp_path / "add", target=device)
    monkeypatch.delattr("zellige.runtime.cache.compile_kernel")
    kernel, x = export.load(tmp_path / "add"), torch.randn(1001, device=device)[1:]
    expected = x + x
    kernel(x, x, x)
    assert torch.equal(x, expected)


def test_a_loaded_kernel_checks_its_arguments_and_saves_again(saved, tmp_path):
    kernel = export.load(saved)
    with pytest.raises(ArgumentError, match=r"argument 'b': expected shape \(n = 3,\), got \(4,\)"):
        kernel(torch.ones(3), torch.ones(4))
    export.save(kernel, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()


def test_an_assertion_in_a_loaded_kernel_keeps_its_message(tmp_path):
    @T.prim_func
    def positive(x: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            assert x[0] > 0, "not positive"

    export.save(zellige.compile(positive), tmp_path / "kernel", target="cpu")
    with pytest.raises(ExecutionError, match="not positive"):
        export.load(tmp_path / "kernel")(-torch.ones(1))


@pytest.mark.parametrize("make", [add, matmul, lambda: copy_matrix(24, is_strided=True)])
def test_programs_survive_encoding(make):
    func, encoder = make().func, Encoder()
    encoded = encoder.encode(func)
    assert show(Decoder(encoder.table()).decode(encoded)) == show(func)


def test_every_truncation_is_refused_as_one(saved):
    data = saved.read_bytes()
    for length in (0, 5, 16, 40, 68, 500, len(data) - 1):
        saved.write_bytes(data[:length])
        with pytest.raises(export.ExportError, match="is truncated"):
            export.load(saved)


def test_a_change_to_any_part_is_refused(saved):
    data = saved.read_bytes()
    for place in (*range(70), *range(70, len(data), 97)):
        saved.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(export.ExportError, match="checksum" if place >= 36 else None):
            export.load(saved)
    saved.write_bytes(data + b"x")
    with pytest.raises(export.ExportError, match="was altered"):
        export.load(saved)


def test_a_newer_format_and_a_foreign_file_are_refused_by_name(saved):
    data = saved.read_bytes()
    saved.write_bytes(data[:16] + struct.pack("<I", 7) + data[20:])
    with pytest.raises(export.ExportError, match="format version 7, and this Zellige reads version 1"):
        export.load(saved)
    torch.save(torch.ones(3), saved)
    with pytest.raises(export.ExportError, match="is not a Zellige export"):
        export.load(saved)


def test_a_file_for_another_gpu_is_refused_by_name(tmp_path):
    arch = "sm_86" if gpu_count() and torch.cuda.get_device_capability() == (8, 0) else "sm_80"
    export.save(zellige.compile(add()), tmp_path / "add", target=f"cuda:{arch}")
    with pytest.raises(DeviceError, match=f"was exported for cuda:{arch}, and "):
        export.load(tmp_path / "add")


def test_a_file_for_a_richer_cpu_is_refused_by_name(tmp_path, monkeypatch):
    from zellige.cpu import Cpu

    export.save(zellige.compile(add()), tmp_path / "add", target="cpu:x86-64-v4")
    host = Cpu.host()
    older = Cpu(host.triple, "haswell", frozenset(f for f in host.features if "avx512" not in f))
    monkeypatch.setattr(Cpu, "host", lambda: older)
    with pytest.raises(DeviceError, match=r"for the CPU x86-64-v4 .* this haswell lacks avx512bw"):
        export.load(tmp_path / "add")


def test_what_has_no_machine_code_is_refused(tmp_path):
    with pytest.raises(export.ExportError, match="expected a kernel"):
        export.save(add(), tmp_path / "add")
    with pytest.raises(export.ExportError, match="'interpreter' makes no machine code"):
        export.save(zellige.compile(add(), target="interpreter"), tmp_path / "add")
    assert not list(tmp_path.iterdir())


def test_a_kernel_of_format_1_still_runs(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the fixture is for sm_90a")
    x = torch.arange(300.0, device=device)
    assert torch.equal(export.load(FIXTURES / f"add-{device}-v1.zellige")(x, x), 2 * x)
