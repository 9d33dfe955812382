"""Expressions. One that is the same on every lane becomes a scalar, and any other a vector."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from zellige import dtypes
from zellige.cpu import arithmetic, isa, maths
from zellige.cpu.emit import scalars, x86
from zellige.cpu.emit.function import TRUE, Function, Type, Value, constant, constants
from zellige.cpu.target import Cpu
from zellige.dtypes import DType, float32, index, uint32
from zellige.ir import Buffer, Const, Expr, Load, Op, Sum, Var, arith, build, facts, ops
from zellige.passes import narrow_floats

Mask = tuple[Expr, ...]
"""Conditions, none of which loads, that all hold on the lanes in use."""


def _fits_int32(*exprs: Expr) -> bool:
    return all(build.fits(expr, dtypes.int32) for expr in exprs)


@functools.cache
def _built(rule: Callable[..., Expr], of: DType, count: int, **details: str) -> tuple[list[Var], Expr]:
    """Its operands have no bounds, since an unused lane may hold anything."""
    operands = [Var("operand", of) for _ in range(count)]
    return operands, rule(*operands, **details)


class Values:
    def __init__(self, function: Function, target: Cpu, fast_math: bool) -> None:
        self.f, self.target, self.fast_math = function, target, fast_math
        self.lane: Var | None = None
        self.width = 0
        self.varying: frozenset[Var] = frozenset()
        self.private: frozenset[Buffer] = frozenset()
        """The local buffers that have a copy for each lane."""
        self.epoch = 0
        """Changes whenever memory may have, so that loads are not reused."""

    def load(self, load: Load, mask: Mask) -> Value:
        raise NotImplementedError

    @contextmanager
    def on_lanes(self, lane: Var, private: frozenset[Buffer]) -> Iterator[None]:
        self.lane, self.width, self.varying, self.private = lane, lane.hi + 1, frozenset((lane,)), private
        with self.f.scope():
            self.f.known[lane] = constants("i32", range(self.width))
            yield
        self.lane, self.width, self.varying, self.private = None, 0, frozenset(), frozenset()

    def varies(self, expr: Expr) -> bool:
        return not self.varying.isdisjoint(expr.vars) or not self.private.isdisjoint(expr.buffers)

    def bind(self, var: Var, value: Value) -> Var:
        self.varying = self.varying | {var} if value.lanes else self.varying - {var}
        self.f.known[var] = self._at_own_width(var, value)
        return var

    def settled(self, expr: Expr, mask: Mask) -> Expr:
        """An expression without loads for the value that `expr` has now."""
        if not expr.buffers:
            return expr
        if isinstance(expr, Sum):
            return build.with_args(expr, tuple(self.settled(atom, mask) for atom in expr.args))
        return self.bind(build.var_like(expr, "settled"), self.value(expr, mask))

    def pattern(self, value: Expr) -> tuple[Expr, tuple[int, ...]] | None:
        return isa.lane_pattern(value, self.lane, self.varying) if self.lane else None

    def value(self, expr: Expr, mask: Mask = ()) -> Value:
        """The value of `expr` on the lanes of `mask`. Other lanes load nothing that might not exist."""
        if isinstance(expr, Const):
            return scalars.literal(expr)
        key = (expr, mask, self.epoch) if expr.buffers else expr
        if (value := self.f.known.get(key)) is None:
            value = self.f.known[key] = self._at_own_width(expr, self._compute(expr, mask))
        return value

    def vector(self, expr: Expr, mask: Mask = ()) -> Value:
        return self.f.splat(self.value(expr, mask), self.width)

    def _at_own_width(self, expr: Expr, value: Value) -> Value:
        if expr.dtype != index:
            return value
        return self.f.resize(value, "i32" if value.lanes and _fits_int32(expr) else "i64", True)

    def _matched(self, exprs: tuple[Expr, ...], values: list[Value], *also_fitting: Expr) -> list[Value]:
        """The values of `exprs`, with one type."""
        lanes = max(value.lanes for value in values)
        if lanes and exprs[0].dtype == index:
            element = "i32" if _fits_int32(*exprs, *also_fitting) else "i64"
            values = [self.f.resize(value, element, True) for value in values]
        return [self.f.splat(value, lanes) for value in values]

    def _compute(self, expr: Expr, mask: Mask) -> Value:
        if isinstance(expr, Load):
            return self.load(expr, mask)
        if isinstance(expr, Sum):
            return self._sum(expr, mask)
        assert isinstance(expr, Op), f"{expr} is not bound"
        name, dtype = expr.op, expr.args[0].dtype
        if name in ops.LAZY:
            return self._choice(expr, mask)
        if name == "dot" and expr.attr:
            return scalars.dot(self.f, self.target, expr.attr, *(self.vector(arg, mask) for arg in expr.args))
        if dtype.is_narrow_float and dtype.is_signed and name in ("neg", "abs", "copysign"):
            return self.value(narrow_floats.change_sign(expr), mask)
        if (widened := narrow_floats.through_float32(expr)) is not None:
            return self.value(widened, mask)
        if shortcut := self._on_indices(expr, mask) if dtype == index else self._as_dot(expr, mask):
            return shortcut
        return self._apply(expr, self._matched(expr.args, [self.value(arg, mask) for arg in expr.args], expr))

    def _apply(self, node: Op, operands: list[Value]) -> Value:
        f, name, dtype, first = self.f, node.op, node.args[0].dtype, operands[0]
        if name == "cast" and dtype.is_narrow_float:
            if self.target.converts_float16 and dtype.exponent_bits <= dtypes.float16.exponent_bits:
                return scalars.through_float16(f, first, dtype)
            return self._formula(narrow_floats.decode, uint32, [f.resize(first, "i32", False)], dtype=dtype)
        if name == "cast" and node.dtype.is_narrow_float:
            return self._narrow(first, node.dtype)
        if instruction := arithmetic.instruction(node):
            return scalars.instruction(f, instruction, node, *operands)
        if name in ("cast", "reinterpret") or not (dtype.is_float or name in ("popcount", "clz")):
            if dtype == index:
                is_natural = all(arg.lo >= 0 for arg in node.args)
                dtype = dtypes.ALL[f"{'u' * is_natural}int{first.type.element_bits}"]
            return self._formula(arithmetic.spelled, dtype, operands, name=name, to=node.dtype)
        return self._function(str(node.attr) if name == "extreme" else name, dtype, operands)

    def _function(self, name: str, dtype: DType, operands: list[Value]) -> Value:
        f, rule = self.f, maths.formula(name, dtype, self.fast_math) if dtype.is_float else None
        if rule is None:
            return scalars.apply(f, self.target, name, *operands)
        result = self._formula(rule, dtype, operands)
        if name not in maths.DOMAINS:
            return result
        holds = self._formula(maths.DOMAINS[name], dtype, operands)

        def mended() -> Value:
            return f.select(holds, result, scalars.apply(f, self.target, name, *operands))

        return f.choose(f.all_lanes(holds), lambda: result, mended, likely=True)

    def _formula(self, rule: Callable[..., Expr], of: DType, operands: list[Value], **details: str) -> Value:
        """The expression `rule(*operands, **details)`, which is built once for all uses."""
        variables, expr = _built(rule, of, len(operands), **details)
        outer, self.f.known = (self.f.known, self.varying), {}
        for var, value in zip(variables, operands, strict=True):
            self.bind(var, value)
        result = self.value(expr)
        self.f.known, self.varying = outer
        return result

    def _narrow(self, value: Value, dtype: DType) -> Value:
        f = self.f
        if self.target.converts_float16 and dtype == dtypes.float16:
            return f.convert("bitcast", f.convert("fptrunc", value, "half"), "i16")

        def any_value() -> Value:
            code = self._formula(narrow_floats.encode, float32, [value], dtype=dtype)
            return f.resize(code, scalars.element_of(dtype), False)

        def numbers() -> Value:
            parts = f.split(value, min(value.lanes, 32))
            return f.concatenate([x86.encode_small_float(f, part, dtype) for part in parts])

        if dtype.bits > 8 or not dtype.is_signed or not x86.fills_registers(self.target, value):
            return any_value()
        return f.choose(x86.has_no_nan(f, self.target, value), numbers, any_value, likely=True)

    def _as_dot(self, expr: Op, mask: Mask) -> Value | None:
        if not self.target.is_x86 or not (operands := x86.as_dot(expr)):
            return None
        f, words = self.f, self._matched(operands, [self.value(operand, mask) for operand in operands])
        lanes = min(x86.register_lanes(self.target, words[0]), self.target.lanes)
        if lanes < 4:
            return None
        registers = zip(*(f.split(word, lanes) for word in words), strict=True)
        return f.concatenate([scalars.dot(f, self.target, "dot_int16", *each) for each in registers])

    def _sum(self, expr: Sum, mask: Mask) -> Value:
        f = self.f
        varying = [term for term in expr.terms if self.varies(term[0])]
        if varying:
            # Partial sums may wrap in 32 bits; the whole does not.
            element = "i32" if _fits_int32(expr) else "i64"
            shared = arith.from_terms((term for term in expr.terms if term not in varying), expr.offset)
            total = f.splat(f.resize(self.value(shared, mask), element, True), self.width)
        else:
            element, total = "i64", None
        for atom, coefficient in varying or expr.terms:
            term = f.resize(self.value(atom, mask), element, True)
            term = term if coefficient == 1 else f.binary("mul", term, coefficient)
            total = term if total is None else f.binary("add", total, term)
        assert total is not None
        return f.binary("add", total, expr.offset) if expr.offset and not varying else total

    def _on_indices(self, expr: Op, mask: Mask) -> Value | None:
        f, a, b = self.f, expr.args[0], expr.args[-1]
        if expr.op in ("floordiv", "floormod") and b.lo == b.hi > 0 and b.lo.bit_count() == 1:
            x, _ = self._matched(expr.args, [self.value(a, mask), self.value(b, mask)])
            name, operand = ("ashr", b.lo.bit_length() - 1) if expr.op == "floordiv" else ("and", b.lo - 1)
            return f.binary(name, x, operand)
        margin = facts.slack(expr) if self.varies(expr) and not _fits_int32(a, b) else None
        if margin is not None and (pattern := self.pattern(margin)) and max(map(abs, pattern[1])) < 1 << 30:
            # Clamping the shared part keeps the comparison in 32-bit lanes.
            shared = arith.clamp(pattern[0], -(1 << 30), 1 << 30)
            limit = f.splat(f.resize(self.value(shared, mask), "i32", True), self.width)
            return f.compare("sge", limit, constants("i32", (-offset for offset in pattern[1])))
        return None

    def _choice(self, expr: Op, mask: Mask) -> Value:
        f, sides = self.f, expr.args[1:]
        condition = self.settled(expr.args[0], mask)
        taken, other = (*mask, *build.conjuncts(condition)), (*mask, build.not_(condition))
        masks = (other,) if expr.op == "or" else (taken, other)
        values = [self.value(side, inner) for side, inner in zip(sides, masks, strict=False)]
        chooser = self.value(condition)
        if expr.op != "select":
            return f.binary(expr.op, *self._matched(expr.args, [chooser, *values]))
        return f.select(chooser, *(f.splat(v, chooser.lanes) for v in self._matched(sides, values)))

    def lanes_of(self, conditions: Mask | list[Expr]) -> Value:
        """The vector that says where all the conditions hold."""
        vectors = [self.vector(condition) for condition in conditions]
        return functools.reduce(self.f.both, vectors) if vectors else constant(Type("i1", self.width), 1)

    def everywhere(self, conditions: Mask | list[Expr]) -> Value:
        """Whether the conditions hold on every lane."""
        f, result = self.f, TRUE
        for condition in conditions:
            margin = facts.slack(condition) if self.varies(condition) else None
            if margin is not None and (pattern := self.pattern(margin)):
                holds = self.value(build.compare("le", -min(pattern[1]), pattern[0]))
            else:
                holds = f.all_lanes(self.value(condition))
            result = f.both(result, holds)
        return result

    def anywhere(self, conditions: Mask | list[Expr]) -> Value:
        """Whether there is a lane on which all the conditions hold."""
        varying = [condition for condition in conditions if self.varies(condition)]
        result = self.everywhere([condition for condition in conditions if condition not in varying])
        if not varying:
            return result
        return self.f.both(result, self.f.compare("ne", self.f.bits_of(self.lanes_of(varying)), 0))
