"""Python's own state and comparisons mean in a kernel what they mean in Python, or the program is refused."""

import collections
import contextlib
import copy
import ctypes
import dataclasses
import functools
import gc
import itertools
import queue
import random
import re
import runpy
import types
import weakref

import numpy as np
import pytest
import torch
from language.harness import Out, assert_same, refused, run

import zellige
import zellige.language as T
from zellige.errors import DTypeError, ProgramError, ResourceError, UnsupportedError

START = [4, 0, 2, 7, 1, 3]
TRIPS = 0


def traced(body, *more):
    @T.prim_func
    def program(a: T.Tensor((6,), "int32")):
        with T.Kernel(1, threads=1):
            body(a, *(a[0] if given == "a[0]" else given for given in more))

    return program


def result(backend, body, *more):
    return run(backend, traced(body, *more), Out(torch.tensor(START, dtype=torch.int32))).tolist()


def running_sum_in_a_helper(a, count):
    total = 0
    for k in T.serial(count):  # here
        total += a[k]
        a[k] = total


@T.macro
def counted_by_a_nested_function(a, count):
    n = 0

    def bump():
        nonlocal n
        n += 2

    for k in range(count):  # here
        bump()
        a[k] = n


@T.macro
def counted_in_a_global(a, count):
    def bump():
        global TRIPS
        TRIPS += 1
        return TRIPS

    start = TRIPS
    for k in range(count):  # here
        a[k] = bump() - start


@T.macro
def appended(a, count):
    terms = []
    for k in range(count):  # here
        terms.append(a[k] * 2)
    a[5] = sum(terms)


@T.macro
def kept_in_an_attribute(a, count):
    state = types.SimpleNamespace(last=None)
    for k in range(count):  # here
        now = a[k]
        a[k] = -1 if state.last is None else state.last
        state.last = now


@dataclasses.dataclass(slots=True)
class Stage:
    number: int = 0

    def advance(self):
        self.number = 1 - self.number
        return self.number


@T.macro
def toggled_by_a_method(a, count):
    stage = Stage()
    for k in T.unroll(count):  # here
        a[k] = stage.advance()


@T.macro
def drawn_from_iterators(a, count):
    ring, squares = itertools.cycle((1, 2)), (n * n for n in itertools.count())
    next(ring), next(ring), next(ring)
    for k in range(count):  # here
        a[k] = next(ring) + 10 * next(squares)


@T.macro
def counted_in_an_array(a, count):
    counts = np.zeros(1, int)
    for k in range(count):  # here
        counts[0] += 1
        a[k] = counts[0]


@T.macro
def shifted_through_a_deque(a, count):
    window = collections.deque([0, 0], 2)
    for k in range(count):  # here
        window.append(a[k])
        a[k] = window[0]


@T.macro
def numbered(a, count):
    for n, k in enumerate(T.serial(count), 5):  # here
        a[k] = n


def zipped_in_a_helper(a, count):
    for k, weight in zip(T.serial(count), (5, 6, 7, 8), strict=False):  # here
        a[k] = weight


@T.macro
def summed_by_a_generator_expression(a, count):
    a[5] = sum(a[k] for k in T.serial(count))  # here


def gathered_by_a_comprehension(a, count):
    a[5] = sum([a[k] * weight for weight in (1, 10) for k in T.serial(count)])  # here


def backwards(count):
    for k in T.serial(count):  # here
        yield count - 1 - k


@T.macro
def numbered_through_a_generator(a, count):
    for n, k in enumerate(backwards(count)):
        a[k] = n


@T.macro
def drawn_from_a_product(a, count):
    pairs = itertools.product((1, 2), (3, 4))
    for k in range(count):  # here
        a[k] = sum(next(pairs))


@T.macro
def counted_behind_a_cache(a, count):
    stage = functools.cache(Stage)
    for k in range(count):  # here
        a[k] = stage().advance()


@T.macro
def taken_from_a_queue(a, count):
    waiting = queue.Queue()
    for n in (9, 8, 7, 6):
        waiting.put(n)
    for k in range(count):  # here
        a[k] = waiting.get()


CHANGES_STATE = {
    drawn_from_a_product: [4, 5, 5, 6, 1, 3],
    counted_behind_a_cache: [1, 0, 1, 0, 1, 3],
    taken_from_a_queue: [9, 8, 7, 6, 1, 3],
    running_sum_in_a_helper: [4, 4, 6, 13, 1, 3],
    counted_by_a_nested_function: [2, 4, 6, 8, 1, 3],
    counted_in_a_global: [1, 2, 3, 4, 1, 3],
    appended: [4, 0, 2, 7, 1, 26],
    kept_in_an_attribute: [-1, 4, 0, 2, 1, 3],
    toggled_by_a_method: [1, 0, 1, 0, 1, 3],
    drawn_from_iterators: [2, 11, 42, 91, 1, 3],
    counted_in_an_array: [1, 2, 3, 4, 1, 3],
    shifted_through_a_deque: [0, 4, 0, 2, 1, 3],
    numbered: [5, 6, 7, 8, 1, 3],
    zipped_in_a_helper: [5, 6, 7, 8, 1, 3],
    summed_by_a_generator_expression: [4, 0, 2, 7, 1, 13],
    gathered_by_a_comprehension: [4, 0, 2, 7, 1, 143],
    numbered_through_a_generator: [3, 2, 1, 0, 1, 3],
}


@pytest.mark.parametrize("body", CHANGES_STATE)
def test_python_runs_each_trip_of_a_short_loop_that_changes_its_state(backend, body):
    assert result(backend, body, 4) == CHANGES_STATE[body]


@pytest.mark.parametrize("count", ["a[0]", 5000])
@pytest.mark.parametrize("body", CHANGES_STATE)
def test_any_other_loop_that_changes_its_state_is_refused(body, count):
    with refused(ProgramError, "changes in this run-time loop|directly in a `for` statement") as caught:
        traced(body, count)
    assert "T.alloc_var" in caught.value.hint


@T.macro
def appended_in_a_branch(a):
    terms = [1]
    if a[0] > 0:  # here
        terms.append(2)
    a[0] = len(terms)


def assigned_under_a_with(a):
    n = 1
    with T.If(a[0] > 0), T.Then():  # here
        n = 2
    a[0] = n


@T.macro
def advanced_in_one_side_of_an_expression(a):
    stage = Stage()
    a[0] = stage.advance() if a[0] > 0 else 0  # here


@T.macro
def defined_in_each_arm(a):
    if a[0] > 0:

        def pick():
            return 1
    else:

        def pick():
            return 2

    a[0] = pick()


@T.macro
def drawn_at_random(a):
    for i in T.Parallel(6):  # here
        a[i] = random.randrange(100)


def changed_only_until_the_end_of_a_trip(a):
    n = 0
    for k in T.serial(4):  # here
        n = 1
        with T.If(a[k] > 0), T.Then():
            T.loop_break()
        n = 0
    a[0] = n


@pytest.mark.parametrize(
    "body",
    [
        appended_in_a_branch,
        assigned_under_a_with,
        advanced_in_one_side_of_an_expression,
        drawn_at_random,
        changed_only_until_the_end_of_a_trip,
    ],
)
def test_a_change_that_python_cannot_repeat_is_refused(body):
    with refused(ProgramError, "changes in this run-time"):
        traced(body)


def test_a_function_cannot_be_chosen_at_run_time():
    with pytest.raises(ProgramError, match="'pick' changes in this run-time branch"):
        traced(defined_in_each_arm)


class Sizes:
    @functools.cached_property
    def step(self):
        return 2


@functools.cache
def square(n):
    return n * n


def test_what_is_made_anew_on_each_trip_is_no_state(backend):
    def body(a, count):
        sizes = Sizes()
        for k in T.serial(count):
            terms = []
            for j in range(2):
                terms.append(a[k] + j)
            a[k] = sum(terms)
        for k in T.Parallel(count):
            for j in range(1, 3):
                terms = [square(j) for j in range(j + 1)]
                a[k] += sizes.step * sum(terms)
        for k in backwards(count):
            a[k] += k

    assert result(backend, body, "a[0]") == [21, 14, 19, 30, 1, 3]


LOG = []


def test_a_log_and_an_attribute_that_is_set_before_it_is_read_are_no_state(backend):
    class Doubler:
        def load(self, a, i):
            self.value = a[i]
            LOG.append("load")

        def store(self, a, i):
            a[i] = 2 * self.value

    def body(a):
        doubler = Doubler()
        for i in T.Parallel(6):
            doubler.load(a, i)
            doubler.store(a, i)

    assert result(backend, body) == [2 * n for n in START]


def test_a_value_may_be_sought_in_an_array_divided_copied_and_shown(backend):
    def body(a):
        a[1], a[2] = divmod(copy.deepcopy([a[3]])[0], 4)
        a[0] = a[0] in np.array([1, 4])
        a[4] = a[4] not in torch.tensor([1, 4])

    @T.macro
    def checked(a):
        assert a[0] > 0, f"{a[0]:d} is not positive"
        T.device_assert(a[0] > 0, f"{a[0]}")
        body(a)

    assert result(backend, checked) == [1, 1, 3, 7, 0, 3]


def test_a_second_trace_starts_from_the_state_of_the_first(backend):
    log = {"calls": 0, "seen": []}

    @T.macro
    def body(a):
        log["calls"] += 1
        log["seen"].append(1)
        total = 0
        for k in range(4):
            total += a[k]
        a[0], a[1] = total, log["calls"] + len(log["seen"])

    assert result(backend, body)[:2] == [13, 2]


def test_a_second_trace_cannot_take_back_an_item_of_an_iterator():
    numbers = itertools.count()

    @T.macro
    def body(a):
        total = next(numbers)
        for k in range(4):
            total += a[k]

    with pytest.raises(ProgramError, match="advances 'numbers'"):
        traced(body)


def test_membership_identity_and_matching_look_at_values(backend):
    def is_true(flag):
        return flag is True

    @T.macro
    def body(a):
        for i in range(6):
            value = a[i]
            flags = (
                value in {0, 2},
                value not in [7, a[5], None],
                value in range(7, 0, -3),
                is_true(value > 2),
            )
            a[i] = sum(T.int32(flag) << bit for bit, flag in enumerate(flags))
            match value:
                case 0 | 1:
                    a[i] += 100
                case 4 if i > 0:
                    a[i] += 200
                case other:
                    a[i] += other * 1000

    assert result(backend, body) == [4014, 103, 2003, 7012, 106, 3008]


@T.macro
def looked_up(a):
    a[0] = {0: 1}.get(a[1], 2)  # here


@T.macro
def whole_as_a_condition(a):
    a[0] = 1 if a else 0  # here


@T.macro
def compared_whole(a):
    a[0] = 1 if a[0:1] != 0 else 0  # here


@T.macro
def sought_whole(a):
    a[0] = 1 if a in {0, 1} else 0  # here


def compared_by_identity(a):
    a[0] = a[1] is a[2]  # here


@T.macro
def matched_in_parts(a):
    match (a[0] > 0, 1):  # here
        case (True, _):
            a[0] = 1


@T.macro
def caught(a):
    try:  # here
        a[0] = 1 // a[1]
    except ZeroDivisionError:
        a[0] = 7


@T.macro
def left_before_finally(a):
    for i in range(4):
        try:  # here
            if a[i] > 0:
                continue
        finally:
            a[i] = 0


@T.macro
def always_left_before_finally(a):
    for i in range(4):
        try:  # here
            break
        finally:
            a[i] = 0


@contextlib.contextmanager
def cleared_afterwards(a):
    yield
    a[5] = 0


@T.macro
def left_before_the_end_of_a_with(a):
    for i in range(4):
        with cleared_afterwards(a):  # here
            if a[i] > 0:
                break


@T.macro
def left_before_the_end_of_a_generator(a):
    for i in backwards(4):
        if a[i] > 0:
            continue  # here


def guessed_by_a_handler(a):
    try:
        a[0] = (5, 6)[a[1]]  # here
    except Exception:
        a[0] = 0


def suppressed(a):
    with contextlib.suppress(ZeroDivisionError):  # here
        a[0] = 9 // a[1]


def named_by_a_value(a):
    a[0] = {"w0": 1}.get(f"w{a[1]}", 2)  # here


def compared_with_an_array(a):
    a[0] = a[1] == np.arange(1)  # here


class Sign:
    def __getitem__(self, value):
        return (value > 0) is True  # here


def checked_by_python_itself(a):
    a[0] = Sign()[a[1]]


@T.macro
def assigned_in_a_condition(a):
    n = 0
    while (n := a[n]) > 0:  # here
        a[5] = n


@pytest.mark.parametrize(
    ("body", "kind", "cause"),
    [
        (looked_up, ProgramError, "cannot look it up"),
        (whole_as_a_condition, DTypeError, "neither true nor false"),
        (compared_whole, DTypeError, "cannot compare it"),
        (sought_whole, DTypeError, "cannot compare it"),
        (compared_by_identity, ProgramError, "`is` compares Python objects"),
        (matched_in_parts, UnsupportedError, "`match` would look at"),
        (caught, UnsupportedError, "`except` cannot catch"),
        (left_before_finally, UnsupportedError, "skip the end of this `finally`"),
        (always_left_before_finally, UnsupportedError, "skip the end of this `finally`"),
        (left_before_the_end_of_a_with, UnsupportedError, "skip the end of this `with`"),
        (left_before_the_end_of_a_generator, UnsupportedError, "rest of the generator"),
        (guessed_by_a_handler, ProgramError, "Python needs its value now"),
        (suppressed, UnsupportedError, "`except` cannot catch"),
        (named_by_a_value, ProgramError, "shown but not looked up"),
        (compared_with_an_array, DTypeError, "expected a scalar"),
        (checked_by_python_itself, ProgramError, "would never match"),
        (assigned_in_a_condition, UnsupportedError, ":= cannot stand"),
    ],
)
def test_what_would_see_a_python_object_in_place_of_a_value_is_refused(body, kind, cause):
    with refused(kind, cause):
        traced(body)


def test_a_dynamic_size_is_a_key_but_no_member_of_a_set_of_numbers():
    size = T.dynamic("n")
    assert {size: 1}[T.dynamic("n")] == 1
    with refused(ProgramError, "known only at run time"):
        _ = size in {4, 8}  # here


def test_a_method_keeps_its_private_names_and_its_class(backend):
    class Base:
        def weight(self):
            return 2

    class Scaler(Base):
        __offset = 1

        def weight(self):
            return super().weight() + self.__offset

        @T.macro
        def apply(self, a):
            a[0] = a[0] * self.weight() + self.__offset

    assert result(backend, Scaler().apply)[0] == 13


@pytest.mark.parametrize("arms", [100, 256, 900])
def test_a_chain_of_elifs_runs_or_meets_the_stated_limit(backend, tmp_path, arms):
    head = "import zellige.language as T\n@T.macro\ndef body(a):\n"
    chain = "".join(f"    {'el' * bool(n)}if a[0] == {arms + 3 - n}: a[1] = {n}\n" for n in range(arms))
    (path := tmp_path / "chain.py").write_text(head + chain)
    body = runpy.run_path(str(path))["body"]
    if arms < 128:
        assert result(backend, body)[1] == arms - 1
    else:
        with pytest.raises(ResourceError, match="nest too deeply"):
            traced(body)


def test_a_macro_cannot_recurse_on_a_run_time_value():
    @T.macro
    def body(a, n):
        if n > 0:  # here
            body(a, n - 1)

    with refused(ResourceError, "nest too deeply"):
        traced(body, "a[0]")


def test_a_trace_keeps_nothing_of_its_callers_alive():
    def caller():
        large = torch.ones(8)
        zellige.jit(lambda: traced(running_sum_in_a_helper, 4))()
        return weakref.ref(large)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()


def test_a_constant_is_its_number_in_a_dict(backend):
    def body(a):
        a[0] = {3: 9}[T.int64(3)]

    assert_same(torch.tensor(result(backend, body)[0]), 9)


class Box:
    count = 0


def behind_a_proxy():
    box = weakref.proxy(kept := Box())
    KEPT.append(kept)
    return lambda: setattr(box, "count", box.count + 1) or box.count


def in_ctypes():
    cell = ctypes.c_int(0)
    return lambda: setattr(cell, "value", cell.value + 1) or cell.value


def in_a_scanner():
    found = re.finditer(r"\d", "123456")

    def step():
        return int(next(found)[0])

    return step


KEPT = []


@pytest.mark.parametrize("make", [behind_a_proxy, in_ctypes, in_a_scanner])
def test_state_that_hides_is_seen_to_change(make):
    @T.macro
    def body(a, count):
        step = make()
        for k in range(count):
            a[k] = step()

    with pytest.raises(ProgramError, match="loop"):
        traced(body, "a[0]")


class AsksAtOnce:
    def __init__(self, flag):
        self.number = 1 if flag is True else 2


@dataclasses.dataclass
class AsksLater:
    flag: bool

    @property
    def number(self):
        return 2 if self.flag is False else 1


@pytest.mark.parametrize("kind", [AsksAtOnce, AsksLater])
def test_a_class_cannot_ask_whether_a_run_time_flag_is_true(backend, kind):
    def body(a, flag):
        a[0] = kind(a[1] > 0 if flag is None else flag).number

    assert result(backend, body, False)[0] == 2
    with pytest.raises(UnsupportedError, match="is True"):
        traced(body, None)
