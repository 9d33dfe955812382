"""Vector loops: every kind of access, tail and mask."""

import numpy as np
import pytest
from cpu.differential import HOST, binary_of, check, run, sentinel, small_integers

import zellige
import zellige.language as T


def distinct(shape, dtype="float32"):
    return small_integers(shape, dtype, reach=100)


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [("float32", (4, 64)), ("bfloat16", (3, 45)), ("int8", (16, 4)), ("float64", (5, 3)), ("bool", (2, 32))],
)
def test_tiles_that_overhang_read_zeros_and_write_nothing_outside(dtype, tile):
    rows, columns = T.dynamic("rows"), T.dynamic("columns")

    @T.prim_func
    def shift(x: T.Tensor((rows, columns), dtype), y: T.Tensor((rows, columns), dtype)):
        with T.Kernel(T.ceildiv(columns, tile[1]), T.ceildiv(rows, tile[0])) as (across, down):
            staged = T.alloc_shared(tile, dtype)
            T.copy(x[down * tile[0] - 1, across * tile[1] - 5], staged)
            T.copy(staged, y[down * tile[0], across * tile[1]])

    check(shift, distinct((19, 103), dtype), sentinel((19, 103), dtype))


INDICES = {
    "reversed": lambda i, j: 95 - j,
    "every other": lambda i, j: 2 * j + 1,
    "repeated": lambda i, j: j // 3,
    "pairs swapped": lambda i, j: j ^ 1,
    "far apart": lambda i, j: 37 * j - i,
    "wrapped": lambda i, j: (j + 7 * i) % 96,
}


@pytest.mark.parametrize("name", INDICES)
def test_loads_and_stores_at_any_index(name):
    where = INDICES[name]
    target = INDICES["reversed"] if name == "repeated" else where

    @T.prim_func
    def move(x: T.Tensor((3, 150), "float16"), y: T.Tensor((3, 96)), z: T.Tensor((3, 150), "int16")):
        with T.Kernel(1):
            for i, j in T.Parallel(3, 96):
                value = x[i, where(i, j)] * 2 + j
                y[i, j] = value
                z[i, target(i, j)] = value

    check(move, distinct((3, 150), "float16"), sentinel((3, 96)), sentinel((3, 150), "int16"))


def test_gathers_and_scatters_skip_indices_out_of_range():
    @T.prim_func
    def route(x: T.Tensor((50,)), at: T.Tensor((70,), "int32"), y: T.Tensor((70,)), z: T.Tensor((50,))):
        with T.Kernel(1):
            for i in T.Parallel(70):
                y[i] = T.sqrt(T.abs(x[at[i]])) + x[at[69 - i] // 2]
                z[at[i]] = T.sqrt(T.float32(i))

    at = np.random.default_rng(0).permutation(70).astype(np.int32) - 10
    at[:2] = 2**31 - 1, -(2**31)
    check(route, distinct(50), at, sentinel(70), sentinel(50))


def test_lanes_branch_apart_and_keep_private_values():
    @T.prim_func
    def branchy(x: T.Tensor((5, 77), "int32"), y: T.Tensor((5, 77), "int16"), count: T.int32):
        with T.Kernel(5) as row:
            tile = T.alloc_shared((77,), "int32")
            total = T.alloc_var("int32")
            T.copy(x[row, :], tile)
            for j in T.Parallel(77):
                total = j
                history = T.alloc_local((4,), "int32")
                for k in T.serial(4):
                    history[k] = tile[(j + k) % 77]
                for k in T.serial(count):
                    if history[k] < 0:
                        continue
                    total += history[k] // (k - 1 if k != 1 else 7)
                if tile[j] % 2 == 0 and row != 3:
                    y[row, j] = total
                elif j > 0 and tile[j - 1] > 0:
                    y[row, j] = -total

    check(branchy, distinct((5, 77), "int32"), sentinel((5, 77), "int16"), 3)


def test_iterations_that_loop_apart_stay_scalar_and_say_why():
    @T.prim_func
    def collatz(steps: T.Tensor((40,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(40):
                n, count = T.alloc_var("int32", i + 1), T.alloc_var("int32")
                while n != 1:
                    n = T.if_then_else(n % 2 == 0, n // 2, 3 * n + 1)
                    count += 1
                    if count == 50:
                        break
                steps[i] = count

    check(collatz, sentinel(40, "int32"), on=[HOST])
    assert "loop or jump differently" in binary_of(collatz).notes[0]


@pytest.mark.parametrize("count", [-3, 0, 5, 64, 77])
def test_extent_that_is_loaded_at_run_time(count):
    @T.prim_func
    def prefix(counts: T.Tensor((1,), "int32"), y: T.Tensor((80,), "int32")):
        with T.Kernel(1):
            y[79] = 0
            for i in T.Parallel(counts[0]):
                y[i] = i

    check(prefix, np.array([count], np.int32), sentinel(80, "int32"), on=[HOST])


@pytest.mark.parametrize(
    ("kind", "dtype", "shape", "axis"),
    [
        ("sum", "float32", (3, 100), 1),
        ("sum", "bfloat16", (70, 5), 0),
        ("max", "float16", (40, 4), 1),
        ("min", "int8", (3, 6, 33), 1),
        ("absmax", "int32", (2, 130), 1),
        ("absmax", "float32", (2, 3, 64), 2),
        ("bitxor", "uint64", (2, 50), 1),
    ],
)
def test_reductions_along_any_axis(kind, dtype, shape, axis):
    kept = shape[:axis] + shape[axis + 1 :]

    @T.prim_func
    def fold(x: T.Tensor(shape, dtype), fresh: T.Tensor(kept, dtype), running: T.Tensor(kept, dtype)):
        with T.Kernel(1):
            T.reduce(x, fresh, kind, axis)
            T.reduce(x, running, kind, axis, clear=False)

    check(fold, distinct(shape, dtype), sentinel(kept, dtype), small_integers(kept, dtype, seed=1))


@pytest.mark.parametrize("nan_propagate", [False, True])
@pytest.mark.parametrize("kind", ["max", "min", "absmax"])
def test_extremes_of_nan_and_infinity(kind, nan_propagate):
    @T.prim_func
    def fold(x: T.Tensor((6, 200)), y: T.Tensor((6,))):
        with T.Kernel(1):
            T.reduce(x, y, kind, 1, nan_propagate=nan_propagate)

    x = distinct((6, 200))
    x[0], x[1], x[2], x[3], x[4, 77] = np.nan, -np.inf, np.inf, np.nan, np.nan
    x[3, 199] = np.inf if kind == "min" else -np.inf
    check(fold, x, sentinel(6))


@pytest.mark.parametrize(("start", "count"), [(0, 64), (1, 64), (2, 37)])
def test_float4_at_odd_offsets_keeps_the_other_half_of_each_byte(start, count):
    @T.prim_func
    def move(x: T.Tensor((2, 128), "float4_e2m1fn"), y: T.Tensor((2, 128), "float4_e2m1fn"), at: T.int32):
        with T.Kernel(2) as row:
            for j in T.Parallel(count):
                y[row, at + j] = x[row, 2 * at + j] * T.float32(x[row, j // 2])

    codes = np.random.default_rng(0).integers(0, 256, (2, 2, 64)).astype(np.uint8)
    check(move, *codes, start)


def test_fusion_keeps_the_order_of_loops_that_exchange_elements():
    @T.prim_func
    def rotate(x: T.Tensor((4, 64)), y: T.Tensor((4, 32))):
        with T.Kernel(1):
            low, high, both = (T.alloc_fragment((4, 32), "float32") for _ in range(3))
            T.copy(x[0, 0], low)
            T.copy(x[0, 32], high)
            for i, j in T.Parallel(4, 32):
                both[i, j] = low[i, j] - high[i, j]
            for i, j in T.Parallel(4, 32):
                low[i, j] = both[i, 31 - j] + low[i, j]
            T.copy(low, x[0, 1])
            for i, j in T.Parallel(4, 32):
                y[i, j] = x[i, j] + high[i, j]

    check(rotate, distinct((4, 64)), sentinel((4, 32)))


def test_a_chain_of_tiles_becomes_one_loop_without_memory():
    @T.prim_func
    def chain(x: T.Tensor((8, 256), "bfloat16"), y: T.Tensor((8, 256))):
        with T.Kernel(1):
            staged, wide = T.alloc_shared((8, 256), "bfloat16"), T.alloc_fragment((8, 256), "float32")
            T.copy(x, staged)
            T.copy(staged, wide)
            for i, j in T.Parallel(8, 256):
                wide[i, j] *= 2
            T.copy(wide, y)

    check(chain, distinct((8, 256), "bfloat16"), sentinel((8, 256)))
    binary = binary_of(chain)
    assert len(binary.notes) == 1 and binary.meta["scratch_bytes"] == 0


def test_overlapping_arguments_get_a_variant_that_stages_first():
    @T.prim_func
    def shift(x: T.Tensor((256,)), y: T.Tensor((256,))):
        with T.Kernel(1):
            staged = T.alloc_shared((256,), "float32")
            T.copy(x, staged)
            T.copy(staged, y)

    memory = np.arange(300, dtype=np.float32)
    zellige.compile(shift, target="cpu")(memory[:256], memory[20:276])
    np.testing.assert_array_equal(memory[20:276], np.arange(256))


def test_an_element_that_many_iterations_write_alike_can_be_read_by_each():
    @T.prim_func
    def double(x: T.Tensor((4,)), y: T.Tensor((4, 100))):
        with T.Kernel(1):
            scale = T.alloc_fragment((4,), "float32")
            for i, j in T.Parallel(4, 100):
                scale[i] = x[i] * 2
                y[i, j] = scale[i] + j

    check(double, distinct(4), sentinel((4, 100)))


def test_every_block_of_a_grid_runs_once():
    @T.prim_func
    def count(visits: T.Tensor((7, 11, 130, 256), "int32")):
        with T.Kernel(130, 11, 7) as (x, y, z):
            for i in T.Parallel(256):
                visits[z, y, x, i] += 1

    (visits,) = run(count, [np.zeros((7, 11, 130, 256), np.int32)])
    assert (visits == 1).all()


@pytest.mark.parametrize(("ways", "dtype"), [(2, "bfloat16"), (3, "float32"), (4, "int8")])
def test_interleaved_stores_fill_memory_and_stop_at_its_end(ways, dtype):
    @T.prim_func
    def weave(x: T.Tensor((2, 50 * ways - 1), dtype)):
        with T.Kernel(1):
            for i, j in T.Parallel(2, 64):
                parts = [T.cast(x[i, ways * j + way], "float32") for way in list(range(ways))]
                total = sum(parts)
                for way in reversed(list(range(ways))):
                    x[i, ways * j + way] = total + way

    check(weave, small_integers((2, 50 * ways - 1), dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_transposes_at_the_edges_of_a_tensor(dtype):
    @T.prim_func
    def flip(x: T.Tensor((45, 70), dtype), y: T.Tensor((70, 45), dtype)):
        with T.Kernel(3, 2) as (across, down):
            for i, j in T.Parallel(24, 32):
                y[across * 32 + j, down * 24 + i] = x[down * 24 + i, across * 32 + j]

    check(flip, distinct((45, 70), dtype), sentinel((70, 45), dtype))
    assert "scalar" not in binary_of(flip).notes[0]


def test_each_iteration_walks_along_a_row_of_its_own():
    @T.prim_func
    def walk(x: T.Tensor((30, 20), "int16"), rows: T.Tensor((37,), "int32"), y: T.Tensor((37, 4), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(37):
                total, row = T.alloc_var("int32"), rows[i]
                for k in T.serial(16):
                    total = 3 * total + x[row, k] - x[i, k + 4]
                for k in T.vectorized(4):
                    part = total >> 8 * k
                    y[i, k] = part

    rows = np.random.default_rng(0).integers(0, 30, 37).astype(np.int32)
    rows[20] = -1
    check(walk, distinct((30, 20), "int16"), rows, sentinel((37, 4), "int32"))
