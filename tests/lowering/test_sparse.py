"""T.gemm_sp on sparse tensor cores."""

import pytest
import torch
from language.harness import assert_same, distinct, run

import zellige
import zellige.language as T
from zellige.cuda.lower import lower
from zellige.cuda.target import gpu as target_of
from zellige.errors import ExecutionError
from zellige.ir import walk
from zellige.runtime.backend import Caveats, Options


def compressed(m, k, dtype, meta):
    """A sparse matrix, the half that it keeps, and its metadata."""
    group, per_word = (2 if "32" in dtype else 4), T.dtype(meta).bits // 4
    order = torch.rand(m, k // group, group, generator=torch.Generator().manual_seed(0)).argsort()
    places = order[..., : group // 2].sort().values
    kept = distinct(*places.shape) % 7 + 1
    fields = places[..., 0] + 4 * places[..., 1] if group == 4 else 4 + 10 * places[..., 0]
    words = (fields.view(m, -1, per_word) << 4 * torch.arange(per_word)).sum(-1).to(getattr(torch, meta))
    return torch.zeros(order.shape).scatter(2, places, kept).flatten(1), kept.flatten(1), words


def sparse_matmul(shape, tile, dtype, meta, flips=(False, False), threads=128, left="shared"):
    (m, n, k), (rows, columns, depth) = shape, tile
    per_word = T.dtype(meta).bits // (2 if "32" in dtype else 1)

    def stored(x, y, is_flipped):
        return (y, x) if is_flipped else (x, y)

    @T.prim_func
    def program(
        a: T.Tensor(stored(m, k // 2, flips[0]), dtype),
        e: T.Tensor(stored(m, k // per_word, flips[0]), meta),
        b: T.Tensor(stored(k, n, flips[1]), dtype),
        out: T.Tensor((m, n)),
    ):
        with T.Kernel(T.ceildiv(m, rows), T.ceildiv(n, columns), threads=threads) as (y, x):
            kept = T.alloc_shared(stored(rows, depth // 2, flips[0]), dtype, left)
            which = T.alloc_shared(stored(rows, depth // per_word, flips[0]), meta)
            right = T.alloc_shared(stored(depth, columns, flips[1]), dtype)
            total = T.alloc_fragment((rows, columns), "int32" if "int" in dtype else "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=2):
                T.copy(a[stored(y * rows, step * depth // 2, flips[0])], kept)
                T.copy(e[stored(y * rows, step * depth // per_word, flips[0])], which)
                T.copy(b[stored(step * depth, x * columns, flips[1])], right)
                T.gemm_sp(kept, which, right, total, flips[0], flips[0], flips[1])
            T.copy(total, out[y * rows, x * columns])

    return program


def check_product(gpu, shape, tile, dtype, meta, flips=(False, False), **keywords):
    (m, n, k), held = shape, T.dtype(dtype).as_torch()
    (dense, a, e), b = compressed(m, k, dtype, meta), distinct(k, n) % 5
    program = sparse_matmul(shape, tile, dtype, meta, flips, **keywords)
    given = (
        x.T if flip else x for x, flip in ((a.to(held), flips[0]), (e, flips[0]), (b.to(held), flips[1]))
    )
    assert_same(run(gpu, program, *given), dense @ b)
    return gpu.compile(program).explain()


@pytest.mark.parametrize(
    ("tile", "dtype", "meta", "flips", "keywords"),
    [
        ((128, 64, 64), "float16", "int16", (False, False), {}),
        ((64, 32, 32), "bfloat16", "uint8", (True, True), {}),
        ((64, 32, 128), "int8", "int32", (False, True), {"threads": 256}),
        ((64, 16, 32), "tfloat32", "int32", (False, True), {"left": "local.fragment"}),
    ],
)
def test_ragged_products_use_the_sparse_instructions(gpu, tile, dtype, meta, flips, keywords):
    shape = tile[0] + 16, tile[1], 2 * tile[2] + 32
    notes = check_product(gpu, shape, tile, dtype, meta, flips, **keywords)
    assert f"uses {'wgmma' if gpu.is_hopper else 'mma.sync'} in its sparse mode" in notes


def test_a_tile_smaller_than_an_instruction_is_padded(gpu):
    notes = check_product(gpu, (24, 8, 96), (24, 8, 48), "float16", "int8", threads=32)
    assert "uses mma.sync in its sparse mode" in notes


def test_float32_keeps_its_accuracy_in_a_dense_product(gpu):
    assert "is made dense" in check_product(gpu, (16, 8, 16), (16, 8, 16), "float32", "int16", threads=32)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_ptxas_takes_the_instructions_and_serialises_none(arch):
    program = sparse_matmul((256, 256, 256), (128, 128, 64), "float16", "int16")
    kernel = zellige.compile(program, target=f"cuda:{arch}")
    assert (
        "async.sp.sync.aligned.m64n128k32" if arch == "sm_90a" else "mma.sp."
    ) in kernel.get_kernel_source()
    assert "serialized" not in kernel.explain()


@pytest.mark.parametrize(
    ("dtype", "k", "strides"),
    [
        # CUTLASS's ELayout_64x32, ELayout_64x16 and ELayout_64x64: thread digits, then those of its values.
        ("float16", 32, (((2, 1024), (2, 0), (8, 1), (4, 16)), ((16, 64), (2, 8)))),
        ("tfloat32", 16, (((2, 512), (2, 0), (8, 1), (4, 16)), ((8, 64), (2, 8)))),
        ("int8", 64, (((2, 8), (2, 2048), (8, 1), (4, 16)), ((32, 64),))),
    ],
)
def test_metadata_lies_in_the_registers_as_cutlass_has_it(dtype, k, strides):
    def position(number, digits):
        total = 0
        for extent, stride in digits:
            number, digit = divmod(number, extent)
            total += digit * stride
        return total

    (kernel,) = sparse_matmul((64, 16, k), (64, 16, k), dtype, "int16", (False, True)).func.body
    program = lower(kernel, target_of("sm_90a"), Options(), Caveats())
    (layout,) = (layout for tile, layout in program.layouts.items() if tile.name == "which")
    per_piece = k // layout.shape[1]
    assert walk.calls(program.body, "wgmma")[0].region(4).extents == (2,)
    for thread in range(128):
        for slot in range(2):
            at = [0, 0]
            for axis, weight, digit in layout.weighted:
                at[axis] += (
                    (thread if digit.place == "thread" else slot) // digit.stride % digit.extent * weight
                )
            expected = position(thread, strides[0]) + position(slot * per_piece, strides[1])
            assert at[0] + 64 * per_piece * at[1] == expected


def test_the_simulator_refuses_metadata_that_names_one_place_twice():
    _, a, e = compressed(16, 32, "float16", "int16")
    e[3, 1] = 0x4454
    kernel = zellige.compile(sparse_matmul((16, 8, 32), (16, 8, 32), "float16", "int16"), target="simulator")
    with pytest.raises(ExecutionError, match="0101, which are no sparse metadata"):
        kernel(a.half(), e, torch.ones(32, 8).half(), torch.empty(16, 8))


@pytest.mark.parametrize("backend", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_product_that_moves_into_the_next_trip_keeps_its_metadata(backend):
    @T.prim_func
    def program(
        a: T.Tensor((64, 48), "float16"),
        e: T.Tensor((64, 6), "int16"),
        b: T.Tensor((96, 64), "float16"),
        out: T.Tensor((64, 64)),
        squares: T.Tensor((64, 64)),
    ):
        with T.Kernel(1, threads=128):
            kept, which = T.alloc_shared((64, 16), "float16"), T.alloc_shared((64, 2), "int16")
            right, other = (T.alloc_shared((32, 64), "float16") for _ in range(2))
            total, square, doubled = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
            T.clear(total)
            T.clear(doubled)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(b[32 * k, 0], other)
                T.gemm(other, other, square, transpose_A=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    doubled[i, j] += 2 * square[i, j]
                T.copy(a[0, 16 * k], kept)
                T.copy(e[0, 2 * k], which)
                T.copy(b[32 * k, 0], right)
                T.gemm_sp(kept, which, right, total)
            T.copy(total, out)
            T.copy(doubled, squares)

    (dense, a, e), b = compressed(64, 96, "float16", "int16"), distinct(96, 64) % 3
    out, squares = run(backend, program, a.half(), e, b.half())
    assert_same(out, dense @ b)
    assert_same(squares, 2 * b.T @ b)
