"""Tile programs that are traced only once the machine and the sizes are known."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from zellige.graph.dims import Dim


class Tailored(NamedTuple):
    """Stands for the program `trace(machine, rows, *constants)`, which is right for any number of rows."""

    trace: Callable[..., Any]
    rows: Dim
    constants: tuple[Any, ...]
