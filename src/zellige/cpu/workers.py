"""The threads that run a grid.

Generated code starts its workers through a function with the signature of OpenMP's `GOMP_parallel`.
Where torch has loaded an OpenMP runtime we use that one: its threads spin after each torch operation,
and would compete with threads of our own. Elsewhere a pool of Python threads stands in for it.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_FORKED_WITHOUT_EXEC = 0x40
"""A flag of Linux processes."""
_MOST_POOL_THREADS = 1024


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_POOL_THREADS, thread_name_prefix="zellige")


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
def _run_on_pool(function: int, job: int, threads: int, flags: int) -> None:
    """Workers claim blocks until none is left, so those that start late or never are not missed."""
    work, helpers = _WORK(function), []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool().submit(work, job))
    except RuntimeError:
        pass  # The interpreter is shutting down, or can start no more threads.
    finally:
        work(job)
        for helper in helpers:
            while not helper.cancel() and not helper.done():
                try:
                    helper.result()
                except KeyboardInterrupt:
                    continue  # The job lives on our caller's stack.


_POOL_ADDRESS = ctypes.cast(_run_on_pool, ctypes.c_void_p).value or 0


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
        return _POOL_ADDRESS, _default_count()
    return _torch_openmp() or _POOL_ADDRESS, count()


_was_forked = False


def _forget_threads() -> None:
    global _was_forked
    _was_forked = True
    _pool.cache_clear()
    _torch_openmp.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
