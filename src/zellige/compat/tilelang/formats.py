"""What programs ask about dtypes, and about the metadata of `T.gemm_sp`."""

from typing import Any

import torch

import zellige.language as T
from zellige import dtypes
from zellige.errors import ArgumentError
from zellige.ir.synchronisation import METADATA_BITS, sparse_group

_TORCH_DTYPE_TO_STR = {
    getattr(torch, name): name for name in dtypes.ALL if isinstance(getattr(torch, name, None), torch.dtype)
}
_all_dtypes = list(dtypes.ALL)

GROUP_CONFIG = {
    T.dtype(d): (sparse_group(d) // 2, sparse_group(d)) for d in dtypes.ALL.values() if d.bits <= 32
}
"""For each dtype, how many elements are kept, of how many."""


def get_e_factor(a_dtype: object, meta_dtype: object) -> int:
    return dtypes.parse(meta_dtype).bits // METADATA_BITS * sparse_group(dtypes.parse(a_dtype))


def determine_fp8_type(fp8_format: str = "e4m3") -> dtypes.DType:
    formats = {"e4m3": T.float8_e4m3fn, "e5m2": T.float8_e5m2}
    if fp8_format not in formats:
        raise ArgumentError(f"fp8_format: expected 'e4m3' or 'e5m2', got {fp8_format!r}")
    return formats[fp8_format]


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    return determine_fp8_type(fp8_format).as_torch()


def map_torch_type(dtype: object) -> Any:
    return dtypes.parse(dtype).as_torch()
