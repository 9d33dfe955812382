"""Scans with the program's own operator, and scans in registers."""

import pytest
import torch
from language.harness import assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige import export
from zellige.cuda.lower import lower
from zellige.cuda.target import gpu
from zellige.errors import ProgramError, ShapeError, UnsupportedError
from zellige.runtime.backend import Caveats, Options


def compose(earlier, later):
    """Of maps x -> a * x + b. It is associative, and not commutative."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def one_by_one(combine, tiles, dim, reverse):
    steps = list(zip(*(tile.unbind(dim) for tile in tiles), strict=True))[:: -1 if reverse else 1]
    for n in range(1, len(steps)):
        steps[n] = combine(steps[n - 1], steps[n])
    return [torch.stack(parts, dim) for parts in zip(*steps[:: -1 if reverse else 1], strict=True)]


def recurrence(shape, dim, reverse, threads):
    @T.prim_func
    def program(a: T.Tensor(shape, "int32"), b: T.Tensor(shape), out: T.Tensor(shape)):
        with T.Kernel(1, threads=threads):
            gains, states = T.alloc_fragment(shape, "int32"), T.alloc_fragment(shape, "float32")
            T.associative_scan((a, b), compose, (gains, states), dim=dim, reverse=reverse)
            T.copy(states, out)

    return program


@pytest.mark.parametrize(
    ("shape", "dim", "reverse", "threads"),
    [((3, 1000), 1, False, 128), ((3, 1000), 1, True, 96), ((37, 8), 0, True, 48), ((2, 5, 3), 1, False, 7)],
)
def test_an_operator_keeps_the_order_of_its_operands(backend, shape, dim, reverse, threads):
    a, b = (distinct(*shape) % 2 * 2 - 1).int(), distinct(*shape)
    got = run(backend, recurrence(shape, dim, reverse, threads), a, b)
    assert_same(got, one_by_one(compose, (a, b), dim, reverse)[1])


def test_an_operator_may_be_a_macro_and_read_run_time_values(backend):
    @T.prim_func
    def program(x: T.Tensor((2, 70)), limits: T.Tensor((2,)), slack: T.int32, out: T.Tensor((2, 70))):
        with T.Kernel(2, threads=32) as block:

            @T.macro
            def saturating(a, b):
                total = a + b
                return total if total < limits[block] + slack else limits[block] + slack

            T.associative_scan(x[block, :], saturating, out[block, :])

    x, limits = distinct(2, 70) % 5, torch.tensor([40.0, 90.0])
    assert_same(run(backend, program, x, limits, 3), x.cumsum(1).minimum(limits[:, None] + 3))


def test_each_thread_scans_its_own_segments(backend):
    def segmented(a, b):
        return a[0] | b[0], T.if_then_else(b[0], b[1], a[1] + b[1])

    @T.prim_func
    def program(starts: T.Tensor((32, 5), "bool"), x: T.Tensor((32, 5)), out: T.Tensor((32, 5))):
        with T.Kernel(1, threads=32):
            thread, seen = T.get_thread_binding(), T.alloc_local(5, "bool")
            T.associative_scan((starts[thread, :], x[thread, :]), segmented, (seen, out[thread, :]))

    starts, x = distinct(32, 5) % 3 == 0, distinct(32, 5)
    expected = one_by_one(lambda a, b: (a[0] | b[0], b[1].where(b[0], a[1] + b[1])), (starts, x), 1, False)
    assert_same(run(backend, program, starts, x), expected[1])


def test_a_scan_of_a_product_stays_in_registers():
    @T.prim_func
    def program(a: T.Tensor((64, 64), "half"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_shared((64, 64), "half"), T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, sums, clear_accum=True)
            T.cumsum(sums, dim=1)
            T.copy(sums, out)

    kernel, a = (
        zellige.compile(program, out_idx=-1, target="simulator"),
        distinct(64, 64, dtype=torch.half) % 3,
    )
    assert_same(kernel(a), (a.float() @ a.float()).cumsum(1))
    after_the_product = kernel.get_kernel_source().rpartition("wgmma_wait")[2]
    assert "shuffle(" in after_the_product and "barrier(" not in after_the_product


@pytest.mark.parametrize(("shape", "dim", "most_bytes"), [((128, 128), 0, 4096), ((1, 8192), 1, 32)])
def test_only_the_totals_of_warps_pass_through_shared_memory(shape, dim, most_bytes):
    @T.prim_func
    def program(x: T.Tensor(shape)):
        with T.Kernel(1, threads=256):
            T.cumsum(x, dim=dim)

    assert lower(program.func.body[0], gpu("sm_90a"), Options(), Caveats()).shared_bytes <= most_bytes


def test_the_operator_is_part_of_the_program_and_of_its_export(tmp_path):
    def scanning(combine):
        @T.prim_func
        def program(x: T.Tensor((8,))):
            with T.Kernel(1):
                T.associative_scan(x, combine)

        return program

    first, last = scanning(lambda a, b: a), scanning(lambda a, b: b)
    assert scanning(lambda a, b: a).script() == first.script() != last.script()
    export.save(zellige.compile(first), tmp_path / "scan", target="cuda:sm_90a")
    assert (tmp_path / "scan").stat().st_size


@pytest.mark.parametrize(
    ("mistake", "kind", "pattern"),
    [
        (lambda x: T.associative_scan((x, x[:4]), compose), ShapeError, "must be alike"),  # here
        (lambda x: T.associative_scan((x, x), lambda a, b: a[0]), ShapeError, "2 tiles returns 1"),  # here
        (lambda x: T.associative_scan(x, lambda a, b: x[a + b]), UnsupportedError, "up in x"),  # here
        (lambda x: T.associative_scan(x, lambda a, b: T.print(a) or b), ProgramError, "must not"),  # here
    ],
)
def test_a_mistake_is_named(mistake, kind, pattern):
    with refused(kind, pattern):

        @T.prim_func
        def program(x: T.Tensor((8,), "int32")):
            with T.Kernel(1):
                mistake(x)
