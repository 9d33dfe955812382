"""Tile programs that are traced only once the machine and the sizes are known."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zellige.graph.dims import Dim
from zellige.kernels._matmul.grouped import trace_grouped_gemm
from zellige.templates.grouped import choose_grouped
from zellige.templates.machines import Machine
from zellige.templates.matmul_schedules import Problem

_grouped_program = functools.cache(trace_grouped_gemm)


class Tailored(NamedTuple):
    """Stands for the program `trace(machine, rows, *constants)`, which is right for any number of rows."""

    trace: Callable[..., Any]
    rows: Dim
    constants: tuple[Any, ...]


def grouped_matmul(
    machine: Machine, m: int, experts: int, k: int, n: int, name: str, is_flipped: bool
) -> Any:
    dtype = getattr(torch, name)
    schedule = choose_grouped(
        machine, Problem(m, n, k, dtype.itemsize, dtype.itemsize, is_flipped, experts), 1
    )
    layouts = (2, False, True), (3, is_flipped, True)
    return _grouped_program(schedule, dtype, (experts, 1, k, n), layouts, False, dtype)
