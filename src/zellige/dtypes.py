"""The scalar types.

Conversions follow one rule on every backend:

- To a float: round to nearest even, once. float16, bfloat16 and wider overflow to infinity.
  float8_e4m3fn, float8_e5m2 and float4_e2m1fn saturate at their largest finite value, infinities
  included. NaN stays NaN, except in float4_e2m1fn, which has none and gives +6.
  float8_e8m0fnu rounds the magnitude up to a power of two and saturates at both ends.
- Float to integer: truncate and saturate; NaN gives 0.
- Integer to integer: keep the low bits. To bool: whether the value is not zero.
"""

from __future__ import annotations

from typing import Any, Literal, Self

from zellige.errors import DTypeError

Kind = Literal["bool", "int", "uint", "float", "index"]


class DType(str):
    """A scalar type. It equals its name, so `dtype == "float32"` holds."""

    kind: Kind
    bits: int
    exponent_bits: int
    mantissa_bits: int
    lowest: Any
    """The least finite value."""
    highest: Any
    """The greatest finite value."""

    @classmethod
    def define(cls, name: str, kind: Kind, bits: int, mantissa_bits: int = 0, highest: float = 0.0) -> Self:
        dtype = cls(name)
        dtype.kind, dtype.bits, dtype.mantissa_bits = kind, bits, mantissa_bits
        dtype.exponent_bits = 0
        if kind == "float":
            signed = mantissa_bits > 0
            dtype.exponent_bits = bits - mantissa_bits - signed
            dtype.lowest, dtype.highest = (-highest if signed else 1 / highest), highest
        elif kind in ("int", "index"):
            dtype.lowest, dtype.highest = -(1 << bits - 1), (1 << bits - 1) - 1
        else:
            dtype.lowest, dtype.highest = 0, 1 if kind == "bool" else (1 << bits) - 1
        return dtype

    @property
    def bytes(self) -> int:
        """The bytes of one element, rounded up."""
        return -(-self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint", "index")

    @property
    def is_signed(self) -> bool:
        return self.lowest < 0

    @property
    def is_narrow_float(self) -> bool:
        """Whether arithmetic on it is done in float32 and rounded back."""
        return self.kind == "float" and self.bits < 32

    def as_torch(self) -> Any:
        import torch

        return getattr(torch, {"float4_e2m1fn": "float4_e2m1fn_x2", "tfloat32": "float32"}.get(self, self))

    def as_numpy(self) -> Any:
        """The NumPy dtype of one value. NumPy gives a float4 value a whole byte; our memory does not."""
        import numpy as np

        if self.is_narrow_float and self != "float16":
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, self))
        return np.dtype({"index": "int64", "tfloat32": "float32"}.get(self, str(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return by_name, (str(self),)


bool_ = DType.define("bool", "bool", 8)
int8, int16, int32, int64 = (DType.define(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType.define(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
float64 = DType.define("float64", "float", 64, 52, 1.7976931348623157e308)
float32 = DType.define("float32", "float", 32, 23, 3.4028234663852886e38)
tfloat32 = DType.define("tfloat32", "float", 32, 23, float32.highest)
"""float32 in memory and in arithmetic. As a `T.gemm` operand, its low 13 mantissa bits may be dropped."""
float16 = DType.define("float16", "float", 16, 10, 65504.0)
bfloat16 = DType.define("bfloat16", "float", 16, 7, 3.3895313892515355e38)
float8_e4m3fn = DType.define("float8_e4m3fn", "float", 8, 3, 448.0)
float8_e5m2 = DType.define("float8_e5m2", "float", 8, 2, 57344.0)
float8_e8m0fnu = DType.define("float8_e8m0fnu", "float", 8, 0, 2.0**127)
float4_e2m1fn = DType.define("float4_e2m1fn", "float", 4, 1, 6.0)

index = DType.define("index", "index", 64)
"""An exact integer, inside the IR only. It never wraps, so algebra on it is sound.

A backend computes it in 64 bits, or in 32 where the bounds of the expression allow.
"""

ALL = {str(value): value for value in list(globals().values()) if isinstance(value, DType) and value != index}
"""The types that programs can name."""

_ALIASES = {
    "float": float32,
    "double": float64,
    "half": float16,
    "int": int32,
    "uint": uint32,
    "long": int64,
    "short": int16,
    "float8_e4m3": float8_e4m3fn,
    "float4_e2m1fn_x2": float4_e2m1fn,
}


def by_name(name: str) -> DType:
    return index if name == index else ALL[name]


def parse(spelling: object) -> DType:
    """Return the type that a string, a Python type, or a torch or NumPy dtype stands for."""
    name = spelling.__name__ if isinstance(spelling, type) else str(spelling).removeprefix("torch.")
    dtype = ALL.get(name) or _ALIASES.get(name)
    if dtype is None:
        raise DTypeError(
            f"{spelling!r} is not a dtype that Zellige knows", hint=f"use one of {', '.join(ALL)}"
        )
    return dtype


def unsigned(bits: int) -> DType:
    """The narrowest unsigned type that holds `bits` bits."""
    return ALL[f"uint{max(bits, 8)}"]


def wrap(value: int, dtype: DType) -> int:
    """The value of integer type `dtype` that has the low bits of `value`."""
    return (value - dtype.lowest) % (1 << dtype.bits) + dtype.lowest
