"""Narrow floats in registers: their literals, signs and conversions."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from zellige import dtypes
from zellige.cpu.emit import scalars, x86
from zellige.cpu.emit.function import Function, Type, Value, constant
from zellige.dtypes import DType, float32, uint32
from zellige.ir import Const
from zellige.passes import narrow_floats

if TYPE_CHECKING:
    from zellige.cpu.emit.values import Values


@functools.lru_cache(maxsize=4096)
def literal(node: Const) -> Value:
    kind = Type(scalars.element_of(node.dtype))
    if not node.dtype.is_narrow_float:
        return constant(kind, node.value)
    import numpy as np

    return constant(kind, int(np.array(node.value, node.dtype.as_numpy()).view(f"u{node.dtype.bytes}")))


def reinterpret(f: Function, value: Value, source: DType, target: DType) -> Value:
    if source.kind == "bool":
        value = f.resize(value, "i8", False)
    if target.kind == "bool":
        return f.compare("ne", value, 0)
    if target.bits == 4:
        return f.binary("and", value, 0xF)
    return f.bitcast(value, value.type.of(scalars.element_of(target)))


def change_sign(f: Function, name: str, dtype: DType, value: Value, model: Value | None = None) -> Value:
    """`neg`, `abs` and `copysign` touch one bit, so they neither saturate nor change a NaN."""
    sign = 1 << dtype.bits - 1
    if name == "neg":
        return f.binary("xor", value, sign)
    magnitude = f.binary("and", value, sign - 1)
    return magnitude if model is None else f.binary("or", magnitude, f.binary("and", model, sign))


def widen(values: Values, code: Value, dtype: DType) -> Value:
    f = values.f
    if values.target.converts_float16 and dtype != dtypes.bfloat16 and dtype != dtypes.float8_e8m0fnu:
        return _through_float16(f, code, dtype)
    return values.formula(narrow_floats.decode, [(uint32, f.resize(code, "i32", False))], dtype)


def _through_float16(f: Function, code: Value, dtype: DType) -> Value:
    """Placed in a float16, a code with fewer exponent bits has its value times a power of two."""
    missing = dtypes.float16.exponent_bits - dtype.exponent_bits
    if dtype.bits == 4:
        code = f.binary("shl", code, 4)
    if dtype.bits < 16:
        bits = f.binary("shl", f.resize(code, "i16", True), 8 - missing)
        bits = f.binary("and", bits, 0x8000 | 0x7FFF >> missing)
        if dtype == dtypes.float8_e4m3fn:
            # Adding one to the code of NaN carries into the exponent bit that the others leave clear.
            bits = f.binary("or", bits, f.binary("and", f.binary("add", bits, 0x80), 0x4000))
    else:
        bits = code
    value = f.convert("fpext", f.convert("bitcast", bits, "half"), "float")
    return f.binary("fmul", value, 2.0 ** (16 - (1 << dtype.exponent_bits - 1))) if missing else value


def narrow(values: Values, value: Value, dtype: DType) -> Value:
    f = values.f
    if values.target.converts_float16 and dtype == dtypes.float16:
        return f.convert("bitcast", f.convert("fptrunc", value, "half"), "i16")

    def any_value() -> Value:
        code = values.formula(narrow_floats.encode, [(float32, value)], dtype)
        return f.resize(code, scalars.element_of(dtype), False)

    if dtype.bits > 8 or not dtype.is_signed or not x86.fills_registers(values.target, value):
        return any_value()

    def numbers() -> Value:
        parts = f.split(value, min(value.lanes, 32))
        return f.concatenate([x86.encode_small_float(f, part, dtype) for part in parts])

    return f.choose(f.binary("xor", x86.has_nan(f, values.target, value), 1), numbers, any_value, likely=True)
