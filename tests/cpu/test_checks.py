"""A faulty program gets an error on the CPU, and neither crashes nor hangs the process."""

import numpy as np
import pytest
from cpu.differential import RUNNABLE, binary_of, check, run, sentinel, small_integers

import zellige.language as T
from zellige.cpu import reports
from zellige.errors import DeadlockError, ExecutionError

Vector = T.Tensor((64,), "int32")


def indexing(form, allocate):
    @T.prim_func
    def program(at: Vector, out: Vector):
        with T.Kernel(1, threads=64):
            tx, table = T.get_thread_binding(), allocate((64,), "int32")
            for k in T.serial(64):
                table[k] = k + 1
            if form == "load":
                for i in T.Parallel(64):
                    out[i] = table[at[i]]
            elif form == "store":
                table[at[tx]] = 0
                out[tx] = table[tx]
            elif form == "nested":
                out[tx] = table[table[at[tx]] - 1]
            elif form == "while":
                k = T.alloc_var("int32", at[tx])
                while (k < 63 and table[k] < 9) or table[k] < 0:
                    k += 1
                out[tx] = k
            elif form == "copy":
                T.copy(table[at[37] : at[37] + 8], out[0:8])
            else:
                T.atomic_add(table[at[tx]], 1)
                out[tx] = table[tx]

    return program


FORMS = [
    *((form, T.alloc_shared) for form in ("load", "store", "nested", "while", "copy", "atomic")),
    *((form, allocate) for form in ("load", "nested") for allocate in (T.alloc_fragment, T.alloc_local)),
]


@pytest.mark.parametrize(("form", "allocate"), FORMS)
def test_an_index_outside_a_tile_is_an_error(form, allocate):
    program, at = indexing(form, allocate), np.arange(64, dtype=np.int32)
    check(program, at, sentinel(64, "int32"))
    for wrong in (64, -1, 2**30):
        at[37] = wrong
        for target in RUNNABLE:
            with pytest.raises(
                ExecutionError, match=r"table\[\S+\] is out of range.*\n.*test_checks.py"
            ) as caught:
                run(program, [at, sentinel(64, "int32")], target)
            assert form == "copy" or f"table[{wrong}]" in str(caught.value)


def test_an_index_on_the_side_not_taken_is_no_error():
    @T.prim_func
    def program(at: Vector, out: Vector):
        with T.Kernel(1):
            table = T.alloc_shared((3,), "int32")
            T.fill(table, 7)
            for i in T.Parallel(61):
                out[i] = T.if_then_else(at[i] >= 0 and at[i] < 3 and table[at[i]] > 0, table[at[i]], -1)

    check(program, small_integers(64, "int32") * 2, sentinel(64, "int32"))


def test_an_index_that_is_proved_in_range_is_not_tested():
    @T.prim_func
    def program(at: Vector, out: Vector, count: T.int32):
        with T.Kernel(1):
            table = T.alloc_shared((64,), "int32")
            T.copy(at, table)
            for i in T.Parallel(T.min(count, 64)):
                place = at[i]
                if place >= 0 and place < 64:
                    out[i] = table[place] + table[at[i] % 64] + T.if_then_else(i > 0, table[i - 1], 0)

    assert binary_of(program).meta["sites"] == []


def spinning(form, in_tensor):
    @T.prim_func
    def program(flags: Vector):
        with T.Kernel(1, threads=64):
            tx, flag = T.get_thread_binding(), flags if in_tensor else T.alloc_shared((64,), "int32")
            spins = T.alloc_var("int32")
            flag[tx] = 0
            if tx == 0:
                if form == "plain":
                    while flag[0] == 0:
                        T.sync_warp()
                elif form == "counted":
                    while T.atomic_load(flag[0]) == 0:
                        spins += 1
                else:
                    while True:
                        seen = T.atomic_add(flag[0], 0, return_prev=True)
                        if seen != 0:
                            break
            if tx == 32:
                flag[0] = 1
            flags[tx] = spins

    return program


@pytest.mark.parametrize("in_tensor", [False, True])
@pytest.mark.parametrize("form", ["plain", "counted", "breaking"])
def test_a_thread_that_waits_for_a_later_statement_is_reported(form, in_tensor, monkeypatch):
    monkeypatch.setattr(reports, "MOST_SECONDS_WAITING", 0.05)
    with pytest.raises(DeadlockError, match=r"this loop.*\n.*\n +while "):
        run(spinning(form, in_tensor), [sentinel(64, "int32")])


def test_a_loop_that_computes_may_run_for_long(monkeypatch):
    monkeypatch.setattr(reports, "MOST_SECONDS_WAITING", 0)

    @T.prim_func
    def program(out: Vector):
        with T.Kernel(1, threads=1):
            count, is_done = T.alloc_var("int32"), T.alloc_var("bool")
            while not is_done:
                count += 1
                if count == 200_000:
                    is_done = True
            while T.atomic_add(out[1], 1, return_prev=True) < 200_000:
                out[0] = count

    assert run(program, [np.zeros(64, np.int32)])[0][:2].tolist() == [200_000, 200_001]
