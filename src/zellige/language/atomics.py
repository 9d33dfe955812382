"""Atomic updates of shared and global memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zellige.errors import DTypeError, ProgramError
from zellige.ir import Call, Expr, Var, arith, build
from zellige.language import arrays, boxes, tracer, values
from zellige.language.arrays import Array, Slice, Tile
from zellige.language.boxes import Box
from zellige.language.values import Number, Value

_ORDERS = (None, "relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")


def _update(op: str, target: Box, at: Sequence[Expr], value: Expr, results: tuple[Var, ...] = ()) -> Call:
    element = build.region(target.buffer, target.array.place(target.at(at)))
    operand = build.cast(value, target.buffer.dtype)
    return Call("atomic", (element, operand), {"op": op}, results, span=tracer.current().span())


def _check(target: Box, op: str, order: str | None, what: str) -> None:
    buffer = target.buffer
    if order not in _ORDERS:
        raise ProgramError(
            f"{order!r} is no memory order", hint=f"use one of {', '.join(map(str, _ORDERS[1:]))}"
        )
    if buffer.scope not in ("shared", "global"):
        raise ProgramError(f"{what} needs shared or global memory", notes=[arrays.describe(buffer)])
    if buffer.dtype.bits < 16 or (op.startswith("bit") and buffer.dtype.is_float):
        raise DTypeError(f"{what} does not take {buffer.dtype}", notes=[arrays.describe(buffer)])


def _atomic(op: str, dst: Tile, value: Any, order: str | None, return_prev: bool, what: str) -> Any:
    now = tracer.in_kernel(what)
    if isinstance(value, Array | Slice) or (
        isinstance(dst, Array | Slice) and getattr(value, "element", None) and _is_origin(dst, value)
    ):
        source, target = boxes.pair(value, dst, what)
        per_thread = source.buffer.scope == "local"
    else:
        source, target, per_thread = None, boxes.box_of(dst, f"the destination of {what}").checked(), False
    _check(target, op, order, what)
    if source is None and not target.tile_shape:
        results = (Var("previous", target.buffer.dtype),) if return_prev else ()
        now.emit(_update(op, target, (), values.to_expr(value, target.buffer.dtype), results))
        return values.from_expr(results[0]) if results else None
    if return_prev:
        raise ProgramError(f"{what} can return the previous value of one element, not of a tile")
    if source is None:
        term = values.to_expr(values.pin(value), target.buffer.dtype)
        boxes.for_each(target.tile_shape, lambda at: _update(op, target, at, term), now.in_parallel)
    else:
        per_thread = per_thread or now.in_parallel
        boxes.for_each(target.tile_shape, lambda at: _update(op, target, at, source.load(at)), per_thread)
    return None


def _is_origin(dst: Array | Slice, value: Value) -> bool:
    """Whether `value` is the corner of a tile, as it is unless one side is a single scalar."""
    assert value.element is not None
    return not value.element.array.is_variable and any(values.to_index(e) != arith.ONE for e in dst.shape)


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


def atomic_max(
    dst: Tile, value: Number | Tile, memory_order: str | None = None, return_prev: bool = False
) -> Any:
    """Raise an element or a tile to at least `value`."""
    return _atomic("max", dst, value, memory_order, return_prev, "T.atomic_max")


def atomic_min(
    dst: Tile, value: Number | Tile, memory_order: str | None = None, return_prev: bool = False
) -> Any:
    """Lower an element or a tile to at most `value`."""
    return _atomic("min", dst, value, memory_order, return_prev, "T.atomic_min")


def atomic_or(
    dst: Tile, value: Number | Tile, memory_order: str | None = None, return_prev: bool = False
) -> Any:
    """Set the bits of `value` in an element or a tile."""
    return _atomic("bit_or", dst, value, memory_order, return_prev, "T.atomic_or")


def _add_run(dst: Tile, value: Tile, count: int, return_prev: bool) -> None:
    what = f"T.atomic_addx{count}"
    tracer.in_kernel(what)
    if return_prev:
        raise ProgramError(f"{what} cannot return the previous values", hint="use T.atomic_add on each")
    target, source = boxes.run_from(dst, count, what), boxes.run_from(value, count, what)
    _check(target, "add", None, what)
    boxes.for_each(target.tile_shape, lambda at: _update("add", target, at, source.load(at)), per_thread=True)


def atomic_addx2(dst: Tile, value: Tile, return_prev: bool = False) -> None:
    """Add the two elements that start at `value` to the two that start at `dst`."""
    _add_run(dst, value, 2, return_prev)


def atomic_addx4(dst: Tile, value: Tile, return_prev: bool = False) -> None:
    """Add the four elements that start at `value` to the four that start at `dst`."""
    _add_run(dst, value, 4, return_prev)


def atomic_load(src: Tile, memory_order: str = "seq_cst") -> Value:
    """Read an element that other threads update atomically."""
    dtype = arrays.as_slice(src, "the operand of T.atomic_load").array.buffer.dtype
    nothing = values.from_expr(build.reduction_identity("add", dtype))
    return _atomic("add", src, nothing, memory_order, True, "T.atomic_load")


def atomic_store(dst: Tile, src: Number, memory_order: str = "seq_cst") -> None:
    """Write an element that other threads access atomically."""
    _atomic("exchange", dst, src, memory_order, False, "T.atomic_store")
