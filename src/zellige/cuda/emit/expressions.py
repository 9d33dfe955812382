"""Expressions as C++.

Within a statement, a subexpression with several users is computed once, into a constant. One that
loads is never computed unless the statement would have evaluated it. Index arithmetic takes 32 bits
where the bounds allow; sums and products wrap alike at any width, so only the result has to fit.
"""

import itertools
from collections.abc import Iterable, Sequence

from zellige import dtypes
from zellige.cuda.emit import arithmetic, formats
from zellige.cuda.emit.formats import PTX_NAMES, c_type, integer_literal
from zellige.cuda.emit.source import Source, bare, call, enclose
from zellige.dtypes import DType, float32, int32, int64, uint32
from zellige.ir import Const, Expr, Load, Op, Sum, Var, arith, build, ops, walk
from zellige.ir.build import stored_dtype
from zellige.ir.target import Target
from zellige.passes import narrow_floats

_SELECTING = frozenset({"abs", "neg", "copysign", "min", "max", "min_nan", "max_nan"})
_FLOAT, _CODE = Var("x", float32), Var("x", uint32)

Term = tuple[Expr, int]


def fits_int(*exprs: Expr) -> bool:
    return all(expr.lo >= int32.lowest and expr.hi <= int32.highest for expr in exprs)


def atoms(position: Expr) -> tuple[Expr, ...]:
    """What is printed of a position in memory, which is split into terms rather than computed whole."""
    return position.args if isinstance(position, Sum) else (position,)


def _operands(expr: Expr) -> tuple[Expr, ...]:
    return atoms(expr.args[0]) if isinstance(expr, Load) else expr.args


def _used_twice(roots: Iterable[Expr]) -> set[Expr]:
    seen: set[Expr] = set()
    again: set[Expr] = set()
    pending = list(roots)
    while pending:
        expr = pending.pop()
        if expr in seen:
            again.add(expr)
        elif expr.args:
            seen.add(expr)
            pending += _operands(expr)
    return {expr for expr in again if expr.size > 2 or any(b.scope != "local" for b in expr.buffers)}


def _is_exact_in(value: Expr, dtype: DType) -> bool:
    """Whether rounding a float32 to a 16-bit float is sure to leave it as it is."""
    if dtype.bits != 16:
        return False
    if isinstance(value, Const):
        return build.const(value.value, dtype) == Const(value.value, dtype)
    if isinstance(value, Op) and value.op in _SELECTING:
        return all(_is_exact_in(arg, dtype) for arg in value.args)
    return isinstance(value, Op) and value.op == "cast" and value.args[0].dtype == dtype


def _halves(value: Op, dtype: DType) -> list[Expr]:
    """The operands of a float32 sum, difference or product, if both are widened from the 16-bit `dtype`."""
    are_narrow = all(_is_exact_in(x, dtype) and getattr(x, "op", "cast") == "cast" for x in value.args)
    if value.op not in ("add", "sub", "mul") or not are_narrow:
        return []
    return [build.cast(x, dtype) if isinstance(x, Const) else x.args[0] for x in value.args]


def reach(term: Term) -> int:
    atom, coefficient = term
    return max(-atom.lo, atom.hi, 1) * abs(coefficient)


def _signed_sum(parts: Sequence[tuple[str, int]], suffix: str = "") -> str:
    """`Σ text · coefficient`, where an empty text stands for 1."""
    if len(parts) == 1 and parts[0][0] and parts[0][1] == 1:
        return parts[0][0]
    total = ""
    for text, coefficient in parts:
        number = f"{abs(coefficient)}{suffix}"
        product = number if not text else text if abs(coefficient) == 1 else f"{text} * {number}"
        total += (" - " if total else "-") if coefficient < 0 else " + " * bool(total)
        total += product
    return enclose(total)


class Expressions(Source):
    def __init__(self, target: Target, fast_math: bool, macros: Iterable[str] = ()) -> None:
        super().__init__(macros)
        self.target, self.fast_math = target, fast_math
        self.loops: list[Var] = []
        """The counters of the enclosing loops, outermost first."""
        self.unrolled: set[Var] = set()
        """The variables that unrolling turns into constants."""
        self._depths: dict[Var, int] = {}
        self._shared: set[Expr] = set()
        self._certain: set[Expr] = set()
        self._bound: dict[Expr, str] = {}

    def load(self, load: Load) -> str:
        raise AssertionError("a conversion reads no memory")

    def load_as_float(self, load: Load) -> str | None:
        """A narrow float, decoded, if there is a better way than through `load`."""
        return None

    def half(self, operand: Expr) -> str:
        """The code of a 16-bit float, for an instruction that can take either half of a register."""
        return self.value(operand)

    def begin(self, *roots: Expr) -> None:
        """Start a statement that evaluates `roots`."""
        self._shared, self._bound = _used_twice(roots), {}
        self._certain = set(walk.certain_reads(roots) if self._shared else ())

    def bind(self, var: Var, value: Expr | None = None) -> str:
        """The name of a variable that comes into scope here, with the value `value` if that is known."""
        is_pure = value is not None and not value.buffers
        self._depths[var] = self.depth(value) if value is not None and is_pure else len(self.loops)
        if value is not None and self._unrolls_away(value):
            self.unrolled.add(var)
        else:
            self.unrolled.discard(var)
        return self.name(var)

    def depth(self, expr: Expr) -> int:
        """The number of enclosing loops, counted to the innermost in which `expr` changes."""
        if expr.buffers:
            return len(self.loops)
        return max((self._depths.get(var, 0) for var in expr.vars), default=0)

    def _unrolls_away(self, expr: Expr) -> bool:
        return not expr.buffers and expr.vars <= self.unrolled

    def value(self, expr: Expr) -> str:
        """C++ of the type `stored_dtype(expr)`. It may add lines before the statement."""
        if isinstance(expr, Var):
            return self.name(expr)
        if isinstance(expr, Const):
            return formats.literal(expr.value, stored_dtype(expr))
        if (known := self._bound.get(expr)) is not None:
            return known
        text = self._compute(expr)
        if expr in self._shared:
            if not text.isidentifier():
                text = self.constant(c_type(stored_dtype(expr)), text)
            self._bound[expr] = text
        return text

    def as_type(self, expr: Expr, dtype: DType) -> str:
        """An integer as an `int` or a `long long`, keeping its low bits."""
        if isinstance(expr, Const):
            return integer_literal(int(expr.value), dtype)
        if stored_dtype(expr) == dtype:
            return self.value(expr)
        if dtype == int32 and expr.dtype.kind == "index" and expr not in self._shared:
            if isinstance(expr, Sum):
                return self.int_sum(expr.terms, expr.offset)
            if isinstance(expr, Op) and expr.op == "mul":
                return self._int_product(expr)
        return f"({c_type(dtype)}){self.value(expr)}"

    def _compute(self, expr: Expr) -> str:
        if isinstance(expr, Load):
            return self.load(expr)
        if isinstance(expr, Sum):
            if fits_int(expr):
                return self.int_sum(expr.terms, expr.offset)
            if arith.may_wrap(expr):  # C++ assumes that signed arithmetic does not.
                parts = self.summands(expr.terms, expr.offset, "(unsigned long long)")
                return f"(long long)((unsigned long long){' + '.join(parts)})"
            parts = self.summands(expr.terms, expr.offset)
            return enclose(" + ".join([f"(long long){parts[0]}", *parts[1:]]))
        assert isinstance(expr, Op)
        name, args = expr.op, expr.args
        if name in ops.LAZY:
            return self._lazy(expr)
        if name == "cast":
            return self._cast(args[0], stored_dtype(expr))
        if name == "pack":
            return self._pack(args, dtypes.parse(expr.attr))
        if name in ops.COMPARISONS and args[0].dtype.kind == "index":
            return self._index_comparison(name, *args)
        if expr.dtype.kind == "index":
            return self._index_operation(expr)
        match expr:
            case Op("bit_or", (Op("bit_and", (x, Const() as mask)), bits)) if not (bits.vars or bits.buffers):
                if expr.dtype.bits == 32:
                    joined = arithmetic.with_bits(self, *map(self.value, (x, mask, bits)))
                    return f"({c_type(expr.dtype)}){joined}"
            case Op("dot_bytes"):
                return arithmetic.dot_bytes(self, str(expr.attr).split(), *map(self.value, args))
            case Op("fma") if expr.attr == "halves":
                return formats.fma_halves(self, expr.dtype, *map(self.half, args))
            case Op("fma_pairs" | "min_pairs" | "max_pairs"):
                return formats.on_pairs(self, expr.op[:3], dtypes.parse(expr.attr), *map(self.value, args))
        operands = [self.value(arg) for arg in args]
        if name in ops.COMPARISONS:
            return enclose(f" {arithmetic.INFIX[name]} ".join(operands))
        if name == "reinterpret":
            code = formats.to_bits(operands[0], args[0].dtype)
            return enclose(f"{code} & 0xfu") if expr.dtype.bits == 4 else formats.from_bits(code, expr.dtype)
        if expr.dtype.is_float:
            assert not expr.dtype.is_narrow_float
            return arithmetic.float_operation(self, expr, operands, self.fast_math)
        return arithmetic.integer_operation(self, expr, operands)

    # Indices

    def int_sum(self, terms: Sequence[Term], offset: int = 0) -> str:
        """The low 32 bits of a sum, as an `int`."""
        ordered = sorted(terms, key=lambda term: self.depth(term[0])) if len(terms) > 2 else terms
        parts = [(self.as_type(atom, int32), c) for atom, c in ordered] + [("", offset)] * bool(offset)
        if sum(map(reach, terms)) + abs(offset) <= int32.highest:
            return _signed_sum(parts) if parts else "0"
        wrapped = [(text and f"(unsigned){text}", dtypes.wrap(c, int32)) for text, c in parts]
        return f"(int){_signed_sum(wrapped, 'u')}"

    def summands(self, terms: Sequence[Term], offset: int = 0, cast: str = "") -> list[str]:
        """A sum of any size, as operands to add one by one to a pointer or a `long long`.

        Those that change least often come first, so that loops share the partial sums, and last comes
        what unrolling makes a constant. Small terms that change together are added in 32 bits, and the
        others get the `cast`.
        """

        def level(term: Term) -> int:
            return len(self.loops) + 1 if self._unrolls_away(term[0]) else self.depth(term[0])

        parts: list[str] = []
        for _, group in itertools.groupby(sorted(terms, key=level), key=level):
            small: list[Term] = []
            large: list[tuple[str, int]] = []
            room = int32.highest
            for term in sorted(group, key=reach):
                if reach(term) <= room:
                    room -= reach(term)
                    small.append(term)
                else:
                    large.append((cast + self.as_type(term[0], int64), dtypes.wrap(term[1], int64)))
            parts += [_signed_sum(large, "ll")] if large else []
            parts += [self.int_sum(small[::-1])] if small else []
        if offset or not parts:
            parts.append(self.value(arith.lift(offset)))
        return parts

    def _index_comparison(self, name: str, a: Expr, b: Expr) -> str:
        """What unrolling makes a constant goes to one side, so that all the copies share the other."""
        if any(self._unrolls_away(atom) and atom.vars for side in (a, b) for atom in atoms(side)):
            terms, offset = arith.linear(arith.sub(a, b))
            constant = arith.from_terms((term for term in terms if self._unrolls_away(term[0])), offset)
            rest = arith.from_terms((atom, -c) for atom, c in terms if not self._unrolls_away(atom))
            fits = build.fits(constant, int32) and build.fits(rest, int64)
            if fits and not any(map(arith.may_wrap, (a, b))):
                a, b = constant, rest
        common = int32 if fits_int(a, b) else int64
        return enclose(f"{self.as_type(a, common)} {arithmetic.INFIX[name]} {self.as_type(b, common)}")

    def _int_product(self, node: Op) -> str:
        a, b = (self.as_type(arg, int32) for arg in node.args)
        if fits_int(node, *node.args):
            return enclose(f"{a} * {b}")
        return f"(int)((unsigned){a} * (unsigned){b})"

    def _index_operation(self, node: Op) -> str:
        name, (a, b), held = node.op, node.args, stored_dtype(node)
        if name == "mul" and held == int32:
            return self._int_product(node)
        if name == "floormod" and held == int32 and b.lo == b.hi > 0 and b.lo.bit_count() == 1:
            return enclose(f"{self.as_type(a, int32)} & {b.lo - 1}")
        common = int32 if fits_int(a, b) and held == int32 else int64
        operands = [self.as_type(arg, common) for arg in node.args]
        if name in arithmetic.DIVISIONS:
            text = arithmetic.divide(self, name, common, node.args, operands)
        elif name in ("min", "max"):
            text = call(name, *operands)
        elif arith.may_wrap(node):
            text = f"(long long)((unsigned long long){operands[0]} {arithmetic.INFIX[name]} {operands[1]})"
        else:
            text = enclose(f" {arithmetic.INFIX[name]} ".join(operands))
        return text if common == held else f"({c_type(held)}){text}"

    # Operands that may be skipped

    def _hoist(self, arms: Sequence[Expr]) -> None:
        """Compute now what the arms share with others, where that is safe."""
        seen: set[Expr] = set()
        pending = list(arms[::-1])
        while pending:
            expr = pending.pop()
            if expr in self._shared and (not expr.buffers or expr in self._certain):
                self.value(expr)
            elif expr not in seen:
                seen.add(expr)
                pending += _operands(expr)[::-1]

    def _lazy(self, node: Op) -> str:
        held = stored_dtype(node)
        condition, arms = self.value(node.args[0]), node.args[1:]
        if self._shared:
            self._hoist(arms)
        branches: list[tuple[list[str], str]] = []
        bound, certain = self._bound, self._certain
        for arm in arms:
            if self._shared:  # What one arm computes, neither the other nor what follows may use.
                self._bound, self._certain = dict(bound), certain.union(walk.certain_reads((arm,)))
            with self.set_aside() as lines:
                text = self.as_type(arm, held) if node.dtype.kind == "index" else self.value(arm)
            branches.append((lines, text))
        self._bound, self._certain = bound, certain
        if not any(lines for lines, _ in branches):
            if node.op == "select":
                return enclose(f"{condition} ? {branches[0][1]} : {branches[1][1]}")
            return enclose(f"{condition} {'&&' if node.op == 'and' else '||'} {branches[0][1]}")
        if node.op != "select":
            branches.insert(*((1, ([], "false")) if node.op == "and" else (0, ([], "true"))))
        result = self.fresh("t")
        self.line(f"{c_type(held)} {result};")
        for header, (lines, text) in zip((f"if ({bare(condition)})", "else"), branches, strict=True):
            with self.block(header):
                self.lines += lines
                self.line(f"{result} = {bare(text)};")
        return result

    # Conversions

    def _cast(self, operand: Expr, new: DType) -> str:
        old = stored_dtype(operand)
        if new.is_narrow_float:
            assert old == float32
            if isinstance(operand, Op) and (halves := _halves(operand, new)):
                codes = map(self.half, narrow_floats.as_fma(operand.op, *halves))
                return formats.fma_halves(self, new, *codes)
            return self.encode(self.value(operand), new)
        if old.is_narrow_float:
            assert new == float32
            return self.decode(operand)
        if old.is_integer and new == int32:
            return self.as_type(operand, new)
        return formats.cast_wide(self, self.value(operand), old, new)

    def _has_instruction(self, dtype: DType) -> bool:
        return dtype.bits == 16 or (dtype in formats.FP8 and "fp8" in self.target.features)

    def encode(self, text: str, dtype: DType) -> str:
        """The code of a float, rounded to the narrow float `dtype`."""
        if self._has_instruction(dtype):
            # The paired instruction is the faster one even for a single value.
            return formats.encode_pair(self, dtype, text, "0.0f")
        if dtype == dtypes.float4_e2m1fn:
            return formats.encode_e2m1(self, [text])
        return self._function(f"to_{PTX_NAMES[dtype]}", narrow_floats.encode(_FLOAT, dtype), text)

    def decode(self, operand: Expr) -> str:
        """The value of a narrow float, as a float."""
        dtype = operand.dtype
        if isinstance(operand, Op) and operand.op == "cast" and _is_exact_in(operand.args[0], dtype):
            return self.value(operand.args[0])
        if operand not in self._shared:
            if isinstance(operand, Load) and (decoded := self.load_as_float(operand)):
                return decoded
            if dtype == dtypes.bfloat16 and isinstance(operand, Op) and operand.op == "cast":
                pair = formats.encode_pair(self, dtype, "0.0f", self.value(*operand.args))
                return call("__uint_as_float", pair)
        code = self.value(operand)
        if dtype == dtypes.bfloat16:
            return f"__uint_as_float({code} << 16)"
        if dtype == dtypes.float4_e2m1fn:
            return self.helper("float from_e2m1(unsigned code)", formats.FROM_E2M1, code)
        if dtype == dtypes.float8_e5m2:
            return formats.decode_half(self, f"{code} << 8")
        if self._has_instruction(dtype):
            half = code if dtype.bits == 16 else formats.decode_fp8_pair(self, dtype, code)
            return formats.decode_half(self, half)
        return self._function(f"from_{PTX_NAMES[dtype]}", narrow_floats.decode(_CODE, dtype), code)

    def _pack(self, args: Sequence[Expr], dtype: DType) -> str:
        texts = [self.value(arg) for arg in args]
        if dtype == dtypes.float4_e2m1fn:
            return formats.encode_e2m1(self, texts)
        if self._has_instruction(dtype):
            pairs = itertools.zip_longest(texts[::2], texts[1::2], fillvalue="0.0f")
            codes, width = [formats.encode_pair(self, dtype, *pair) for pair in pairs], 2 * dtype.bits
        elif dtype.is_narrow_float:
            codes, width = [self.encode(text, dtype) for text in texts], dtype.bits
        else:
            casts = [formats.cast_wide(self, text, float32, dtype) for text in texts]
            codes, width = [formats.to_bits(text, dtype) for text in casts], dtype.bits
        if len(codes) == 1:
            return codes[0]
        return enclose(" | ".join(f"{code} << {i * width}" if i else code for i, code in enumerate(codes)))

    def _function(self, name: str, result: Expr, operand: str) -> str:
        """A call of a device function that computes `result` from its one variable."""
        if f"zl_{name}" in self.helpers:
            return call(f"zl_{name}", operand)
        inner, (x,) = Expressions(self.target, fast_math=False), result.vars
        inner.helpers = self.helpers
        signature = f"{c_type(result.dtype)} {name}({c_type(x.dtype)} {inner.bind(x)})"
        inner.begin(result)
        inner.line(f"return {bare(inner.value(result))};")
        return self.helper(signature, "\n".join(line[2:] for line in inner.lines), operand)
