"""Breakpoints in kernels."""

from __future__ import annotations

import code
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from zellige.entry.targets import target
from zellige.errors import ArgumentError, ZelligeWarning

if TYPE_CHECKING:
    from zellige.interpreter.stops import Stop


def _open_console(stop: Stop) -> None:
    banner = (
        f"{stop.span}, block {stop.block}: {stop.span.text}\nNames: {', '.join(stop)}. End input to go on."
    )
    code.interact(banner, local=dict(stop), exitmsg="")


@contextmanager
def stop_at(
    line: int | str,
    action: Callable[[Stop], object] | None = None,
    *,
    block: int | tuple[int, ...] | None = None,
) -> Iterator[None]:
    """Within the block, run kernels in the interpreter and stop each time one comes to a source line.

    `line` is a number or "file.py:number". `action` gets a mapping from the kernel's names to NumPy
    arrays, which is valid until it returns; without one, a Python prompt opens with those names.
    `block` picks one block of the grid.
    """
    from zellige.interpreter.stops import Breakpoint, breakpoints

    file, _, number = str(line).rpartition(":")
    if not number.isdecimal():
        raise ArgumentError(f"{line!r} is not a source line", hint="write it like 41 or 'attention.py:41'")
    coordinates = (block,) if isinstance(block, int) else block and tuple(block)
    point = Breakpoint(int(number), file or None, coordinates, action or _open_console)
    token = breakpoints.set((*breakpoints.get(), point))
    try:
        with target("interpreter"):
            yield
    finally:
        breakpoints.reset(token)
    if not point.hits:
        warnings.warn(
            f"no kernel stopped at line {line}: it must hold a statement that runs, in a kernel that names "
            "no other target and is called on CPU tensors",
            ZelligeWarning,
            stacklevel=3,
        )
