"""The dtypes as programs see them: the strings of `zellige.dtypes`, which can also be called to cast."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from zellige import dtypes
from zellige.ir import Var

if TYPE_CHECKING:
    from zellige.language.values import Value

_BY_NAME: dict[str, dtype] = {}


class dtype(dtypes.DType):
    """A scalar type. `T.dtype(x)` takes a name, or a Python, NumPy or torch type."""

    lanes = 1

    def __new__(cls, spelling: object) -> dtype:
        if (unusual := int4 if is_int4(spelling) else vector_type(spelling)) is not None:
            return unusual  # type: ignore[return-value]
        plain = dtypes.parse(spelling)
        if plain not in _BY_NAME:
            made = super().__new__(cls, plain)
            made.__dict__.update(plain.__dict__)
            _BY_NAME[plain] = made
        return _BY_NAME[plain]

    def __call__(self, value: Any = None) -> Value:
        """`value`, converted to this type. Without one, a new dynamic size, as in TVM."""
        from zellige.language import scalars, values

        if value is None and self.is_integer:
            return values.from_index(Var("size", dtypes.index, (0, min(self.highest, dtypes.index.highest))))
        number = float(value) if isinstance(value, str) else values.operand(value)
        return values.Value(scalars.cast(number, dtypes.ALL[self]))

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype, (str(self),)

    @property
    def itemsize(self) -> int:
        return self.bytes


class VectorType(str):
    """A few lanes of one scalar type, such as "float16x2". Call it with a value for each, or for all."""

    element: dtype
    lanes: int
    bits: int

    def __new__(cls, element: dtype, lanes: int) -> VectorType:
        made = super().__new__(cls, f"{element}x{lanes}")
        made.element, made.lanes, made.bits = element, lanes, element.bits * lanes
        return made

    def __call__(self, *parts: Any) -> Any:
        from zellige.language import vectors

        return vectors.pack(self, *parts)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.element, self.lanes


def vector_type(spelling: object) -> VectorType | None:
    """The vector type that `spelling` names, if it names one."""
    parts = re.fullmatch(r"(\w+\d|\w+fn)x(2|4|8|16|32|64)", spelling) if isinstance(spelling, str) else None
    is_known = parts and (parts[1] in dtypes.ALL or parts[1] == "float8_e4m3")
    return VectorType(dtype(parts[1]), int(parts[2])) if parts and is_known else None


class _Int4(str):
    """Signed integers of four bits. Only buffers have this type; their elements are read as int8."""

    bits, lanes = 4, 1


int4 = _Int4("int4")


def is_int4(spelling: object) -> bool:
    return isinstance(spelling, str) and spelling == int4


def public(plain: dtypes.DType) -> dtype:
    return _BY_NAME[plain]


bool_ = dtype("bool")
int8, int16, int32, int64 = map(dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(dtype, ("uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, float32, float64 = map(dtype, ("float16", "bfloat16", "float32", "float64"))
tfloat32 = dtype("tfloat32")
float8_e4m3fn, float8_e5m2, float8_e8m0fnu = map(dtype, ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"))
float4_e2m1fn = dtype("float4_e2m1fn")

ptr = str.__new__(dtype, int64)
"""As the dtype of a tensor, an int64 address. As a parameter, a tensor that `T.make_tensor` declares."""
ptr.__dict__.update(int64.__dict__)
