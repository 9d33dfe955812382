"""T.gemm gives the whole product with whichever instruction its operands allow."""

import itertools

import pytest
import torch
from tile_programs import attention, matmul, small_integers

import zellige
import zellige.language as T

FLIPS = list(itertools.product((False, True), repeat=2))


def check_product(gpu, shape, tile, *, dtype="bfloat16", flips=(False, False), **keywords):
    m, n, k = shape
    kernel = gpu.compile(matmul(shape, tile, dtype=dtype, flips=flips, **keywords), out_idx=-1)
    a = small_integers(*((k, m) if flips[0] else (m, k)), dtype=dtype)
    b = small_integers(*((n, k) if flips[1] else (k, n)), dtype=dtype)
    got = kernel(a.to(gpu.device), b.to(gpu.device)).cpu()
    want = (a.double().T if flips[0] else a.double()) @ (b.double().T if flips[1] else b.double())
    assert torch.equal(got.double(), want)
    return kernel.explain()


@pytest.mark.parametrize("flips", FLIPS)
@pytest.mark.parametrize(
    ("dtype", "sums"),
    [
        ("float16", "float32"),
        ("tfloat32", "float32"),
        ("float32", "float32"),
        ("float8_e4m3fn", "float32"),
        ("int8", "int32"),
    ],
)
def test_every_dtype_and_transpose(gpu, dtype, sums, flips):
    notes = check_product(gpu, (80, 96, 160), (64, 64, 64), dtype=dtype, sums=sums, flips=flips, stages=2)
    if dtype == "float32":
        assert "multiply-adds" in notes
    elif gpu.is_hopper and (dtype == "float16" or flips[1]):
        assert "uses wgmma" in notes
    else:
        assert "uses mma.sync" in notes


@pytest.mark.parametrize("flips", FLIPS[1:3])
@pytest.mark.parametrize(
    ("tile", "threads"),
    [
        ((64, 16, 16), 128),
        ((64, 32, 32), 128),
        ((128, 96, 48), 256),
        ((64, 128, 128), 256),
        ((256, 24, 32), 256),
    ],
)
def test_every_swizzle_and_split_of_warpgroups(gpu, tile, threads, flips):
    check_product(
        gpu, (tile[0] + 8, tile[1] + 8, 2 * tile[2] + 8), tile, threads=threads, flips=flips, out="shared"
    )


@pytest.mark.parametrize(
    ("tile", "keywords"),
    [
        ((64, 64, 24), {"dtype": "float16"}),
        ((64, 40, 32), {"dtype": "float16"}),
        ((64, 104, 32), {"threads": 384}),
        ((32, 32, 16), {"dtype": "int8", "sums": "int32"}),
        ((64, 64, 32), {"sums": "float16"}),
        ((1, 64, 32), {}),
        ((17, 9, 5), {}),
        ((16, 16, 16), {"threads": 256}),
        ((24, 20, 12), {"threads": 48}),
        ((16, 24, 8), {"dtype": "float64", "sums": "float64", "threads": 64}),
        ((64, 32, 32), {"dtype": "uint8", "sums": "int32", "flips": (False, True)}),
        ((64, 32, 32), {"dtype": "float8_e5m2", "flips": (False, True)}),
    ],
)
def test_tiles_that_miss_the_instruction_shape(gpu, tile, keywords):
    check_product(gpu, (tile[0] + 3, tile[1] + 5, 2 * tile[2] + 1), tile, **keywords)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("flips", [(False, False), (True, True)])
@pytest.mark.parametrize("where", ["a", "b", "ab"])
def test_operands_in_fragments(gpu, where, flips, dtype):
    check_product(
        gpu, (64, 32, 96), (64, 32, 32), dtype=dtype, flips=flips, **dict.fromkeys(where, "fragment")
    )


def test_slices_and_a_run_time_clear(gpu):
    @T.prim_func
    def halves(
        a: T.Tensor((2, 64, 128), "float16"), b: T.Tensor((128, 64), "float16"), out: T.Tensor((64, 64))
    ):
        with T.Kernel(1):
            left, right = T.alloc_shared((2, 64, 128), "float16"), T.alloc_shared((128, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(a, left)
            T.copy(b, right)
            for k in T.serial(2):
                T.gemm(
                    left[k, :, k * 64 : k * 64 + 64], right[k * 64 : k * 64 + 64, :], acc, clear_accum=k == 0
                )
            T.gemm(left[0, :, 0:32], right[8:40, 32:64], acc[:, 0:32])
            T.copy(acc, out)

    a, b = small_integers(2, 64, 128, dtype="float16"), small_integers(128, 64, dtype="float16")
    want = a[0, :, :64].float() @ b[:64].float() + a[1, :, 64:].float() @ b[64:].float()
    want[:, :32] += a[0, :, :32].float() @ b[8:40, 32:].float()
    assert torch.equal(gpu.compile(halves, out_idx=-1)(a.to(gpu.device), b.to(gpu.device)).cpu(), want)


@pytest.mark.parametrize(
    ("block", "threads", "stages"), [(64, 128, 2), (128, 256, 1), (64, 256, 3), (32, 64, 2)]
)
def test_attention_chains_two_gemms(gpu, block, threads, stages):
    q, k, v = torch.randn(3, 2, 256, 64, generator=torch.Generator().manual_seed(0)).half()
    kernel = gpu.compile(attention(2, 256, 64, block, threads, stages), out_idx=-1)
    got = kernel(*(x.to(gpu.device) for x in (q, k, v))).cpu()
    want = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(got.float(), want, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"])
def test_each_architecture_compiles_to_its_own_instructions(arch):
    programs = matmul((512, 512, 512), (128, 128, 32), out="shared"), attention(8, 1024, 64)
    product = ("wgmma.mma_async",) if arch == "sm_90a" else ("mma.sync", "ldmatrix")
    expected = (*product, "cp.async.cg" if arch in ("sm_80", "sm_89") else "cp.async.bulk.tensor")
    for program in programs:
        kernel = zellige.compile(program, target=f"cuda:{arch}")
        assert all(name in kernel.get_kernel_source() for name in expected)
        assert "ptxas" not in kernel.explain()
        assert "stack" not in kernel.explain()


@pytest.mark.parametrize(
    ("tile", "threads"),
    [
        ((64, 176, 16), 128),
        ((256, 128, 16), 512),
        ((320, 128, 16), 640),
        ((256, 256, 16), 512),
        ((512, 128, 16), 1024),
    ],
)
def test_a_wgmma_is_no_wider_than_the_registers_of_its_launch(tile, threads):
    program = matmul((2048, 2048, 64), tile, threads=threads, stages=2, flips=(False, True))
    source = zellige.compile(program, target="cuda:sm_90a").get_kernel_source()
    assert "wgmma.mma_async" in source


def test_a_chain_of_products_fits_where_shared_memory_has_no_room_for_an_exchange(backend):
    @T.prim_func
    def program(a: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 128))):
        with T.Kernel(1, threads=256):
            tile, wide = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 128), "float16")
            ballast = T.alloc_shared(200 * 256, "float32")
            scores, left = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float16")
            total = T.alloc_fragment((64, 128), "float32")
            T.fill(ballast[:128], 1)
            T.copy(a, tile)
            T.copy(a[0, 0], wide)
            T.clear(total)
            for _ in range(2):
                T.gemm(tile, tile, scores, clear_accum=True)
                T.copy(scores, left)
                T.gemm(left, wide, total)
            for i, j in T.Parallel(64, 128):
                out[i, j] = total[i, j] + ballast[j]

    a = small_integers(64, 64, dtype="float16")
    got = backend.compile(program, out_idx=-1)(a.to(backend.device)).cpu()
    assert torch.equal(got, torch.nn.functional.pad(2 * a.float() @ a.float() @ a.float(), (0, 64)) + 1)


@pytest.mark.parametrize(("arch", "types"), [("sm_89", "e4m3.e4m3"), ("sm_90a", "f16.f16")])
def test_an_emulated_fp8_instruction_gets_no_padding(arch, types):
    program = matmul((32, 8, 16), (32, 8, 16), dtype="float8_e4m3fn", flips=(False, True))
    assert f".f32.{types}.f32" in zellige.compile(program, target=f"cuda:{arch}").get_kernel_source()
