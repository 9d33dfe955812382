"""The calls of thread IR that every GPU has: atomics, barriers, warp exchanges and printing."""

from zellige import dtypes
from zellige.cuda.emit.formats import PTX_NAMES, UNSIGNED, c_type, from_bits, to_bits
from zellige.cuda.emit.memory import Accesses
from zellige.cuda.emit.source import bare, call, enclose, string_literal
from zellige.ir import Call, Expr, Var, build, folds
from zellige.passes.narrow_floats import through_float32

_ATOMICS = {
    **{"add": "atomicAdd", "min": "atomicMin", "max": "atomicMax", "exchange": "atomicExch"},
    **{"bit_and": "atomicAnd", "bit_or": "atomicOr", "bit_xor": "atomicXor", "cas": "atomicCAS"},
}
_MOST_PRINTF_VALUES = 32
_PRINTED_INTEGERS = ("%llu", "unsigned long long"), ("%lld", "long long")
_IMPORTED_TYPES = """typedef unsigned uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;"""
"""The integer names that imported source expects from the headers."""


class Calls(Accesses):
    def _give(self, stmt: Call, text: str) -> None:
        """Evaluate `text`, and bind the call's result to it if there is one."""
        if stmt.results:
            (result,) = stmt.results
            self.line(f"{c_type(build.stored_dtype(result))} const {self.bind(result)} = {bare(text)};")
        else:
            self.line(f"{bare(text)};")

    def print_atomic(self, stmt: Call) -> None:
        is_ordered = stmt.attrs.get("ordered")
        if is_ordered:
            self.line("__threadfence();")
        self._relaxed_atomic(stmt)
        if is_ordered:
            self.line("__threadfence();")

    def _relaxed_atomic(self, stmt: Call) -> None:
        box, op = stmt.region(0), stmt.attrs["op"]
        dtype, pointer, value = box.dtype, self.pointer(box.buffer, box.starts[0]), self.value(stmt.scalar(1))
        halves = ("float16", "bfloat16") if "bfloat16_atomics" in self.target.features else ("float16",)
        if op == "load":
            bits = enclose(f"*({UNSIGNED[dtype.bits]} const volatile*){pointer}")
            self._give(stmt, from_bits(bits, dtype))
        elif dtype.bits >= 32 and not (dtype.is_float and op in ("min", "max")):
            if op in ("min", "max") or (op == "add" and dtype.is_float):
                self._give(stmt, call(_ATOMICS[op], pointer, f"({c_type(dtype)}){value}"))
            else:
                words = [to_bits(self.value(stmt.scalar(2)), dtype)] if op == "cas" else []
                words.append(to_bits(value, dtype))
                old = call(_ATOMICS[op], f"({UNSIGNED[dtype.bits]}*){pointer}", *words)
                self._give(stmt, from_bits(old, dtype) if stmt.results else old)
        elif op == "add" and dtype in halves:
            head = f"red.add.noftz.{PTX_NAMES[dtype]}"
            if stmt.results:
                self.line(f"unsigned short {(old := self.fresh('old'))};")
                head = f"atom.add.noftz.{PTX_NAMES[dtype]} {self.operand('=h', old)},"
            address, term = self.operand("l", pointer), self.operand("h", f"(unsigned short){value}")
            self.asm(f"{head} [{address}], {term};")
            if stmt.results:
                self._give(stmt, old)
        else:
            self._atomic_by_exchange(stmt, pointer, value)

    def _atomic_by_exchange(self, stmt: Call, pointer: str, value: str) -> None:
        """Retry a compare-and-swap of the word that holds the element."""
        box, dtype = stmt.region(0), stmt.region(0).dtype
        word_type = UNSIGNED[max(dtype.bits, 32)]
        old, operand = Var("old", dtype), Var("operand", dtype)
        combined = folds.updated(stmt, old, operand)
        combined = through_float32(combined) or combined
        self.line(f"{c_type(dtype)} const {self.bind(operand)} = {bare(value)};")
        self.line(f"{c_type(dtype)} {self.bind(old)};")
        byte = self.constant("char*", f"(char*){pointer}", "byte")
        shift, mask = "0", f"{(1 << dtype.bits) - 1:#x}u"
        if dtype.bits < 32:
            within = self.constant("int", f"(unsigned long long){byte} & 3", "within")
            half = f" + ({self.as_type(box.starts[0], dtypes.int32)} & 1) * 4" if dtype.bits == 4 else ""
            byte, shift = enclose(f"{byte} - {within}"), self.constant("int", f"{within} * 8{half}", "shift")
        word = self.constant(f"{word_type}*", f"({word_type}*){byte}", "word")
        seen = self.fresh("seen")
        with self.block(f"for ({word_type} {seen} = *({word_type} volatile*){word};;)"):
            self.line(f"{self.name(old)} = {bare(from_bits(enclose(f'{seen} >> {shift} & {mask}'), dtype))};")
            self.begin(combined)
            merged = f"({seen} & ~({mask} << {shift})) | {to_bits(self.value(combined), dtype)} << {shift}"
            self.line(f"if ({(wanted := self.constant(word_type, merged, 'wanted'))} == {seen}) break;")
            found = self.constant(word_type, f"atomicCAS({word}, {seen}, {wanted})", "found")
            self.line(f"if ({found} == {seen}) break;")
            self.line(f"{seen} = {found};")
        if stmt.results:
            self._give(stmt, self.name(old))

    def print_barrier(self, stmt: Call) -> None:
        if (number := stmt.attrs.get("id")) is None:
            return self.line("__syncthreads();")
        count = stmt.attrs.get("count")
        self.asm(f"barrier.sync {int(number)}{f', {int(count)}' if count else ''};")

    def print_block_any(self, stmt: Call) -> None:
        self._give(stmt, call("__syncthreads_or", self.value(stmt.scalar(0))))

    def print_warp_barrier(self, stmt: Call) -> None:
        self._give(stmt, call("__syncwarp", self.value(stmt.scalar(0))))

    def print_assume(self, stmt: Call) -> None:
        """Lowering has drawn its conclusions already."""

    def print_shuffle(self, stmt: Call) -> None:
        value, lane, mask = (stmt.scalar(position) for position in range(3))
        dtype = build.stored_dtype(value)
        carrier = c_type(dtype) if dtype.bits >= 32 or dtype.is_float else "int"
        operands = self.value(mask), f"({carrier}){self.value(value)}", self.as_type(lane, dtypes.int32)
        function = "__shfl_sync" if (mode := stmt.attrs["mode"]) == "idx" else f"__shfl_{mode}_sync"
        self._give(stmt, call(function, *operands, str(int(stmt.attrs["width"]))))

    def print_warp_reduce(self, stmt: Call) -> None:
        value, mask = stmt.scalar(0), self.value(stmt.scalar(1))
        operand = f"({c_type(value.dtype)}){self.value(value)}"
        self._give(stmt, call(f"__reduce_{stmt.attrs['op']}_sync", mask, operand))

    def print_ballot(self, stmt: Call) -> None:
        mask = self.value(stmt.scalar(1))
        voters = "__activemask()" if stmt.attrs.get("present") else mask
        self._give(stmt, enclose(f"{call('__ballot_sync', voters, self.value(stmt.scalar(0)))} & {mask}"))

    def print_print(self, stmt: Call) -> None:
        texts = [text.replace("%", "%%").replace("\0", "") for text in stmt.attrs["texts"]]
        texts += [""] * (len(stmt.args) + 1 - len(texts))
        pieces, operands = [texts[0]], []
        for position in range(len(stmt.args)):
            value = stmt.scalar(position)
            is_float, is_signed = value.dtype.is_float, value.dtype.is_signed
            conversion, promoted = ("%g", "double") if is_float else _PRINTED_INTEGERS[is_signed]
            text = self.decode(value) if value.dtype.is_narrow_float else self.value(value)
            operands.append(f"({promoted}){text}")
            pieces.append(conversion + texts[position + 1])
        pieces[-1] = pieces[-1].removesuffix("\n") + "\n"
        for start in range(0, max(len(operands), 1), _MOST_PRINTF_VALUES):
            stop = start + _MOST_PRINTF_VALUES
            template = "".join(pieces[start + bool(start) : stop + 1])
            self.line(f"{call('printf', string_literal(template), *operands[start:stop])};")

    def print_assert(self, stmt: Call) -> None:
        message = string_literal(stmt.attrs.get("message") or "an assertion failed")
        # Any function call, even one that never happens, makes ptxas run a kernel's wgmmas one at a time.
        is_terse = stmt.attrs.get("terse")
        stop = 'asm volatile("trap;")' if is_terse else f'__assertfail({message}, "zellige", 0, __func__, 1)'
        self.line(f"if (!{self.value(stmt.scalar(0))}) {stop};")

    def print_extern(self, stmt: Call) -> None:
        args, source = stmt.args, stmt.attrs["source"]
        if source:
            self.helpers["imported types"] = _IMPORTED_TYPES
            # A later call of the kernel may see more imported text, which then replaces the shorter.
            self.helpers["imported"] = max(self.helpers.get("imported", ""), source, key=len)
        given = [self.value(a) if isinstance(a, Expr) else self.pointer(a.buffer, *a.starts) for a in args]
        self._give(stmt, call(f"::{stmt.attrs['name']}", *given))

    print_extern_reading = print_extern
