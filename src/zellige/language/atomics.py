"""Atomic updates of shared and global memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from zellige.errors import DTypeError, ProgramError
from zellige.ir import Call, Expr, Stmt, Var, arith, build, walk
from zellige.language import arrays, boxes, copies, tracer, values
from zellige.language.arrays import Array, Slice, Tile
from zellige.language.boxes import Box
from zellige.language.values import Number, Value, named
from zellige.language.vectors import Vector

Term = Number | Tile
Order = str | None
_ORDERS = ("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")


def _update(op: str, order: Order, target: Box, at: Sequence[Expr], *operands: Expr) -> Call:
    element = build.region(target.buffer, target.array.place(target.at(at)))
    terms = (build.cast(operand, target.buffer.dtype) for operand in operands)
    attrs = {"op": op} if order in (None, "relaxed") else {"op": op, "ordered": True}
    return Call("atomic", (element, *terms), attrs, span=tracer.current().span())


def _guarded(op: str, order: Order, target: Box, at: Sequence[Expr], term: Expr) -> Stmt:
    return target.array.in_window(target.at(at), _update(op, order, target, at, term))


def _fetch(op: str, order: Order, target: Box, at: Sequence[Expr], *operands: Expr) -> Value:
    """Update one element, and give what it held before."""
    target.require_in_window("an atomic operation")
    old = Var("previous", target.buffer.dtype)
    tracer.current().emit(replace(_update(op, order, target, at, *operands), results=(old,)))
    return values.from_expr(old)


def _check(target: Box, op: str, order: Order, what: str) -> None:
    buffer = target.buffer
    if order not in (None, *_ORDERS):
        raise ProgramError(f"{order!r} is no memory order", hint=f"use one of {', '.join(_ORDERS)}")
    if buffer.scope not in ("shared", "global"):
        raise ProgramError(f"{what} needs shared or global memory", notes=[arrays.describe(buffer)])
    is_too_narrow = buffer.dtype.bits < (8 if op == "exchange" else 16)
    if is_too_narrow or (op.startswith("bit") and buffer.dtype.is_float):
        raise DTypeError(f"{what} does not take {buffer.dtype}", notes=[arrays.describe(buffer)])


def _is_corner(value: Any) -> bool:
    """An element stands for a tile where it is written out. Under a name it is the number that was read."""
    if not isinstance(value, Value) or value.element is None:
        return False
    array = value.element.array
    reads = walk.loads(value.scalar.expr)
    return any(load.buffer is array.buffer for load in reads) and arith.product(array.extents) != arith.ONE


def _atomic(op: str, dst: Tile, value: Any, order: Order, return_prev: bool, what: str) -> Any:
    now, source = tracer.in_kernel(what), None
    is_tile = isinstance(dst, Array | Slice) or isinstance(value, Array | Slice)
    if isinstance(value, Array | Slice) or (is_tile and _is_corner(value)):
        source, target = boxes.pair(value, dst, what, pads=False)
    else:
        target = boxes.box_of(dst, f"the destination of {what}").checked()
    _check(target, op, order, what)
    if return_prev and target.tile_shape:
        raise ProgramError(f"{what} can return the previous value of one element, not of a tile")
    if return_prev or not is_tile:
        term = source.load(()) if source else values.to_expr(value, target.buffer.dtype)
        if return_prev:
            return _fetch(op, order, target, (), term)
        return now.emit(_guarded(op, order, target, (), term))
    terms = source or values.to_expr(values.pin(value), target.buffer.dtype)

    def emit(alone: bool) -> None:
        safe = copies.apart_from(target, terms, alone) if isinstance(terms, Box) else terms
        term_at = safe.load if isinstance(safe, Box) else lambda at: safe
        boxes.for_each(target.tile_shape, lambda at: _guarded(op, order, target, at, term_at(at)), alone)

    return boxes.operate(what, target, [terms], emit, repeats=True)


def atomic_add(
    dst: Tile,
    value: Term,
    memory_order: Order = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Any = None,
) -> Any:
    """Add to an element, or to a tile if either side is a buffer or a slice."""
    return _atomic("add", dst, value, memory_order, return_prev, "T.atomic_add")


def _extreme(op: str, doc: str) -> Callable[..., Any]:
    def function(
        dst: Tile, value: Term, memory_order: Order = None, return_prev: bool = False, annotations: Any = None
    ) -> Any:
        return _atomic(op, dst, value, memory_order, return_prev, f"T.atomic_{op}")

    return named(f"atomic_{op}", doc, function)


atomic_max = _extreme("max", "Raise an element or a tile to at least `value`.")
atomic_min = _extreme("min", "Lower an element or a tile to at most `value`.")


def atomic_or(dst: Tile, value: Term, memory_order: Order = None, return_prev: bool = False) -> Any:
    """Set the bits of `value` in an element or a tile."""
    return _atomic("bit_or", dst, value, memory_order, return_prev, "T.atomic_or")


def _adding_a_run(count: int) -> Callable[..., Any]:
    def function(dst: Tile, value: Tile, return_prev: bool = False) -> Vector | None:
        tracer.in_kernel(what := f"T.atomic_addx{count}")
        target, source = boxes.run_from(dst, count, what), boxes.run_from(value, count, what)
        _check(target, "add", None, what)
        source = copies.apart_from(target, source, per_thread=True)
        if return_prev:
            lanes = [(arith.lift(lane),) for lane in range(count)]
            return Vector([_fetch("add", None, target, at, source.load(at)) for at in lanes])
        boxes.for_each(target.tile_shape, lambda at: _guarded("add", None, target, at, source.load(at)), True)
        return None

    doc = f"Add the {count} elements that start at `value` to the {count} that start at `dst`."
    return named(f"atomic_addx{count}", doc, function)


atomic_addx2, atomic_addx4 = _adding_a_run(2), _adding_a_run(4)


def atomic_cas(dst: Tile, expected: Number, value: Number, memory_order: Order = None) -> Value:
    """Store `value` in an element if that has the bits of `expected`. Returns what it held before."""
    tracer.in_kernel(what := "T.atomic_cas")
    _check(target := boxes.box_of(dst, f"the element of {what}").checked(), "cas", memory_order, what)
    if target.tile_shape:
        raise ProgramError(f"{what} works on one element, not on the tile {target}", hint="use T.Parallel")
    operands = (values.to_expr(operand, target.buffer.dtype) for operand in (value, expected))
    return _fetch("cas", memory_order, target, (), *operands)


def atomic_load(src: Tile, memory_order: str = "seq_cst") -> Value:
    """Read an element that other threads update atomically."""
    return _atomic("load", src, 0, memory_order, True, "T.atomic_load")


def atomic_store(dst: Tile, src: Number, memory_order: str = "seq_cst") -> None:
    """Write an element that other threads access atomically."""
    _atomic("exchange", dst, src, memory_order, False, "T.atomic_store")
