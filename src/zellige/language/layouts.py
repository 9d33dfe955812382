"""Layouts that a program states.

The compiler chooses its own layouts, so most of these are hints. Two kinds can be observed, and are
obeyed: the layout of a global tensor, and that of a parallel loop which uses a thread's own state.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zellige.errors import DTypeError, ShapeError
from zellige.ir import Expr, arith, walk
from zellige.language import arrays, tracer, values
from zellige.language.arrays import Array


def _apply(function: Callable[..., Any], indices: Sequence[Expr]) -> tuple[Expr, ...]:
    result = function(*map(values.counting, indices))
    parts = result if isinstance(result, tuple | list) else (result,)
    return tuple(values.to_index(part, "the result of a layout function") for part in parts)


class StatedLayout:
    """Maps the indices of a buffer of `shape` to those of the array that stores it."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self.shape, self.forward_fn = arrays.shape_of(shape), forward_fn

    def __call__(self, *indices: Any) -> Any:
        return self.forward_fn(*indices)


class Fragment(StatedLayout):
    """Says which thread holds each element of a fragment, or runs each iteration of `T.Parallel`.

    `forward_fn` maps indices to (thread, slot), and `forward_thread_fn` to the thread alone.
    If `replicate` is above 1, each also takes the number of the replica.
    """

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        function = forward_fn or forward_thread_fn
        if function is None:
            raise DTypeError("T.Fragment needs forward_fn or forward_thread_fn")
        super().__init__(shape, function)
        self.replicate = replicate

    def thread_of(self, indices: Sequence[Expr], replica: Expr) -> Expr:
        return _apply(self.forward_fn, (*indices, replica) if self.replicate > 1 else indices)[0]


def annotate_layout(layout_map: Mapping[Array, StatedLayout | Callable[..., Any] | None]) -> None:
    """State the layouts of buffers, for this kernel. On a global tensor it permutes the storage."""
    launch = tracer.open_launch("T.annotate_layout")
    for array, given in layout_map.items():
        if not isinstance(array, Array):
            raise DTypeError(f"T.annotate_layout takes buffers as keys, got {array!r}")
        if given is None or array.buffer.scope in ("shared", "local"):
            continue
        layout = given if isinstance(given, StatedLayout) else StatedLayout(array.shape, given)
        if array.buffer.scope == "global":
            launch.placements[array.buffer] = _placement(array, layout)
        elif isinstance(layout, Fragment):
            launch.layouts[array.buffer] = layout


def _placement(array: Array, layout: StatedLayout) -> Callable[[tuple[Expr, ...]], tuple[Expr, ...]]:
    """From an element's indices to where it is stored, as indices into the tensor as it was declared."""
    buffer = array.buffer
    if layout.shape != buffer.shape:
        notes = [arrays.describe(buffer)]
        raise ShapeError(f"the layout has the shape {arrays.shape_text(layout.shape)}", notes=notes)
    counters = [arith.counter("i", extent) for extent in buffer.shape]
    moved = _apply(layout.forward_fn, counters)
    # Each stored axis is as long as it needs to be: by its bounds, or by the last element if dynamic.
    dynamic = {var: arith.sub(size, 1) for var, size in zip(counters, buffer.shape, strict=True) if size.vars}
    lasts = (walk.substitute(axis, dynamic) if axis.vars & dynamic.keys() else axis.hi for axis in moved)
    lengths = [arith.add(last, 1) for last in lasts]
    if arith.product(lengths) != arith.product(buffer.shape) or any(position.lo < 0 for position in moved):
        message = f"the layout stores {buffer.name} as {arrays.shape_text(lengths)}, which is not its size"
        raise ShapeError(message, notes=[arrays.describe(buffer)])
    stored = arith.unravel(arith.dot(moved, arith.dense_strides(lengths)), buffer.shape)

    def place(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        at = walk.substitution(dict(zip(counters, indices, strict=True)))
        return arrays.dropped_unless_inside(buffer.shape, indices, tuple(map(at, stored)))

    return place
