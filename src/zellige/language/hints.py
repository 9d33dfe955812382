"""Annotations of a kernel. Most change its speed only."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from zellige.errors import ProgramError
from zellige.language import tracer, values
from zellige.language.arrays import Array
from zellige.language.values import Number


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Run the blocks in panels of `panel_size` rows or columns, so that neighbours share cached data."""
    launch, size = tracer.open_launch("T.use_swizzle"), values.to_constant(panel_size, "panel_size")
    if order not in ("row", "col", "column"):
        raise ProgramError(f'the order of T.use_swizzle is "row" or "column", got {order!r}')
    if enable and size > 0:
        launch.hints["swizzle"] = size, "row" if order == "row" else "column"


def annotate_min_blocks_per_sm(count: int) -> None:
    """Ask for few enough registers that `count` blocks fit on one multiprocessor."""
    blocks = values.to_constant(count, "the number of blocks")
    if blocks < 1:
        raise ProgramError(f"T.annotate_min_blocks_per_sm needs at least 1, got {blocks}")
    tracer.open_launch("T.annotate_min_blocks_per_sm").hints["min_blocks"] = blocks


def annotate_safe_value(safe_value_map: Mapping[Array, Number]) -> None:
    """From here to the end of the kernel, reads outside these global tensors give a value other than zero."""
    launch = tracer.open_launch("T.annotate_safe_value")
    for array, value in safe_value_map.items():
        if not isinstance(array, Array) or array.buffer.scope != "global":
            raise ProgramError(f"T.annotate_safe_value takes global tensors, got {array!r}")
        launch.safe_values[array.buffer] = array.to_stored(values.pin(value))


def ignored_hint(*args: Any, **named: Any) -> None:
    """Accepted for TileLang's sake. A program means the same without it."""
