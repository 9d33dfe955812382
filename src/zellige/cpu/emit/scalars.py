"""Scalar operations as LLVM instructions, on scalars and vectors alike.

A narrow float is the integer that holds its code. An index is an i64, or in a vector an i32 if its
bounds allow. No instruction traps or yields poison, whatever an unused lane holds.
"""

import functools

from zellige import dtypes
from zellige.cpu import arithmetic
from zellige.cpu.emit import x86
from zellige.cpu.emit.function import I1, Function, Type, Value, constant, zero
from zellige.cpu.target import Cpu
from zellige.dtypes import DType
from zellige.ir import Const, Op
from zellige.ir.ops import COMPARISONS, MATH

_FLOAT_INSTRUCTIONS = {
    **{"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "div": "fdiv"},
    **{"ieee_add": "fadd", "ieee_sub": "fsub", "ieee_mul": "fmul"},
}
_INTRINSICS = {
    **{name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "copysign")},
    **{"abs": "fabs", "round": "nearbyint", "popcount": "ctpop"},
}


def element_of(dtype: DType) -> str:
    """The type of a value in a register."""
    if dtype.is_float and not dtype.is_narrow_float:
        return "double" if dtype.bits == 64 else "float"
    return "i1" if dtype.kind == "bool" else f"i{max(dtype.bits, 8)}"


def stored_as(dtype: DType) -> str:
    return "i8" if dtype.kind == "bool" else element_of(dtype)


@functools.lru_cache(maxsize=4096)
def literal(node: Const) -> Value:
    kind = Type(element_of(node.dtype))
    if not node.dtype.is_narrow_float:
        return constant(kind, node.value)
    import numpy as np

    return constant(kind, int(np.array(node.value, node.dtype.as_numpy()).view(f"u{node.dtype.bytes}")))


def instruction(f: Function, name: str, node: Op, *args: Value) -> Value:
    """What `arithmetic.instruction` names for `node`."""
    if node.op in COMPARISONS:
        return f.compare(name, *args)
    if len(args) == 1:
        return f.convert(name, args[0], element_of(node.dtype))
    return f.intrinsic(name, *args) if name[1:] in ("min", "max") else f.binary(name, *args)


def apply(f: Function, target: Cpu, name: str, *args: Value) -> Value:
    """An operation on floats that are not narrow, or a count of bits."""
    a, b = args[0], args[-1]
    if name in _FLOAT_INSTRUCTIONS:
        return f.binary(_FLOAT_INSTRUCTIONS[name], a, b)
    if name in _INTRINSICS:
        return f.intrinsic(_INTRINSICS[name], *args)
    match name:
        case "clz":
            return f.intrinsic("ctlz", a, zero(I1))
        case "neg":
            return f.compute(a.type, f"fneg {a}")
        case "min_or_second" | "max_or_second":
            if a.type.element == "float" and x86.fills_registers(target, a):
                return x86.extreme(f, target, name[:3], a, b)
            return f.select(f.compare("olt" if name[:3] == "min" else "ogt", a, b), a, b)
        case "min" | "max" | "min_nan" | "max_nan":
            keeps_nan = name.endswith("nan")
            if (b if keeps_nan else a).is_literal:  # The test folds away if it is of a constant.
                a, b = b, a
            is_nan = f.compare("uno", *[a if keeps_nan else b] * 2)
            return f.select(is_nan, a, apply(f, target, f"{name[:3]}_or_second", a, b))
    assert name in MATH or name == "truncmod", f"the CPU backend has no {name} on floats"
    return _from_c_library(f, "fmod" if name == "truncmod" else name, *args)


def _from_c_library(f: Function, name: str, *args: Value) -> Value:
    kind = args[0].type
    if not kind.lanes:
        return f.call(name + "f" * (kind.element == "float"), kind, *args)
    slot = f.slot(8 * kind.lanes)
    with f.each_lane(constant(kind.of("i1"), 1), *args) as (lane, *own):
        f.store(_from_c_library(f, name, *own), f.advance(slot, kind.element, lane))
    return f.load(kind, slot)


def through_float16(f: Function, code: Value, dtype: DType) -> Value:
    """Decodes a narrow float. In a float16, a code with fewer exponent bits has its value times 2**-n."""
    missing = dtypes.float16.exponent_bits - dtype.exponent_bits
    if dtype.bits == 4:
        code = f.binary("shl", code, 4)
    if dtype.bits < 16:
        code = f.binary("shl", f.resize(code, "i16", True), 8 - missing)
        code = f.binary("and", code, 0x8000 | 0x7FFF >> missing)
    if dtype == dtypes.float8_e4m3fn:
        # Adding one to the code of NaN carries into the exponent bit that the others leave clear.
        code = f.binary("or", code, f.binary("and", f.binary("add", code, 0x80), 0x4000))
    value = f.convert("fpext", f.convert("bitcast", code, "half"), "float")
    return f.binary("fmul", value, 2.0 ** (16 - (1 << dtype.exponent_bits - 1))) if missing else value


def fold(f: Function, name: str, dtype: DType, value: Value) -> Value:
    """The lanes of `value`, combined as the call "fold_lanes" says."""
    kind, operation = Type(value.type.element), arithmetic.on_integers(name, dtype)
    flags, start = "", []
    if dtype.is_float and name == "add":
        operation, flags, start = "fadd", "reassoc", [constant(kind, -0.0)]
    elif dtype.is_float:
        operation, flags = (f"f{name[:3]}imum", "nsz") if name.endswith("nan") else (f"f{name}", "nnan nsz")
    return f.call(f"llvm.vector.reduce.{operation}.{value.type.mangled}", kind, *start, value, flags=flags)


def dot(f: Function, target: Cpu, name: str, total: Value, a: Value, b: Value) -> Value:
    """An `isa.dot`, on one vector register."""
    bits = 32 * total.lanes

    def parts(element: str) -> list[Value]:
        return [f.bitcast(word, Type(element, bits // Type(element).element_bits)) for word in (a, b)]

    match name:
        case "dot_bfloat16" if target.is_arm:
            return f.call("llvm.aarch64.neon.bfdot.v4f32.v8bf16", total.type, total, *parts("bfloat"))
        case "dot_bfloat16":
            return f.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", total.type, total, *parts("bfloat"))
        case "dot_int8":
            return f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *parts("i8"))
        case "dot_uint8_int8":
            return f.call(f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, total, a, b)
    instruction = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
    return f.binary("add", total, f.call(f"llvm.x86.{instruction}", total.type, *parts("i16")))
