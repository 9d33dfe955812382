"""How each dtype is held in C++, and conversions between them.

A narrow float is an `unsigned` with its code in the low bits and zeros above. An index is an `int`
if its bounds allow, else a `long long`.
"""

import math
from collections.abc import Sequence

from zellige import dtypes
from zellige.cuda.emit.source import Source, call, enclose
from zellige.dtypes import DType

WORD_BITS = 32

_SIGNED = {8: "signed char", 16: "short", 32: "int", 64: "long long"}
UNSIGNED = {4: "unsigned char", 8: "unsigned char", 16: "unsigned short", 32: "unsigned"}
UNSIGNED[64] = "unsigned long long"

PTX_NAMES = {
    **{"float32": "f32", "tfloat32": "tf32", "float16": "f16", "bfloat16": "bf16"},
    **{"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float8_e8m0fnu": "e8m0", "float4_e2m1fn": "e2m1"},
    **{"int32": "s32", "int8": "s8", "uint8": "u8"},
}
FP8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)


def c_type(dtype: DType) -> str:
    if dtype.is_float:
        return "unsigned" if dtype.is_narrow_float else "float" if dtype.bits == 32 else "double"
    return "bool" if dtype.kind == "bool" else (_SIGNED if dtype.is_signed else UNSIGNED)[dtype.bits]


def memory_type(dtype: DType) -> str:
    return UNSIGNED[dtype.bits] if dtype.is_narrow_float or dtype.kind == "bool" else c_type(dtype)


def integer_literal(value: int, dtype: DType) -> str:
    value = dtypes.wrap(value, dtype)
    suffix = ("" if dtype.is_signed or dtype.bits < 32 else "u") + "ll" * (dtype.bits == 64)
    if value >= 0:
        return f"{value:#x}{suffix}" if value > 0xFFFF and not dtype.is_signed else f"{value}{suffix}"
    return enclose(f"{value + 1}{suffix} - 1" if value == dtype.lowest else f"{value}{suffix}")


def _narrow_code(value: float, dtype: DType) -> int:
    sign_bit = 1 << dtype.exponent_bits + dtype.mantissa_bits
    if math.isnan(value):
        return sign_bit - 1
    if dtype == dtypes.float8_e8m0fnu:
        return math.frexp(value)[1] + 126
    sign = sign_bit if math.copysign(1, value) < 0 else 0
    if math.isinf(value):
        return sign | sign_bit - (1 << dtype.mantissa_bits)
    least = 2 - (1 << dtype.exponent_bits - 1)
    exponent = max(math.frexp(value)[1] - 1, least) if value else least
    steps = int(math.ldexp(abs(value), dtype.mantissa_bits - exponent))
    return sign | steps + (exponent - least << dtype.mantissa_bits)


def literal(value: float, dtype: DType) -> str:
    if dtype.kind == "bool":
        return "true" if value else "false"
    if not dtype.is_float:
        return integer_literal(int(value), dtype)
    if dtype.is_narrow_float:
        return f"{_narrow_code(value, dtype):#x}u"
    if not math.isfinite(value):
        bits = 0x7FFFFFFF if math.isnan(value) else 0x7F800000 if value > 0 else 0xFF800000
        return f"{'(double)' * (dtype.bits == 64)}__uint_as_float({bits:#x}u)"
    text = repr(value) if dtype.bits == 64 else f"{float(f'{value:.9g}')!r}f"
    return enclose(text) if text[0] == "-" else text


def to_bits(text: str, dtype: DType) -> str:
    """The value's bits as an `unsigned`, with zeros above them, or as an `unsigned long long`."""
    if dtype.is_float and dtype.bits >= 32:
        if dtype.bits == 32:
            return call("__float_as_uint", text)
        return f"(unsigned long long){call('__double_as_longlong', text)}"
    if c_type(dtype).startswith("unsigned") and (dtype.bits >= 32 or dtype.is_float):
        return text
    narrowed = f"({UNSIGNED[dtype.bits]})" if dtype.bits < 32 and dtype.is_signed else ""
    return f"({UNSIGNED[max(dtype.bits, 32)]}){narrowed}{text}"


def from_bits(text: str, dtype: DType) -> str:
    """The inverse of `to_bits`."""
    if dtype.is_float and dtype.bits >= 32:
        return call("__uint_as_float" if dtype.bits == 32 else "__longlong_as_double", text)
    if dtype.kind == "bool":
        return enclose(f"{text} != 0")
    is_unchanged = dtype.is_float or (dtype.bits >= 32 and not dtype.is_signed)
    return text if is_unchanged else f"({c_type(dtype)}){text}"


def cast_wide(source: Source, text: str, old: DType, new: DType) -> str:
    """A cast between types that C++ has."""
    if c_type(old) == c_type(new):
        return text
    if new.kind == "bool":
        return enclose(f"{text} != 0")
    if new.is_float or not old.is_float:
        return f"({c_type(new)}){text}"
    whole = ("int" if new.is_signed else "uint") if new.bits <= 32 else ("ll" if new.is_signed else "ull")
    converted = f"__{c_type(old)}2{whole}_rz(x)"
    if new.bits < 32:
        converted = f"min(max({converted}, {new.lowest}), {new.highest})"
        if not new.is_signed:
            converted = f"min(__{c_type(old)}2uint_rz(x), {new.highest}u)"
    if 64 in (old.bits, new.bits):  # These conversions turn NaN into the least integer.
        converted = f"x == x ? {converted} : 0"
    signature = f"{c_type(new)} {c_type(old)}_to_{new}({c_type(old)} x)"
    return source.helper(signature, f"return {converted};", text)


def _conversion(kind: str, result: str, constraint: str, instruction: str, *inputs: str) -> str:
    """The body of a helper that is one `cvt` into the variable `result`."""
    slots = ", ".join(f"%{position}" for position in range(len(inputs) + 1))
    asm = f'asm("cvt.{instruction} {slots};" : "={constraint}"({result}) : {", ".join(inputs)});'
    return f"{kind} {result};\n{asm}\nreturn {result};"


def encode_pair(source: Source, dtype: DType, low: str, high: str) -> str:
    """Two floats rounded to 16 or 8 bits each, in one `unsigned`."""
    ptx, held = f"{PTX_NAMES[dtype]}x2", UNSIGNED[2 * dtype.bits]
    constraint, mode = ("r", "rn") if dtype.bits == 16 else ("h", "rn.satfinite")
    body = _conversion(held, "pair", constraint, f"{mode}.{ptx}.f32", '"f"(high)', '"f"(low)')
    return source.helper(f"unsigned to_{ptx}(float low, float high)", body, low, high)


def on_pairs(source: Source, name: str, dtype: DType, *words: str) -> str:
    ptx = f"{PTX_NAMES[dtype]}x2"
    text = f"fma.rn.{ptx} %0, %0, %1, %2" if name == "fma" else f"{name}.{ptx} %0, %0, %1"
    return source.instruction(f"{name}_{ptx}", text, "unsigned", **dict(zip("abc", words, strict=False)))


def fma_halves(source: Source, dtype: DType, *codes: str) -> str:
    """It serves for sums and products too: before Hopper only fma takes bfloat16."""
    ptx, inputs = PTX_NAMES[dtype], ", ".join(f'"h"((unsigned short){name})' for name in "abc")
    body = f'unsigned short d;\nasm("fma.rn.{ptx} %0, %1, %2, %3;" : "=h"(d) : {inputs});\nreturn d;'
    return source.helper(f"unsigned fma_{ptx}(unsigned a, unsigned b, unsigned c)", body, *codes)


def decode_half(source: Source, bits: str) -> str:
    """The float16 in the low half of `bits`, as a float."""
    body = _conversion("float", "value", "f", "f32.f16", '"h"((unsigned short)bits)')
    return source.helper("float from_f16(unsigned bits)", body, bits)


def decode_fp8_pair(source: Source, dtype: DType, bits: str) -> str:
    """The two fp8 values in the low half of `bits`, as two float16."""
    body = _conversion("unsigned", "pair", "r", f"rn.f16x2.{PTX_NAMES[dtype]}x2", '"h"((unsigned short)bits)')
    return source.helper(f"unsigned {PTX_NAMES[dtype]}x2_to_f16x2(unsigned bits)", body, bits)


_APPEND_E2M1 = """\
// The code is the least of three lines through the magnitude, each rounded to even by adding 2^23.
asm("min.NaN.f32 %0, %0, 0f41000000;" : "+f"(x));  // A NaN loses its sign.
float const size = fabsf(x), whole = 8388608.0f;
unsigned const low = __float_as_uint(fmaf(size, 2.0f, whole));
unsigned const middle = __float_as_uint(size + (whole + 2.0f));
unsigned const high = __float_as_uint(fmaf(size, 0.5f, whole + 4.0f));
codes = codes * 16 + min(min(low, middle), min(high, 0x4b000007u)) - 0x4b000000u;
signs = __funnelshift_l(__float_as_uint(x), signs, 4);"""

FROM_E2M1 = """\
// With its sign and its three bits in a float's places, the code is the value times 2^-126.
float value = __uint_as_float((int)(code << 28) >> 6 & 0x81c00000u);
asm("mul.rn.f32 %0, %0, 0f7e800000;" : "+f"(value));
return value;"""


def encode_e2m1(source: Source, values: Sequence[str]) -> str:
    """Up to eight floats as float4 codes in one `unsigned`, the first lowest."""
    append = "void append_e2m1(unsigned& codes, unsigned& signs, float x)"
    names = [f"x{position}" for position in range(len(values))]
    steps = "".join(f"{source.helper(append, _APPEND_E2M1, 'codes', 'signs', x)};\n" for x in reversed(names))
    body = f"unsigned codes = 0, signs = 0;\n{steps}return codes | (signs & 0x88888888u);"
    parameters = ", ".join(f"float {name}" for name in names)
    return source.helper(f"unsigned to_e2m1x{len(values)}({parameters})", body, *values)
