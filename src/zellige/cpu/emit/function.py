"""LLVM assembly under construction: types, values, instructions and structured control flow."""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_MANGLED = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64", "ptr": "p0"}
_LIKELY = ', !prof !{!"branch_weights", i32 2000, i32 1}'


class Type(NamedTuple):
    """A vector, or a scalar if `lanes` is 0."""

    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)

    @property
    def element_bits(self) -> int:
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def mangled(self) -> str:
        """Its spelling in the name of an intrinsic."""
        element = _MANGLED.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element


VOID, I1, I8, I32, I64, PTR = map(Type, ("void", "i1", "i8", "i32", "i64", "ptr"))


class Value(NamedTuple):
    type: Type
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def lanes(self) -> int:
        return self.type.lanes

    @property
    def is_literal(self) -> bool:
        return not self.text.startswith("%")


def _literal(element: str, number: float) -> str:
    if element in _FLOAT_BITS:
        return f"0x{struct.unpack('<Q', struct.pack('<d', number))[0]:016X}"
    bits = int(element[1:])
    if bits == 1:
        return "true" if number else "false"
    return str((int(number) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))


def constant(kind: Type, number: float) -> Value:
    literal = _literal(kind.element, number)
    return Value(kind, f"splat ({kind.element} {literal})" if kind.lanes else literal)


def constants(element: str, numbers: Iterable[int]) -> Value:
    entries = [f"{element} {_literal(element, number)}" for number in numbers]
    return Value(Type(element, len(entries)), f"<{', '.join(entries)}>")


def zero(kind: Type) -> Value:
    return Value(kind, "zeroinitializer")


def in_pairs(parts: Sequence[Value]) -> Iterable[tuple[Value, Value]]:
    """An odd one out is paired with itself."""
    return zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)


TRUE, NULL = constant(I1, 1), Value(PTR, "null")
_Arm = Callable[[], Value | None]


class Function:
    """The body of one function. `declarations` collects what it needs from its module."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self.declarations = declarations
        self.known: dict[object, Value] = {}
        """What has been computed in the blocks that dominate the current one."""
        self._jumps: dict[str, str] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._names, self._block = (f"v{number}" for number in itertools.count()), "entry"

    def define(self, header: str) -> str:
        return "\n".join([f"define {header} {{", "entry:", *self._slots, *self._lines, "}", ""])

    def do(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def compute(self, kind: Type, text: str) -> Value:
        self.do(f"%{(name := next(self._names))} = {text}")
        return Value(kind, f"%{name}")

    def slot(self, size_bytes: int) -> Value:
        """Stack memory, aligned for any vector."""
        self._slots.append(f"  %{(name := next(self._names))} = alloca [{size_bytes} x i8], align 64")
        return Value(PTR, f"%{name}")

    def binary(self, name: str, a: Value, b: Value | float) -> Value:
        right = b if isinstance(b, Value) else constant(a.type, b)
        return self.compute(a.type, f"{name} {a}, {right.text}")

    def compare(self, name: str, a: Value, b: Value | float) -> Value:
        right = b if isinstance(b, Value) else constant(a.type, b)
        instruction = "fcmp" if a.type.element in _FLOAT_BITS else "icmp"
        return self.compute(a.type.of("i1"), f"{instruction} {name} {a}, {right.text}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return a if condition == TRUE else self.compute(a.type, f"select {condition}, {a}, {b}")

    def both(self, a: Value, b: Value) -> Value:
        return b if a == TRUE else a if b == TRUE else self.binary("and", a, b)

    def convert(self, name: str, value: Value, element: str) -> Value:
        kind = value.type.of(element)
        return value if kind == value.type else self.compute(kind, f"{name} {value} to {kind}")

    def bitcast(self, value: Value, kind: Type) -> Value:
        return value if kind == value.type else self.compute(kind, f"bitcast {value} to {kind}")

    def resize(self, value: Value, element: str, signed: bool) -> Value:
        narrows = int(element[1:]) < value.type.element_bits
        return self.convert("trunc" if narrows else "sext" if signed else "zext", value, element)

    def splat(self, value: Value, lanes: int) -> Value:
        """`value` on `lanes` lanes. A vector stays as it is."""
        if value.lanes or not lanes:
            return value
        kind = Type(value.type.element, lanes)
        if value.is_literal and kind.element != "ptr":
            return Value(kind, f"splat ({value})")
        first = self.compute(kind, f"insertelement {kind} poison, {value}, i32 0")
        return self.compute(kind, f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer")

    def shuffle(self, a: Value, b: Value | None, order: Iterable[int]) -> Value:
        picks = constants("i32", order)
        other = b or Value(a.type, "poison")
        return self.compute(Type(a.type.element, picks.lanes), f"shufflevector {a}, {other}, {picks}")

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """Vectors of one type end to end, and repeats of the last up to a power of two."""
        while len(parts) > 1:
            parts = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in in_pairs(parts)]
        return parts[0]

    def transpose(self, square: Sequence[Value]) -> list[Value]:
        """Each round exchanges parts of pairs of rows, twice as long as those of the round before."""
        rows, size = list(square), len(square)
        for step in (1 << power for power in range(size.bit_length() - 1)):
            low = [lane - step + size if lane & step else lane for lane in range(size)]
            high = [lane + size if lane & step else lane + step for lane in range(size)]
            for upper in (number for number in range(size) if not number & step):
                a, b = rows[upper], rows[upper + step]
                rows[upper], rows[upper + step] = self.shuffle(a, b, low), self.shuffle(a, b, high)
        return rows

    def split(self, value: Value, lanes: int) -> list[Value]:
        starts = range(0, value.lanes, lanes)
        return [self.shuffle(value, None, range(s, s + lanes)) for s in starts] if starts[1:] else [value]

    def call(self, name: str, result: Type, *args: Value, flags: str = "") -> Value:
        """A name without `@` or `%` is that of a function outside the module."""
        if name[0] not in "@%":
            name = f"@{name}"
            self.declarations[f"declare {result} {name}({', '.join(str(arg.type) for arg in args)})"] = None
        text = f"{f'call {flags}'.rstrip()} {result} {name}({', '.join(map(str, args))})"
        if result != VOID:
            return self.compute(result, text)
        self.do(text)
        return Value(VOID, "")

    def intrinsic(self, name: str, *args: Value) -> Value:
        """An intrinsic whose result has the type of its first operand."""
        return self.call(f"llvm.{name}.{args[0].type.mangled}", args[0].type, *args)

    def advance(self, pointer: Value, element: str, count: Value | int) -> Value:
        if count == 0:
            return pointer
        steps = count if isinstance(count, Value) else constant(I64, count)
        kind = Type("ptr", steps.lanes or pointer.lanes)
        return self.compute(kind, f"getelementptr {element}, {pointer}, {steps}")

    def word(self, pointer: Value, position: int) -> Value:
        return self.advance(pointer, "i64", position)

    def load(self, kind: Type, pointer: Value, volatile: bool = False) -> Value:
        return self.compute(kind, f"load {'volatile ' * volatile}{kind}, {pointer}, align 1")

    def store(self, value: Value, pointer: Value, volatile: bool = False) -> None:
        self.do(f"store {'volatile ' * volatile}{value}, {pointer}, align 1")

    def clear(self, pointer: Value, size_bytes: int) -> None:
        self.call("llvm.memset.p0.i64", VOID, pointer, zero(I8), constant(I64, size_bytes), zero(I1))

    def spill(self, value: Value) -> Value:
        """The address of a copy of a vector on the stack."""
        self.store(value, slot := self.slot(value.lanes * value.type.element_bits // 8))
        return slot

    def bits_of(self, mask: Value) -> Value:
        return self.bitcast(mask, Type(f"i{mask.lanes or 1}"))

    def all_lanes(self, mask: Value) -> Value:
        return self.compare("eq", self.bits_of(mask), -1) if mask.lanes else mask

    # Control flow

    def end_with(self, terminator: str, following: str = "") -> None:
        """End the current block, and start one with the label `following`, or one that is never reached."""
        self._block = following or next(self._names)
        self._lines += f"  {terminator}", f"{self._block}:"

    @contextmanager
    def scope(self, left_by: str = "") -> Iterator[None]:
        """What is computed inside is not known afterwards. Jumps of the kind `left_by` go to its end."""
        outer, end = (self.known, self._jumps), next(self._names)
        self.known, self._jumps = dict(self.known), self._jumps | {left_by: end}
        yield
        self.known, self._jumps = outer
        if left_by:
            self.end_with(f"br label %{end}", end)

    def jump(self, kind: str) -> None:
        self.end_with(f"br label %{self._jumps[kind]}")

    def jump_unless(self, condition: Value, kind: str, likely: bool = False) -> None:
        if condition != TRUE:
            on = next(self._names)
            self.end_with(f"br {condition}, label %{on}, label %{self._jumps[kind]}{_LIKELY * likely}", on)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.scope("else" if condition != TRUE else ""):
            self.jump_unless(condition, "else")
            yield

    def choose(self, condition: Value, then: _Arm, otherwise: _Arm, likely: bool = False) -> Value:
        """Run one of two arms, and return its value if they give values."""
        if condition == TRUE:
            with self.scope():
                return then() or Value(VOID, "")
        with self.scope("join"):
            with self.scope("else"):
                self.jump_unless(condition, "else", likely)
                first, first_block = then(), self._block
                self.jump("join")
            second, second_block = otherwise(), self._block
        if first is None or second is None:
            return Value(VOID, "")
        incoming = f"[{first.text}, %{first_block}], [{second.text}, %{second_block}]"
        return self.compute(first.type, f"phi {first.type} {incoming}")

    @contextmanager
    def loop(self, first: Value = TRUE, advance: Callable[[Value], Value] | None = None) -> Iterator[Value]:
        """An endless loop over a state, with the jumps "break" and "continue"."""
        with self.scope("break"):
            before, head = self._block, next(self._names)
            self.end_with(f"br label %{head}", head)
            position, state = len(self._lines), self.compute(first.type, f"phi {first.type} ")
            with self.scope("continue"):
                yield state
            following = advance(state) if advance else state
            self._lines[position] += f"[{first.text}, %{before}], [{following.text}, %{self._block}]"
            self.end_with(f"br label %{head}")

    @contextmanager
    def counting(self, first: Value, end: Value | int) -> Iterator[Value]:
        with self.loop(first, lambda number: self.binary("add nuw nsw", number, 1)) as number:
            self.jump_unless(self.compare("slt", number, end), "break")
            yield number

    @contextmanager
    def each_lane(self, mask: Value, *values: Value) -> Iterator[list[Value]]:
        """A loop over the lanes on which `mask` holds. Yields a lane's number, and its part of each value."""
        slots = {value: self.spill(value) for value in values if value.lanes}
        lanes = self.resize(self.bits_of(mask), "i64", False)
        with self.loop(lanes, lambda bits: self.binary("and", bits, self.binary("sub", bits, 1))) as bits:
            self.jump_unless(self.compare("ne", bits, 0), "break")
            lane = self.intrinsic("cttz", bits, TRUE)
            places = {value: self.advance(slot, value.type.element, lane) for value, slot in slots.items()}
            yield [lane, *(self.load(Type(v.type.element), places[v]) if v.lanes else v for v in values)]
