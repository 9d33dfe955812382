"""A name means what it would in Python, or the program is refused with an error that names it."""

import types

import pytest
import torch
from language.harness import Out, assert_same, distinct, refused, run

import zellige.language as T
from zellige.errors import ProgramError, UnsupportedError, ZelligeWarning


def test_a_loaded_value_is_a_snapshot_however_it_is_held(backend):
    def pair(a, i):
        return {"first": a[i], "second": a[i + 1] + 1}

    @T.prim_func
    def program(a: T.Tensor((10,), "int32")):
        with T.Kernel(1, threads=1):
            named = a[0]
            a[0] = a[1]
            a[1] = named
            a[2], a[3] = a[3], a[2]
            listed = [a[i] * 2 for i in (4, 5)]
            held = pair(a, 6)
            where = a[9] % 2 + 8
            for i in range(4, 10):
                a[i] = listed[0] + i
            a[5] = listed[1]
            a[6], a[7] = held["second"], held["first"]
            a[where] = -1

    got = run(backend, program, Out(torch.arange(10, 20, dtype=torch.int32)))
    assert_same(got, [11, 10, 13, 12, 32, 30, 18, 16, 36, -1])


def test_variables_are_copied_not_aliased(backend):
    @T.prim_func
    def program(out: T.Tensor((6,), "int32")):
        with T.Kernel(1, threads=1):
            first = T.alloc_var(T.int32, 3)
            second = T.alloc_var(T.int32, init=first)
            plain = first
            first += 10
            first, second = second, first
            cells = [T.alloc_var(T.int32, n) for n in (1, 2)]
            for _ in range(3):
                cells[1] += cells[0]
                plain_again = cells[1]
                cells[0] = cells[0] * 2
                out[5] = plain_again
            first = first * 2.75
            for position, value in enumerate((first, second, plain, *cells)):
                out[position] = value

    assert_same(run(backend, program), [8, 13, 3, 8, 9, 9])


def test_a_sum_in_a_plain_name_accumulates(backend):
    @T.prim_func
    def program(a: T.Tensor((8, 4), "float16"), b: T.Tensor((4,)), out: T.Tensor((8, 3))):
        with T.Kernel(1, threads=32):
            for row in T.Parallel(8):
                s = 0
                positives = 0
                for k in range(4):
                    s += a[row, k] + b[k]
                    if a[row, k] > 0:
                        positives += 1
                    s -= 0.25
                reach = 1
                while reach < row:
                    reach *= 2
                out[row, 0], out[row, 1], out[row, 2] = s, positives, reach

    a, b = distinct(8, 4, dtype=torch.float16), distinct(4)
    expected = (a + b).sum(1) - 1, (a > 0).sum(1), torch.tensor([1, 1, 2, 4, 4, 8, 8, 8])
    assert_same(run(backend, program, a, b), torch.stack(expected, 1))


def test_the_other_arm_does_not_see_an_assignment(backend):
    @T.prim_func
    def program(out: T.Tensor((3,), "int32")):
        with T.Kernel(3, threads=1) as block:
            y = 5
            if block == 0:
                y = 6
                out[block] = y
            elif block == 1:
                y += 10
                out[block] = y
            else:
                out[block] = y

    assert_same(run(backend, program), [6, 15, 5])


def test_macros_take_scalars_by_value_unless_they_are_references(backend):
    @T.macro
    def bump(by_value, by_reference: T.Ref, element: T.Ref, amount=1):
        by_value += 100
        by_reference += amount
        element = by_value  # noqa: F841
        scratch = T.alloc_local(2, "int32")
        scratch[0], scratch[1] = by_reference, amount
        return scratch, by_value

    @T.macro
    def factorial(n):
        return 1 if n == 0 else n * factorial(n - 1)

    @T.prim_func
    def program(out: T.Tensor((6,), "int32")):
        with T.Kernel(1, threads=1):
            a, b = T.alloc_var("int32", 1), T.alloc_var("int32", 2)

            @T.macro
            def double_b():
                nonlocal b
                b = b * 2

            scratch, returned = bump(a, b, out[a + 1], amount=5)
            double_b()
            out[0], out[1], out[3], out[4], out[5] = a, b, scratch[0], returned, factorial(4)

    assert_same(run(backend, program), [1, 14, 101, 7, 101, 24])


def rebound_in_a_branch(a):
    y = 0
    if a[0] > 0:
        y = 1
    a[1] = y  # here


def bound_in_both_arms(a):
    if a[0] > 0:  # noqa: SIM108
        y = 1
    else:
        y = 2
    a[1] = y  # here


def bound_only_in_a_loop(a):
    for i in range(4):
        y = a[i]
    a[0] = y  # here


def carried_by_plain_assignment(a):
    y = a[0]
    for i in range(4):
        y = y * a[i]  # here


def read_before_it_is_rebound(a):
    y = 0
    for i in range(4):
        a[i] = y
        y = 1  # here


def carried_into_the_other_arm(a):
    y = 0
    for i in range(4):
        if a[i] > 0:
            y = 1
        else:
            a[i] = y  # here


def variable_reused_as_a_counter(a):
    y = T.alloc_var("int32", 9)
    for y in range(4):
        a[y] = 0
    a[0] = y  # here


def summed_across_parallel(a):
    y = 0
    for i in T.Parallel(4):
        y += a[i]  # here


def buffer_chosen_at_run_time(a):
    y = T.alloc_shared(4, "int32")
    if a[0] > 0:
        y = a
    y[1] = 0  # here


def left_changed_by_a_jump(a):
    y = 0
    for i in range(4):
        y = 1
        if a[i] > 0:
            break
        y = 0
    a[0] = y  # here


def rebound_by_a_walrus(a):
    y = 0
    for i in range(4):
        a[i] = (y := y * 2 + 1)  # here


def read_by_a_nested_function(a):
    y = 0

    def peek():
        return y

    for i in range(4):
        a[i] = peek()
        y = 1  # here


def read_as_a_default(a):
    y = 0
    for i in range(4):
        a[i] = (lambda held=y: held)()
        y = 1  # here


def assigned_from_an_inner_macro(a):
    y = 0

    @T.macro
    def mark():
        nonlocal y
        if a[0] > 0:
            y = 1  # here

    mark()


def seen_through_a_second_branch(a):
    y = 0
    if a[0] > 0:
        y = 1
    if a[1] > 0:
        y = 2
    else:
        a[2] = y  # here


@pytest.mark.parametrize(
    "body",
    [
        rebound_in_a_branch,
        bound_in_both_arms,
        bound_only_in_a_loop,
        carried_by_plain_assignment,
        read_before_it_is_rebound,
        carried_into_the_other_arm,
        variable_reused_as_a_counter,
        summed_across_parallel,
        buffer_chosen_at_run_time,
        seen_through_a_second_branch,
        left_changed_by_a_jump,
        rebound_by_a_walrus,
        read_by_a_nested_function,
        read_as_a_default,
        assigned_from_an_inner_macro,
    ],
)
def test_a_name_that_would_lose_its_python_meaning_is_refused(body):
    with refused(ProgramError, "'y'") as caught:

        @T.prim_func
        def program(a: T.Tensor((4,), "int32")):
            with T.Kernel(1):
                T.macro(body)(a)

    assert "T.macro(body)(a)" in str(caught.value)


def test_a_value_cannot_leave_its_scope_in_a_list():
    with refused(ProgramError, "'seen' changes in this run-time loop"):

        @T.prim_func
        def program(a: T.Tensor((4,), "int32")):
            with T.Kernel(1):
                seen = []
                for i in range(a[0]):  # here
                    seen.append(i + 1)
                a[0] = seen[0]


def test_a_python_loop_cannot_be_left_at_run_time():
    with refused(UnsupportedError, "its loop runs in Python"):

        @T.prim_func
        def program(a: T.Tensor((4,), "int32")):
            with T.Kernel(1):
                for i in (0, 1):
                    if a[i] > 0:
                        break  # here


def test_a_scalar_may_hide_a_buffer_for_the_rest_of_a_trip(backend):
    @T.prim_func
    def program(scale: T.Tensor((4,)), out: T.Tensor((4,))):
        with T.Kernel(1, threads=1):
            for i in range(4):
                doubled = scale[i] * 2
                scale = doubled + 1
                out[i] = scale

    assert_same(run(backend, program, distinct(4)), distinct(4) * 2 + 1)


def test_names_may_be_reused_once_their_scope_is_over(backend):
    @T.prim_func
    def program(a: T.Tensor((8,)), out: T.Tensor((2, 8))):
        with T.Kernel(1, threads=32):
            for _ in range(2):
                for i in T.Parallel(8):
                    x = T.alloc_var("int32")
                    x = a[i] / 4
                    out[0, i] = x
                for i in T.Parallel(8):
                    x = a[i] / 4
                    out[1, i] = x

    a = distinct(8)
    assert_same(run(backend, program, a), torch.stack(((a / 4).trunc(), a / 4)))


def test_a_branch_in_a_loop_carries_the_name_of_a_loaded_value(backend):
    with pytest.warns(ZelligeWarning, match="later trips read this 'base'"):

        @T.prim_func
        def program(a: T.Tensor((4,)), out: T.Tensor((3, 4))):
            with T.Kernel(1, threads=1):
                base, last, peak = a[0], a[0], a[0]
                for i in range(4):
                    if i != 1:
                        out[0, i] = base
                    else:
                        base = a[i]
                        out[0, i] = base
                    if a[i] > 0:
                        last = a[i]
                        out[1, i] = last
                    else:
                        out[1, i] = last
                    if i == 2:
                        peak = a[i] / 2
                    out[2, i] = peak

    assert_same(
        run(backend, program, torch.tensor([1.0, 5, -3, 7])), [[1, 5, 5, 5], [1, 5, 5, 7], [1, 1, -1.5, -1.5]]
    )


def test_variables_in_lists_and_objects_are_copied_not_aliased(backend):
    @T.macro
    def one_more(value):
        value += 1
        return value

    @T.prim_func
    def program(a: T.Tensor((5,), "int32"), out: T.Tensor((5,), "int32")):
        with T.Kernel(1, threads=1):
            window = [T.alloc_var("int32") for _ in range(2)]
            state = types.SimpleNamespace(best=T.alloc_var("int32", -1))
            before = (_ := state.best if window else 0)
            for i in range(a[0]):
                window[0] = window[1]
                window[1] = a[i]
                if a[i] > state.best:
                    state.best = a[i]
            window[0], window[1] = window[1], window[0]
            out[4] = one_more(window[0])
            out[0], out[1], out[2], out[3] = *window, before, state.best

    assert_same(run(backend, program, torch.tensor([4, 9, 2, 3, 8], dtype=torch.int32)), [3, 2, -1, 9, 4])


def test_a_loop_over_variables_cannot_assign_to_its_copy():
    with refused(ProgramError, "'cell' is a copy of a T.alloc_var"):

        @T.prim_func
        def program(a: T.Tensor((4,))):
            with T.Kernel(1):
                for cell in [T.alloc_var("int32")]:
                    cell += 1  # here


def test_the_methods_of_a_meta_class_may_branch_at_run_time(backend):
    @T.meta_class
    class Peak:
        def __init__(self):
            self.best = T.alloc_var("float32", -1000)

        def offer(self, value):
            if value > self.best:
                self.best[0] = value

        @T.inline
        def write(self, out):
            out[0] = self.best

    @T.prim_func
    def program(a: T.Tensor((9,)), out: T.Tensor((1,))):
        with T.Kernel(1, threads=1):
            peak = Peak()
            for i in range(9):
                peak.offer(a[i])
            peak.write(out)

    assert_same(run(backend, program, distinct(9)), [distinct(9).max()])


def test_an_outer_name_is_updated_in_place_and_read_before_its_operand(backend):
    @T.prim_func
    def program(out: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=1):
            items = alias = [1]
            total = T.alloc_var("int32", 1)

            @T.macro
            def bump():
                nonlocal total
                total = total + 10
                return 100

            @T.macro
            def update():
                nonlocal items, total
                items += [2]
                total += bump()

            update()
            out[0], out[1] = len(alias), total

    assert_same(run(backend, program), [2, 101])


def test_an_item_or_an_attribute_is_read_before_a_later_operand_stores_to_it(backend):
    @T.prim_func
    def program(out: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=1):
            state = types.SimpleNamespace(total=T.alloc_var("int32", 1))
            cells = [T.alloc_var("int32", 2)]

            @T.macro
            def bump():
                state.total += 10
                cells[0] += 10
                return 100

            out[0] = state.total + bump()
            out[1] = T.min(cells[0], bump())
            state.total += bump()
            cells[0] += bump()
            out[2], out[3] = state.total, cells[0]

    assert_same(run(backend, program), [101, 12, 131, 132])


class Tally:
    def start(self, first):
        total = T.alloc_var("int32", first)
        self.total = total

    def bump(self):
        self.total += 10
        return 100

    def before_a_call(self):
        return self.total + self.bump()

    def before_an_update(self):
        old = self.total
        self.total += self.bump()
        return old

    def add(self, term):
        self.total = self.total + term


def remembering(state):
    count = T.alloc_var("int32", 1)
    old, seen = count, [count]
    state.last = count
    count += 5
    return old + seen[0] + state.last, count


def test_a_plain_helper_reads_and_stores_variables_as_a_kernel_does(backend):
    @T.prim_func
    def program(trips: T.int32, out: T.Tensor((5,), "int32")):
        with T.Kernel(1, threads=1):
            tally = Tally()
            tally.start(1)
            out[0] = tally.before_a_call()
            out[1] = tally.before_an_update()
            out[2], count = remembering(tally)
            for k in range(trips):
                tally.add(k)
                count = 2 * count
            out[3], out[4] = tally.total, count

    assert_same(run(backend, program, 3), [101, 11, 3, 114, 48])
