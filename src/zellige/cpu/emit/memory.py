"""Loads, stores and atomics, with the bounds checks of global tensors.

An access whose lanes lie at constant distances uses whole vectors when every lane is in range, and
otherwise a masked instruction or a loop over the lanes. Any other access is a gather or a scatter.
A load that must not happen reads a page of zeros instead, so it needs no branch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from zellige.cpu import arithmetic
from zellige.cpu.emit import scalars
from zellige.cpu.emit.function import I1, I8, I32, PTR, VOID, Function, Type, Value, constant, zero
from zellige.cpu.emit.values import Mask, Values
from zellige.cpu.isa import Run
from zellige.cpu.target import Cpu
from zellige.ir import Buffer, Call, Expr, Load, Region, Store, Var, arith, build, folds, walk
from zellige.ir.facts import Facts

ZEROS_BYTES = 8192
ZEROS = Value(PTR, "@zeros")
MOST_SHUFFLED_VECTORS = 8
"""Lanes that lie further apart than this many vectors are gathered."""
_ANY_ALIGNMENT = constant(I32, 1)


class _Place(NamedTuple):
    buffer: Buffer
    offset: Expr
    checks: list[Expr]
    """What must hold for the element to exist."""
    first: Expr
    distances: tuple[int, ...]
    """For lanes at constant distances, how far each is above the least offset, `first`. Else empty."""

    @property
    def is_packed(self) -> bool:
        return self.buffer.dtype.bits == 4

    @property
    def is_in_order(self) -> bool:
        return bool(self.distances) and self.distances == tuple(range(len(self.distances)))

    @property
    def starts_on_a_byte(self) -> list[Expr]:
        parity = arith.floormod(self.first, 2) if self.is_packed else 0
        return build.conjuncts(build.compare("eq", parity, 0))


class Accesses(Values):
    def __init__(self, function: Function, target: Cpu, fast_math: bool, written: set[Buffer]) -> None:
        super().__init__(function, target, fast_math)
        self.bases: dict[Buffer, Value] = {}
        self.facts = Facts()
        """These hold on every lane, in use or not."""
        self.written, self.is_polling = written, False
        """A `while` loop may be waiting for another block to write one of these tensors."""

    def locate(self, buffer: Buffer, indices: Sequence[Expr], mask: Mask) -> _Place:
        indices = [self.settled(position, mask) for position in indices]
        offset = arith.dot(indices, buffer.strides)
        checks = self.facts.unproved(build.bounds_checks(buffer, indices)) if buffer.scope == "global" else []
        shared, steps = (self.pattern(offset) if self.varies(offset) else None) or (offset, ())
        if not steps or max(steps) - (least := min(steps)) >= MOST_SHUFFLED_VECTORS * self.width:
            return _Place(buffer, offset, checks, offset, ())
        return _Place(buffer, offset, checks, arith.add(shared, least), tuple(step - least for step in steps))

    def _exists_on_all_lanes(self, place: _Place) -> bool:
        """Whether passing `place.checks` makes an access safe even on lanes that are not in use."""
        is_tracked = bool(place.distances) or not self.varies(place.offset)
        if place.buffer.scope == "global":
            return is_tracked and place.buffer.base is None
        return is_tracked and place.offset.lo >= 0 and place.offset.hi < place.buffer.size + self.width

    def _address(self, buffer: Buffer, offset: Expr) -> Value:
        position = self.value(arith.floordiv(offset, 2) if buffer.dtype.bits == 4 else offset)
        return self.f.advance(self.bases[buffer.root], scalars.stored_as(buffer.dtype), position)

    def _split(self, conditions: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The conditions that all lanes share, and the others."""
        distinct = list(dict.fromkeys(conditions))
        return [c for c in distinct if not self.varies(c)], [c for c in distinct if self.varies(c)]

    def _private_address(self, load: Load, mask: Mask) -> Value:
        offset = arith.dot([self.settled(position, mask) for position in load.indices], load.buffer.strides)
        position = self.value(arith.mul(arith.clamp(offset, 0, load.buffer.size - 1), self.width))
        return self.f.advance(self.bases[load.buffer], scalars.stored_as(load.dtype), position)

    def load(self, load: Load, mask: Mask) -> Value:
        kind = Type(scalars.stored_as(load.dtype), self.width)
        if load.buffer in self.private:
            stored = self.f.load(kind, self._private_address(load, mask))
        else:
            stored = self._load_from(self.locate(load.buffer, load.indices, mask), kind, mask)
        stored = self.f.splat(stored, self.width if self.varies(load) else 0)
        return self.f.compare("ne", stored, 0) if load.dtype.kind == "bool" else stored

    def _load_from(self, place: _Place, kind: Type, mask: Mask) -> Value:
        f, buffer = self.f, place.buffer
        needed = [*place.checks, *(() if self._exists_on_all_lanes(place) else mask)]
        if not self.varies(place.offset) and not any(map(self.varies, place.checks)):
            pointer = f.select(self.anywhere(needed), self._address(buffer, place.offset), ZEROS)
            value = f.load(Type(kind.element), pointer, self.is_polling and buffer.root in self.written)
            return self._nibble(value, self.value(place.offset)) if place.is_packed else value
        if not place.distances:
            return self._gather(place, kind, needed)
        shared, varying = self._split(needed)

        def whole() -> Value:
            pointer = f.select(self.everywhere(shared), self._address(buffer, place.first), ZEROS)
            return self._read_pattern(pointer, kind, place.distances, place.is_packed)

        def masked() -> Value:
            operands = self._address(buffer, place.first), _ANY_ALIGNMENT, self._opaque(needed), zero(kind)
            return f.call(f"llvm.masked.load.{kind.mangled}.p0", kind, *operands)

        def each() -> Value:
            slot = f.spill(zero(kind))
            with self._each_element(place, needed) as (lane, offset):
                value = f.load(Type(kind.element), self._address_at(buffer, offset))
                value = self._nibble(value, offset) if place.is_packed else value
                f.store(value, f.advance(slot, kind.element, lane))
            return f.load(kind, slot)

        partial = masked if place.is_in_order and not place.is_packed and self._has_masks(kind) else each
        return f.choose(self.everywhere([*varying, *place.starts_on_a_byte]), whole, partial, likely=True)

    def _opaque(self, conditions: list[Expr]) -> Value:
        """LLVM 22 turns a masked AVX2 load into a plain one if it finds a register's mask to be all false."""
        f, lanes = self.f, self.lanes_of(conditions)
        nothing = f.compute(I32, 'call i32 asm "", "=r,0"(i32 0) memory(none) nounwind')
        return f.binary("xor", lanes, f.splat(f.compare("ne", nothing, 0), lanes.lanes))

    def _has_masks(self, kind: Type) -> bool:
        return self.target.has_avx512 or ("avx2" in self.target.features and kind.element_bits >= 32)

    def _nibble_shift(self, offset: Value) -> Value:
        return self.f.binary("shl", self.f.binary("and", self.f.resize(offset, "i8", False), 1), 2)

    def _nibble(self, byte: Value, offset: Value) -> Value:
        shift = self.f.splat(self._nibble_shift(offset), byte.lanes)
        return self.f.binary("and", self.f.binary("lshr", byte, shift), 0xF)

    def _read_pattern(self, pointer: Value, kind: Type, distances: tuple[int, ...], is_packed: bool) -> Value:
        """Reads nothing beyond the last lane's element."""
        f, span = self.f, max(distances) + 1
        if is_packed:
            pairs = self._read_pattern(pointer, kind, tuple(distance // 2 for distance in distances), False)
            low, high = f.binary("and", pairs, 0xF), f.binary("lshr", pairs, 4)
            return f.shuffle(low, high, (i + self.width * (d % 2) for i, d in enumerate(distances)))
        size = min(self.width, 1 << span.bit_length() - 1)
        starts: list[int] = []
        for distance in sorted(set(distances)):
            if not starts or distance >= starts[-1] + size:
                starts.append(min(distance, span - size))
        parts = [f.load(Type(kind.element, size), f.advance(pointer, kind.element, s)) for s in starts]
        positions = {start + i: n * size + i for n, start in enumerate(starts) for i in range(size)}
        if distances == tuple(range(self.width)):
            return parts[0]
        return f.shuffle(f.concatenate(parts), None, (positions[distance] for distance in distances))

    def _gather(self, place: _Place, kind: Type, needed: list[Expr]) -> Value:
        f, active = self.f, self.lanes_of(needed)
        pointers = f.splat(self._address(place.buffer, place.offset), self.width)
        if needed and not (self.target.has_avx512 and kind.element_bits >= 32):
            pointers, active = f.select(active, pointers, f.splat(ZEROS, self.width)), self.lanes_of([])
        name = f"llvm.masked.gather.{kind.mangled}.{pointers.type.mangled}"
        value = f.call(name, kind, pointers, _ANY_ALIGNMENT, active, zero(kind))
        return self._nibble(value, self.value(place.offset)) if place.is_packed else value

    @contextmanager
    def _each_element(self, place: _Place, conditions: list[Expr], *values: Value) -> Iterator[list[Value]]:
        """As `Function.each_lane`, with a lane's offset after its number."""
        f, offsets = self.f, self.value(place.first if place.is_in_order else place.offset)
        with f.each_lane(self.lanes_of(conditions), offsets, *values) as (lane, at, *own):
            yield [lane, f.binary("add", at, lane) if place.is_in_order else f.resize(at, "i64", True), *own]

    def _address_at(self, buffer: Buffer, offset: Value) -> Value:
        position = self.f.binary("ashr", offset, 1) if buffer.dtype.bits == 4 else offset
        return self.f.advance(self.bases[buffer.root], scalars.stored_as(buffer.dtype), position)

    def store(self, buffer: Buffer, indices: Sequence[Expr], value: Value, mask: Mask) -> None:
        """`mask` holds on at least one lane."""
        f = self.f
        value = f.convert("zext", value, scalars.stored_as(buffer.dtype))
        if buffer in self.private:
            pointer = self._private_address(Load(buffer, tuple(indices)), mask)
            f.store(self._blended(f.splat(value, self.width), pointer, list(mask)), pointer)
            return
        place = self.locate(buffer, indices, mask)
        shared, varying = self._split([*place.checks, *mask])
        with f.when(self.everywhere(shared)):
            if value.lanes or self.varies(place.offset):
                self._store_lanes(place, f.splat(value, self.width), varying)
            else:
                with f.when(self.anywhere(varying if set(varying) - set(mask) else [])):
                    self._store_one(buffer, self.value(place.offset), value)

    def store_run(self, call: Call, mask: Mask) -> None:
        f, ways, width, buffer = self.f, len(call.args) // 2, self.width, call.region(0).buffer
        parts = [(call.region(way).starts, call.scalar(ways + way)) for way in range(ways)]
        places = [self.locate(buffer, indices, mask) for indices, _ in parts]

        def separately() -> None:
            for indices, value in parts:
                self.store(buffer, indices, self.value(value), mask)

        def together() -> None:
            values = [f.convert("zext", self.vector(v), scalars.stored_as(buffer.dtype)) for _, v in parts]
            order = (way * width + lane for lane in range(width) for way in range(ways))
            f.store(f.shuffle(f.concatenate(values), None, order), self._address(buffer, places[0].first))

        if not width or places[0].distances != tuple(range(0, ways * width, ways)):
            return separately()
        checks = [check for place in places for check in place.checks]
        f.choose(self.everywhere([*checks, *mask]), together, separately, likely=True)

    def _blended(self, value: Value, pointer: Value, conditions: list[Expr]) -> Value:
        if not conditions:
            return value
        return self.f.select(self.lanes_of(conditions), value, self.f.load(value.type, pointer))

    def _store_whole(self, value: Value, pointer: Value) -> None:
        # Unless it is volatile, LLVM may make it an AVX2 masked store, which is ten times slower on AMD.
        self.f.store(value, pointer, volatile=self._has_masks(value.type) and not self.target.has_avx512)

    def _store_one(self, buffer: Buffer, offset: Value, value: Value) -> None:
        f, pointer = self.f, self._address_at(buffer, offset)
        if buffer.dtype.bits != 4:
            return f.store(value, pointer)
        shift, old = self._nibble_shift(offset), f.load(I8, pointer)
        field, placed = f.binary("shl", constant(I8, 0xF), shift), f.binary("shl", value, shift)
        change = f.binary("and", f.binary("xor", old, placed), field)
        if buffer.scope == "global":
            # Another block may own the other half of the byte.
            f.compute(I8, f"atomicrmw xor {pointer}, {change} monotonic")
        else:
            f.store(f.binary("xor", old, change), pointer)

    def _store_lanes(self, place: _Place, value: Value, conditions: list[Expr]) -> None:
        f, lanes, buffer = self.f, range(self.width), place.buffer

        def each() -> None:
            with self._each_element(place, conditions, value) as (_, offset, own):
                self._store_one(buffer, offset, own)

        def scatter() -> None:
            pointers = f.splat(self._address(buffer, place.offset), self.width)
            name = f"llvm.masked.scatter.{value.type.mangled}.{pointers.type.mangled}"
            f.call(name, VOID, value, pointers, _ANY_ALIGNMENT, self.lanes_of([]))

        if sorted(place.distances) != list(lanes):
            f.choose(zero(I1) if place.is_packed else self.everywhere(conditions), scatter, each, likely=True)
            return
        is_plain, pointer = place.is_in_order and not place.is_packed, self._address(buffer, place.first)
        if is_plain and buffer.scope != "global" and self._exists_on_all_lanes(place):
            return self._store_whole(self._blended(value, pointer, conditions), pointer)

        def whole() -> None:
            order = map(place.distances.index, lanes)
            ordered = value if place.is_in_order else f.shuffle(value, None, order)
            if place.is_packed:
                pairs = f.bitcast(ordered, Type("i16", self.width // 2))
                ordered = f.resize(f.binary("or", pairs, f.binary("lshr", pairs, 4)), "i8", False)
            self._store_whole(ordered, pointer)

        def masked() -> None:
            name = f"llvm.masked.store.{value.type.mangled}.p0"
            f.call(name, VOID, value, pointer, _ANY_ALIGNMENT, self._opaque(conditions))

        partial = masked if is_plain and self._has_masks(value.type) else each
        f.choose(self.everywhere([*conditions, *place.starts_on_a_byte]), whole, partial, likely=True)

    def atomic(self, call: Call) -> Value:
        """On one lane. Returns the old value."""
        f, name, element, dtype = self.f, call.attrs["op"], call.region(0).origin, call.region(0).dtype
        place, value = self.locate(element.buffer, element.indices, ()), self.value(call.scalar(1))
        word, is_bool = Type(f"i{dtype.bits}"), dtype.kind == "bool"
        order = "seq_cst" if name == "load" else "monotonic"

        def combined(old: Value) -> Value:
            operands = self.bind(Var("old", dtype), old), self.bind(Var("operand", dtype), value)
            return self.value(folds.updated(call, *operands))

        def update() -> Value:
            if element.buffer.scope != "global" or place.is_packed:
                old = self.value(element)
                if name != "load":
                    self.store(element.buffer, element.indices, combined(old), ())
                return old
            pointer = self._address(element.buffer, place.offset)
            if dtype.is_integer and name not in ("cas", "load"):
                operation = (arithmetic.on_integers(name, dtype) or "xchg").removeprefix("s")
                return f.compute(value.type, f"atomicrmw {operation} {pointer}, {value} seq_cst")
            with f.loop():
                bits = f.compute(word, f"load atomic {word}, {pointer} {order}, align {dtype.bytes}")
                old = f.compare("ne", bits, 0) if is_bool else f.bitcast(bits, value.type)
                if name != "load":
                    new = f.convert("zext" if is_bool else "bitcast", combined(old), word.element)
                    outcome = f.compute(word, f"cmpxchg weak {pointer}, {bits}, {new} seq_cst monotonic")
                    f.jump_unless(f.compute(I1, f"extractvalue {{{word}, i1}} {outcome.text}, 1"), "continue")
                f.jump("break")
            return old

        return f.choose(self.everywhere(place.checks), update, lambda: zero(value.type), likely=True)

    def address_of(self, element: Load, mask: Mask = ()) -> Value:
        """For an element that all lanes share. Nothing is checked."""
        return self._address(element.buffer, self.settled(walk.offset(element), mask))

    def prefetch(self, call: Call, mask: Mask) -> None:
        element, ahead_bytes = self.address_of(call.region(0).origin, mask), call.attrs["ahead_bytes"]
        pointer = self.f.advance(element, "i8", ahead_bytes)
        for_reading, locality, as_data = (constant(I32, number) for number in (0, 4 - call.attrs["level"], 1))
        self.f.call("llvm.prefetch.p0", VOID, pointer, for_reading, locality, as_data)

    def transpose_words(self, dst: Region, src: Region) -> None:
        f, size = self.f, dst.extents[-1]

        def row(box: Region, number: int) -> Value:
            return f.advance(self.address_of(box.origin), "float", box.buffer.strides[-2].lo * number)

        rows = [f.load(Type("float", size), row(src, number)) for number in range(size)]
        for number, column in enumerate(f.transpose(rows)):
            f.store(column, row(dst, number))

    def read_run(self, run: Run, mask: Mask, one_by_one: Callable[[], None]) -> None:
        """Each lane's elements as one vector, if all of them exist."""
        f, (store,), length = self.f, run.body, run.extent.hi
        assert isinstance(store, Store)
        load = walk.loads(store.value)[-1]
        ends = (walk.substitution({run.var: arith.lift(k)}) for k in (0, length - 1))
        first, last = (self.locate(load.buffer, tuple(map(end, load.indices)), mask) for end in ends)

        def address(lane: int) -> Value:
            if self.lane and self.varying & first.offset.vars <= {self.lane}:
                own = walk.substitute(first.offset, {self.lane: arith.lift(lane)})
                return self._address(load.buffer, own)
            return f.compute(PTR, f"extractelement {self._address(load.buffer, first.offset)}, i32 {lane}")

        def transposed() -> None:
            kind = Type(f"i{load.dtype.bits}", length)
            rows = [f.resize(f.load(kind, address(lane)), "i32", False) for lane in range(self.width)]
            squares = [f.transpose(rows[top : top + length]) for top in range(0, self.width, length)]
            for k, parts in enumerate(zip(*squares, strict=True)):
                f.store(f.concatenate(parts), self._private_address(build.load(store.buffer, k), ()))

        if self.width < length:
            return one_by_one()
        f.choose(self.everywhere([*first.checks, *last.checks, *mask]), transposed, one_by_one, likely=True)
