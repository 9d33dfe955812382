"""Scalar operations on floats and fixed-width integers, as C++ without undefined behaviour."""

import math
from collections.abc import Sequence

from zellige import dtypes
from zellige.cuda.emit.formats import UNSIGNED, c_type, integer_literal, literal, to_bits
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
_QUICK_DIVISION = """float r;
asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(y));
float const guess = __fmul_rn(x, r), better = fmaf(fmaf(y, guess, -x), -r, guess);
return fabsf(better) > 0.0f ? better : guess;"""
"""One correction of an approximate quotient. It is NaN at infinities, where the first guess is right."""


def _approximate(source: Source, name: str, x: str) -> str:
    return source.instruction(name, f"{name}.approx{'.ftz' * (name != 'tanh')}.f32 %0, %0", "float", x=x)


def _fast_float32(source: Source, name: str, x: str, y: str) -> str | None:
    if name in _APPROXIMATE:
        return _approximate(source, _APPROXIMATE[name], x)
    if name == "div":
        return enclose(f"{x} * {_approximate(source, 'rcp', y)}")
    if name in ("exp", "exp10"):
        return _approximate(source, "ex2", f"{x} * {literal(math.log2(_BASES[name]), dtypes.float32)}")
    if name in ("log", "log10"):
        scale = literal(1 / math.log2(_BASES[name]), dtypes.float32)
        return enclose(f"{_approximate(source, 'lg2', x)} * {scale}")
    return None


def dot_bytes(source: Source, factors: Sequence[str], *operands: str) -> str:
    kinds = ["u32" if dtype == "uint8" else "s32" for dtype in factors]
    body = f'asm("dp4a.{".".join(kinds)} %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));\nreturn c;'
    return source.helper(f"int dot_{'_'.join(kinds)}(unsigned a, unsigned b, int c)", body, *operands)


def with_bits(source: Source, x: str, mask: str, bits: str) -> str:
    """`x & mask | bits`. Where ptxas joins the two itself, it loads a constant anew for each use."""
    ptx = "lop3.b32 %0, %0, %1, %2, 0xea"
    return source.instruction("with_bits", ptx, "unsigned", x=x, mask=mask, bits=bits)


def float_operation(source: Source, node: Op, operands: Sequence[str], fast_math: bool) -> str:
    name, is_single, x, y = node.op, node.dtype.bits == 32, operands[0], operands[-1]
    if node.attr == "quick" and not fast_math:
        return source.helper("float quick_div(float x, float y)", _QUICK_DIVISION, x, y)
    if node.attr == "whole" and fast_math:
        # These approximate instructions scale an operand first, if its size asks for that.
        ptx = "div.full.f32 %0, %0, %1" if name == "div" else f"{name}.approx.f32 %0, %1"
        return source.instruction(f"whole_{name}", ptx, "float", x=x, y=y)
    if (fast_math or node.attr == "fast") and is_single and (fast := _fast_float32(source, name, x, y)):
        return fast
    if name in INFIX:
        return enclose(f"{x} {INFIX[name]} {y}")
    if name == "neg":
        return enclose(f"-{x}")
    if name.startswith("ieee_"):
        return call(f"__{'f' if is_single else 'd'}{name.removeprefix('ieee_')}_rn", x, y)
    if name in ("min_nan", "max_nan") and is_single:
        return source.instruction(f"{name}_float", f"{name[:3]}.NaN.f32 %0, %0, %1", "float", a=x, b=y)
    if name in ("min_nan", "max_nan"):
        body = f"return a != a || b != b ? a + b : f{name[:3]}(a, b);"
        return source.helper(f"double {name}_double(double a, double b)", body, x, y)
    return call(_C_NAMES.get(name, name) + "f" * is_single, *operands)


def divide(source: Source, name: str, dtype: DType, args: Sequence[Expr], operands: Sequence[str]) -> str:
    """One of `DIVISIONS` on operands that fit `dtype`, which has 32 or 64 bits. So does the result."""
    (a, b), (x, y) = args, operands
    held, unsigned, is_quotient = c_type(dtype), UNSIGNED[dtype.bits], name.endswith("div")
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
        return f"({held})" + source.helper(f"{unsigned} {label}({unsigned} a, {unsigned} b)", body, x, y)
    result = f"a {symbol} b"
    if name.startswith("floor"):
        result += f" + (a % b != 0 && (a ^ b) < 0 ? {'-1' if is_quotient else 'b'} : 0)"
    fallback = f"b ? -({unsigned})a : 0" if is_quotient else "0"
    body = f"if (b == 0 || b == -1) return {fallback};\nreturn {result};"
    if dtype.bits == 64 and not is_quotient:  # Its call is slow enough without a branch around it.
        body = f"b = b == 0 || b == -1 ? 1 : b;\nreturn {result};"
    return source.helper(f"{held} {name}_{dtype}({held} a, {held} b)", body, x, y)


def _shift(source: Source, node: Op, value: str, count: str) -> str:
    dtype, amount = node.dtype, node.args[1]
    held = c_type(dtype)

    def shifted(x: str, places: str) -> str:
        widened = f"({UNSIGNED[max(dtype.bits, 32)]})" if node.op == "shl" else ""
        text = enclose(f"{widened * (held != 'unsigned')}{x} {INFIX[node.op]} {places}")
        return text if held == "unsigned" else f"({held}){text}"

    if amount.lo >= 0 and amount.hi < dtype.bits:
        return shifted(value, count)
    emptied = "-(x < 0)" if node.op == "shr" and dtype.is_signed else "0"
    body = f"return ({UNSIGNED[dtype.bits]})n < {dtype.bits} ? {shifted('x', 'n')} : {emptied};"
    return source.helper(f"{held} {node.op}_{dtype}({held} x, {held} n)", body, value, count)


def integer_operation(source: Source, node: Op, operands: Sequence[str]) -> str:
    """An operation on integers or booleans whose result has the operands' dtype."""
    name, dtype, x = node.op, node.dtype, operands[0]
    held, wide_bits = c_type(dtype), max(dtype.bits, 32)
    unsigned = UNSIGNED[wide_bits]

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
    if name in ("not", "bit_not"):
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
        return source.helper(f"{held} abs_{dtype}({held} x)", body, x) if dtype.is_signed else x
    # Unsigned arithmetic wraps; signed overflow would be undefined.
    terms = [operand if held == unsigned else f"({unsigned}){operand}" for operand in operands]
    if name == "neg":
        return result(enclose(f"-{terms[0]}"), False)
    if name == "fma":
        return result(enclose("{} * {} + {}".format(*terms)), False)
    return result(enclose(f" {INFIX[name]} ".join(terms)), False)
