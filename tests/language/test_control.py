"""Loops, branches and lazy expressions: what folds while tracing, and what runs in the kernel."""

import itertools

import pytest
import torch
from language.harness import SENTINEL, assert_same, blank, distinct, refused, run

import zellige.language as T
from zellige.errors import ProgramError
from zellige.ir import If, Parallel, walk


def test_serial_loops_count_as_range_does(backend):
    bounds = [(0, 5, 1), (3, 17, 4), (9, -3, -2), (5, 5, 1), (7, 2, 3), (2, 7, -1), (-6, 6, 5)]

    @T.prim_func
    def program(given: T.Tensor((7, 3), "int32"), out: T.Tensor((3, 7), "int32")):
        with T.Kernel(1, threads=1):
            for row, (start, stop, step) in enumerate(bounds):
                loops = (
                    T.serial(start, stop, step),
                    T.unroll(start, stop, step),
                    T.Serial(given[row, 0], given[row, 1], given[row, 2]),
                )
                for kind, loop in enumerate(loops):
                    digest = T.alloc_var("int32", 1)
                    for i in loop:
                        digest = digest * 7 + i
                    out[kind, row] = digest

    def digest(numbers):
        return list(itertools.accumulate(numbers, lambda total, i: total * 7 + i, initial=1))[-1]

    got = run(backend, program, torch.tensor(bounds, dtype=torch.int32))
    assert_same(got, [[digest(range(*triple)) for triple in bounds]] * 3)


def test_loop_bounds_are_read_once(backend):
    @T.prim_func
    def program(out: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=1):
            out[0], out[1] = 2, 6
            for i in range(out[0], out[1]):
                out[i] = i
                out[0], out[1] = 0, 8

    assert_same(run(backend, program), [0, 8, 2, 3, 4, 5, SENTINEL, SENTINEL])


def test_while_break_and_continue_differ_between_threads(backend):
    @T.prim_func
    def program(steps: T.Tensor((40,), "int32"), odd_sum: T.Tensor((40,), "int32")):
        with T.Kernel(1, threads=40):
            thread = T.get_thread_binding()
            n, count, total = T.alloc_var("int32", thread + 1), T.alloc_var("int32"), T.alloc_var("int32")
            while True:
                if n == 1:
                    break
                n = n // 2 if n % 2 == 0 else 3 * n + 1
                count += 1
            for i in range(100):
                if i >= thread:
                    T.loop_break()
                elif i % 2 == 0:
                    continue
                total += i
            steps[thread], odd_sum[thread] = count, total

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    steps, odd_sum = run(backend, program)
    assert_same(steps, [collatz(n + 1) for n in range(40)])
    assert_same(odd_sum, [(n // 2) ** 2 for n in range(40)])


def test_a_while_condition_with_effects_runs_before_each_trip(backend):
    @T.macro
    def take(counter: T.Ref):
        counter -= 1
        return counter

    @T.prim_func
    def program(out: T.Tensor((6,), "int32")):
        with T.Kernel(1, threads=1):
            left = T.alloc_var("int32", init=5)
            while take(left) > 0:
                if left == 2:
                    continue
                out[left] = 10 * left

    assert_same(run(backend, program), [SENTINEL, 10, SENTINEL, 30, 40, SENTINEL])


def test_python_values_fold_and_dead_branches_are_not_traced(backend):
    options = {"double": True, "shift": None}

    @T.prim_func
    def program(a: T.Tensor((16,)), out: T.Tensor((16,))):
        with T.Kernel(1, threads=32):
            width = 16
            while width > 3:
                width //= 2
            for i in T.Parallel(16):
                value = a[i]
                for name, setting in options.items():
                    if not setting:
                        continue
                    elif name == "double" and 0 < width <= 2:
                        value = value * width
                    else:
                        value = a[0, 0, 0]
                out[i] = value + (options["shift"] or 0) + (1 / 0 if width > 2 else 1)

    assert not any(isinstance(stmt, If) for stmt in walk.statements(program.func.body))
    assert_same(run(backend, program, distinct(16)), 2 * distinct(16) + 1)


def test_a_long_elif_chain_takes_one_arm(backend):
    @T.prim_func
    def program(out: T.Tensor((12,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(12):
                if i < 1:
                    out[i] = 1
                elif 2 <= i < 4:
                    out[i] = 2
                elif not (i < 5 or i > 6):
                    out[i] = 3
                elif T.all_of(i > 7, i % 2 == 0):
                    out[i] = 4
                elif T.any_of(i == 9, i == 1):
                    out[i] = 5
                elif ~(i != 7) | ((i > 3) & (i < 5)):
                    out[i] = 6

    assert_same(run(backend, program), [1, 5, 2, 2, 6, 3, 3, 6, 4, 5, 4, SENTINEL])


def test_and_or_and_conditional_expressions_skip_the_effects_of_the_other_side(backend):
    @T.macro
    def logged(log, i, value):
        log[i] = 1
        return value

    @T.prim_func
    def program(log: T.Tensor((4, 2), "int32"), out: T.Tensor((3, 2), "int32")):
        with T.Kernel(2, threads=1) as block:
            out[0, block] = block == 1 and logged(log, (0, block), block > 0)
            out[1, block] = block == 1 or logged(log, (1, block), False)
            out[2, block] = logged(log, (2, block), 5) if block else logged(log, (3, block), 6)

    log, out = run(backend, program)
    assert_same(log == 1, [[0, 1], [1, 0], [0, 1], [1, 0]])
    assert_same(out, [[0, 1], [0, 1], [6, 5]])


def test_the_side_that_is_not_chosen_is_not_read(backend):
    @T.macro
    def left_of(tile, i):
        neighbour = tile[i - 1]
        return neighbour * 2

    @T.prim_func
    def program(a: T.Tensor((32,)), out: T.Tensor((2, 32))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(32, "float32")
            T.copy(a, tile)
            for i in T.Parallel(32):
                out[0, i] = T.if_then_else(i > 0, tile[i - 1] * 2, 0)
                out[1, i] = left_of(tile, i) if i > 0 and tile[i - 1] < 1000 else 0

    a = distinct(32)
    assert_same(run(backend, program, a), torch.cat((torch.zeros(1), 2 * a[:-1])).expand(2, 32))


@pytest.mark.parametrize("threads", [32, 96])
def test_nested_parallel_loops_run_each_iteration_once(backend, threads):
    @T.prim_func
    def program(a: T.Tensor((5,)), merged: T.Tensor((5, 9)), ragged: T.Tensor((5, 9))):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(5):
                row = a[i]
                if i != 3:
                    for j in T.parallel(9):
                        merged[i, j] += row * j
            for i in T.Parallel(5):
                ragged[i, 8] = a[i]
                for j in T.Parallel(i):
                    ragged[i, j] += 1

    loops = [stmt for stmt in walk.statements(program.func.body) if isinstance(stmt, Parallel)]
    assert [len(loop.vars) for loop in loops] == [2, 1]
    a = distinct(5)
    merged, ragged = run(backend, program, a)
    assert_same(merged, SENTINEL + (a * (torch.arange(5) != 3))[:, None] * torch.arange(9))
    expected = blank((5, 9)) + torch.ones(5, 9).tril(-1)
    expected[:, 8] = a
    assert_same(ragged, expected)


def test_parallel_loops_take_run_time_extents_and_serial_loops(backend):
    @T.prim_func
    def program(lengths: T.Tensor((3,), "int32"), a: T.Tensor((3, 70, 4)), out: T.Tensor((3, 70))):
        with T.Kernel(3, threads=32) as row:
            for i in T.Parallel(lengths[row]):
                total = T.alloc_var("float32")
                for k, _ in T.grid(4, 2):
                    total += a[row, i, k]
                out[row, i] = total

    lengths, a = torch.tensor([0, 70, 33], dtype=torch.int32), distinct(3, 70, 4)
    expected = torch.where(torch.arange(70) < lengths[:, None], 2 * a.sum(2), SENTINEL)
    assert_same(run(backend, program, lengths, a), expected)


@pytest.mark.parametrize(("domain", "group"), [((3, 8), 4), ((5, 7), 3), ((2, 3, 5), 8), ((11,), 2)])
def test_persistent_workers_visit_every_tile_once(backend, domain, group):
    @T.prim_func
    def program(visits: T.Tensor(domain, "int32")):
        with T.Kernel(4, threads=1) as worker:
            for tile in T.Persistent(domain, 4, worker, group_size=group):
                T.atomic_add(visits[tile], 1)

    assert_same(run(backend, program), blank(domain) + 1)


@pytest.mark.parametrize("column_major", [True, False])
def test_a_tile_scheduler_visits_every_tile_once(backend, column_major):
    @T.prim_func
    def program(visits: T.Tensor((5, 7), "int32")):
        with T.Kernel(3, threads=1) as worker:
            tiles = T.PersistentTileScheduler(5, 7, swizzle_size=3, column_major=column_major)
            tiles.init(worker)
            while tiles.valid():
                T.atomic_add(visits[tiles.m_idx, tiles.n_idx], 1)
                tiles.next_tile()

    assert_same(run(backend, program), blank((5, 7)) + 1)


def test_a_thread_can_return_early(backend):
    @T.prim_func
    def program(out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            if thread % 3 == 0:
                T.thread_return()
            out[thread] = thread

    assert_same(run(backend, program), [i if i % 3 else SENTINEL for i in range(64)])


def test_branches_may_be_written_as_with_statements(backend):
    def sign(x, out, i):
        with T.If(x > 0):
            with T.Then():
                out[i] = 1
            with T.Else():
                out[i] = 0
                with T.If(x < 0), T.Then():
                    out[i] = -1
        with T.If(False), T.Then():
            out[i] = 9

    @T.prim_func
    def program(a: T.Tensor((4,)), out: T.Tensor((4,))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                sign(a[i], out, i)

    assert_same(run(backend, program, torch.tensor([2.0, 0, -3, 5])), [1, 0, -1, 1])


def test_an_else_needs_its_if():
    with refused(ProgramError, "directly in a `with T.If"):

        @T.prim_func
        def program(a: T.Tensor((4,))):
            with T.Kernel(1):  # noqa: SIM117
                with T.Else():  # here
                    a[0] = 1
