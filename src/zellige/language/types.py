"""The dtypes as programs see them: the strings of `zellige.dtypes`, which can also be called to cast."""

from __future__ import annotations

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
        return values.Value(scalars.convert(number, dtypes.ALL[self]))

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype, (str(self),)

    @property
    def itemsize(self) -> int:
        return self.bytes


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
