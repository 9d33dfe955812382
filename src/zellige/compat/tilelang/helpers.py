"""Small functions that TileLang programs call on the host."""

from __future__ import annotations

import logging
from typing import Any

from zellige import dtypes
from zellige.dtypes import DType
from zellige.entry.jit import JITFunction
from zellige.errors import ArgumentError
from zellige.runtime import cache

JITImpl = JITFunction


def cdiv(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


def set_log_level(level: int | str) -> None:
    logging.getLogger("zellige").setLevel(level.upper() if isinstance(level, str) else level)


def clear_cache() -> None:
    cache.clear()


def determine_fp8_type(fp8_format: str = "e4m3") -> DType:
    formats = {"e4m3": dtypes.float8_e4m3fn, "e5m2": dtypes.float8_e5m2}
    if fp8_format not in formats:
        raise ArgumentError(f"fp8_format: expected 'e4m3' or 'e5m2', got {fp8_format!r}")
    return formats[fp8_format]


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    return determine_fp8_type(fp8_format).as_torch()


def map_torch_type(dtype: object) -> Any:
    return dtypes.parse(dtype).as_torch()


def simplify_prim_func(func: Any) -> Any:
    """Every trace is simplified already."""
    return func


def make_swizzled_layout(buffer: object, *args: Any, **named: Any) -> None:
    """No layout: the compiler swizzles each shared tile to suit the instructions that read it."""


make_mma_swizzle_layout = make_swizzled_layout
make_full_bank_swizzled_layout = make_half_bank_swizzled_layout = make_swizzled_layout
make_quarter_bank_swizzled_layout = make_wgmma_swizzled_layout = make_linear_layout = make_swizzled_layout
