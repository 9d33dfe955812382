"""Loads, stores and atomics, with the bounds checks of global tensors.

An access whose lanes lie at constant distances uses whole vectors when every lane is in range, and
otherwise a masked instruction or a loop over the lanes. Any other access is a gather or a scatter.
A load that must not happen reads a page of zeros instead, so it needs no branch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from zellige.cpu.emit import scalars
from zellige.cpu.emit.function import I1, I8, I32, PTR, TRUE, VOID, Function, Type, Value, constant, zero
from zellige.cpu.emit.values import Mask, Values
from zellige.cpu.isa import Run
from zellige.cpu.target import Cpu
from zellige.ir import Buffer, Call, Expr, Load, Store, Var, arith, build, folds, walk
from zellige.ir.facts import Facts

ZEROS_BYTES = 8192
ZEROS = Value(PTR, "@zeros")
MOST_SHUFFLED_VECTORS = 8
"""Lanes that lie further apart than this many vectors are gathered."""
_ANY_ALIGNMENT = constant(I32, 1)


class _Place(NamedTuple):
    buffer: Buffer
    base: Value
    offset: Expr
    checks: list[Expr]
    """What must hold for the element to exist."""
    pattern: tuple[Expr, tuple[int, ...]] | None
    """For lanes at constant distances: the least offset, and how far above it each lane is."""


class Accesses(Values):
    def __init__(self, function: Function, target: Cpu, fast_math: bool) -> None:
        super().__init__(function, target, fast_math)
        self.bases: dict[Buffer, Value] = {}
        self.facts = Facts()
        """These hold on every lane, in use or not."""
        self.volatile: frozenset[Buffer] = frozenset()
        """Buffers that another block may be writing."""

    def locate(self, buffer: Buffer, indices: Sequence[Expr], mask: Mask) -> _Place:
        indices = [self.settled(position, mask) for position in indices]
        offset = arith.dot(indices, buffer.strides)
        checks = self.facts.unproved(build.bounds_checks(buffer, indices)) if buffer.scope == "global" else []
        pattern = self.pattern(offset) if self.varies(offset) else None
        if pattern is not None:
            least = min(pattern[1])
            pattern = arith.add(pattern[0], least), tuple(distance - least for distance in pattern[1])
            if max(pattern[1]) >= MOST_SHUFFLED_VECTORS * self.width:
                pattern = None
        return _Place(buffer, self.bases[buffer.root], offset, checks, pattern)

    def _exists_on_all_lanes(self, place: _Place) -> bool:
        """Whether passing `place.checks` makes an access safe even on lanes that are not in use."""
        is_tracked = place.pattern is not None or not self.varies(place.offset)
        if place.buffer.scope == "global":
            return is_tracked and place.buffer.base is None
        return is_tracked and place.offset.lo >= 0 and place.offset.hi < place.buffer.size + self.width

    def _address(self, place: _Place, offset: Expr) -> Value:
        if place.buffer.dtype.bits == 4:
            offset = arith.floordiv(offset, 2)
        return self.f.advance(place.base, scalars.stored_as(place.buffer.dtype), self.value(offset))

    def _split(self, conditions: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The conditions that all lanes share, and the others."""
        distinct = list(dict.fromkeys(conditions))
        return [c for c in distinct if not self.varies(c)], [c for c in distinct if self.varies(c)]

    def _private_address(self, load: Load, mask: Mask) -> Value:
        offset = arith.dot([self.settled(position, mask) for position in load.indices], load.buffer.strides)
        offset = arith.clamp(offset, 0, load.buffer.size - 1)
        element = scalars.stored_as(load.dtype)
        return self.f.advance(self.bases[load.buffer], element, self.value(arith.mul(offset, self.width)))

    def load(self, load: Load, mask: Mask) -> Value:
        kind = Type(scalars.stored_as(load.dtype), self.width)
        if load.buffer in self.private:
            stored = self.f.load(kind, self._private_address(load, mask))
        else:
            stored = self._load_from(self.locate(load.buffer, load.indices, mask), kind, mask)
        stored = self.f.splat(stored, self.width if self.varies(load) else 0)
        return self.f.compare("ne", stored, 0) if load.dtype.kind == "bool" else stored

    def _load_from(self, place: _Place, kind: Type, mask: Mask) -> Value:
        f, is_packed = self.f, place.buffer.dtype.bits == 4
        needed = [*place.checks, *(() if self._exists_on_all_lanes(place) else mask)]
        if not self.varies(place.offset) and not any(map(self.varies, place.checks)):
            pointer = f.select(self.anywhere(needed), self._address(place, place.offset), ZEROS)
            value = f.load(Type(kind.element), pointer, place.buffer.root in self.volatile)
            return self._nibble(value, self.value(place.offset)) if is_packed else value
        if place.pattern is None:
            return self._gather(place, kind, needed)
        (first, distances), (shared, varying) = place.pattern, self._split(needed)
        if is_packed:
            varying += self._starts_on_a_byte(first)

        def whole() -> Value:
            pointer = f.select(self.everywhere(shared), self._address(place, first), ZEROS)
            return self._read_pattern(pointer, kind, distances, is_packed)

        def partial() -> Value:
            active = self.lanes_of(needed)
            if distances == tuple(range(self.width)) and self._has_masks(kind) and not is_packed:
                name, pointer = f"llvm.masked.load.{kind.mangled}.p0", self._address(place, first)
                return f.call(name, kind, pointer, _ANY_ALIGNMENT, self._opaque(active), zero(kind))
            return self._load_each(place, kind, active)

        return f.choose(self.everywhere(varying), whole, partial, likely=True)

    def _opaque(self, lanes: Value) -> Value:
        """LLVM 22 turns a masked AVX2 load into a plain one if it finds a register's mask to be all false."""
        nothing = self.f.compute(Type("i32"), 'call i32 asm "", "=r,0"(i32 0) memory(none) nounwind')
        return self.f.binary("xor", lanes, self.f.splat(self.f.compare("ne", nothing, 0), lanes.lanes))

    def _starts_on_a_byte(self, first: Expr) -> list[Expr]:
        return build.conjuncts(build.compare("eq", arith.floormod(first, 2), 0))

    def _has_masks(self, kind: Type) -> bool:
        return self.target.has_avx512 or ("avx2" in self.target.features and kind.element_bits >= 32)

    def _nibble(self, byte: Value, offset: Value) -> Value:
        f = self.f
        shift = f.binary("shl", f.binary("and", f.resize(offset, "i8", False), 1), 2)
        return f.binary("and", f.binary("lshr", byte, f.splat(shift, byte.lanes)), 0xF)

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
        f = self.f
        pointers = f.splat(self._address(place, place.offset), self.width)
        active = self.lanes_of(needed)
        if needed and not (self.target.has_avx512 and kind.element_bits >= 32):
            pointers, active = f.select(active, pointers, f.splat(ZEROS, self.width)), self.lanes_of([])
        name = f"llvm.masked.gather.{kind.mangled}.{pointers.type.mangled}"
        value = f.call(name, kind, pointers, _ANY_ALIGNMENT, active, zero(kind))
        return self._nibble(value, self.value(place.offset)) if place.buffer.dtype.bits == 4 else value

    def _spill(self, value: Value) -> tuple[Value, Callable[[Value], Value]]:
        """Put a vector on the stack. Returns its address, and a function that reads one lane."""
        f, element = self.f, value.type.element
        slot = f.slot(value.lanes * value.type.element_bits // 8)
        f.store(value, slot)
        return slot, lambda lane: f.load(Type(element), f.advance(slot, element, lane))

    def _lane_offsets(self, place: _Place) -> Callable[[Value], Value]:
        f = self.f
        if place.pattern is not None and place.pattern[1] == tuple(range(self.width)):
            first = self.value(place.pattern[0])
            return lambda lane: f.binary("add", first, lane)
        read = self._spill(self.vector(place.offset))[1]
        return lambda lane: f.resize(read(lane), "i64", True)

    def _load_each(self, place: _Place, kind: Type, active: Value) -> Value:
        f, offset_of, slot = self.f, self._lane_offsets(place), self._spill(zero(kind))[0]
        with f.each_lane(active) as lane:
            offset = offset_of(lane)
            is_packed = place.buffer.dtype.bits == 4
            position = f.binary("ashr", offset, 1) if is_packed else offset
            value = f.load(Type(kind.element), f.advance(place.base, kind.element, position))
            value = self._nibble(value, offset) if is_packed else value
            f.store(value, f.advance(slot, kind.element, lane))
        return f.load(kind, slot)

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
                    self._store_one(place, self.value(place.offset), value)

    def store_run(self, elements: list[Load], values: list[Expr], mask: Mask) -> None:
        f, ways, width, first = self.f, len(values), self.width, elements[0]
        places = [self.locate(element.buffer, element.indices, mask) for element in elements]
        place, checks = places[0], [check for place in places for check in place.checks]

        def separately() -> None:
            for element, value in zip(elements, values, strict=True):
                self.store(element.buffer, element.indices, self.value(value), mask)

        def together() -> None:
            assert place.pattern is not None
            element = scalars.stored_as(first.dtype)
            parts = [f.convert("zext", self.vector(value), element) for value in values]
            order = (way * width + lane for lane in range(width) for way in range(ways))
            f.store(f.shuffle(f.concatenate(parts), None, order), self._address(place, place.pattern[0]))

        if place.pattern is None or place.pattern[1] != tuple(range(0, ways * width, ways)):
            separately()
        else:
            f.choose(self.everywhere([*checks, *mask]), together, separately, likely=True)

    def _blended(self, value: Value, pointer: Value, conditions: list[Expr]) -> Value:
        if not conditions:
            return value
        return self.f.select(self.lanes_of(conditions), value, self.f.load(value.type, pointer))

    def _store_whole(self, value: Value, pointer: Value) -> None:
        # Unless it is volatile, LLVM may make it an AVX2 masked store, which is ten times slower on AMD.
        self.f.store(value, pointer, volatile=self._has_masks(value.type) and not self.target.has_avx512)

    def _store_one(self, place: _Place, offset: Value, value: Value) -> None:
        f = self.f
        if place.buffer.dtype.bits != 4:
            f.store(value, f.advance(place.base, value.type.element, offset))
            return
        pointer = f.advance(place.base, "i8", f.binary("ashr", offset, 1))
        shift = f.binary("shl", f.binary("and", f.resize(offset, "i8", False), 1), 2)
        field, placed = f.binary("shl", constant(I8, 0xF), shift), f.binary("shl", value, shift)
        change = f.binary("and", f.binary("xor", f.load(I8, pointer), placed), field)
        if place.buffer.scope == "global":
            # Another block may own the other half of the byte.
            f.compute(I8, f"atomicrmw xor {pointer}, {change} monotonic")
        else:
            f.store(f.binary("xor", f.load(I8, pointer), change), pointer)

    def _store_lanes(self, place: _Place, value: Value, conditions: list[Expr]) -> None:
        f, lanes, is_packed = self.f, range(self.width), place.buffer.dtype.bits == 4

        def each() -> None:
            offset_of, read = self._lane_offsets(place), self._spill(value)[1]
            with f.each_lane(self.lanes_of(conditions)) as lane:
                self._store_one(place, offset_of(lane), read(lane))

        def scatter() -> None:
            pointers = f.splat(self._address(place, place.offset), self.width)
            name = f"llvm.masked.scatter.{value.type.mangled}.{pointers.type.mangled}"
            f.call(name, VOID, value, pointers, _ANY_ALIGNMENT, self.lanes_of([]))

        if place.pattern is None or sorted(place.pattern[1]) != list(lanes):
            can_scatter = constant(I1, 0) if is_packed else self.everywhere(conditions)
            f.choose(can_scatter, scatter, each, likely=True)
            return
        first, distances = place.pattern
        in_order, pointer = distances == tuple(lanes), self._address(place, first)
        if in_order and not is_packed and place.buffer.scope != "global" and self._exists_on_all_lanes(place):
            self._store_whole(self._blended(value, pointer, conditions), pointer)
            return

        def whole() -> None:
            ordered = value if in_order else f.shuffle(value, None, map(distances.index, lanes))
            if is_packed:
                pairs = f.bitcast(ordered, Type("i16", self.width // 2))
                ordered = f.resize(f.binary("or", pairs, f.binary("lshr", pairs, 4)), "i8", False)
            self._store_whole(ordered, pointer)

        def masked() -> None:
            name = f"llvm.masked.store.{value.type.mangled}.p0"
            f.call(name, VOID, value, pointer, _ANY_ALIGNMENT, self._opaque(self.lanes_of(conditions)))

        complete = self.everywhere([*conditions, *(self._starts_on_a_byte(first) if is_packed else ())])
        can_mask = in_order and not is_packed and self._has_masks(value.type)
        f.choose(complete, whole, masked if can_mask else each, likely=True)

    def atomic(self, call: Call) -> Value:
        """On one lane. Returns the old value."""
        f, name, element, dtype = self.f, call.attrs["op"], call.region(0).origin, call.region(0).dtype
        place, value = self.locate(element.buffer, element.indices, ()), self.value(call.scalar(1))
        operands = Var("old", dtype), Var("operand", dtype)

        def combined(old: Value) -> Value:
            with f.scope():
                self.bind(operands[0], old), self.bind(operands[1], value)
                return self.value(folds.updated(call, *operands))

        def update() -> Value:
            if place.buffer.scope != "global" or dtype.bits == 4:
                old = self.value(element)
                if name != "load":
                    self.store(element.buffer, element.indices, combined(old), ())
                return old
            pointer = self._address(place, place.offset)
            if name == "load":
                word = Type(f"i{dtype.bits}")
                bits = f.compute(word, f"load atomic {word}, {pointer} seq_cst, align {dtype.bytes}")
                return f.bitcast(bits, value.type)
            if dtype.is_integer and name != "cas":
                prefix = "u" * (name in ("min", "max") and not dtype.is_signed)
                operation = "xchg" if name == "exchange" else prefix + name.removeprefix("bit_")
                return f.compute(value.type, f"atomicrmw {operation} {pointer}, {value} seq_cst")
            return self._compare_and_swap(pointer, value.type, combined)

        return f.choose(self.everywhere(place.checks), update, lambda: zero(value.type), likely=True)

    def _compare_and_swap(self, pointer: Value, kind: Type, combined: Callable[[Value], Value]) -> Value:
        f, word = self.f, Type(f"i{max(kind.element_bits, 8)}")
        is_bool = kind.element == "i1"
        with f.loop(TRUE, lambda state: state) as (_, _, after):
            bits = f.compute(word, f"load atomic {word}, {pointer} monotonic, align {word.element_bits // 8}")
            old = f.compare("ne", bits, 0) if is_bool else f.bitcast(bits, kind)
            new = f.convert("zext" if is_bool else "bitcast", combined(old), word.element)
            outcome = f.compute(word, f"cmpxchg weak {pointer}, {bits}, {new} seq_cst monotonic")
            swapped = f.compute(Type("i1"), f"extractvalue {{{word}, i1}} {outcome.text}, 1")
            f.leave_unless(f.binary("xor", swapped, 1), after)
        return old

    def address_of(self, element: Load, mask: Mask = ()) -> Value:
        """For an element that all lanes share. Nothing is checked."""
        offset = self.settled(walk.offset(element), mask)
        place = _Place(element.buffer, self.bases[element.buffer.root], offset, [], None)
        return self._address(place, offset)

    def prefetch(self, element: Load, ahead_bytes: int, level: int, mask: Mask) -> None:
        pointer = self.f.advance(self.address_of(element, mask), "i8", ahead_bytes)
        for_reading, locality, as_data = (constant(I32, number) for number in (0, 4 - level, 1))
        self.f.call("llvm.prefetch.p0", VOID, pointer, for_reading, locality, as_data)

    def transpose_words(self, dst: Load, src: Load, size: int) -> None:
        f = self.f

        def row(origin: Load, number: int) -> Value:
            return f.advance(self.address_of(origin), "float", origin.buffer.strides[-2].lo * number)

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
                return self._address(first, walk.substitute(first.offset, {self.lane: arith.lift(lane)}))
            pointers = self._address(first, first.offset)
            return f.compute(PTR, f"extractelement {pointers}, i32 {lane}")

        def transposed() -> None:
            kind = Type(f"i{load.dtype.bits}", length)
            rows = [f.resize(f.load(kind, address(lane)), "i32", False) for lane in range(self.width)]
            squares = [f.transpose(rows[top : top + length]) for top in range(0, self.width, length)]
            for k, parts in enumerate(zip(*squares, strict=True)):
                f.store(f.concatenate(parts), self._private_address(build.load(store.buffer, k), ()))

        if self.width < length:
            one_by_one()
        else:
            exist = self.everywhere([*first.checks, *last.checks, *mask])
            f.choose(exist, transposed, one_by_one, likely=True)
