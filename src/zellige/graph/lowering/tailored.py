"""Tile programs that are traced only once the machine and the sizes are known."""

# mypy: disable-error-code="valid-type"

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import zellige.language as T
from zellige import dtypes
from zellige.graph.dims import Dim
from zellige.templates.grids import launch
from zellige.templates.grouped import Routing, choose_grouped, multiply_grouped
from zellige.templates.machines import Machine
from zellige.templates.matmul import Factor
from zellige.templates.matmul_schedules import Problem, Schedule


class Tailored(NamedTuple):
    """Stands for the program `trace(machine, rows, *constants)`, which is right for any number of rows."""

    trace: Callable[..., Any]
    rows: Dim
    constants: tuple[Any, ...]


@functools.lru_cache(maxsize=None, typed=True)
def _grouped_program(schedule: Schedule, experts: int, k: int, n: int, dtype: str, is_flipped: bool) -> Any:
    m = T.dynamic("m")

    @T.prim_func
    def grouped_matmul(
        x: T.Tensor((m, k), dtype),
        weights: T.Tensor((experts, n, k) if is_flipped else (experts, k, n), dtype),
        ends: T.Tensor((experts,), "int32"),
        out: T.Tensor((m, n), dtype),
    ) -> None:
        launch(
            *multiply_grouped(
                Factor(x, True), Factor(weights, is_flipped), Routing(ends, 1, m), out, schedule
            )
        )

    return grouped_matmul


def grouped_matmul(
    machine: Machine, m: int, experts: int, k: int, n: int, dtype: str, is_flipped: bool
) -> Any:
    size_bytes = int(dtypes.parse(dtype).bytes)
    schedule = choose_grouped(machine, Problem(m, n, k, size_bytes, size_bytes, is_flipped, experts), 1)
    return _grouped_program(schedule, experts, k, n, dtype, is_flipped)
