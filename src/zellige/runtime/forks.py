"""Makes `os.fork` wait until no other thread holds a lock that the child would need.

A child has only the thread that forked. What another had begun, such as an import or a call into LLVM,
stays half done there, and its lock stays taken.
"""

import _imp
import contextlib
import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

_POLL_SECONDS = 0.001

_gate = threading.RLock()
_busy_threads: set[int] = set()


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """No other thread forks during this block. Any number may be in such blocks at once."""
    me = threading.get_ident()
    if me in _busy_threads:
        yield
        return
    try:
        with _gate:
            _busy_threads.add(me)
        yield
    finally:
        _busy_threads.discard(me)


def _is_ours(module: str) -> bool:
    # The command line's frames lie under the whole of a user's script.
    return module.partition(".")[0] == "zellige" and not module.startswith("zellige.cli")


def _holds_a_lock_for_us(frame: FrameType | None) -> bool:
    """Whether a thread imports one of our modules, or is within a lock of Python's or llvmlite's for one."""
    is_locked = False
    while frame is not None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name == "_find_and_load" and "importlib" in module:
            is_locked, module = True, frame.f_locals.get("name", module)
        # Before Python 3.12, all objects of a class share the lock of a cached property.
        is_locked |= code is functools.cached_property.__get__.__code__
        if module.startswith("llvmlite.binding") or (is_locked and _is_ours(module)):
            return True
        frame = frame.f_back
        # The thread runs on meanwhile. A generator that has yielded has lost its callers, so look again.
        if frame is None and code.co_flags & inspect.CO_GENERATOR:
            return True
    return False


def _stop_other_threads() -> None:
    me = threading.get_ident()
    while True:
        _gate.acquire()
        while _busy_threads - {me}:
            time.sleep(_POLL_SECONDS)
        _imp.acquire_lock()  # No import can begin while this is held.
        if not any(
            _holds_a_lock_for_us(top) for thread, top in sys._current_frames().items() if thread != me
        ):
            return
        _release_other_threads()
        time.sleep(_POLL_SECONDS)


def _release_other_threads() -> None:
    for release in (_imp.release_lock, _gate.release):
        with contextlib.suppress(RuntimeError):  # Ctrl-C ended the wait before this one was taken.
            release()


if hasattr(os, "register_at_fork"):
    # These take locks of their own before a fork, which the threads that we wait for may need.
    # The hook that is registered last runs first.
    import concurrent.futures.thread  # noqa: F401
    import logging  # noqa: F401

    os.register_at_fork(
        before=_stop_other_threads,
        after_in_parent=_release_other_threads,
        after_in_child=_release_other_threads,
    )
