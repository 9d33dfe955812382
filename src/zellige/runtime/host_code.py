"""Python source for what a call computes on the host: shapes, grids and conditions.

Only generated identifiers and numbers enter the source. Everything else, users' names and messages
included, is handed to it as an object.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from zellige import dtypes
from zellige.dtypes import DType, index
from zellige.errors import UnsupportedError
from zellige.ir import Const, Expr, Op, Sum, Var, build

_LOGIC = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "and", "or": "or"}
_EXACT = {"mul": "*", "floordiv": "//", "floormod": "%", "bit_xor": "^"}
_UFUNCS = {
    **dict.fromkeys(("add", "ieee_add"), "add"),
    **dict.fromkeys(("sub", "ieee_sub"), "subtract"),
    **dict.fromkeys(("mul", "ieee_mul"), "multiply"),
    **{"div": "divide", "truncmod": "fmod", "neg": "negative", "round": "rint", "pow": "power"},
    **{"min": "fmin", "max": "fmax", "min_nan": "minimum", "max_nan": "maximum"},
    **{"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"},
}
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda a: a**-0.5,
    "exp10": lambda a: 10**a,
    "erf": math.erf,
}


def convert(value: Any, dtype: DType) -> Any:
    """The Python number that `value` becomes as a `dtype`."""
    constant = build.const(value, dtype)
    assert isinstance(constant, Const)
    return constant.value


def as_tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _apply(node: Op, *values: Any) -> Any:
    """An operation on fixed-width numbers, which Python's own operators would get wrong."""
    source = node.args[0].dtype
    if node.op == "cast":
        return convert(values[0], node.dtype)
    if node.op in ("popcount", "clz"):
        bits = values[0] % (1 << source.bits)
        return bits.bit_count() if node.op == "popcount" else source.bits - bits.bit_length()
    if node.op != "reinterpret" and not source.is_float:
        if node.op in ("floordiv", "floormod") and not values[1]:
            return 0
        folded = build.op(node.op, *(build.const(value, source) for value in values))
        if not isinstance(folded, Const):
            raise UnsupportedError(f"{node.op} of {source} cannot be computed outside T.Kernel")
        return folded.value

    import numpy as np

    if node.op == "reinterpret":
        return np.array(values[0], source.as_numpy()).view(node.dtype.as_numpy()).item()
    function = _COMPOSITES.get(node.op) or getattr(np, _UFUNCS.get(node.op, node.op))
    with np.errstate(all="ignore"):
        return convert(float(function(*map(np.float64, values))), node.dtype)


class HostCode:
    """One Python function under construction."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self._objects: dict[str, Any] = {}
        self._names: dict[object, str] = {}

    def name(self, node: object) -> str:
        """The local that holds a variable's value or a buffer's address."""
        return self._names.setdefault(node, f"{'v' if isinstance(node, Var) else 'p'}{len(self._names)}")

    def refer(self, value: object) -> str:
        """A global that holds `value`."""
        name = f"g{len(self._objects)}"
        self._objects[name] = value
        return name

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        length = len(self._lines)
        self._depth += 1
        yield
        if len(self._lines) == length:
            self.line("pass")
        self._depth -= 1

    def expr(self, expr: Expr) -> str:
        """Source that needs no further parentheses."""
        match expr:
            case Const(value):
                return self.refer(value) if expr.dtype.is_float else f"({value!r})"
            case Var():
                return self.name(expr)
            case Sum(terms, offset):
                parts = [self.expr(atom) + (f" * {c}" if c != 1 else "") for atom, c in terms]
                return f"({' + '.join([*parts, str(offset)] if offset else parts)})"
            case Op(name, (a, b)) if name in _LOGIC:
                return f"({self.expr(a)} {_LOGIC[name]} {self.expr(b)})"
            case Op("not", (a,)):
                return f"(not {self.expr(a)})"
            case Op("select", (condition, a, b)):
                return f"({self.expr(a)} if {self.expr(condition)} else {self.expr(b)})"
            case Op("min" | "max" as name, (a, b)) if expr.dtype.is_integer:
                return f"{name}({self.expr(a)}, {self.expr(b)})"
            case Op(name, (a, b)) if expr.dtype == index and name in _EXACT:
                text = f"{self.expr(a)} {_EXACT[name]} {self.expr(b)}"
                may_trap = name in ("floordiv", "floormod") and b.lo <= 0 <= b.hi
                return f"({text} if {self.expr(b)} else 0)" if may_trap else f"({text})"
            case Op("cast", (a,)) if a.dtype.is_integer and expr.dtype.is_integer:
                if build.fits(a, expr.dtype):
                    return self.expr(a)
                return f"{self.refer(dtypes.wrap)}({self.expr(a)}, {self.refer(expr.dtype)})"
            case Op(_, args):
                return f"{self.refer(_apply)}({self.refer(expr)}, {', '.join(map(self.expr, args))})"
        raise UnsupportedError(
            f"{expr} reads a tensor outside T.Kernel", hint="move the read into the kernel, or pass a scalar"
        )

    def finish(self, parameters: str) -> Callable[..., Any]:
        source = "\n".join([f"def launch({parameters}):", *(self._lines or ["    pass"])])
        exec(compile(source, "<zellige launcher>", "exec"), self._objects)
        return self._objects["launch"]


def evaluator(expr: Expr) -> Callable[[dict[Var, Any]], Any]:
    """A function that computes `expr` from the values of its variables."""
    if isinstance(expr, Const):
        return lambda values: expr.value
    if isinstance(expr, Var):
        return lambda values: values[expr]
    code = HostCode()
    for var in sorted(expr.vars, key=lambda var: var.key):
        code.line(f"{code.name(var)} = values[{code.refer(var)}]")
    code.line(f"return {code.expr(expr)}")
    return code.finish("values")
