"""Moving and filling tiles."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from zellige import dtypes
from zellige.errors import ProgramError, ShapeError, UnsupportedError
from zellige.ir import Expr, For, If, Stmt, arith, build
from zellige.language import arrays, boxes, overlapping, tracer, values
from zellige.language.arrays import Int4Array, Tile
from zellige.language.boxes import Box
from zellige.language.values import Number

_PIECE_ELEMS = 512


def copy(
    src: Tile,
    dst: Tile,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    loop_layout: Any = None,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """Copy a tile between any two scopes, converting its dtype. The keywords are hints.

    Each side is a buffer, a slice, or the element where a tile of the other side's shape starts.
    Reads outside a global tensor give zero, and writes outside it are dropped.
    """
    tracer.open_launch("T.copy").has_copy_layouts |= loop_layout is not None
    check_annotations(annotations)
    source, target = boxes.pair(src, dst, "T.copy")
    if source.is_point and target.is_point:
        tracer.current().emit(target.store((), values.scalar(src).expr))
    else:
        move(source, target)


def check_annotations(annotations: Mapping[str, Any] | None) -> None:
    for key in {"cluster_mask", "dst_block"}.intersection(annotations or ()):
        hint = f"write T.copy_cluster({key}=)"
        raise UnsupportedError(f"the annotation {key!r} is not supported", hint=hint)


def async_copy(src: Tile, dst: Tile, **hints: Any) -> None:
    """Start a copy from global to shared memory, as one group. `T.ptx_wait_group` waits for it."""
    tracer.open_launch("T.async_copy").has_copy_layouts |= hints.get("loop_layout") is not None
    source, target = boxes.pair(src, dst, "T.async_copy")
    require_into_shared(source, target, "global", "T.async_copy")
    move(source, target, is_async=True)
    ptx_commit_group()


def require_into_shared(source: Box, target: Box, scope: str, what: str) -> None:
    start, end = source.buffer.scope, target.buffer.scope
    if (start, end) != (scope, "shared"):
        message = f"{what} goes from {scope} to shared memory, not from {start} to {end}"
        raise ProgramError(message, hint="use T.copy")


def ptx_commit_group() -> None:
    """Close a group of the asynchronous copies that were started so far."""
    tracer.in_kernel("T.ptx_commit_group").emit_call("async_commit")


def ptx_wait_group(pending: int) -> None:
    """Wait until at most `pending` groups of asynchronous copies are unfinished."""
    now = tracer.in_kernel("T.ptx_wait_group")
    count = values.to_constant(pending, "the argument of T.ptx_wait_group")
    if count < 0:
        raise ProgramError(f"T.ptx_wait_group needs a count of zero or more, got {count}")
    now.emit_call("async_wait", pending=count)


def move(source: Box, target: Box, is_async: bool = False, per_thread: bool | None = None) -> None:
    """Copy between boxes of one tile shape. The operands decide who does it, unless `per_thread` says."""
    if any(extent.hi <= 0 for extent in source.extents):
        return
    if per_thread is None:
        boxes.operate("T.copy", target, [source], lambda alone: move(source, target, is_async, alone))
    elif overlapping.needs_a_test(source, target):
        _move_as_tested(source, target, per_thread)
    else:
        _move_apart(apart_from(target, source, per_thread), target, is_async, per_thread)


def _move_apart(source: Box, target: Box, is_async: bool, per_thread: bool) -> None:
    if are_plain(source, target) and not per_thread and source.buffer.root is not target.buffer.root:
        regions = target.region("T.copy"), source.region("T.copy")
        tracer.current().emit_call("copy", *regions, **{"async": True} if is_async else {})
    else:
        boxes.for_each(source.tile_shape, lambda at: target.store(at, source.load(at)), per_thread, is_async)


def _move_as_tested(source: Box, target: Box, per_thread: bool) -> None:
    """As `memmove` does. Where the two overlap, pieces go through a tile, in a safe order."""
    now, (are_apart, forwards, backwards) = tracer.current(), overlapping.safe_orders(source, target)
    size = arith.product(shape := [arith.maximum(extent, 0) for extent in source.tile_shape])
    if are_apart != build.FALSE:
        with now.only_if(are_apart):
            _move_apart(source, target, False, per_thread)
    turn = arith.counter("turn", count := arith.ceildiv(size, _PIECE_ELEMS))
    first = arith.mul(build.select(forwards, turn, arith.sub(count, arith.add(turn, 1))), _PIECE_ELEMS)
    piece = arrays.on_chip("piece", [_PIECE_ELEMS], source.array.dtype, "local" if per_thread else "fragment")

    def read(at: Sequence[Expr]) -> Stmt:
        return piece.store(tuple(at), source.load(arith.unravel(arith.add(first, *at), shape)))

    def write(at: Sequence[Expr]) -> Stmt:
        store = target.store(arith.unravel(flat := arith.add(first, *at), shape), piece.load(tuple(at)))
        return If(build.compare("lt", flat, size), (store,), span=store.span)

    with now.only_if(build.not_(are_apart)):
        loop = now.open("loop")
        now.emit_check(build.any_of((forwards, backwards)), overlapping.REFUSAL)
        for step in (read, write):
            boxes.for_each(piece.extents, step, per_thread)
        now.emit(For(turn, count, now.close(loop), span=loop.span))


def are_plain(source: Box, target: Box) -> bool:
    """Whether two regions say all there is to say about these boxes."""
    is_plain = source.array.safe_value is None and not (source.array.placement or target.array.placement)
    is_plain &= isinstance(source.array, Int4Array) == isinstance(target.array, Int4Array)
    return is_plain and source.is_in_window == target.is_in_window == build.TRUE and source.is_static


def apart_from(target: Box, source: Box, per_thread: bool, scope: str = "fragment") -> Box:
    """`source`, or a copy of it if a write to `target` could change it."""
    if overlapping.needs_a_test(source, target):
        tracer.current().emit_check(overlapping.safe_orders(source, target)[0], overlapping.REFUSAL)
        return source
    if not overlapping.may_overlap(source, target):
        return source
    middle = temporary(source, source.array.dtype, "local" if per_thread else scope)
    middle = middle.resized(middle.axes, source.tile_shape) if not source.is_static else middle
    move(source, middle, per_thread=per_thread)
    return middle


def temporary(like: Box, dtype: Any, scope: str) -> Box:
    """A new on-chip buffer with the tile shape of `like`."""
    shape = [max(extent.hi, 2) for extent in like.tile_shape] or [1]
    array = arrays.on_chip(f"{like.buffer.name}_copy", shape, dtype, scope)
    return boxes.box_of(array, "a temporary", takes_int4=True)


def fill_tile(tile: Any, value: Any, what: str, per_thread: bool = False) -> None:
    tracer.in_kernel(what)
    target = boxes.box_of(tile, f"the operand of {what}", takes_int4=True).checked().clipped()
    dtype = dtypes.int64 if isinstance(target.array, Int4Array) else target.buffer.dtype
    filler = values.to_expr(values.pin(value, "filler"), dtype)
    emit = functools.partial(target.fill, lambda at: filler)
    if per_thread:
        emit(True)
    else:
        boxes.operate(what, target, [filler], emit)


def fill(buffer: Tile, value: Number, annotations: Any = None) -> None:
    """Set every element of a buffer or a slice."""
    fill_tile(buffer, value, "T.fill")


def clear(buffer: Tile, annotations: Any = None) -> None:
    """Set every element of a buffer or a slice to zero."""
    fill_tile(buffer, 0, "T.clear")


def transpose(src: Tile, dst: Tile, annotations: Any = None) -> None:
    """Copy a tile with its last two axes exchanged."""
    tracer.in_kernel("T.transpose")
    source, target = (boxes.box_of(tile, "an operand of T.transpose").checked() for tile in (src, dst))

    def swapped(items: Any) -> tuple[Any, ...]:
        return (*items[:-2], *items[-2:][::-1])

    if arith.ONE in source.extents[-2:] and swapped(source.extents) == target.extents:
        move(source, target)
        return
    if swapped(source.tile_shape) != target.tile_shape:
        raise ShapeError(f"T.transpose cannot turn {source} into {target}")

    def emit(alone: bool) -> None:
        original = apart_from(target, source, alone, "shared")
        target.fill(lambda at: original.load(swapped(at)), alone)

    boxes.operate("T.transpose", target, [source], emit)
