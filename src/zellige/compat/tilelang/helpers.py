"""Small functions that TileLang programs call on the host."""

from __future__ import annotations

import logging
from typing import Any

from zellige.entry.jit import JITFunction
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


def simplify_prim_func(func: Any) -> Any:
    """Every trace is simplified already."""
    return func


apply_simplify = simplify_prim_func


def make_swizzled_layout(buffer: object, *args: Any, **named: Any) -> None:
    """No layout: the compiler swizzles each shared tile to suit the instructions that read it."""


make_mma_swizzle_layout = make_swizzled_layout
make_full_bank_swizzled_layout = make_half_bank_swizzled_layout = make_swizzled_layout
make_quarter_bank_swizzled_layout = make_wgmma_swizzled_layout = make_linear_layout = make_swizzled_layout
