"""Atomic updates of shared and global memory."""

from __future__ import annotations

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

_ORDERS = ("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")


def _attrs(op: str, order: str | None) -> dict[str, Any]:
    return {"op": op} if order in (None, "relaxed") else {"op": op, "ordered": True}


def _update(
    attrs: dict[str, Any], target: Box, at: Sequence[Expr], value: Expr, results: tuple[Var, ...] = ()
) -> Stmt:
    element = build.region(target.buffer, target.array.place(target.at(at)))
    operand = build.cast(value, target.buffer.dtype)
    call = Call("atomic", (element, operand), attrs, results, span=tracer.current().span())
    if results:
        target.require_in_window("an atomic operation")
    return call if results else target.array.in_window(target.at(at), call)


def _check(target: Box, op: str, order: str | None, what: str) -> None:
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


def _atomic(op: str, dst: Tile, value: Any, order: str | None, return_prev: bool, what: str) -> Any:
    now, source = tracer.in_kernel(what), None
    is_tile = isinstance(dst, Array | Slice) or isinstance(value, Array | Slice)
    if isinstance(value, Array | Slice) or (is_tile and _is_corner(value)):
        source, target = boxes.pair(value, dst, what, pads=False)
    else:
        target = boxes.box_of(dst, f"the destination of {what}").checked()
    _check(target, op, order, what)
    attrs = _attrs(op, order)
    if return_prev and target.tile_shape:
        raise ProgramError(f"{what} can return the previous value of one element, not of a tile")
    if return_prev or not is_tile:
        results = (Var("previous", target.buffer.dtype),) if return_prev else ()
        operand = source.load(()) if source else values.to_expr(value, target.buffer.dtype)
        now.emit(_update(attrs, target, (), operand, results))
        return values.from_expr(results[0]) if results else None
    terms = source or values.to_expr(values.pin(value), target.buffer.dtype)

    def emit(alone: bool) -> None:
        safe = copies.apart_from(target, terms, alone) if isinstance(terms, Box) else terms
        term_at = safe.load if isinstance(safe, Box) else lambda at: safe
        boxes.for_each(target.tile_shape, lambda at: _update(attrs, target, at, term_at(at)), alone)

    boxes.operate(what, target, [terms], emit, repeats=True)
    return None


def atomic_add(
    dst: Tile,
    value: Number | Tile,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Any = None,
) -> Any:
    """Add to an element, or to a tile if either side is a buffer or a slice."""
    return _atomic("add", dst, value, memory_order, return_prev, "T.atomic_add")


def _extreme(op: str, doc: str) -> Callable[..., Any]:
    def function(
        dst: Tile,
        value: Number | Tile,
        memory_order: str | None = None,
        return_prev: bool = False,
        annotations: Any = None,
    ) -> Any:
        return _atomic(op, dst, value, memory_order, return_prev, f"T.atomic_{op}")

    return named(f"atomic_{op}", doc, function)


atomic_max = _extreme("max", "Raise an element or a tile to at least `value`.")
atomic_min = _extreme("min", "Lower an element or a tile to at most `value`.")


def atomic_or(
    dst: Tile, value: Number | Tile, memory_order: str | None = None, return_prev: bool = False
) -> Any:
    """Set the bits of `value` in an element or a tile."""
    return _atomic("bit_or", dst, value, memory_order, return_prev, "T.atomic_or")


def _add_run(dst: Tile, value: Tile, count: int, return_prev: bool) -> Vector | None:
    what = f"T.atomic_addx{count}"
    tracer.in_kernel(what)
    target, source = boxes.run_from(dst, count, what), boxes.run_from(value, count, what)
    _check(target, "add", None, what)
    source = copies.apart_from(target, source, per_thread=True)

    def add(at: Sequence[Expr], *results: Var) -> Stmt:
        return _update({"op": "add"}, target, at, source.load(at), results)

    if return_prev:
        previous = [Var("previous", target.buffer.dtype) for _ in range(count)]
        for lane, result in enumerate(previous):
            tracer.current().emit(add((arith.lift(lane),), result))
        return Vector([values.from_expr(result) for result in previous])
    boxes.for_each(target.tile_shape, add, per_thread=True)
    return None


def atomic_addx2(dst: Tile, value: Tile, return_prev: bool = False) -> Any:
    """Add the two elements that start at `value` to the two that start at `dst`."""
    return _add_run(dst, value, 2, return_prev)


def atomic_addx4(dst: Tile, value: Tile, return_prev: bool = False) -> Any:
    """Add the four elements that start at `value` to the four that start at `dst`."""
    return _add_run(dst, value, 4, return_prev)


def atomic_cas(dst: Tile, expected: Number, value: Number, memory_order: str | None = None) -> Value:
    """Store `value` in an element if that has the bits of `expected`. Returns what it held before."""
    now, target = tracer.in_kernel(what := "T.atomic_cas"), boxes.box_of(dst, "the element of T.atomic_cas")
    _check(target.checked(), "cas", memory_order, what)
    if target.tile_shape:
        raise ProgramError(f"{what} works on one element, not on the tile {target}", hint="use T.Parallel")
    old, attrs = Var("previous", target.buffer.dtype), _attrs("cas", memory_order)
    call = _update(attrs, target, (), values.to_expr(value, old.dtype), (old,))
    assert isinstance(call, Call)
    now.emit(replace(call, args=(*call.args, values.to_expr(expected, old.dtype))))
    return values.from_expr(old)


def atomic_load(src: Tile, memory_order: str = "seq_cst") -> Value:
    """Read an element that other threads update atomically."""
    return _atomic("load", src, 0, memory_order, True, "T.atomic_load")


def atomic_store(dst: Tile, src: Number, memory_order: str = "seq_cst") -> None:
    """Write an element that other threads access atomically."""
    _atomic("exchange", dst, src, memory_order, False, "T.atomic_store")
