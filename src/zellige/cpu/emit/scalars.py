"""The scalar operations of the IR as LLVM instructions, on scalars and vectors alike.

A narrow float is the integer that holds its code. An index is an i64, or in a vector an i32 if its
bounds allow. No instruction traps or yields poison, whatever an unused lane holds.
"""

from zellige import dtypes
from zellige.cpu.emit import x86
from zellige.cpu.emit.function import Function, Type, Value, constant, is_literal, zero
from zellige.cpu.target import Cpu
from zellige.dtypes import DType
from zellige.ir.ops import COMPARISONS, MATH

_FLOAT_INSTRUCTIONS = {
    **{"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "div": "fdiv"},
    **{"ieee_add": "fadd", "ieee_sub": "fsub", "ieee_mul": "fmul"},
}
_FLOAT_INTRINSICS = {
    **{name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "copysign")},
    **{"abs": "fabs", "round": "nearbyint"},
}
_INTEGER_INSTRUCTIONS = {
    **{name: name for name in ("add", "sub", "mul")},
    **{"ieee_add": "add", "ieee_sub": "sub", "ieee_mul": "mul"},
    **{"bit_and": "and", "bit_or": "or", "bit_xor": "xor"},
}
_BOOLEAN_INSTRUCTIONS = {"add": "or", "mul": "and", "max": "or", "min": "and"}
_FLOAT_PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


def element_of(dtype: DType) -> str:
    """The type of a value in a register."""
    if dtype.is_float and not dtype.is_narrow_float:
        return "double" if dtype.bits == 64 else "float"
    return "i1" if dtype.kind == "bool" else f"i{max(dtype.bits, 8)}"


def stored_as(dtype: DType) -> str:
    return "i8" if dtype.kind == "bool" else element_of(dtype)


def cast(f: Function, value: Value, source: DType, target: DType) -> Value:
    """A conversion in which no narrow float takes part."""
    element = element_of(target)
    if target.kind == "bool":
        return f.compare("une" if source.is_float else "ne", value, 0)
    if source.is_float and target.is_float:
        return f.convert("fpext" if target.bits > source.bits else "fptrunc", value, element)
    if target.is_float:
        return f.convert("sitofp" if source.is_signed else "uitofp", value, element)
    if source.is_float:
        return _truncate(f, value, target)
    return f.resize(value, element, source.is_signed)


def _truncate(f: Function, value: Value, target: DType) -> Value:
    """LLVM's saturating conversions are scalar code on x86."""
    result = value.type.of(element_of(target))
    wide = "i64" if target.bits == 64 else "i32"
    name = "fptosi" if target.is_signed or target.bits < 32 else "fptoui"
    too_high = f.compare("oge", value, float(target.highest + 1))
    lowest = constant(value.type, float(target.lowest))
    inside = f.select(f.compare("olt", value, lowest), lowest, value)
    inside = f.select(f.compare("olt", value, float(target.highest + 1)), inside, zero(value.type))
    whole = f.resize(f.convert(name, inside, wide), result.element, True)
    return f.select(too_high, constant(result, target.highest), whole)


def apply(f: Function, target: Cpu, name: str, dtype: DType, *args: Value) -> Value:
    """An operation on operands that have one type, which is no narrow float."""
    if name in COMPARISONS:
        if dtype.is_float:
            return f.compare(_FLOAT_PREDICATES[name], *args)
        return f.compare(name if name in ("eq", "ne") else "us"[dtype.is_signed] + name, *args)
    return _on_floats(f, target, name, *args) if dtype.is_float else _on_integers(f, name, dtype, *args)


def _on_floats(f: Function, target: Cpu, name: str, *args: Value) -> Value:
    a, b = args[0], args[-1]
    if name in _FLOAT_INSTRUCTIONS:
        return f.binary(_FLOAT_INSTRUCTIONS[name], a, b)
    if name in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[name], *args)
    if name == "neg":
        return f.compute(a.type, f"fneg {a}")
    if name in ("min_or_second", "max_or_second"):
        return _extreme(f, target, name[:3], a, b)
    if name in ("min", "max", "min_nan", "max_nan"):
        return _extreme_by_nan_rule(f, target, name, a, b)
    assert name in MATH or name == "truncmod", f"the CPU backend has no {name} on floats"
    return _from_c_library(f, "fmod" if name == "truncmod" else name, *args)


def _extreme(f: Function, target: Cpu, name: str, a: Value, b: Value) -> Value:
    if a.type.element == "float" and x86.fills_registers(target, a):
        return x86.extreme(f, target, name, a, b)
    return f.select(f.compare("olt" if name == "min" else "ogt", a, b), a, b)


def _extreme_by_nan_rule(f: Function, target: Cpu, name: str, a: Value, b: Value) -> Value:
    keeps_nan = name.endswith("nan")
    # The test folds away if it is of a constant.
    if is_literal(b if keeps_nan else a):
        a, b = b, a
    suspect = a if keeps_nan else b
    return f.select(f.compare("uno", suspect, suspect), a, _extreme(f, target, name[:3], a, b))


def _from_c_library(f: Function, name: str, *args: Value) -> Value:
    kind = Type(args[0].type.element)
    symbol = name + "f" * (kind.element == "float")
    if not args[0].lanes:
        return f.call(symbol, kind, *args)
    slots = [f.slot(8 * arg.lanes) for arg in args]
    for arg, slot in zip(args, slots, strict=True):
        f.store(arg, slot)
    with f.each_lane(constant(args[0].type.of("i1"), 1)) as lane:
        places = [f.advance(slot, kind.element, lane) for slot in slots]
        f.store(f.call(symbol, kind, *(f.load(kind, place) for place in places)), places[0])
    return f.load(args[0].type, slots[0])


def _on_integers(f: Function, name: str, dtype: DType, *args: Value) -> Value:
    a, b, sign = args[0], args[-1], "us"[dtype.is_signed]
    if dtype.kind == "bool" and name in _BOOLEAN_INSTRUCTIONS:
        return f.binary(_BOOLEAN_INSTRUCTIONS[name], a, b)
    if name in _INTEGER_INSTRUCTIONS:
        return f.binary(_INTEGER_INSTRUCTIONS[name], a, b)
    match name:
        case "fma":
            return f.binary("add", f.binary("mul", a, args[1]), b)
        case "neg":
            return f.binary("sub", zero(a.type), a)
        case "bit_not" | "not":
            return f.binary("xor", a, -1)
        case "abs":
            return f.intrinsic("abs", a, constant(Type("i1"), 0)) if dtype.is_signed else a
        case "min" | "max" | "min_nan" | "max_nan":
            return f.intrinsic(sign + name[:3], a, b)
        case "popcount":
            return f.intrinsic("ctpop", a)
        case "clz":
            return f.intrinsic("ctlz", a, constant(Type("i1"), 0))
        case "shl" | "shr":
            last = constant(a.type, a.type.element_bits - 1)
            count = f.intrinsic("umin", b, last)
            if name == "shr" and dtype.is_signed:
                return f.binary("ashr", a, count)
            shifted = f.binary("shl" if name == "shl" else "lshr", a, count)
            return f.select(f.compare("ule", b, last), shifted, zero(a.type))
        case "floordiv" | "floormod" | "truncdiv" | "truncmod":
            return divide(f, name, dtype.is_signed, a, b)
    raise AssertionError(f"the CPU backend has no {name} on {dtype}")


def divide(f: Function, name: str, signed: bool, a: Value, b: Value, may_be_zero: bool = True) -> Value:
    one = constant(a.type, 1)
    is_zero = f.compare("eq", b, 0)
    divisor = f.select(is_zero, one, b)
    if may_be_zero and name.endswith("div"):
        a = f.select(is_zero, zero(a.type), a)
    if not signed:
        return f.binary("udiv" if name.endswith("div") else "urem", a, divisor)
    # Dividing the least integer by -1 traps on x86.
    negates = f.compare("eq", b, -1)
    quotient = f.binary("sdiv", a, f.select(negates, one, divisor))
    quotient = f.select(negates, f.binary("sub", zero(a.type), a), quotient)
    rest = f.binary("sub", a, f.binary("mul", quotient, divisor))
    if name.startswith("trunc"):
        return quotient if name == "truncdiv" else rest
    overshot = f.binary("and", f.compare("ne", rest, 0), f.compare("slt", f.binary("xor", rest, divisor), 0))
    if name == "floordiv":
        return f.select(overshot, f.binary("sub", quotient, 1), quotient)
    return f.select(overshot, f.binary("add", rest, divisor), rest)


def fold(f: Function, name: str, dtype: DType, value: Value) -> Value:
    """The lanes of `value`, combined as the call "fold_lanes" says."""
    kind = Type(value.type.element)
    flags, start = "", []
    if dtype.is_float and name == "add":
        operation, flags, start = "fadd", "reassoc", [constant(kind, -0.0)]
    elif dtype.is_float:
        operation, flags = (f"f{name[:3]}imum", "nsz") if name.endswith("nan") else (f"f{name}", "nnan nsz")
    else:
        plain = (_BOOLEAN_INSTRUCTIONS if dtype == dtypes.bool_ else {}).get(name)
        operation = plain or _INTEGER_INSTRUCTIONS.get(name) or "us"[dtype.is_signed] + name[:3]
    return f.call(f"llvm.vector.reduce.{operation}.{value.type.mangled}", kind, *start, value, flags=flags)


def dot(f: Function, target: Cpu, name: str, total: Value, a: Value, b: Value) -> Value:
    """One of `isa.DOT_PRODUCTS`, on one vector register."""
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
