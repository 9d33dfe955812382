"""`Value`: the Python object that stands for a run-time scalar while a program is traced."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from zellige import dtypes
from zellige.dtypes import DType, index
from zellige.errors import DTypeError, ProgramError, calling_line
from zellige.ir import Const, Expr, Var, arith, build
from zellige.language import bytecode, scalars, tracer, types
from zellige.language.checked import IDENTITY
from zellige.language.scalars import Operand, Scalar
from zellige.language.sources import is_ours
from zellige.language.tracer import Site
from zellige.language.unknown import Traced

if TYPE_CHECKING:
    from zellige.language.arrays import Array

_LARGEST_EXPRESSION = 200
"""A larger one is bound to a variable, so that no walk over it meets Python's recursion limit."""


class Element(NamedTuple):
    """`array[indices]`, as a place."""

    array: Array
    indices: tuple[Any, ...]
    name: str | None = None
    """The name that its value was assigned to, as in `name = array[indices]`."""


def _refuse_unchecked_identity(code: CodeType) -> None:
    """Python calls some functions by itself, such as properties, so `identity` cannot check them."""
    is_checked = IDENTITY in code.co_freevars or is_ours(code.co_filename)
    if not is_checked and bytecode.asks_is_true(code) and tracer.active.get():
        raise ProgramError(
            f"{code.co_name} makes a run-time condition, which its `is True` or `is False` would never match",
            hint="use the condition itself, or decorate the function with @T.macro",
        )


def _operator(function: Callable[[str, Operand, Operand], Scalar], name: str, swap: bool = False) -> Any:
    def method(self: Value, other: Any) -> Any:
        if not is_scalar(other):
            if isinstance(other, numbers.Number) or hasattr(type(other), "__dlpack__"):
                operand(other)  # Refuses it, where `==` would fall back on identity.
            return NotImplemented
        if name in ("div", "floordiv", "floormod") and (swap or isinstance(other, Value)):
            tracer.note(ZeroDivisionError)
        elif function is scalars.compare:
            _refuse_unchecked_identity(sys._getframe(1).f_code)
        left, right = self.scalar, operand(other)
        return Value(function(name, right, left) if swap else function(name, left, right))

    return method


def _both_ways(name: str) -> tuple[Any, Any]:
    return _operator(scalars.binary, name), _operator(scalars.binary, name, swap=True)


class Value(Traced):
    """A scalar that is known only when the kernel runs. Operators on it build the program.

    It is a snapshot: a later store to a buffer that it was read from does not change it.
    """

    __slots__ = ("_scalar", "_site", "element")

    def __init__(self, scalar: Scalar, element: Element | None = None) -> None:
        if scalar.expr.size > _LARGEST_EXPRESSION and (now := tracer.active.get()) and now.launch:
            scalar = _bound(scalar, now.site, "part")
        self._scalar, self.element = scalar, element
        if element is not None:
            tracer.note(IndexError)
        reads = scalar.expr.buffers or (scalar.exact is not None and scalar.exact.buffers)
        self._site = tracer.current("reading a buffer").site if reads else None

    @property
    def scalar(self) -> Scalar:
        if (site := self._site) is None:
            return self._scalar
        now = tracer.current("a loaded value")
        if not site.scope.is_open:
            message = f"{self!r} is used after the loop or branch that read it has ended"
            hint = "keep the value in a T.alloc_var that is allocated before the scope"
            raise ProgramError(message, notes=[f"that scope starts at {site.scope.span}"], hint=hint)
        if site.epoch != now.epoch:
            if not any(scope.kind == "kernel" for scope in site.scope.outwards()):
                hint = "move the read into the kernel"
                raise ProgramError(f"{self!r} reads memory outside any T.Kernel", hint=hint)
            self._scalar, self._site = _bound(self._scalar, site, "saved"), None
        return self._scalar

    @property
    def dtype(self) -> types.dtype:
        return types.public(self._scalar.dtype)

    @property
    def value(self) -> Any:
        """The number, if this is a constant."""
        constant = self._scalar.exact or self._scalar.expr
        if not isinstance(constant, Const):
            raise ProgramError(
                f"{self!r} is known only at run time, but Python needs its value now",
                hint="range() and T.serial give run-time indices; to index a Python list, "
                "loop over a list or enumerate(...)",
            )
        return self._scalar.expr.value if self.dtype == dtypes.uint64 else constant.value  # type: ignore[attr-defined]

    @property
    def is_constant(self) -> bool:
        return isinstance(self._scalar.exact or self._scalar.expr, Const)

    def astype(self, dtype: Any) -> Value:
        """This value, converted to `dtype`."""
        return Value(scalars.cast(self.scalar, dtypes.parse(dtype)))

    def __repr__(self) -> str:
        return repr(self._scalar.exact if self._scalar.exact and self._site is None else self._scalar.expr)

    def __format__(self, style: str) -> str:
        if self.is_constant:
            return format(self.value, style)
        tracer.note(str)
        return repr(self)

    def __bool__(self) -> bool:
        if self.is_constant:
            return bool(self.value)
        message = f"the truth of {self!r} is known only at run time, but Python needs it now"
        hint = "use T.min and T.max instead of min and max; in a helper function, use T.if_then_else, & and |"
        raise tracer.uncatchable(ProgramError(message, hint=f"{hint}, or decorate it with @T.macro"))

    def __index__(self) -> int:
        if self.dtype.is_float:
            raise DTypeError(f"expected an integer, got the {self.dtype} {self!r}")
        try:
            return int(self.value)
        except ProgramError as error:
            raise tracer.uncatchable(error) from None

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        if not self.is_constant:
            message = f"{self!r} is known only at run time, but Python needs its value now"
            hint = "use T.float32(x) instead of float(x), and T.exp and its kin instead of the module math"
            raise ProgramError(message, hint=hint)
        return float(self.value)

    def __getitem__(self, position: Any) -> Value:
        return self._array_of_one()[position]

    def __setitem__(self, position: Any, value: Any) -> None:
        self._array_of_one()[position] = value

    def _array_of_one(self) -> Any:
        if self.element is None or not self.element.array.is_variable:
            raise ProgramError(f"{self!r} is a scalar, so it cannot be subscripted")
        return self.element.array

    def _depends_on(self, ended: set[Var]) -> bool:
        """Whether it needs one of these variables, or a load in a scope that has closed."""
        is_late = self._site is not None and not self._site.scope.is_open
        return is_late or not ended.isdisjoint(self._scalar.expr.vars)

    def __hash__(self) -> int:
        if self.is_constant:
            return hash(self.value)
        # Outside a trace it is a T.dynamic size, which may be the key of a cache of programs.
        caller = sys._getframe(1)
        if tracer.active.get() or bytecode.flow_of(caller.f_code).tests_a_literal(caller.f_lasti):
            message = f"{self!r} is known only at run time, so Python cannot look it up in a set or a dict"
            hint = "compare it with ==, or keep the table in a buffer"
            raise tracer.uncatchable(ProgramError(message, calling_line(), hint=hint))
        return id(self) >> 4

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("floormod")
    __and__, __rand__ = _both_ways("bit_and")
    __or__, __ror__ = _both_ways("bit_or")
    __xor__, __rxor__ = _both_ways("bit_xor")
    __lshift__, __rlshift__ = _both_ways("shl")
    __rshift__, __rrshift__ = _both_ways("shr")
    __lt__, __gt__ = _operator(scalars.compare, "lt"), _operator(scalars.compare, "lt", swap=True)
    __le__, __ge__ = _operator(scalars.compare, "le"), _operator(scalars.compare, "le", swap=True)
    __eq__, __ne__ = _operator(scalars.compare, "eq"), _operator(scalars.compare, "ne")

    def __divmod__(self, divisor: Any) -> tuple[Value, Value]:
        return self // divisor, self % divisor

    def __round__(self, digits: Any = None) -> NoReturn:
        raise DTypeError("Python's round cannot take a run-time value", hint="use T.round")

    def __pow__(self, exponent: Any) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Value:
        return power(base, self)

    def __neg__(self) -> Value:
        return Value(scalars.negate(self.scalar))

    def __abs__(self) -> Value:
        return Value(scalars.absolute(self.scalar))

    def __invert__(self) -> Value:
        return Value(scalars.invert(self.scalar))

    def __pos__(self) -> Value:
        return Value(self.scalar)


Number = Value | int | float
Integer = Value | int
Function = TypeVar("Function", bound=Callable[..., Any])


def is_scalar(value: object) -> bool:
    return isinstance(value, Value | int | float | numbers.Real) or type(value).__name__ == "bool"


def operand(value: Any) -> Operand:
    """The scalar behind a `Value`, or a plain Python number."""
    if isinstance(value, Value):
        return value.scalar
    if type(value) in (int, float, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value).__name__ == "bool":
        return bool(value)
    if isinstance(value, tuple | list):
        hint = "a loop or a grid has one index for each extent; unpack them, as in `for i, j in ...`"
        raise DTypeError(f"expected a scalar, got a {type(value).__name__} of {len(value)}", hint=hint)
    if hasattr(value, "shape") and type(value).__module__.startswith("zellige"):
        hint = "index it, in a T.Parallel loop to reach every element"
        raise DTypeError(f"expected a scalar, got {value!r}", hint=hint)
    hint = "pass a number, or an element such as x[i]"
    raise DTypeError(f"expected a scalar, got {type(value).__name__}", hint=hint)


def scalar(value: Any) -> Scalar:
    return scalars.lift(operand(value))


def to_expr(value: Any, dtype: DType) -> Expr:
    return scalars.convert(operand(value), dtype).expr


def to_condition(value: Any) -> Expr:
    return scalars.truth(operand(value))


def to_index(value: Any, what: str = "an index") -> Expr:
    """The exact integer that a subscript or an extent stands for."""
    if type(value) is int:
        return arith.lift(value)
    if (number := scalar(value)).dtype.is_float:
        hint = "use // instead of /, or cast it with T.int32"
        raise DTypeError(f"{what} must be an integer, got the {number.dtype} {value!r}", hint=hint)
    return number.exact or build.cast(number.expr, index)


def to_constant(value: Any, what: str) -> int:
    if (expr := to_index(value, what)).lo != expr.hi:
        raise ProgramError(f"{what} must be known at compile time, got {value!r}")
    return expr.lo


def from_expr(expr: Expr) -> Value:
    return Value(scalars.typed(expr))


def counting(expr: Expr, dtype: DType = dtypes.int32) -> Value:
    """A counter, or arithmetic on counters, which stays a `Value` even if it is constant."""
    return Value(scalars.of_index(expr, dtype))


def from_index(expr: Expr) -> Any:
    """An index as the user sees it: a Python integer if it is constant."""
    if isinstance(expr, Const):
        return expr.value
    is_wide = any(var.dtype.is_integer and var.hi > dtypes.uint32.highest for var in expr.vars)
    return counting(expr, dtypes.int64 if is_wide else dtypes.int32)


def _bound(value: Scalar, site: Site, name: str) -> Scalar:
    span = tracer.current().span()
    return scalars.bound(value, lambda expr: site.bind(expr, name, span))


def pin(value: Any, name: str = "value") -> Any:
    """`value`, worked out here and now under `name`. A constant int32 becomes a Python integer."""
    if not isinstance(value, Value):
        return value
    if value.is_constant:
        return value.value if value.dtype == dtypes.int32 else value
    if (now := tracer.active.get()) is None or now.launch is None:
        return value
    element = value.element
    if element is not None and any(isinstance(i, Value) and i._site for i in element.indices):
        element = element._replace(indices=tuple(map(Value, map(scalar, element.indices))))
    return Value(_bound(value.scalar, now.site, name), element)


def power(base: Any, exponent: Any) -> Value:
    x, y = operand(base), operand(exponent)
    dtype = scalars.common_dtype(x, y)
    if type(y) is int and 0 <= y <= 64:
        result: Operand = scalars.convert(1, dtype)
        for position, bit in enumerate(f"{y:b}" if y else ""):
            result = scalars.binary("mul", result, result) if position else scalars.convert(x, dtype)
            if position and bit == "1":
                result = scalars.binary("mul", result, x)
        return Value(scalars.lift(result))
    if not dtype.is_float:
        hint = "cast the base to a float, or use << for a power of two"
        raise DTypeError(f"a power of {dtype} needs a constant exponent from 0 to 64", hint=hint)
    return Value(scalars.binary("pow", x, y))


_symbols: dict[tuple[str, DType], Value] = {}


def is_symbol(var: Var) -> bool:
    return any(each.scalar.exact is var for each in list(_symbols.values()))


def symbol(name: str, dtype: DType) -> Value:
    """The dynamic size called `name`. Equal names give one symbol."""
    if (name, dtype) not in _symbols:
        var = Var(name, index, (0, min(dtype.highest, index.highest)))
        # Ordered by name, so that a program prints alike whichever symbols were made before it.
        var.key = (1, -1, name, str(dtype))
        _symbols.setdefault((name, dtype), counting(var, dtype))
    return _symbols[name, dtype]


def named(name: str, doc: str, function: Function) -> Function:
    """`function` as if it were defined under that name, for `help` and for the errors of a wrong call."""
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function
