"""Keeps Python's cycle collector out of work that allocates a whole graph or kernel."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Nodes form no cycles, and scanning them again and again would make a linear pass superlinear."""
    global _is_paused
    if is_outermost := gc.isenabled():
        _is_paused = True
        gc.disable()
    try:
        yield
    finally:
        if is_outermost:
            _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)  # The thread that would have resumed it is gone.
