"""The threads that run a grid.

Generated code starts its workers through a function with the signature of OpenMP's `GOMP_parallel`.
Where torch has loaded an OpenMP runtime we use that one: its threads spin after each torch operation,
and would compete with threads of our own. Elsewhere a pool of our own stands in for it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from pathlib import Path

from zellige.cpu import native

_FORKED_WITHOUT_EXEC = 0x40
"""A flag of Linux processes."""
_MOST_POOL_THREADS = 1024

_POOL = """
; A helper is six words: the next helper, whether it is busy, two locks, and a function with its job.
@first = external global ptr

define void @serve(ptr %helper) {
  br label %again
again:
  %go = call ptr @word(ptr %helper, i64 2)
  call i32 @PyThread_acquire_lock(ptr %go, i32 1)
  %work = call ptr @word(ptr %helper, i64 4)
  %job = call ptr @word(ptr %helper, i64 5)
  call void %work(ptr %job)
  %done = call ptr @word(ptr %helper, i64 3)
  call void @PyThread_release_lock(ptr %done)
  br label %again
}

define void @start(ptr %work, ptr %job, i32 %threads, i32 %flags) {
  call void @enlist(ptr @first, ptr %work, ptr %job, i32 %threads)
  ret void
}

; Workers claim blocks until none is left, so helpers that serve another launch are not missed.
define internal void @enlist(ptr %previous, ptr %work, ptr %job, i32 %threads) {
  %helper = call ptr @word(ptr %previous, i64 0)
  %exists = icmp ne ptr %helper, null
  %is_wanted = icmp sgt i32 %threads, 1
  %goes_on = and i1 %exists, %is_wanted
  br i1 %goes_on, label %claim, label %join_in
claim:
  %busy_at = getelementptr ptr, ptr %helper, i64 1
  %busy = atomicrmw xchg ptr %busy_at, i64 1 seq_cst
  %was_busy = trunc i64 %busy to i1
  br i1 %was_busy, label %pass_over, label %wake
wake:
  %work_at = getelementptr ptr, ptr %helper, i64 4
  %job_at = getelementptr ptr, ptr %helper, i64 5
  store ptr %work, ptr %work_at
  store ptr %job, ptr %job_at
  %go = call ptr @word(ptr %helper, i64 2)
  call void @PyThread_release_lock(ptr %go)
  %rest = sub i32 %threads, 1
  call void @enlist(ptr %helper, ptr %work, ptr %job, i32 %rest)
  %done = call ptr @word(ptr %helper, i64 3)
  call i32 @PyThread_acquire_lock(ptr %done, i32 1)
  store atomic i64 0, ptr %busy_at seq_cst, align 8
  ret void
pass_over:
  call void @enlist(ptr %helper, ptr %work, ptr %job, i32 %threads)
  ret void
join_in:
  call void %work(ptr %job)
  ret void
}

define internal ptr @word(ptr %helper, i64 %position) {
  %at = getelementptr ptr, ptr %helper, i64 %position
  %value = load atomic ptr, ptr %at acquire, align 8
  ret ptr %value
}

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
"""

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class _Pool:
    """Threads that sleep in machine code. No signal ends the wait for them: their job is on a stack."""

    def __init__(self) -> None:
        self._first, self._growing, self._size = ctypes.c_void_p(), threading.RLock(), 0
        self._code = native.load(_POOL, first=ctypes.addressof(self._first))
        self._start = self._code["start"]

    def with_threads(self, count: int) -> int:
        """The address of the function that starts them, the caller's thread among them."""
        # RuntimeError: the interpreter is shutting down, or can start no more threads.
        with self._growing, contextlib.suppress(RuntimeError):
            while self._size < min(count, _MOST_POOL_THREADS) - 1:
                helper = (ctypes.c_void_p * 6)(self._first, None, _new_lock(), _new_lock())
                for lock in helper[2:4]:
                    _acquire(lock, 1)
                threading.Thread(target=self._serve, args=(helper,), name="zellige", daemon=True).start()
                self._first.value = ctypes.addressof(helper)
                self._size += 1
        return self._start

    def _serve(self, helper: object) -> None:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._code["serve"])(helper)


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
        if sys.platform != "darwin" or _was_forked:
            return None
    try:
        extension = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        return ctypes.cast(extension.GOMP_parallel, ctypes.c_void_p).value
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


_was_forked = False


def _forget_threads() -> None:
    global _was_forked
    _was_forked = True
    _pools.clear()
    _torch_openmp.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
