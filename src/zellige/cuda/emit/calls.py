"""The calls of thread IR that every GPU has: atomics, barriers, warp exchanges and printing."""

from collections.abc import Callable

from zellige import dtypes
from zellige.cuda.emit.formats import PTX_NAMES, c_type, from_bits, held_as, to_bits, unsigned_type
from zellige.cuda.emit.memory import Accesses
from zellige.cuda.emit.source import bare, call, enclose, string_literal
from zellige.dtypes import DType
from zellige.ir import Call, Expr, Var, folds
from zellige.passes.narrow_floats import through_float32

Printer = Callable[[Accesses, Call], None]

_ATOMICS = {
    **{"add": "atomicAdd", "min": "atomicMin", "max": "atomicMax", "exchange": "atomicExch"},
    **{"bit_and": "atomicAnd", "bit_or": "atomicOr", "bit_xor": "atomicXor", "cas": "atomicCAS"},
}
_MOST_PRINTF_VALUES = 32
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


def _give(out: Accesses, stmt: Call, text: str) -> None:
    """Evaluate `text`, and bind the call's result to it if there is one."""
    if stmt.results:
        (result,) = stmt.results
        out.source.line(f"{c_type(held_as(result))} const {out.bind(result)} = {bare(text)};")
    else:
        out.source.line(f"{bare(text)};")


def _atomic(out: Accesses, stmt: Call) -> None:
    is_ordered = stmt.attrs.get("ordered")
    if is_ordered:
        out.source.line("__threadfence();")
    _relaxed_atomic(out, stmt)
    if is_ordered:
        out.source.line("__threadfence();")


def _relaxed_atomic(out: Accesses, stmt: Call) -> None:
    box, op, source = stmt.region(0), stmt.attrs["op"], out.source
    dtype, pointer, value = box.dtype, out.pointer(box.buffer, box.starts[0]), out.value(stmt.scalar(1))
    halves = ("float16", "bfloat16") if "bfloat16_atomics" in out.target.features else ("float16",)
    if op == "load":
        bits = enclose(f"*({unsigned_type(dtype.bits)} const volatile*){pointer}")
        _give(out, stmt, from_bits(bits, dtype))
    elif dtype.bits >= 32 and not (dtype.is_float and op in ("min", "max")):
        if op in ("min", "max") or (op == "add" and dtype.is_float):
            _give(out, stmt, call(_ATOMICS[op], pointer, f"({c_type(dtype)}){value}"))
        else:
            words = [to_bits(out.value(stmt.scalar(2)), dtype)] if op == "cas" else []
            words.append(to_bits(value, dtype))
            old = call(_ATOMICS[op], f"({unsigned_type(dtype.bits)}*){pointer}", *words)
            _give(out, stmt, from_bits(old, dtype) if stmt.results else old)
    elif op == "add" and dtype in halves:
        inputs = [f'"l"({bare(pointer)})', f'"h"((unsigned short){value})']
        if stmt.results:
            old = source.fresh("old")
            source.line(f"unsigned short {old};")
            source.asm(f"atom.add.noftz.{PTX_NAMES[dtype]} %0, [%1], %2;", [f'"=h"({old})'], inputs)
            _give(out, stmt, old)
        else:
            source.asm(f"red.add.noftz.{PTX_NAMES[dtype]} [%0], %1;", (), inputs)
    else:
        _atomic_by_exchange(out, stmt, pointer, value)


def _atomic_by_exchange(out: Accesses, stmt: Call, pointer: str, value: str) -> None:
    """Retry a compare-and-swap of the word that holds the element."""
    box, dtype, source = stmt.region(0), stmt.region(0).dtype, out.source
    word_type = unsigned_type(max(dtype.bits, 32))
    old, operand = Var("old", dtype), Var("operand", dtype)
    source.line(f"{c_type(dtype)} const {out.bind(operand)} = {bare(value)};")
    source.line(f"{c_type(dtype)} {out.bind(old)};")
    byte = source.constant("char*", f"(char*){pointer}", "byte")
    shift, mask = "0", f"{(1 << dtype.bits) - 1:#x}u"
    if dtype.bits < 32:
        within = source.constant("int", f"(unsigned long long){byte} & 3", "within")
        half = f" + ({out.as_type(box.starts[0], dtypes.int32)} & 1) * 4" if dtype.bits == 4 else ""
        byte, shift = enclose(f"{byte} - {within}"), source.constant("int", f"{within} * 8{half}", "shift")
    word = source.constant(f"{word_type}*", f"({word_type}*){byte}", "word")
    seen = source.fresh("seen")
    with source.block(f"for ({word_type} {seen} = *({word_type} volatile*){word};;)"):
        source.line(f"{source.name(old)} = {bare(from_bits(enclose(f'{seen} >> {shift} & {mask}'), dtype))};")
        combined = folds.updated(stmt, old, operand)
        combined = through_float32(combined) or combined
        out.begin(combined)
        bits = to_bits(out.value(combined), dtype)
        wanted = source.constant(word_type, f"({seen} & ~({mask} << {shift})) | {bits} << {shift}", "wanted")
        source.line(f"if ({wanted} == {seen}) break;")
        found = source.constant(word_type, f"atomicCAS({word}, {seen}, {wanted})", "found")
        source.line(f"if ({found} == {seen}) break;")
        source.line(f"{seen} = {found};")
    if stmt.results:
        _give(out, stmt, source.name(old))


def _barrier(out: Accesses, stmt: Call) -> None:
    if stmt.attrs.get("id") is None:
        out.source.line("__syncthreads();")
    else:
        count = stmt.attrs.get("count")
        out.source.asm(f"barrier.sync {int(stmt.attrs['id'])}{f', {int(count)}' if count else ''};")


def _intrinsic(name: str) -> Printer:
    return lambda out, stmt: _give(out, stmt, call(name, out.value(stmt.scalar(0))))


def _shuffle(out: Accesses, stmt: Call) -> None:
    value, lane, mask = (stmt.scalar(position) for position in range(3))
    dtype = held_as(value)
    carrier = c_type(dtype) if dtype.bits >= 32 or dtype.is_float else "int"
    operands = out.value(mask), f"({carrier}){out.value(value)}", out.as_type(lane, dtypes.int32)
    function = "__shfl_sync" if (mode := stmt.attrs["mode"]) == "idx" else f"__shfl_{mode}_sync"
    _give(out, stmt, call(function, *operands, str(int(stmt.attrs["width"]))))


def _warp_reduce(out: Accesses, stmt: Call) -> None:
    value, mask = stmt.scalar(0), out.value(stmt.scalar(1))
    operand = f"({c_type(value.dtype)}){out.value(value)}"
    _give(out, stmt, call(f"__reduce_{stmt.attrs['op']}_sync", mask, operand))


def _ballot(out: Accesses, stmt: Call) -> None:
    mask = out.value(stmt.scalar(1))
    voters = "__activemask()" if stmt.attrs.get("present") else mask
    _give(out, stmt, enclose(f"{call('__ballot_sync', voters, out.value(stmt.scalar(0)))} & {mask}"))


def _conversion(dtype: DType) -> tuple[str, str]:
    """printf's conversion for a dtype, and the C++ type that it takes."""
    if dtype.is_float:
        return "%g", "double"
    return ("%lld", "long long") if dtype.is_signed else ("%llu", "unsigned long long")


def _print(out: Accesses, stmt: Call) -> None:
    texts = [text.replace("%", "%%").replace("\0", "") for text in stmt.attrs["texts"]]
    texts += [""] * (len(stmt.args) + 1 - len(texts))
    pieces, operands = [texts[0]], []
    for position in range(len(stmt.args)):
        value = stmt.scalar(position)
        conversion, promoted = _conversion(value.dtype)
        text = out.decode(value) if value.dtype.is_narrow_float else out.value(value)
        operands.append(f"({promoted}){text}")
        pieces.append(conversion + texts[position + 1])
    pieces[-1] = pieces[-1].removesuffix("\n") + "\n"
    for start in range(0, max(len(operands), 1), _MOST_PRINTF_VALUES):
        stop = start + _MOST_PRINTF_VALUES
        template = "".join(pieces[start + bool(start) : stop + 1])
        out.source.line(f"{call('printf', string_literal(template), *operands[start:stop])};")


def _assert(out: Accesses, stmt: Call) -> None:
    message = string_literal(stmt.attrs.get("message") or "an assertion failed")
    # Any function call, even one that never happens, makes ptxas run a kernel's wgmmas one at a time.
    is_terse = stmt.attrs.get("terse")
    stop = 'asm volatile("trap;")' if is_terse else f'__assertfail({message}, "zellige", 0, __func__, 1)'
    out.source.line(f"if (!{out.value(stmt.scalar(0))}) {stop};")


def _extern(out: Accesses, stmt: Call) -> None:
    if source := stmt.attrs["source"]:
        out.source.helpers["imported types"] = _IMPORTED_TYPES
        # A later call of the kernel may see more imported text, which then replaces the shorter.
        out.source.helpers["imported"] = max(out.source.helpers.get("imported", ""), source, key=len)
    operands = (out.value(a) if isinstance(a, Expr) else out.pointer(a.buffer, *a.starts) for a in stmt.args)
    _give(out, stmt, call(f"::{stmt.attrs['name']}", *operands))


CALLS: dict[str, Printer] = {
    "move": lambda out, stmt: out.move(stmt.region(0), stmt.region(1), **stmt.attrs),
    "atomic": _atomic,
    "barrier": _barrier,
    "block_any": _intrinsic("__syncthreads_or"),
    "warp_barrier": _intrinsic("__syncwarp"),
    "shuffle": _shuffle,
    "warp_reduce": _warp_reduce,
    "ballot": _ballot,
    "print": _print,
    "assert": _assert,
    "assume": lambda out, stmt: None,  # Lowering has drawn its conclusions already.
    "extern": _extern,
    "extern_reading": _extern,
}
