"""Scalar operations on floats and fixed-width integers, as C++ without undefined behaviour."""

import math
from collections.abc import Sequence

from zellige import dtypes
from zellige.cuda.emit.formats import c_type, integer_literal, literal, to_bits, unsigned_type
from zellige.cuda.emit.source import Source, call, enclose
from zellige.dtypes import DType
from zellige.ir import Expr, Op

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "bit_and": "&", "bit_or": "|", "bit_xor": "^"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "shl": "<<", "shr": ">>"},
}
DIVISIONS = frozenset({"floordiv", "floormod", "truncdiv", "truncmod"})

_C_NAMES = {"abs": "fabs", "min": "fmin", "max": "fmax", "truncmod": "fmod", "round": "rint"}
_APPROXIMATE = {"exp2": "ex2", "log2": "lg2"} | {n: n for n in ("sqrt", "rsqrt", "sin", "cos", "tanh")}
_BASES = {"exp": math.e, "exp10": 10.0, "log": math.e, "log10": 10.0}


def _approximate(source: Source, instruction: str, operand: str) -> str:
    flush = "" if instruction == "tanh" else ".ftz"
    body = f'asm("{instruction}.approx{flush}.f32 %0, %0;" : "+f"(x));\nreturn x;'
    return call(source.helper(instruction, "float", "float x", body), operand)


def _fast_float32(source: Source, name: str, operands: Sequence[str]) -> str | None:
    x = operands[0]
    if name in _APPROXIMATE:
        return _approximate(source, _APPROXIMATE[name], x)
    if name == "div":
        return enclose(f"{x} * {_approximate(source, 'rcp', operands[1])}")
    if name in ("exp", "exp10"):
        return _approximate(source, "ex2", f"{x} * {literal(math.log2(_BASES[name]), dtypes.float32)}")
    if name in ("log", "log10"):
        scale = literal(1 / math.log2(_BASES[name]), dtypes.float32)
        return enclose(f"{_approximate(source, 'lg2', x)} * {scale}")
    return None


def in_whole_range(source: Source, name: str, operands: Sequence[str]) -> str:
    """The approximate instructions that scale an operand first, if its size asks for that."""
    instruction = "div.full.f32 %0, %0, %1;" if name == "div" else f"{name}.approx.f32 %0, %1;"
    body = f'asm("{instruction}" : "+f"(x) : "f"(y));\nreturn x;'
    return call(source.helper(f"whole_{name}", "float", "float x, float y", body), operands[0], operands[-1])


def quick_division(source: Source, x: str, y: str) -> str:
    """One correction of an approximate quotient. It is NaN at infinities, where the first guess is right."""
    body = (
        'float r;\nasm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(y));\n'
        "float const guess = __fmul_rn(x, r), better = fmaf(fmaf(y, guess, -x), -r, guess);\n"
        "return fabsf(better) > 0.0f ? better : guess;"
    )
    return call(source.helper("quick_div", "float", "float x, float y", body), x, y)


def dot_bytes(source: Source, factors: Sequence[str], operands: Sequence[str]) -> str:
    kinds = ["u32" if dtype == "uint8" else "s32" for dtype in factors]
    body = f'asm("dp4a.{".".join(kinds)} %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));\nreturn c;'
    function = source.helper("_".join(["dot", *kinds]), "int", "unsigned a, unsigned b, int c", body)
    return call(function, *operands)


def with_bits(source: Source, dtype: DType, *operands: str) -> str:
    """`x & mask | bits`. Where ptxas joins the two itself, it loads a constant anew for each use."""
    body = 'asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));\nreturn x;'
    helper = source.helper("with_bits", "unsigned", "unsigned x, unsigned mask, unsigned bits", body)
    return f"({c_type(dtype)}){call(helper, *operands)}"


def float_operation(source: Source, name: str, dtype: DType, operands: Sequence[str], fast_math: bool) -> str:
    is_single = dtype.bits == 32
    if fast_math and is_single and (fast := _fast_float32(source, name, operands)):
        return fast
    if name in INFIX:
        return enclose(f" {INFIX[name]} ".join(operands))
    if name == "neg":
        return enclose(f"-{operands[0]}")
    if name.startswith("ieee_"):
        return call(f"__{'f' if is_single else 'd'}{name.removeprefix('ieee_')}_rn", *operands)
    if name in ("min_nan", "max_nan"):
        body = f'asm("{name[:3]}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));\nreturn a;'
        if not is_single:
            body = f"return a != a || b != b ? a + b : f{name[:3]}(a, b);"
        held = c_type(dtype)
        return call(source.helper(f"{name}_{held}", held, f"{held} a, {held} b", body), *operands)
    return call(_C_NAMES.get(name, name) + "f" * is_single, *operands)


def divide(source: Source, name: str, dtype: DType, args: Sequence[Expr], operands: Sequence[str]) -> str:
    """One of `DIVISIONS` on operands that fit `dtype`, which has 32 or 64 bits. So does the result."""
    (a, b), (x, y) = args, operands
    held, unsigned, is_quotient = c_type(dtype), unsigned_type(dtype.bits), name.endswith("div")
    is_floor = name.startswith("floor") or a.lo >= 0
    if is_floor and b.lo == b.hi > 0 and b.lo.bit_count() == 1:
        shift, mask = b.lo.bit_length() - 1, integer_literal(b.lo - 1, dtype)
        return enclose(f"{x} >> {shift}" if is_quotient else f"{x} & {mask}")
    symbol = "/" if is_quotient else "%"
    if a.lo >= 0 and b.lo >= 0:
        if max(a.hi, b.hi) <= dtypes.uint32.highest:
            unsigned = "unsigned"
        if b.lo > 0:
            return f"({held})(({unsigned}){x} {symbol} ({unsigned}){y})"
        # Without a branch, so that a loop can keep the divisor's reciprocal.
        body = f"return {'(b ? a : 0)' if is_quotient else 'a'} {symbol} max(b, ({unsigned})1);"
        label = f"{name[-3:]}_{'uint32' if unsigned == 'unsigned' else 'uint64'}"
        return f"({held})" + call(source.helper(label, unsigned, f"{unsigned} a, {unsigned} b", body), x, y)
    result = f"a {symbol} b"
    if name.startswith("floor"):
        result += f" + (a % b != 0 && (a ^ b) < 0 ? {'-1' if is_quotient else 'b'} : 0)"
    fallback = f"b ? -({unsigned})a : 0" if is_quotient else "0"
    body = f"if (b == 0 || b == -1) return {fallback};\nreturn {result};"
    if dtype.bits == 64 and not is_quotient:  # Its call is slow enough without a branch around it.
        body = f"b = b == 0 || b == -1 ? 1 : b;\nreturn {result};"
    return call(source.helper(f"{name}_{dtype}", held, f"{held} a, {held} b", body), x, y)


def _shift(source: Source, node: Op, value: str, count: str) -> str:
    dtype, amount = node.dtype, node.args[1]
    held = c_type(dtype)

    def shifted(x: str, places: str) -> str:
        widened = f"({unsigned_type(max(dtype.bits, 32))})" if node.op == "shl" else ""
        text = enclose(f"{widened * (held != 'unsigned')}{x} {INFIX[node.op]} {places}")
        return text if held == "unsigned" else f"({held}){text}"

    if amount.lo >= 0 and amount.hi < dtype.bits:
        return shifted(value, count)
    emptied = "-(x < 0)" if node.op == "shr" and dtype.is_signed else "0"
    body = f"return ({unsigned_type(dtype.bits)})n < {dtype.bits} ? {shifted('x', 'n')} : {emptied};"
    return call(source.helper(f"{node.op}_{dtype}", held, f"{held} x, {held} n", body), value, count)


def integer_operation(source: Source, node: Op, operands: Sequence[str]) -> str:
    """An operation on integers or booleans whose result has the operands' dtype."""
    name, dtype, x = node.op, node.dtype, operands[0]
    held, wide_bits = c_type(dtype), max(dtype.bits, 32)
    unsigned = unsigned_type(wide_bits)

    def result(text: str, is_signed: bool = dtype.is_signed) -> str:
        return text if dtype.bits >= 32 and is_signed == dtype.is_signed else f"({held}){text}"

    if name in DIVISIONS:
        wide = dtype if dtype.bits >= 32 else dtypes.int32
        return result(divide(source, name, wide, node.args, operands))
    if name in ("shl", "shr"):
        return _shift(source, node, *operands)
    if name in ("bit_and", "bit_or", "bit_xor"):
        return result(enclose(f" {INFIX[name]} ".join(operands)))
    if name[:3] in ("min", "max"):
        return result(call(name[:3], *(f"(int){o}" if dtype.bits < 32 else o for o in operands)))
    if name == "bit_not":
        return enclose(f"!{x}") if dtype.kind == "bool" else result(enclose(f"~{x}"))
    if name in ("popcount", "clz"):
        function = ("__popc" if name == "popcount" else "__clz") + "ll" * (dtype.bits == 64)
        padding = f" - {wide_bits - dtype.bits}" if name == "clz" and dtype.bits < 32 else ""
        return f"({held})({call(function, to_bits(x, dtype))}{padding})"
    if name == "abs":
        # ptxas takes the result of abs.s32 for positive, even that of the least integer, so it must see none.
        register = "l" if wide_bits == 64 else "r"
        negate = f'asm("neg.s{wide_bits} %0, %0;" : "+{register}"(negated));'
        body = f"{unsigned} negated = x; {negate} return min(negated, ({unsigned})x);"
        return call(source.helper(f"abs_{dtype}", held, f"{held} x", body), x) if dtype.is_signed else x
    # Unsigned arithmetic wraps; signed overflow would be undefined.
    terms = [operand if held == unsigned else f"({unsigned}){operand}" for operand in operands]
    if name == "neg":
        return result(enclose(f"-{terms[0]}"), False)
    if name == "fma":
        return result(enclose("{} * {} + {}".format(*terms)), False)
    return result(enclose(f" {INFIX[name]} ".join(terms)), False)
