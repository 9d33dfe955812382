"""Buffers as C++: pointers to global and shared memory, and arrays that end up in registers.

A register array that is seen through views or moved in vectors is an array of 32-bit words. Narrower
elements are shifted in and out, never addressed, and unrolling makes every shift a constant.
"""

from collections.abc import Iterable

from zellige import dtypes
from zellige.cuda.emit import formats
from zellige.cuda.emit.expressions import Expressions, atoms
from zellige.cuda.emit.formats import WORD_BITS, c_type, from_bits, memory_type, to_bits
from zellige.cuda.emit.source import bare, call, enclose, vector
from zellige.cuda.isa import CudaProgram
from zellige.dtypes import DType, int32, uint32
from zellige.ir import Buffer, Call, Expr, Load, Op, Region, arith, build, walk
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
_HALF_OF = """unsigned short low, high;
asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
return is_high ? high : low;"""
_MANY_COPIES = 16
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


class Accesses(Expressions):
    def __init__(self, program: CudaProgram, target: Target, fast_math: bool, macros: Iterable[str]) -> None:
        super().__init__(target, fast_math, macros)
        self.program, self.has_wgmma = program, bool(walk.calls(program.body, "wgmma"))
        self._registers: dict[Buffer, DType] = {}
        """The element type of the C++ array behind each local buffer."""

    def declare_buffers(self) -> None:
        by_root: dict[Buffer, list[Access]] = {}
        for access in walk.accesses(self.program.body):
            by_root.setdefault(access.buffer.root, []).append(access)
        if any(root.scope == "shared" for root in by_root):
            self.line(f"extern __shared__ __align__({ARENA_ALIGN_BYTES}) unsigned char {ARENA}[];")
            self.line(f"unsigned const {ARENA_ADDRESS} = __cvta_generic_to_shared({ARENA});")
        for root, uses in by_root.items():
            name = self.name(root)
            if root.scope == "shared":
                pointer, offset_bytes = f"{memory_type(root.dtype)}*", self.program.shared_offsets[root]
                self.line(f"{pointer} const {name} = ({pointer})({ARENA} + {offset_bytes});")
            elif root.scope != "global":
                assert root.scope == "local", f"{root} has not been lowered"
                is_plain = all(a.buffer.dtype == root.dtype and a.extents is None for a in uses)
                held = root.dtype if is_plain or root.dtype in (dtypes.float32, int32) else uint32
                self._registers[root] = held
                length = max(-(-root.size * root.dtype.bits // held.bits), 1)
                # Shifting an element into a word reads the word.
                widths = (a.buffer.dtype.bits * (a.extents or (1,))[0] for a in uses if a.is_write)
                is_merged = any(bits < held.bits for bits in widths)
                is_lent = any(walk.is_call(a.stmt, "extern", "extern_reading") for a in uses)
                # NVRTC's optimiser may delete a branch on padding that was never written.
                zeros = " = {}" * (is_merged or "distrusts_padding" in self.target.features)
                self.line(f"{'__align__(16) ' * is_lent}{c_type(held)} {name}[{length}]{zeros};")

    # Global and shared memory

    def pointer(self, buffer: Buffer, position: Expr) -> str:
        """The address of an element, or of the byte that holds it."""
        base, pointee = self.name(buffer.root), memory_type(buffer.dtype)
        if buffer.scope == "local" or pointee != memory_type(buffer.root.dtype):
            base = f"({pointee}*){base}"
        terms, offset = arith.linear(arith.floordiv(position, 2) if buffer.dtype.bits == 4 else position)
        if not terms and not offset:
            return base
        if buffer.scope == "shared" and any(a in self.unrolled and a.hi >= _MANY_COPIES for a, _ in terms):
            # In bytes, or ptxas may save a register by adding and scaling anew for each copy.
            size = buffer.dtype.bytes
            parts = self.summands([(atom, factor * size) for atom, factor in terms], offset * size)
            return f"(({pointee}*)({' + '.join([f'(char*){base}', *parts])}))"
        parts = self.summands(terms, offset) if buffer.scope == "global" else [self.int_sum(terms, offset)]
        return enclose(" + ".join([base, *parts]))

    def arena_offset_bytes(self, box: Region) -> Expr:
        inside = arith.floordiv(arith.mul(box.starts[0], box.dtype.bits), 8)
        return arith.add(inside, self.program.shared_offsets[box.buffer.root])

    def address(self, box: Region) -> str:
        """An operand of the next `asm`. An address in shared memory has 32 bits."""
        if box.buffer.scope == "global":
            at = self.operand("l", call("__cvta_generic_to_global", self.pointer(box.buffer, *box.starts)))
        else:
            at = self.operand("r", f"{ARENA_ADDRESS} + {self.as_type(self.arena_offset_bytes(box), int32)}")
        return f"[{at}]"

    # Registers

    def _slot(self, buffer: Buffer, position: Expr) -> str:
        return f"{self.name(buffer.root)}[{bare(self.as_type(position, int32))}]"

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
            whole = self.constant("unsigned long long", bits)
            first = self.constant("int", self.as_type(arith.mul(position, 2), int32))
            for i, half in enumerate((f"(unsigned){whole}", f"(unsigned)({whole} >> 32)")):
                self.line(f"{self.name(buffer.root)}[{first} + {i}] = {from_bits(half, held)};")
            return
        word, shift = self._word_and_shift(buffer, position, width_bits)
        if width_bits < WORD_BITS:
            mask = f"{(1 << width_bits) - 1:#x}u << {shift}"
            bits = enclose(f"({to_bits(word, held)} & ~({mask})) | {bits} << {shift}")
        self.line(f"{word} = {bare(from_bits(bits, held))};")

    def words(self, box: Region, counter: str = "") -> tuple[list[str], DType]:
        """The 32-bit registers of a region as lvalues, or the one that `counter` picks, and their type."""
        root, first = box.buffer.root, arith.floordiv(arith.mul(box.starts[0], box.dtype.bits), WORD_BITS)
        text = self.as_type(first, int32)
        start = f"{self.constant('int', text) if first.buffers else text} + " * (first != arith.ZERO)
        positions = [counter] if counter else range(word_count(box))
        return [f"{self.name(root)}[{start}{position}]" for position in positions], self._registers[root]

    def registers(self, box: Region, mode: str = "", counter: str = "") -> str:
        """`words` as operands of the next `asm`: inputs, or outputs if there is a `mode`."""
        words, held = self.words(box, counter)
        if not mode:
            return vector(self.operand("r", to_bits(word, held)) for word in words)
        return vector(self.operand(mode + ("f" if held.is_float else "r"), word) for word in words)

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

    def _pair(self, buffer: Buffer, position: Expr) -> tuple[str, str]:
        """The word that holds a buffer's 16 bits at `position`, and whether they are its high half."""
        word = self._read_bits(buffer, arith.floordiv(position, 2), WORD_BITS)
        return word, self.as_type(arith.floormod(position, 2), int32)

    def _half_at(self, buffer: Buffer, position: Expr) -> str:
        """Instructions take either half of a register for free, which ptxas does not see in a shift."""
        signature = "unsigned half_of(unsigned pair, int is_high)"
        return self.helper(signature, _HALF_OF, *self._pair(buffer, position))

    def half(self, operand: Expr) -> str:
        if not isinstance(operand, Load) or self._registers.get(operand.buffer.root) in (None, operand.dtype):
            return self.value(operand)
        return self._half_at(operand.buffer, *operand.indices)

    def load_as_float(self, load: Load) -> str | None:
        buffer, (position,), dtype = load.buffer, load.indices, load.dtype
        if self._registers.get(buffer.root, dtype) == dtype:
            return None
        if dtype == dtypes.bfloat16:
            body = "return __uint_as_float(is_high ? pair & 0xffff0000u : pair << 16);"
            return self.helper(
                "float from_bf16x2(unsigned pair, int is_high)", body, *self._pair(buffer, position)
            )
        if dtype in formats.FP8 and "fp8" in self.target.features:
            # Neighbours repeat this conversion, so the compiler merges the two.
            pair = formats.decode_fp8_pair(self, dtype, self._half_at(buffer, arith.floordiv(position, 2)))
            shift = self.as_type(arith.mul(arith.floormod(position, 2), 16), int32)
            return formats.decode_half(self, f"{pair} >> {shift}")
        return None

    def store(self, buffer: Buffer, position: Expr, text: str) -> None:
        dtype = buffer.dtype
        if buffer.scope == "local":
            if self._registers[buffer.root] == dtype:
                self.line(f"{self._slot(buffer, position)} = {bare(text)};")
            else:
                self._write_bits(buffer, position, dtype.bits, to_bits(text, dtype))
        elif dtype.bits == 4:
            signature = "void store_nibble(unsigned char* byte, int half, unsigned code)"
            half = self.as_type(arith.floormod(position, 2), int32)
            self.line(f"{self.helper(signature, _STORE_NIBBLE, self.pointer(buffer, position), half, text)};")
        else:
            self.line(f"*{self.pointer(buffer, position)} = {bare(text)};")

    def print_remote_store(self, stmt: Call) -> None:
        dst, src = stmt.region(0), stmt.args[1]
        body = 'void* far;\nasm("mapa.u64 %0, %1, %2;" : "=l"(far) : "l"(near), "r"(rank));\nreturn far;'
        near, rank = self.pointer(dst.buffer, *dst.starts), self.as_type(stmt.scalar(2), int32)
        far = self.helper("void* in_block(void* near, int rank)", body, near, rank)
        if isinstance(src, Expr):
            return self.line(f"*({memory_type(dst.dtype)}*){far} = {bare(self.value(src))};")
        kind = _VECTOR_TYPES[size_bytes(dst)]
        self.line(f"*({kind}*){far} = *({kind}*){self.pointer(src.buffer, *src.starts)};")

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
        signature = f"{kind} load{bits}_if(int wanted, void* at, {kind} value)"
        wanted = " & ".join(map(self.value, build.conjuncts(guard)))
        at = self.pointer(src.buffer, *src.starts)
        return self.helper(signature, _LOAD_IF.format(bits=bits, letter=letter), wanted, at, otherwise)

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

    def print_move(self, stmt: Call) -> None:
        """One access between registers and memory."""
        dst, src = stmt.region(0), stmt.region(1)
        registers, memory = (dst, src) if dst.buffer.scope == "local" else (src, dst)
        size, scope = size_bytes(dst), memory.buffer.scope
        if registers is src and size > 4:
            # In PTX, because the compiler sometimes splits a store of a `uint4` into four.
            return self.asm(f"st.{scope}.v{size // 4}.b32 {self.address(dst)}, {self.registers(src)};")
        target = f"*({_VECTOR_TYPES[size]}*){self.pointer(memory.buffer, memory.starts[0])}"
        if size < 4:
            field = arith.floordiv(registers.starts[0], registers.extents[0])
            if registers is dst:
                return self._write_bits(dst.buffer, field, 8 * size, f"(unsigned){target}")
            return self.line(f"{target} = {bare(self._read_bits(src.buffer, field, 8 * size))};")
        words, held = self.words(registers)
        if registers is src:
            self.line(f"{target} = {to_bits(words[0], held)};")
        elif size == 4:
            self.line(f"{words[0]} = {from_bits(target, held)};")
        else:
            if stmt.attrs.get("is_last_use") and size == 16:
                target = self.helper("uint4 last_use(uint4& at)", _LAST_USE, target)
            loaded = self.constant(_VECTOR_TYPES[size], target, "loaded")
            parts = zip(words, "xyzw", strict=False)
            self.line(" ".join(f"{word} = {from_bits(f'{loaded}.{c}', held)};" for word, c in parts))
