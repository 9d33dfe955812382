"""The threads that run a grid.

Generated code starts its workers through a function with the signature of OpenMP's `GOMP_parallel`.
Where torch has loaded an OpenMP runtime we use that one: its threads spin after each torch operation,
and would compete with threads of our own. Elsewhere a pool of our own stands in for it.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from ctypes import c_int, c_void_p
from pathlib import Path

from zellige.cpu import toolchain
from zellige.cpu.emit.function import I32, I64, NULL, PTR, VOID, Function, Value, constant

_FORKED_WITHOUT_EXEC = 0x40
"""A flag of Linux processes."""
_MOST_POOL_THREADS = 1024
_IMPORTING_PROCESS = os.getpid()

_NEXT, _IS_BUSY, _GO, _DONE, _WORK, _JOB = range(6)
"""The words of a helper. Two are locks, and the last two are a function with its job."""

_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


def _word(f: Function, helper: Value, position: int) -> Value:
    return f.compute(PTR, f"load atomic ptr, {f.word(helper, position)} acquire, align 8")


@functools.cache
def _pool_source() -> str:
    """`serve` is a helper's life. `start` wakes the idle ones from `first` on, works too, and awaits them."""
    f, helper = Function({}), Value(PTR, "%helper")
    with f.loop():
        f.call("PyThread_acquire_lock", I32, _word(f, helper, _GO), constant(I32, 1))
        f.do(f"call void {_word(f, helper, _WORK).text}({_word(f, helper, _JOB)})")
        f.call("PyThread_release_lock", VOID, _word(f, helper, _DONE))
    f.do("unreachable")
    serve, f = f.define("void @serve(ptr %helper)"), Function(f.declarations)
    helper, threads = _word(f, Value(PTR, "%previous"), _NEXT), Value(I32, "%threads")
    with f.when(f.binary("or", f.compare("eq", helper, NULL), f.compare("sle", threads, 1))):
        f.do("call void %work(ptr %job)")
        f.end_with("ret void")
    flag = f.word(helper, _IS_BUSY)
    # Workers claim blocks until none is left, so helpers that serve another launch are not missed.
    with f.when(f.compare("ne", f.compute(I64, f"atomicrmw xchg {flag}, i64 1 seq_cst"), 0)):
        f.do(f"call void @enlist({helper}, ptr %work, ptr %job, {threads})")
        f.end_with("ret void")
    f.store(Value(PTR, "%work"), f.word(helper, _WORK))
    f.store(Value(PTR, "%job"), f.word(helper, _JOB))
    f.call("PyThread_release_lock", VOID, _word(f, helper, _GO))
    f.do(f"call void @enlist({helper}, ptr %work, ptr %job, {f.binary('sub', threads, 1)})")
    f.call("PyThread_acquire_lock", I32, _word(f, helper, _DONE), constant(I32, 1))
    f.do(f"store atomic i64 0, {flag} seq_cst, align 8")
    f.do("ret void")
    task = "ptr %work, ptr %job, i32 %threads"
    start = f"define void @start({task}, i32 %flags) {{ call void @enlist(ptr @first, {task}) ret void }}"
    enlist = f.define(f"internal void @enlist(ptr %previous, {task})")
    return "\n".join([serve, enlist, start, *f.declarations])


class _Pool:
    """Threads that sleep in machine code. No signal ends the wait for them: their job is on a stack."""

    def __init__(self) -> None:
        self._first, self._growing, self._size = c_void_p(), threading.RLock(), 0
        self._code = toolchain.load_glue(_pool_source(), first=ctypes.addressof(self._first))
        self._start = self._code["start"]

    def with_threads(self, count: int) -> int:
        """The address of the function that starts them, the caller's thread among them."""
        # RuntimeError: the interpreter is shutting down, or can start no more threads.
        with self._growing, contextlib.suppress(RuntimeError):
            while self._size < min(count, _MOST_POOL_THREADS) - 1:
                helper = (c_void_p * 6)(self._first, None, _new_lock(), _new_lock())
                for lock in (helper[_GO], helper[_DONE]):
                    _acquire(lock, 1)
                threading.Thread(target=self._serve, args=(helper,), name="zellige", daemon=True).start()
                self._first.value = ctypes.addressof(helper)
                self._size += 1
        return self._start

    def _serve(self, helper: object) -> None:
        ctypes.CFUNCTYPE(None, c_void_p)(self._code["serve"])(helper)


_pools: dict[int, _Pool] = {}
"""By process. `setdefault` keeps one of those that threads make at once."""


def _own_team(count: int) -> tuple[int, int]:
    if count == 1:
        return 0, 1
    pool = _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())
    return pool.with_threads(count), count


@functools.cache
def _torch_openmp() -> int | None:
    """The address of `GOMP_parallel`, unless it would wait for threads that a fork left behind."""
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        if flags & _FORKED_WITHOUT_EXEC:
            return None
    except OSError:
        if sys.platform != "darwin" or os.getpid() != _IMPORTING_PROCESS:
            return None
    try:
        extension = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        return ctypes.cast(extension.GOMP_parallel, c_void_p).value
    except (AttributeError, OSError):
        return None


@functools.cache
def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def team() -> tuple[int, int]:
    """The address of the function that starts workers, and how many to start."""
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if count is None:
        return _own_team(_default_count())
    return (start, count()) if (start := _torch_openmp()) else _own_team(count())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)
    os.register_at_fork(after_in_child=_torch_openmp.cache_clear)
