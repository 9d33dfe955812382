"""Buffers as C++: pointers to global and shared memory, and arrays that end up in registers.

A register array that is seen through views or moved in vectors is an array of 32-bit words. Narrower
elements are shifted in and out, never addressed, and unrolling makes every shift a constant.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from zellige import dtypes
from zellige.cuda.emit import formats
from zellige.cuda.emit.expressions import Expressions, atoms
from zellige.cuda.emit.formats import WORD_BITS, c_type, from_bits, memory_type, to_bits
from zellige.cuda.emit.source import Source, bare, call, enclose
from zellige.dtypes import DType, int32, uint32
from zellige.ir import Buffer, Expr, Load, Op, Region, arith, build, walk
from zellige.ir.facts import slack
from zellige.ir.target import Target
from zellige.ir.walk import Access

ARENA = "zl_arena"
ARENA_ADDRESS = "zl_arena_address"
ARENA_ALIGN_BYTES = 1024
"""The widest swizzle repeats after eight rows of 128 bytes, counted from address zero."""

_LAST_USE = """uint4 v;
asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
    : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(__cvta_generic_to_global(&at)) : "memory");
return v;"""
_LOAD_IF = """asm volatile("{{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u{bits} %0, [%1]; }}"
    : "+{letter}"(value) : "l"(__cvta_generic_to_global(at)), "r"(wanted) : "memory");
return value;"""
_VECTOR_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}

_STORE_NIBBLE = """\
unsigned long long const address = (unsigned long long)byte;
unsigned* const word = (unsigned*)(byte - (address & 3));
int const shift = (address & 3) * 8 + half * 4;
atomicAnd(word, ~(0xfu << shift));
atomicOr(word, code << shift);"""


def size_bytes(box: Region) -> int:
    return box.extents[0] * box.dtype.bits // 8


def word_count(box: Region) -> int:
    return max(size_bytes(box) // 4, 1)


def _register_dtype(root: Buffer, accesses: Sequence[Access]) -> DType:
    """The element type of the C++ array behind a local buffer."""
    dtype = root.dtype
    is_plain = all(a.buffer.dtype == dtype and a.extents is None for a in accesses)
    return dtype if is_plain or dtype in (dtypes.float32, int32) else uint32


class Accesses(Expressions):
    def __init__(
        self, source: Source, target: Target, fast_math: bool, shared_offsets: Mapping[Buffer, int]
    ) -> None:
        super().__init__(source, target, fast_math)
        self._shared_offsets = shared_offsets
        self._registers: dict[Buffer, DType] = {}
        self.arena_start: int | None = None
        self.has_wgmma = False

    def declare(self, accesses: Sequence[Access]) -> None:
        """Declare the on-chip buffers."""
        source = self.source
        self.has_wgmma = any(walk.is_call(access.stmt, "wgmma") for access in accesses)
        by_root: dict[Buffer, list[Access]] = {}
        for access in accesses:
            by_root.setdefault(access.buffer.root, []).append(access)
        if any(root.scope == "shared" for root in by_root):
            source.line(f"extern __shared__ __align__({ARENA_ALIGN_BYTES}) unsigned char {ARENA}[];")
            source.line(f"unsigned const {ARENA_ADDRESS} = __cvta_generic_to_shared({ARENA});")
        for root, uses in by_root.items():
            name = source.name(root)
            if root.scope == "shared":
                pointer = f"{memory_type(root.dtype)}*"
                source.line(f"{pointer} const {name} = ({pointer})({ARENA} + {self._shared_offsets[root]});")
            elif root.scope != "global":
                assert root.scope == "local", f"{root} has not been lowered"
                held = self._registers[root] = _register_dtype(root, uses)
                length = max(-(-root.size * root.dtype.bits // held.bits), 1)
                # Shifting an element into a word reads the word.
                widths = (a.buffer.dtype.bits * (a.extents or (1,))[0] for a in uses if a.is_write)
                is_merged = any(bits < held.bits for bits in widths)
                is_lent = any(walk.is_call(a.stmt, "extern", "extern_reading") for a in uses)
                # NVRTC's optimiser may delete a branch on padding that was never written.
                zeros = " = {}" * (is_merged or "distrusts_padding" in self.target.features)
                source.line(f"{'__align__(16) ' * is_lent}{c_type(held)} {name}[{length}]{zeros};")

    # Global and shared memory

    def pointer(self, buffer: Buffer, position: Expr) -> str:
        """The address of an element, or of the byte that holds it."""
        base, pointee = self.source.name(buffer.root), memory_type(buffer.dtype)
        if buffer.scope == "local" or pointee != memory_type(buffer.root.dtype):
            base = f"({pointee}*){base}"
        terms, offset = arith.linear(arith.floordiv(position, 2) if buffer.dtype.bits == 4 else position)
        if not terms and not offset:
            return base
        parts = self.summands(terms, offset) if buffer.scope == "global" else [self.int_sum(terms, offset)]
        return enclose(" + ".join([base, *parts]))

    def arena_offset_bytes(self, box: Region) -> Expr:
        inside = arith.floordiv(arith.mul(box.starts[0], box.dtype.bits), 8)
        return arith.add(inside, self._shared_offsets[box.buffer.root])

    def shared_address(self, box: Region) -> str:
        """The 32-bit address that PTX takes."""
        return f"{ARENA_ADDRESS} + {self.as_type(self.arena_offset_bytes(box), int32)}"

    def global_address(self, box: Region) -> str:
        return call("__cvta_generic_to_global", self.pointer(box.buffer, box.starts[0]))

    # Registers

    def _slot(self, buffer: Buffer, position: Expr) -> str:
        return f"{self.source.name(buffer.root)}[{bare(self.as_type(position, int32))}]"

    def _word_and_shift(self, buffer: Buffer, position: Expr, width_bits: int) -> tuple[str, str]:
        """The word that holds the `position`th field of `width_bits`, and the field's lowest bit."""
        per_word = WORD_BITS // width_bits
        shift = arith.mul(arith.floormod(position, per_word), width_bits)
        return self._slot(buffer, arith.floordiv(position, per_word)), self.as_type(shift, int32)

    def _read_bits(self, buffer: Buffer, position: Expr, width_bits: int) -> str:
        held = self._registers[buffer.root]
        if width_bits > WORD_BITS:
            low, high = (self._read_bits(buffer, arith.add(position, position, i), WORD_BITS) for i in (0, 1))
            return enclose(f"(unsigned long long){high} << 32 | {low}")
        word, shift = self._word_and_shift(buffer, position, width_bits)
        if width_bits == WORD_BITS:
            return to_bits(word, held)
        return enclose(f"{to_bits(word, held)} >> {shift} & {(1 << width_bits) - 1:#x}u")

    def _write_bits(self, buffer: Buffer, position: Expr, width_bits: int, bits: str) -> None:
        held = self._registers[buffer.root]
        if width_bits > WORD_BITS:
            whole = self.source.constant("unsigned long long", bits)
            first = self.source.constant("int", self.as_type(arith.mul(position, 2), int32))
            for i, half in enumerate((f"(unsigned){whole}", f"(unsigned)({whole} >> 32)")):
                self.source.line(f"{self.source.name(buffer.root)}[{first} + {i}] = {from_bits(half, held)};")
            return
        word, shift = self._word_and_shift(buffer, position, width_bits)
        if width_bits < WORD_BITS:
            mask = f"{(1 << width_bits) - 1:#x}u << {shift}"
            bits = enclose(f"({to_bits(word, held)} & ~({mask})) | {bits} << {shift}")
        self.source.line(f"{word} = {bare(from_bits(bits, held))};")

    def _first_word(self, box: Region) -> str:
        first = arith.floordiv(arith.mul(box.starts[0], box.dtype.bits), WORD_BITS)
        if first == arith.ZERO:
            return ""
        text = self.as_type(first, int32)
        return f"{self.source.constant('int', text) if first.buffers else text} + "

    def words(self, box: Region) -> tuple[list[str], DType]:
        """The 32-bit registers of a region, as lvalues, and their type."""
        name, first = self.source.name(box.buffer.root), self._first_word(box)
        return [f"{name}[{first}{i}]" for i in range(word_count(box))], self._registers[box.buffer.root]

    def word(self, box: Region, position: str) -> tuple[str, DType]:
        """One of `words`, chosen by a counter."""
        root = box.buffer.root
        return f"{self.source.name(root)}[{self._first_word(box)}{position}]", self._registers[root]

    # Accesses

    def load(self, load: Load) -> str:
        buffer, (position,), dtype = load.buffer, load.indices, load.dtype
        if buffer.scope == "local":
            if self._registers[buffer.root] == dtype:
                return self._slot(buffer, position)
            return from_bits(self._read_bits(buffer, position, dtype.bits), dtype)
        element = f"(*{self.pointer(buffer, position)})"
        if dtype.bits == 4:
            return enclose(f"{element} >> {self.as_type(arith.floormod(position, 2), int32)} * 4 & 0xfu")
        if dtype.kind == "bool":
            return enclose(f"{element} != 0")
        return f"(unsigned){element}" if dtype.is_narrow_float else element

    def _pair(self, load: Load) -> tuple[str, str]:
        """The word that holds a 16-bit element, and whether that is its high half."""
        word = self._read_bits(load.buffer, arith.floordiv(load.indices[0], 2), WORD_BITS)
        return word, self.as_type(arith.floormod(load.indices[0], 2), int32)

    def half(self, operand: Expr) -> str:
        if not isinstance(operand, Load) or self._registers.get(operand.buffer.root) in (None, operand.dtype):
            return self.value(operand)
        body = (
            'unsigned short low, high;\nasm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));\n'
            "return is_high ? high : low;"
        )
        function = self.source.helper("half_of", "unsigned", "unsigned pair, int is_high", body)
        return call(function, *self._pair(operand))

    def load_as_float(self, load: Load) -> str | None:
        buffer, (position,), dtype = load.buffer, load.indices, load.dtype
        if self._registers.get(buffer.root, dtype) == dtype:
            return None
        if dtype == dtypes.bfloat16:
            body = "return __uint_as_float(is_high ? pair & 0xffff0000u : pair << 16);"
            function = self.source.helper("from_bf16x2", "float", "unsigned pair, int is_high", body)
            return call(function, *self._pair(load))
        if dtype in formats.FP8 and "fp8" in self.target.features:
            # Neighbours repeat this conversion, so the compiler merges the two.
            codes = self._read_bits(buffer, arith.floordiv(position, 2), 16)
            pair = formats.decode_fp8_pair(self.source, dtype, codes)
            shift = self.as_type(arith.mul(arith.floormod(position, 2), 16), int32)
            return formats.decode_half(self.source, f"{pair} >> {shift}")
        return None

    def store(self, buffer: Buffer, position: Expr, text: str) -> None:
        dtype = buffer.dtype
        if buffer.scope == "local":
            if self._registers[buffer.root] == dtype:
                self.source.line(f"{self._slot(buffer, position)} = {bare(text)};")
            else:
                self._write_bits(buffer, position, dtype.bits, to_bits(text, dtype))
        elif dtype.bits == 4:
            parameters = "unsigned char* byte, int half, unsigned code"
            function = self.source.helper("store_nibble", "void", parameters, _STORE_NIBBLE)
            half = self.as_type(arith.floormod(position, 2), int32)
            self.source.line(f"{call(function, self.pointer(buffer, position), half, text)};")
        else:
            self.source.line(f"*{self.pointer(buffer, position)} = {bare(text)};")

    def send(self, dst: Region, src: Region | Expr, rank: Expr) -> None:
        """A store to the shared memory of the cluster's block with `rank`."""
        body = 'void* far;\nasm("mapa.u64 %0, %1, %2;" : "=l"(far) : "l"(near), "r"(rank));\nreturn far;'
        function = self.source.helper("in_block", "void*", "void* near, int rank", body)
        far = call(function, self.pointer(dst.buffer, *dst.starts), self.as_type(rank, int32))
        if isinstance(src, Expr):
            return self.source.line(f"*({memory_type(dst.dtype)}*){far} = {bare(self.value(src))};")
        vector = _VECTOR_TYPES[size_bytes(dst)]
        self.source.line(f"*({vector}*){far} = *({vector}*){self.pointer(src.buffer, *src.starts)};")

    def _store_vector(self, dst: Region, words: Sequence[str]) -> None:
        """In PTX, because the compiler sometimes splits a store of a `uint4` into four."""
        scope = dst.buffer.scope
        address = (
            f'"l"({self.global_address(dst)})' if scope == "global" else f'"r"({self.shared_address(dst)})'
        )
        slots = ", ".join(f"%{position + 1}" for position in range(len(words)))
        inputs = [address, *(f'"r"({word})' for word in words)]
        self.source.asm(f"st.{scope}.v{len(words)}.b32 [%0], {{{slots}}};", (), inputs)

    def predicates(self, guard: Expr, src: Region) -> bool:
        """Whether this is one of many narrow loads with a guard each, as of a mask. Among a gemm's
        accumulators, their branches would double NVRTC's time."""
        if not (self.has_wgmma and src.buffer.scope == "global" and 1 <= size_bytes(src) <= 8):
            return False
        margins = (margin for margin in map(slack, build.conjuncts(guard)) if margin is not None)
        moving = {atom for margin in margins for atom in atoms(margin)}
        return not guard.buffers and bool(moving & self.unrolled & {*self.loops[-1:]})

    def _load_if(self, guard: Expr, src: Region, otherwise: str) -> str:
        bits = 8 * size_bytes(src)
        kind, letter = ("unsigned", "r") if bits <= WORD_BITS else ("unsigned long long", "l")
        body = _LOAD_IF.format(bits=bits, letter=letter)
        load = self.source.helper(f"load{bits}_if", kind, f"int wanted, void* at, {kind} value", body)
        wanted = " & ".join(map(self.value, build.conjuncts(guard)))
        return call(load, wanted, self.pointer(src.buffer, *src.starts), otherwise)

    def move_if(self, guard: Expr, dst: Region, src: Region) -> None:
        self.begin(guard, *atoms(src.starts[0]))
        bits, field = 8 * size_bytes(dst), arith.floordiv(dst.starts[0], dst.extents[0])
        old = self._read_bits(dst.buffer, field, bits)
        self._write_bits(dst.buffer, field, bits, self._load_if(guard, src, old))

    def _lazy(self, node: Op) -> str:
        match node.op, node.args:
            case "select", (guard, Load(tensor, at), zero) if zero == build.const(0, node.dtype):
                if node.dtype.bits <= 16 and self.predicates(guard, src := build.region(tensor, at, (1,))):
                    return from_bits(self._load_if(guard, src, "0"), node.dtype)
        return super()._lazy(node)

    def move(self, dst: Region, src: Region, is_last_use: bool = False) -> None:
        """One access between registers and memory."""
        source, size = self.source, size_bytes(dst)
        registers, memory = (dst, src) if dst.buffer.scope == "local" else (src, dst)
        vector = _VECTOR_TYPES[size]
        if registers is src and size > 4:
            words, held = self.words(src)
            self._store_vector(dst, [to_bits(word, held) for word in words])
            return
        target = f"*({vector}*){self.pointer(memory.buffer, memory.starts[0])}"
        if size < 4:
            field = arith.floordiv(registers.starts[0], registers.extents[0])
            if registers is dst:
                self._write_bits(dst.buffer, field, 8 * size, f"(unsigned){target}")
            else:
                source.line(f"{target} = {bare(self._read_bits(src.buffer, field, 8 * size))};")
            return
        words, held = self.words(registers)
        if registers is src:
            source.line(f"{target} = {to_bits(words[0], held)};")
        elif size == 4:
            source.line(f"{words[0]} = {from_bits(target, held)};")
        else:
            if is_last_use and size == 16:
                target = f"{source.helper('last_use', vector, 'uint4& at', _LAST_USE)}({target})"
            loaded = source.constant(vector, target, "loaded")
            parts = zip(words, "xyzw", strict=False)
            source.line(" ".join(f"{word} = {from_bits(f'{loaded}.{c}', held)};" for word, c in parts))
