"""Operations that are short programs in the rest of the language."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zellige.errors import DTypeError, ProgramError, ShapeError, UnsupportedError
from zellige.ir import Let, Var, arith, build
from zellige.ir.patches import patch_indices
from zellige.language import arrays, boxes, launch, loops, maths, threads, tracer, values
from zellige.language.arrays import Array, Tile
from zellige.language.foreign import Place
from zellige.language.values import Integer, Number, Value


def im2col(
    img: Array,
    col: Array,
    nhw_step: Integer,
    c_step: Integer,
    kernel: Integer,
    stride: Integer,
    dilation: Integer,
    pad: Integer,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Fill `col` with tile (`nhw_step`, `c_step`) of the patch matrix of the NHWC image `img`.

    That matrix has a row for each output pixel, and a column for each kernel row, column and channel.
    """
    if len(img.shape) != 4 or len(col.shape) != 2:
        raise ShapeError(f"T.im2col takes an NHWC image and a matrix, got {img!r} and {col!r}")
    settings = [values.to_index(size, "a setting of T.im2col") for size in (kernel, stride, dilation, pad)]
    if min(size.hi for size in settings[:2]) < 1:
        raise ShapeError(f"T.im2col needs a kernel and a stride of at least 1, got {kernel} and {stride}")
    for i, j in loops.Parallel(*col.shape):
        # With these two named, a backend can tell the loop for what it is.
        row, column = map(values.to_index, (nhw_step * col.shape[0] + i, c_step * col.shape[1] + j))
        pixel, tap = build.var_like(row, "pixel"), build.var_like(column, "tap")
        tracer.current().emit(Let(pixel, row), Let(tap, column))
        # A subscript would count the padding from the end.
        col[i, j] = values.from_expr(img.load(patch_indices(settings, img.extents, pixel, tap)))


def dp4a(A: Tile, B: Tile, C: Tile) -> None:
    """Add the dot product of the four int8 values at A and at B to the int32 at C."""
    now = tracer.in_kernel("T.dp4a")
    a, b, c = boxes.run_from(A, 4, "T.dp4a"), boxes.run_from(B, 4, "T.dp4a"), boxes.run_from(C, 1, "T.dp4a")
    if {a.buffer.dtype, b.buffer.dtype} - {"int8", "uint8"} or c.buffer.dtype != "int32":
        raise DTypeError(f"T.dp4a takes int8 into int32, got {', '.join(x.buffer.dtype for x in (a, b, c))}")
    total = c.load(())
    for lane in map(arith.lift, range(4)):
        factors = (build.cast(box.load((lane,)), total.dtype) for box in (a, b))
        total = build.op("add", total, build.op("mul", *factors))
    now.emit(c.store((), total))


def ptx_cp_async(dst: Place, src: Place, num_elems: int, predicate: Any = None) -> None:
    """This thread copies `num_elems` neighbouring elements, or zeros if `predicate` is false."""
    what = "T.ptx_cp_async"
    now = tracer.in_kernel(what)
    count = values.to_constant(num_elems, f"the count of {what}")
    source, target = (boxes.run_from(x.tile if isinstance(x, Place) else x, count, what) for x in (src, dst))
    if source.buffer.dtype != target.buffer.dtype:
        raise DTypeError(f"{what} cannot convert {source.buffer.dtype} to {target.buffer.dtype}")
    holds = values.to_condition(values.pin(True if predicate is None else predicate, "wanted"))
    zero = build.const(0, source.buffer.dtype)
    if not now.in_parallel and (source.buffer.scope, target.buffer.scope) == ("global", "shared"):
        now.emit_hint("lagging_copy")
    target.fill(lambda at: build.select(holds, source.load(at), zero), per_thread=True)


class PersistentTileScheduler:
    """Deals a grid of tiles to `num_workers` blocks, which is all of them by default.

    After `init(worker)`, and while `valid()`, the current tile is (`m_idx`, `n_idx`); `next_tile()`
    moves on. Tiles come in panels that are `swizzle_size` wide, down the rows if `column_major`.
    With a `cluster_size`, workers are clusters, and `m_idx` counts groups of that many rows.
    """

    def __init__(
        self,
        num_m_tiles: Integer,
        num_n_tiles: Integer,
        num_workers: Integer | None = None,
        swizzle_size: int = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        self.num_workers = launch.get_block_extent() // cluster_size if num_workers is None else num_workers
        self._order = 1 if column_major else -1
        rows = maths.ceildiv(num_m_tiles, cluster_size)
        self._length, self._breadth = (rows, num_n_tiles)[:: self._order]
        self._panel = swizzle_size
        self._number, self._trip = (arrays.new_cell(part, "int32", None) for part in ("tile", "trip"))

    def coord(self, tile_id: Integer) -> tuple[Any, ...]:
        """The row and the column of a tile."""
        first = tile_id // (self._length * self._panel) * self._panel
        width = maths.clamp(self._breadth - first, 1, self._panel)
        within = tile_id - first * self._length
        return (within // width, first + within % width)[:: self._order]

    def init(self, worker_id: Integer) -> None:
        self._number.write(worker_id)
        self._trip.write(0)

    def valid(self) -> Value:
        return self._number < self._length * self._breadth

    def next_tile(self) -> None:
        self._number += self.num_workers
        self._trip += 1

    @property
    def m_idx(self) -> Value:
        return self.coord(self._number.read())[0]

    @property
    def n_idx(self) -> Value:
        return self.coord(self._number.read())[1]

    @property
    def linear_idx(self) -> Value:
        return self._number.read()

    @property
    def current_iter(self) -> Value:
        return self._trip.read()


def let(v: Value, value: Integer) -> None:
    """TVM's spelling of `v = value`, for a `v` from `T.int32()`. Like any size, it cannot be negative."""
    now, name, index = tracer.in_kernel("T.let"), values.to_index(v), arrays.fixed(value, "value")
    if not isinstance(name, Var) or name.name != "size":
        raise ProgramError("T.let binds a new name from T.int32() or T.int64()", hint="assign with =")
    now.emit_check(build.compare("le", 0, index), "T.let takes no negative value")
    now.emit(Let(name, index, span=now.span()))


def thread_binding(start: int, stop: int | None = None, thread: str | None = None) -> Value:
    """TVM's spelling of `T.get_thread_binding`, for `thread="threadIdx.x"`, y or z."""
    axes = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
    first, last = (0, start) if stop is None else (start, stop)
    if thread not in axes or first != 0 or last != launch.get_thread_extent(axes.index(thread)):
        message = f"T.thread_binding must cover one thread axis, got {first}..{last} of {thread!r}"
        raise UnsupportedError(message)
    return launch.get_thread_binding(axes.index(thread))


def tvm_warp_shuffle(mask: Integer, value: Number, warp_id: Integer, width: int, warp_size: int) -> Value:
    """TVM's spelling of `T.shfl_sync`."""
    return threads.shfl_sync(value, warp_id, width, mask)


def tvm_warp_shuffle_up(mask: Integer, value: Number, offset: Integer, width: int, warp_size: int) -> Value:
    """TVM's spelling of `T.shfl_up`."""
    return threads.shfl_up(value, offset, width, mask)


def tvm_warp_shuffle_down(mask: Integer, value: Number, offset: Integer, width: int, warp_size: int) -> Value:
    """TVM's spelling of `T.shfl_down`."""
    return threads.shfl_down(value, offset, width, mask)


def comm_reducer(combiner: Callable[[Any, Any], Any], identity: Sequence[Any]) -> Callable[[Any, Any], Any]:
    """The operation of a `T.tvm_thread_allreduce`, for `T.attr`."""
    return combiner


@contextlib.contextmanager
def attr(node: Any, attr_key: str, value: Any) -> Iterator[None]:
    """Give the `T.tvm_thread_allreduce` inside its operation. The key "async_scope" is a hint."""
    if attr_key not in ("reduce_scope", "async_scope"):
        raise UnsupportedError(f"T.attr does not take the key {attr_key!r}")
    state = tracer.open_launch("T.attr")
    outer = state.combiner
    state.combiner = node if attr_key == "reduce_scope" else outer
    yield
    state.combiner = outer


def tvm_thread_allreduce(
    count: Integer, value: Number, condition: Any, out: Value, *axes: Value, dtype: Any = None
) -> None:
    """Store in `out` the combination of `value` over the threads that differ only along `axes`."""
    state, now = tracer.open_launch("T.tvm_thread_allreduce"), tracer.current()
    positions = [values.to_index(position) for position in launch.get_thread_bindings()]
    named = [values.to_index(axis) for axis in axes]
    if state.combiner is None:
        raise ProgramError("T.tvm_thread_allreduce needs `with T.attr(T.comm_reducer(...), ...)` around it")
    if int(count) != 1 or values.to_condition(condition) != build.TRUE or not set(named) <= set(positions):
        raise UnsupportedError("T.tvm_thread_allreduce takes one value, no condition, and whole thread axes")
    result, total = boxes.run_from(out, 1, "T.tvm_thread_allreduce"), values.pin(Value(values.scalar(value)))
    # Neighbours along the first axis that share a warp meet by shuffles.
    is_in_warps = positions[0] in named and math.prod(state.thread_extents) % threads.WARP == 0
    near = math.gcd(state.thread_extents[0], threads.WARP) if is_in_warps else 1
    for power in reversed(range(near.bit_length() - 1)):
        other = threads.shfl_xor(total, 1 << power)
        total = values.pin(maths.cast(state.combiner(total, other), total.dtype))
    if named == positions[:1] and near == state.thread_extents[0]:
        return now.emit(result.store((), values.scalar(threads.shfl_sync(total, 0, near)).expr))
    staged = arrays.on_chip("staged", state.thread_extents[::-1], total.dtype, "shared")
    mine = list(launch.get_thread_bindings())
    staged[mine[::-1]] = total
    for axis in (axis for axis, position in enumerate(positions) if position in named):
        extent, least = state.thread_extents[axis], 1 if axis else near
        for reach in (1 << p for p in reversed(range(least.bit_length() - 1, (extent - 1).bit_length()))):
            partner = [*mine[:axis], mine[axis] + reach, *mine[axis + 1 :]]
            with now.only_if(values.to_condition(mine[axis] < min(reach, extent - reach))):
                staged[mine[::-1]] = state.combiner(staged[mine[::-1]], staged[partner[::-1]])
    first = [0 if position in named else own for position, own in zip(positions, mine, strict=True)]
    return now.emit(result.store((), values.scalar(staged[first[::-1]]).expr))
