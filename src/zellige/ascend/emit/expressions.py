"""Expressions, for all the iterations of a `Parallel` at once. Outside one, every value is a scalar.

In `for i, j in parallel(8, 64)`, the value of `a[i, j] * s[i]` is a tensor with the axes `(i, j)`; `s[i]`
has the axis `i` alone, and is broadcast where it meets the other. Both arms of a choice are computed, so
no operation or load may fail on any iteration.
"""

import functools

import numpy as np

from zellige import dtypes
from zellige.ascend import numbers
from zellige.ascend.emit.text import Axes, Size, Text, Value, shape_of, shaped
from zellige.ascend.target import Chip
from zellige.dtypes import DType, bool_, index
from zellige.ir import Const, Expr, Load, Op, Sum, Var, build, walk
from zellige.passes.narrow_floats import op


class Expressions(Text):
    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self.chip = chip
        self.lanes: Axes = ()
        """The counters whose iterations run at once. One that has become a loop is in `known`."""

    def load(self, element: Load) -> Value:
        raise NotImplementedError

    def type_of(self, dtype: DType) -> str:
        return "i1" if dtype == bool_ else numbers.element_type(dtype, self.chip)

    def axes_of(self, *exprs: Expr) -> Axes:
        used = {var for expr in exprs for var in expr.vars}
        used.update(*(self.known[var].axes for var in used if var in self.known))
        return tuple(axis for axis in self.lanes if axis in used)

    def named(self, value: Value, like: Expr | DType) -> Var:
        """A variable that stands for `value`."""
        var = build.var_like(like, "value") if isinstance(like, Expr) else Var("value", like)
        self.known[var] = value
        return var

    def read_now(self, expr: Expr) -> Expr:
        """`expr` on what memory holds at this point."""
        return walk.load_rewriter(lambda element: self.named(self.value(element), element))(expr)

    def size(self, expr: Expr) -> Size:
        return expr.lo if isinstance(expr, Const) else self.index(expr)

    def index(self, expr: Expr) -> str:
        return self.pure(f"arith.index_cast {self.value(expr)} to $", "index").name

    def value(self, expr: Expr) -> Value:
        if expr not in self.known:
            self.known[expr] = self._counter(expr) if isinstance(expr, Var) else self._computed(expr)
        value = self.known[expr]
        axes = tuple(axis for axis in value.axes if axis in self.lanes)
        if axes == value.axes:
            return value
        starts = [0 if axis in axes else self.index(axis) for axis in value.axes]
        sizes = [axis.hi + 1 if axis in axes else None for axis in value.axes]
        return self.extract(value, starts, sizes)._replace(axes=axes)

    def _counter(self, axis: Var) -> Value:
        assert axis in self.lanes, f"{axis} has no value"
        text = (
            'linalg.generic {indexing_maps = [affine_map<(d) -> (d)>], iterator_types = ["parallel"]} '
            f"outs({self.empty('i32', shape_of((axis,)))}) {{ ^body(%unused: i32): "
            "%place = linalg.index 0 : index %number = arith.index_cast %place : index to i32 "
            "linalg.yield %number : i32 } -> $"
        )
        return self.pure(text, "i32", shape_of((axis,)), (axis,))

    def integer(self, expr: Expr, dtype: DType) -> Expr:
        """An index as an ordinary integer. Other expressions stay as they are."""
        if expr.dtype != index:
            return expr
        if isinstance(expr, Const):
            return build.const(expr.value, dtype)
        value = self.value(expr)
        held = Var("index", dtypes.parse(f"int{value.element[1:]}"), (expr.lo, expr.hi))
        self.known[held] = value
        return build.cast(held, dtype)

    def _computed(self, expr: Expr) -> Value:
        dtype = numbers.index_type(expr) if expr.dtype == index else expr.dtype
        match expr:
            case Const(number):
                element = self.type_of(dtype)
                if dtype.is_float:
                    code = int(np.array(number).astype(dtype.as_numpy()).view(f"u{dtype.bytes}"))
                    return self.constant(code if element == "i8" else hex(code), element)
                return self.constant(int(number), element)
            case Load():
                return self.load(expr)
            case Sum(terms, offset):
                # Scalars are added first. Parts may wrap, since the whole does not.
                parts = [build.const(offset, dtype)] * bool(offset)
                for atom, weight in sorted(terms, key=lambda term: len(self.axes_of(term[0]))):
                    part = self.integer(atom, dtype)
                    parts.append(part if weight == 1 else op("mul", part, weight))
                return self.value(functools.reduce(functools.partial(op, "add"), parts))
        assert isinstance(expr, Op)
        if "." in expr.op:
            return self._operation(expr)
        if indices := [part for part in (expr, *expr.args) if part.dtype == index]:
            integers = numbers.index_type(*indices)
            args = [self.integer(arg, integers) for arg in expr.args]
            return self.value(build.cast(args[0] if expr.op == "cast" else build.op(expr.op, *args), dtype))
        return self._operation(expr) if expr.op == "select" else self.value(numbers.spelled(expr, self.chip))

    def _operation(self, node: Op) -> Value:
        values, element = list(map(self.value, node.args)), self.type_of(node.dtype)
        axes = tuple(axis for axis in self.lanes if any(axis in value.axes for value in values))
        values = [self.spread(value, axes) for value in values]
        # The scalar unit has none of these, and the compiler would leave them as they are.
        is_lifted = not axes and node.op.startswith("math.")
        if is_lifted:
            values = [self.into_new("fill -> $", value, (1,)) for value in values]
        first, names = values[0], ", ".join(value.name for value in values)
        if node.op == "select":
            text = f"arith.select {names} : {first.type}, $"
        elif len(values) > 1 or node.dtype == node.args[0].dtype:
            text = f"{node.op} {names} : {first.type}"
        elif first.element == element:
            return first
        else:
            text = f"{node.op} {first} to $"
        result = self.pure(text, element, first.shape, axes)
        return self.extract(result, (0,), (None,)) if is_lifted else result

    def fold(self, name: str, term: Expr, over: Axes) -> Expr:
        """`term`, combined along these axes by the operation `name`."""
        dtype = term.dtype
        if not over:
            return term
        if dtype.bits < 32:
            wide = build.cast(term, dtypes.float32 if dtype.is_float else dtypes.int32)
            return build.cast(self.fold(name, wide, over), dtype)
        if dtype.is_float and name in ("min", "max"):
            # Order the numbers as integers, and put NaN last, where it is the result only if all are.
            last = build.reduction_identity(name, dtypes.int32)
            key = build.select(op("eq", term, term), _ordered(build.reinterpret(term, dtypes.int32)), last)
            return build.reinterpret(_ordered(self.fold(name, key, over)), dtype)
        axes = tuple(axis for axis in self.lanes if axis in over or axis in self.axes_of(term))
        kept, value = tuple(axis for axis in axes if axis not in over), self.spread(self.value(term), axes)
        element, shape = value.element, shape_of(kept)
        total, neutral = f"tensor<{shaped(shape, element)}>", build.reduction_identity(name, dtype)
        blank = self.empty(element, shape).name
        first = self.define(f"linalg.fill ins({self.value(neutral)}) outs({blank} : {total}) -> {total}")
        reduced = self.define(
            f"linalg.reduce ins({value}) outs({first} : {total}) dimensions = {[*map(axes.index, over)]} "
            f"(%term: {element}, %total: {element}) {{ %both = {numbers.combining(name, dtype)} "
            f"%term, %total : {element} linalg.yield %both : {element} }}"
        )
        result = reduced if kept else self.define(f"tensor.extract {reduced}[] : {total}")
        return self.named(Value(result, element, shape, kept), dtype)


def _ordered(bits: Expr) -> Expr:
    """Turns the bits of floats into integers of the same order, and back."""
    return op("bit_xor", bits, op("bit_and", op("shr", bits, 31), 2**31 - 1))
