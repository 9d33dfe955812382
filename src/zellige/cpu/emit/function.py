"""LLVM assembly under construction: types, values, instructions and structured control flow."""

from __future__ import annotations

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

    def of(self, element: str) -> Type:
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


def is_literal(value: Value) -> bool:
    return not value.text.startswith("%")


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
        self.scopes: list[dict[object, Value]] = [{}]
        """What has been computed in the blocks that dominate the current one, outermost first."""
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._block = "entry"

    def define(self, header: str) -> str:
        return "\n".join([f"define {header} {{", "entry:", *self._slots, *self._lines, "}", ""])

    def do(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def compute(self, kind: Type, text: str) -> Value:
        self._count += 1
        self._lines.append(f"  %v{self._count} = {text}")
        return Value(kind, f"%v{self._count}")

    def slot(self, size_bytes: int) -> Value:
        """Stack memory, aligned for any vector."""
        self._count += 1
        self._slots.append(f"  %v{self._count} = alloca [{size_bytes} x i8], align 64")
        return Value(PTR, f"%v{self._count}")

    def recall(self, key: object) -> Value | None:
        for scope in reversed(self.scopes):
            if (value := scope.get(key)) is not None:
                return value
        return None

    def remember(self, key: object, value: Value) -> Value:
        self.scopes[-1][key] = value
        return value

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
        if is_literal(value) and kind.element != "ptr":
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
        self.declarations[f"declare {result} @{name}({', '.join(str(arg.type) for arg in args)})"] = None
        text = f"call {flags} {result} @{name}({', '.join(map(str, args))})"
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

    def load(self, kind: Type, pointer: Value, volatile: bool = False) -> Value:
        return self.compute(kind, f"load {'volatile ' * volatile}{kind}, {pointer}, align 1")

    def store(self, value: Value, pointer: Value, volatile: bool = False) -> None:
        self.do(f"store {'volatile ' * volatile}{value}, {pointer}, align 1")

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def end_with(self, terminator: str) -> None:
        """Whatever follows is never reached."""
        self.do(terminator)
        self.start(self.label())

    def branch(self, condition: Value, then: str, otherwise: str, likely: bool = False) -> None:
        self.do(f"br {condition}, label %{then}, label %{otherwise}{_LIKELY * likely}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.scopes.append({})
        yield
        self.scopes.pop()

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition == TRUE:
            with self.scope():
                yield
            return
        inside, after = self.label(), self.label()
        self.branch(condition, inside, after)
        self.start(inside)
        with self.scope():
            yield
        self.jump(after)
        self.start(after)

    def choose(self, condition: Value, then: _Arm, otherwise: _Arm, likely: bool = False) -> Value:
        """Run one of two arms, and return its value if they give values."""
        if condition == TRUE:
            with self.scope():
                return then() or Value(VOID, "")
        labels, after = (self.label(), self.label()), self.label()
        self.branch(condition, *labels, likely)
        incoming = []
        for label, arm in zip(labels, (then, otherwise), strict=True):
            self.start(label)
            with self.scope():
                value = arm()
            incoming.append(f"[{value.text if value else ''}, %{self._block}]")
            self.jump(after)
        self.start(after)
        if value is None:
            return Value(VOID, "")
        return self.compute(value.type, f"phi {value.type} {', '.join(incoming)}")

    @contextmanager
    def loop(self, first: Value, advance: Callable[[Value], Value]) -> Iterator[tuple[Value, str, str]]:
        """An endless loop over a state. Yields the state, and the labels of `continue` and `break`."""
        head, latch, after, before = self.label(), self.label(), self.label(), self._block
        self.jump(head)
        self.start(head)
        position = len(self._lines)
        state = self.compute(first.type, "")
        with self.scope():
            yield state, latch, after
        self.jump(latch)
        self.start(latch)
        following = advance(state)
        self._lines[position] += f"phi {first.type} [{first.text}, %{before}], [{following.text}, %{latch}]"
        self.jump(head)
        self.start(after)

    @contextmanager
    def counting(self, first: Value, end: Value | int) -> Iterator[Value]:
        with self.loop(first, lambda number: self.binary("add", number, 1)) as (number, _, after):
            self.leave_unless(self.compare("slt", number, end), after)
            yield number

    def leave_unless(self, condition: Value, label: str) -> None:
        onward = self.label()
        self.branch(condition, onward, label)
        self.start(onward)

    def bits_of(self, mask: Value) -> Value:
        return self.bitcast(mask, Type(f"i{mask.lanes}"))

    def all_lanes(self, mask: Value) -> Value:
        return self.compare("eq", self.bits_of(mask), -1) if mask.lanes else mask

    @contextmanager
    def each_lane(self, mask: Value) -> Iterator[Value]:
        """A loop over the numbers of the lanes on which `mask` holds."""

        def drop_lowest(bits: Value) -> Value:
            return self.binary("and", bits, self.binary("sub", bits, 1))

        with self.loop(self.resize(self.bits_of(mask), "i64", False), drop_lowest) as (bits, _, after):
            self.leave_unless(self.compare("ne", bits, 0), after)
            yield self.intrinsic("cttz", bits, TRUE)
