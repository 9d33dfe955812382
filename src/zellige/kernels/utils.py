"""The integer and dtype helpers that TileKernels publishes under this name."""

import torch

from zellige.templates.integers import align, ceil_div, next_power_of_two

__all__ = ["align", "ceil_div", "dtype_to_str", "is_power_of_two", "next_power_of_two", "str_to_dtype"]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e2m1": torch.int8}


def is_power_of_two(x: int) -> bool:
    return x > 0 and x.bit_count() == 1


def dtype_to_str(dtype: torch.dtype) -> str:
    """The name of the format that tensors of `dtype` store. An int8 holds two e2m1 values."""
    for name, stored in _DTYPES.items():
        if stored == dtype:
            return name
    raise ValueError(f"expected one of {list(_DTYPES.values())}, got {dtype}")


def str_to_dtype(fmt: str) -> torch.dtype:
    if fmt not in _DTYPES:
        raise ValueError(f"expected one of {list(_DTYPES)}, got {fmt!r}")
    return _DTYPES[fmt]
