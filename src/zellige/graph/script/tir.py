"""`T` inside graph scripts: symbols and the arithmetic of dimensions.

This is not the tile language, which is `zellige.language`.
"""

from __future__ import annotations

import builtins
from typing import Any

from zellige.graph import dims
from zellige.graph.dims import IntImm, ceildiv
from zellige.graph.dims import maximum as max
from zellige.graph.dims import minimum as min

__all__ = [
    "Buffer", "FloatImm", "IntImm", "Var", "bool", "ceildiv", "float16", "float32", "float64", "floordiv",
    "floormod", "handle", "int8", "int16", "int32", "int64", "max", "min", "prim_func", "uint8", "uint16",
    "uint32", "uint64",
]  # fmt: skip


class IntegerType(str):
    """`T.int64(2)` is a constant, and `n = T.int64()` declares a symbol."""

    def __call__(self, value: Any = None, is_size_var: Any = False) -> Any:
        return dims.Symbol("") if value is None else dims.public(dims.as_dim(value))


def Var(name: str, dtype: str) -> Any:
    return IntegerType(dtype)()


def declares_symbol(value: Any) -> builtins.bool:
    """Whether `value` is a bare `T.int64()`, which takes the name that it is assigned to."""
    return isinstance(value, dims.Symbol) and not value.name


int8, int16, int32, int64 = (IntegerType(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (IntegerType(f"uint{bits}") for bits in (8, 16, 32, 64))


def float64(value: Any) -> float:
    return float(value)


float16 = float32 = float64


def FloatImm(dtype: str, value: Any) -> float:
    return float(value)


def bool(value: Any) -> Any:
    return value != 0


def floordiv(a: dims.Dim, b: dims.Dim) -> dims.Dim:
    return dims.as_dim(a) // dims.as_dim(b)


def floormod(a: dims.Dim, b: dims.Dim) -> dims.Dim:
    return dims.as_dim(a) % dims.as_dim(b)


class _Ignored:
    """An annotation of a function whose body is not evaluated."""

    def __call__(self, *args: Any, **named: Any) -> _Ignored:
        return self

    __getitem__ = __call__


Buffer = handle = _Ignored()


def prim_func(func: Any = None, private: Any = False, **options: Any) -> Any:
    """Keep a function in TVM's loop language as text. Patterns can match calls to it; it cannot be built."""
    from zellige.graph.script.definitions import definition_of, opaque_function

    if func is None:
        return lambda decorated: prim_func(decorated, private)
    return opaque_function(definition_of(func), private)
