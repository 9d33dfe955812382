"""The part of `tvm.tirx` that tile programs use. These build values of the tile language."""

from typing import Any

import zellige.language as T

DataType = T.dtype
PrimExpr = T.PrimExpr
Cast, Select, Min, Max, reinterpret = T.Cast, T.Select, T.min, T.max, T.reinterpret
call_extern, if_then_else = T.call_extern, T.if_then_else


def const(value: Any, dtype: object = None) -> Any:
    default = "bool" if isinstance(value, bool) else "int32" if isinstance(value, int) else "float32"
    return T.cast(value, dtype or default)
