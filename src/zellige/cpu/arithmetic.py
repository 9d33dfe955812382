"""Integer arithmetic and conversions in terms of the instructions that LLVM and MLIR share, by LLVM's names.

An instruction may trap or be undefined where our operation is not, as when it divides by zero. `spelled`
guards those cases, so what an unused lane holds does no harm. Narrow floats are only reinterpreted here.
"""

from collections.abc import Callable

from zellige import dtypes
from zellige.dtypes import DType, bool_, int32, uint8
from zellige.ir import Const, Expr, Op, build, ops
from zellige.ir.build import cast, const, reinterpret, select
from zellige.passes.narrow_floats import op

_ON_INTEGERS = {
    **{prefix + name: name for name in ("add", "sub", "mul") for prefix in ("", "ieee_")},
    **{prefix + name: name for name in ("and", "or", "xor") for prefix in ("", "bit_")},
}
_ON_BOOLEANS = _ON_INTEGERS | {"add": "or", "mul": "and", "max": "or", "min": "and"}


def unguarded(name: str, *args: Expr, to: DType | None = None) -> Expr:
    """The instruction `name`, in which `?` stands for `s` or `u`."""
    return Op("instruction", args, to or args[0].dtype, attr=name.replace("?", "us"[args[0].dtype.is_signed]))


def on_integers(name: str, dtype: DType) -> str | None:
    extreme = "us"[dtype.is_signed] + name[:3] if name[:3] in ("min", "max") else None
    return (_ON_BOOLEANS if dtype == bool_ else _ON_INTEGERS).get(name, extreme)


def instruction(node: Op) -> str | None:
    """The instruction, or the predicate of the comparison, that means just what `node` does."""
    name, source, to, last = node.op, node.args[0].dtype, node.dtype, node.args[-1]
    sign = "us"[source.is_signed]
    match name:
        case "instruction":
            return node.attr
        case _ if name in ops.COMPARISONS and source.is_float:
            return "une" if name == "ne" else f"o{name}"
        case _ if name in ops.COMPARISONS:
            return name if name in ("eq", "ne") else sign + name
        case "shl" | "shr" if isinstance(last, Const) and 0 <= last.value < source.bits:
            return "shl" if name == "shl" else "ashr" if source.is_signed else "lshr"
        case "cast" | "reinterpret" if bool_ in (source, to) or to.bits == 4:
            return None
        case "reinterpret":
            return "bitcast"
        case "cast" if source.is_float:
            return ("fptrunc" if to.bits < source.bits else "fpext") if to.is_float else None
        case "cast" if to.is_float:
            return f"{sign}itofp"
        case "cast":
            return "trunc" if to.bits < source.bits else "sext" if source.is_signed else "zext"
    return None if source.is_float else on_integers(name, source)


def spelled(*args: Expr, name: str, to: DType) -> Expr:
    """A conversion, or an operation on integers other than a count of bits, that has no `instruction`."""
    if name in ("cast", "reinterpret"):
        return _converted(args[0], to) if name == "cast" else _reinterpreted(args[0], to)
    return _FORMULAS[name](*args)


def _converted(value: Expr, to: DType) -> Expr:
    """LLVM's own saturating conversions are scalar code on x86."""
    if bool_ in (value.dtype, to):
        return op("ne", value, 0) if to == bool_ else select(value, const(1, to), const(0, to))
    wide, beyond = int32 if to.bits < 32 else to, const(float(to.highest + 1), value.dtype)
    inside = select(op("lt", value, beyond), op("max_nan", value, to.lowest), const(0, value.dtype))
    whole = cast(unguarded("fptosi" if wide.is_signed else "fptoui", inside, to=wide), to)
    return select(op("le", beyond, value), const(to.highest, to), whole)


def _reinterpreted(value: Expr, to: DType) -> Expr:
    if value.dtype == bool_:
        return reinterpret(cast(value, uint8), to)
    byte = reinterpret(value, uint8)
    return cast(byte, to) if to == bool_ else unguarded("bitcast", op("bit_and", byte, 0xF), to=to)


def _shift(name: str, a: Expr, count: Expr) -> Expr:
    bits = a.dtype.bits
    is_small = op("lt", cast(count, dtypes.unsigned(bits)), bits)
    shifted = unguarded(name, a, select(is_small, count, const(bits - 1, a.dtype)))
    return shifted if name == "ashr" else select(is_small, shifted, const(0, a.dtype))


def _divided(a: Expr, b: Expr, floors: bool) -> tuple[Expr, Expr]:
    """The quotient and the remainder. Dividing by 0 traps, and so does dividing the least integer by -1."""
    if isinstance(b, Const) and b.lo > 0 and b.lo.bit_count() == 1 and (floors or a.lo >= 0):
        return op("shr", a, b.lo.bit_length() - 1), op("bit_and", a, b.lo - 1)
    by_zero, negates = op("eq", b, 0), op("eq", b, -1) if a.dtype.is_signed else build.FALSE
    safe = select(build.any_of((by_zero, negates)), const(1, a.dtype), b)
    quotient, rest = unguarded("?div", a, safe), unguarded("?rem", a, safe)
    if floors and min(a.lo, b.lo) < 0:
        is_high = build.all_of((op("ne", rest, 0), op("lt", op("bit_xor", rest, b), 0)))
        quotient = op("sub", quotient, cast(is_high, a.dtype))
        rest = select(is_high, op("add", rest, b), rest)
    return select(by_zero, const(0, a.dtype), select(negates, op("neg", a), quotient)), rest


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "neg": lambda a: op("sub", const(0, a.dtype), a),
    "abs": lambda a: op("max", a, op("neg", a)) if a.dtype.is_signed else a,
    **dict.fromkeys(("not", "bit_not"), lambda a: op("bit_xor", a, -1)),
    "shl": lambda a, count: _shift("shl", a, count),
    "shr": lambda a, count: _shift("ashr" if a.dtype.is_signed else "lshr", a, count),
    "floordiv": lambda a, b: _divided(a, b, True)[0],
    "floormod": lambda a, b: _divided(a, b, True)[1],
    "truncdiv": lambda a, b: _divided(a, b, False)[0],
    "truncmod": lambda a, b: _divided(a, b, False)[1],
    "fma": lambda a, b, c: op("add", op("mul", a, b), c),
}
