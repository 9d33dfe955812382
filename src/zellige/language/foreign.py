"""What reaches outside the program: tables of addresses, and functions of C and of CUDA C++.

The common ones among those functions are built from the language's own, so that every backend runs them.
"""

import re
from collections.abc import Callable
from typing import Any

from zellige import dtypes
from zellige.errors import DTypeError, ProgramError, ShapeError, UnsupportedError
from zellige.ir import Buffer, Call, Expr, Region, Var, arith, build
from zellige.ir.addresses import ADDRESS_SPACE, FIRST_ADDRESS
from zellige.ir.ops import MATH, MOST_EXTERN_OPERANDS
from zellige.language import arrays, boxes, maths, memory, threads, tracer, values
from zellige.language.arrays import Array, Exprs, Tile
from zellige.language.parameters import Handle, Tensor
from zellige.language.values import Integer, Value

_Function = Callable[..., Any]


class _Addressed(Array):
    """A tensor at a run-time address. It is a window on the address space, and guards its own bounds."""

    def __init__(self, buffer: Buffer, origin: Expr, shape: Exprs, strides: Exprs) -> None:
        super().__init__(buffer)
        self.origin, self.extents, self.steps = origin, shape, strides

    @property
    def placement(self) -> Callable[[Exprs], Exprs]:
        def place(indices: Exprs) -> Exprs:
            position = arith.add(self.origin, arith.dot(indices, self.steps))
            return arrays.dropped_unless_inside(self.extents, indices, (position,))

        return place


def make_tensor(
    ptr: Integer | Handle, shape: Any, dtype: Any = "float32", strides: Any = None, *, align: int = -1
) -> Array:
    """The tensor behind a `T.ptr` parameter, or the global memory at an address, which nothing can check."""
    if isinstance(ptr, Handle):
        return ptr.declare(Tensor(shape, dtype, strides=strides))
    tracer.in_kernel("T.make_tensor")
    plain = dtypes.parse(dtype)
    if values.scalar(ptr).dtype not in (dtypes.int64, dtypes.uint64) or plain.bits < 8:
        message = f"T.make_tensor takes a 64-bit address and whole bytes, got {ptr!r} and {plain}"
        raise DTypeError(message, hint="read the address from a tensor of T.ptr")

    def fixed(sizes: Any) -> Exprs:
        items = sizes if isinstance(sizes, tuple | list) else (sizes,)
        return arrays.shape_of([values.pin(size, "size") for size in items])

    extents = fixed(shape)
    steps = arith.dense_strides(extents) if strides is None else fixed(strides)
    if len(steps) != len(extents):
        raise ShapeError(f"T.make_tensor got {len(extents)} extents but {len(steps)} strides")
    address = values.to_index(values.pin(ptr, "address"))
    origin = arith.floordiv(arith.sub(address, FIRST_ADDRESS), plain.bytes)
    length = arith.lift(ADDRESS_SPACE.size // plain.bytes)
    whole = arrays.new_array("tensor", plain, (length,), "global", ADDRESS_SPACE)
    return _Addressed(whole.buffer, origin, extents, steps)


class Place:
    """Where a tile starts in memory."""

    def __init__(self, tile: Tile) -> None:
        self.tile = arrays.as_slice(tile, "the operand of T.access_ptr or T.address_of")


def access_ptr(
    base: Tile, access_type: str = "r", *extents: Integer, offset: Integer = 0, extent: Integer | None = None
) -> Place:
    """The address `offset` elements after the start of `base`, for `T.ptx_cp_async` and `T.call_extern`."""
    if isinstance(offset, int) and offset == 0:
        return Place(base)
    box = boxes.box_of(base, "the operand of T.access_ptr")
    flat = memory.view(box.array, values.from_index(arith.product(box.buffer.shape)))
    return Place(flat[values.from_index(arith.dot(box.starts, box.buffer.strides)) + offset])


def load_read_only(element: Any, index: Integer | None = None) -> Value:
    """`element`, or `element[index]`. The compiler picks the cache."""
    return +(element if index is None else element[index])


def address_of(element: Tile) -> Place:
    """The address of an element, for `T.ptx_cp_async` and `T.call_extern`."""
    return Place(element)


def tvm_access_ptr(ptype: Any, data: Array, offset: Integer, extent: Integer, rw_mask: int) -> Place:
    """TVM's spelling of an address: element `offset` of `data`, read as a flat array of `ptype`."""
    plain = dtypes.parse(ptype)
    length = values.from_index(arith.floordiv(arith.product((*data.extents, data.dtype.bits)), plain.bits))
    return Place(memory.view(data, length, plain)[offset])


def import_source(source: str | None = None) -> None:
    """Add CUDA C++ that needs no header, for this kernel's `T.call_extern`."""
    launch = tracer.open_launch("T.import_source")
    launch.sources += [source] if source else []


def _operand(argument: Any) -> Expr | Region:
    if not isinstance(argument, Place):
        expr = values.scalar(argument).expr
        if expr.dtype.is_narrow_float:
            raise UnsupportedError(f"T.call_extern cannot pass a {expr.dtype}", hint="cast it to float32")
        return expr
    box = boxes.box_of(argument.tile, "an operand of T.call_extern")
    if box.buffer.scope == "fragment":
        message = f"T.call_extern cannot take the address of {box.buffer.name}, which is spread over threads"
        raise UnsupportedError(message)
    return build.region(box.buffer, box.array.place(box.starts))


def call_extern(*parts: Any, dtype: Any = None) -> Any:
    """`(dtype, name, *args)` calls a CUDA function, whose result has `dtype`, or is nothing for "handle".

    C's maths functions and CUDA's common intrinsics run on every backend. Any other needs a GPU.
    """
    now = tracer.in_kernel("T.call_extern")
    given: list[Any] = [*parts] if dtype is None else [dtype, *parts]
    if len(given) < 2:
        raise ProgramError("T.call_extern needs a dtype and the name of a function")
    dtype, func_name, *args = given
    if not re.fullmatch(r"[A-Za-z_]\w*(::\w+)*(<[\w, ]*>)?", func_name, re.ASCII):
        raise ProgramError(f"{func_name!r} is not the name of a function")
    source = "\n".join(tracer.open_launch("T.call_extern").sources)
    declared = re.search(rf"(\bvoid\s+)?\b{re.escape(func_name.partition('<')[0])}\s*\(([^)]*)\)", source)
    if not declared and (portable := _PORTABLE.get(func_name)):
        result = portable(*args)
        return result if result is None else maths.cast(result, dtype)
    if len(args) > MOST_EXTERN_OPERANDS:
        raise UnsupportedError(f"T.call_extern takes up to {MOST_EXTERN_OPERANDS} arguments, got {len(args)}")
    is_void = dtype in ("handle", "void", "") or (declared and declared[1])
    results = () if is_void else (Var("returned", dtypes.parse(dtype)),)
    if results and results[0].dtype.is_narrow_float:
        raise UnsupportedError(f"T.call_extern cannot return a {dtype}", hint="return float32")
    pointers = [part for part in declared[2].split(",") if "*" in part] if declared else ["unknown"]
    op = "extern_reading" if all("const" in part.partition("*")[0].split() for part in pointers) else "extern"
    attrs = {"name": func_name, "source": source}
    now.emit(Call(op, tuple(map(_operand, args)), attrs, results, span=now.span()))
    return values.from_expr(results[0]) if results else None


def _on(dtype: str, function: _Function) -> _Function:
    """`function`, with its arguments converted as C converts them for a parameter of `dtype`."""
    return lambda *args: function(*(maths.cast(arg, dtype) for arg in args))


def _converting(source: str, target: str, convert: _Function = maths.cast) -> _Function:
    return _on(source, lambda x: convert(x, target))


def _towards_zero(x: Value, dtype: str) -> Value:
    nearest = values.pin(maths.cast(x, dtype), "nearest")
    went_outwards = maths.abs(maths.cast(nearest, x.dtype)) > maths.abs(x)
    bits = maths.reinterpret(nearest, "uint16") - maths.cast(went_outwards, "uint16")
    return maths.reinterpret(bits, dtype)


def _mask_first(function: _Function) -> _Function:
    """CUDA's order of arguments, in which the lanes' mask leads."""
    return lambda mask, *args: function(*args, mask=mask)


_MATHS: dict[str, _Function] = {
    **{name: getattr(maths, name) for name in (*MATH, "sqrt", "floor", "ceil", "trunc", "copysign", "fmod")},
    **{"fabs": maths.abs, "fmin": maths.min, "fmax": maths.max, "fma": maths.ieee_fmaf, "rint": maths.round},
    **{"fdivide": maths.ieee_fdiv},
}
_APPROXIMATE = {"fdivide": "div", **{op: op for op in ("exp", "exp10", "log", "log2", "log10", "sin", "cos")}}
_EXACT = {"fadd": maths.ieee_add, "fsub": maths.ieee_sub, "fmul": maths.ieee_mul, "fmaf": maths.ieee_fmaf}
_ROUNDINGS: dict[str, _Function] = {"": maths.cast, "_rn": maths.cast, "_rz": _towards_zero}
_EXCHANGES = ("shfl_sync", "ballot_sync", "any_sync", "all_sync", "match_any_sync")

_PORTABLE: dict[str, _Function] = {
    **{lead + name: _on("float64", each) for name, each in _MATHS.items() for lead in ("", "__")},
    **{f"{lead}{name}f": _on("float32", each) for name, each in _MATHS.items() for lead in ("", "__")},
    **{f"__{name}f": _on("float32", maths.approximately(op)) for name, op in _APPROXIMATE.items()},
    **{f"__{name}_rn": _on("float32", each) for name, each in _EXACT.items()},
    **{"__popc": _on("uint32", maths.popcount), "__popcll": _on("uint64", maths.popcount)},
    **{"__clz": _on("int32", maths.clz), "__clzll": _on("int64", maths.clz)},
    **{"__ffs": _on("int32", maths.find_first_set), "__ffsll": _on("int64", maths.find_first_set)},
    **{f"__float_as_{kind}": _converting("float32", kind, maths.reinterpret) for kind in ("int", "uint")},
    **{f"__{kind}_as_float": _converting(kind, "float32", maths.reinterpret) for kind in ("int", "uint")},
    **{f"__{dtype}2float": _converting(dtype, "float32") for dtype in ("half", "bfloat16")},
    **{f"__float2half{mode}": _converting("float32", "half", by) for mode, by in _ROUNDINGS.items()},
    **{f"__float2bfloat16{mode}": _converting("float32", "bfloat16", by) for mode, by in _ROUNDINGS.items()},
    **{f"__{name}": _mask_first(getattr(threads, name)) for name in _EXCHANGES},
    **{f"__shfl_{way}_sync": _mask_first(getattr(threads, f"shfl_{way}")) for way in ("xor", "up", "down")},
    **{"__syncwarp": threads.sync_warp, "__syncthreads": threads.sync_threads},
}
"""The functions that every backend can run. Later rows prevail."""
