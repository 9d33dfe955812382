"""The primitives that operators decompose into. A `Tensor` is a recipe; `fusion` decides which are stored."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, dataclass_transform

from zellige.graph import dims
from zellige.graph.dims import Dim, Symbol
from zellige.graph.types import Dims

_order = itertools.count()


@dataclass_transform(eq_default=False)
class _Fields:
    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, repr=False)


def _arithmetic(name: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: apply(name, a, b)


class Tensor(_Fields):
    """`order` is topological. `origin` is the graph variable whose operator made it."""

    inputs: Sequence[Tensor]
    shape: Dims
    dtype: str

    def __post_init__(self) -> None:
        self.shape, self.rank = tuple(map(dims.as_dim, self.shape)), len(self.shape)
        self.size: Dim = dims.product(self.shape)
        self.order = next(_order)
        self.origin: Any = None
        self.keeps_layout = False
        """Whether what is computed from a view of it is stored with the same axis last."""
        self.derived: dict[str, Tensor] = {}
        """What lowerings have computed from it, so that the layers of a model share that."""

    __add__, __sub__, __mul__, __truediv__ = map(_arithmetic, ("add", "subtract", "multiply", "divide"))

    @property
    def overwrites(self) -> dict[int, Tensor]:
        """The positions among its inputs that it overwrites, and the version that each then holds."""
        return {}

    @property
    def older(self) -> Tensor | None:
        """The version whose memory it takes."""
        return None


class Input(Tensor):
    position: int


class Data(Tensor):
    constant: Any


class Weights(Data):
    """A constant that the plan may lay out as it likes."""


class Literal(Tensor):
    value: Any


class Position(Tensor):
    """`weights · index + offset`."""

    weights: Dims
    offset: Dim


class Before(Tensor):
    """Whether `weights · index < limit`."""

    weights: Dims
    limit: Dim


class Reshape(Tensor):
    def source_index(self, index: Sequence[Dim]) -> Dims:
        return reindex(index, self.shape, self.inputs[0].shape)


class Affine(Tensor):
    """`axes` has an offset and weights for each axis of the input: `x[offset + weights · index, ...]`."""

    axes: Sequence[tuple[Dim, Dims]]

    def source_index(self, index: Sequence[Dim]) -> Dims:
        return tuple(dims.as_dim(offset + dot(index, weights)) for offset, weights in self.axes)


class Map(Tensor):
    """A scalar function over inputs of its own shape."""

    function: str


class Unpacked(Map):
    """A copy of the matrix that `words` and `scales` stand for. A product reads those instead."""

    words: Tensor
    scales: Tensor


class Reduce(Tensor):
    """The "sum", "max" or "min" over the input's last axis, which is strided if `is_across`."""

    function: str
    is_across: bool
    length: Dim | None = None
    """If its first axis numbers the runs of a longer one, the length of that. The last run is padded."""


class Gather(Tensor):
    """The inputs are a table and indices."""

    axis: int


class Check(Tensor):
    """Its input as positions on an axis of `length`. One outside it stops the program with `message`."""

    length: Dim
    from_end: bool
    message: str


class Matmul(Tensor):
    """A factor may lack leading batch axes. `panel` and `row_axes` are as in `templates.matmul.Factor`.

    With `bits`, the right factor is the words and the scales of `templates.quantized`. With a `routing`, it
    is a matrix for each expert, and a last input has their "ends" among the rows, or the rows' "picks".
    """

    panel: int = 0
    row_axes: int = 0
    bits: int = 0
    routing: str = ""


class Attending(NamedTuple):
    """How an attention scores. In a formula, `stores` has a term, at `place`, for each role that scores."""

    scale: float
    diagonal: Dim | None
    masked_is_nan: bool
    roles: tuple[str, ...]
    block: tuple[int, ...] = ()
    in_order: bool = False
    place: Dims = ()
    has_statistics: bool = False


class Attention(Tensor):
    """The inputs are queries, keys, values and one for each role. With `results` it is an `R.nn.attend`."""

    how: Attending
    results: Sequence[Tensor] = ()


class Scores(Tensor):
    """The scaled products inside the attention that reads them. They are never stored."""


class Update(Tensor):
    """The first input with the second's elements put in, as `R.update` says. The others are indices."""

    offset: Dim
    strides: Dims
    lengths: Dims

    @property
    def overwrites(self) -> dict[int, Tensor]:
        return {0: self}

    @property
    def older(self) -> Tensor:
        return self.inputs[0]

    @property
    def extents(self) -> Dims:
        """What the strides step through."""
        return (*self.inputs[1].shape, *self.lengths)


class Tailored(NamedTuple):
    """The program `trace(machine, rows, *constants)`, traced once those are known. It suits any `rows`."""

    trace: Callable[..., Any]
    rows: Dim
    constants: tuple[Any, ...]


class Kernel(Tensor):
    """A call of a tile program. `arguments` has None for each of its inputs and new results."""

    program: Any
    arguments: Sequence[Any]
    results: Sequence[Result] = ()

    @property
    def overwrites(self) -> dict[int, Tensor]:
        return {result.slot: result for result in self.results if result.slot is not None}


class Result(Tensor):
    """What its input, a `Kernel` or an `Attention`, writes. `bounds` hold its elements, if known."""

    bounds: tuple[Dim, Dim] | None = None
    slot: int | None = None
    """The position of the kernel's input that becomes it, if it is written in place."""

    @property
    def older(self) -> Tensor | None:
        return None if self.slot is None else self.inputs[0].inputs[self.slot]


View = Affine | Reshape
Given = Input | Data | Result
Generated = Literal | Position | Before | Scores


def call_kernel(program: Any, arguments: Sequence[Any], results: Iterable[Any]) -> tuple[Result, ...]:
    """`arguments` are tensors, numbers and None for each result. `results` has each one's fields."""
    inputs = [x for x in arguments if isinstance(x, Tensor)]
    kernel = Kernel(inputs, (), "", program, [None if isinstance(x, Tensor) else x for x in arguments])
    kernel.results = found = tuple(Result([kernel], *fields) for fields in results)
    return found


def dot(index: Sequence[Dim], weights: Sequence[Dim]) -> Dim:
    return _dot(tuple(index), tuple(weights))


@functools.lru_cache(maxsize=8192)
def _dot(index: Dims, weights: Dims) -> Dim:
    return dims.as_dim(sum(i * weight for i, weight in zip(index, weights, strict=True) if weight != 0))


def dense_strides(shape: Sequence[Dim]) -> Dims:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    return dot(index, dense_strides(shape))


def unravel(flat: Dim, shape: Sequence[Dim]) -> Dims:
    """The row-major coordinates of `flat`. The outermost one that can vary is not wrapped."""
    index, is_outermost = [], True
    for extent, stride in zip(shape, dense_strides(shape), strict=True):
        if extent in (0, 1) or stride == 0:
            index.append(0)
            continue
        index.append(dims.as_dim(flat // stride if is_outermost else flat // stride % extent))
        is_outermost = False
    return tuple(index)


def reindex(index: Sequence[Dim], shape: Sequence[Dim], new_shape: Sequence[Dim]) -> Dims:
    """The same element's index under another shape. Runs of axes that hold equally many go one by one."""
    cuts = {dims.product(new_shape[:axis]): axis for axis in range(len(new_shape))}
    result: list[Dim] = []
    start = 0
    for stop in range(1, len(shape) + 1):
        cut = len(new_shape) if stop == len(shape) else cuts.get(dims.product(shape[:stop]), -1)
        if cut > len(result) or stop == len(shape):
            result += unravel(flat_index(index[start:stop], shape[start:stop]), new_shape[len(result) : cut])
            start = stop
    return (*result, *[0] * (len(new_shape) - len(result)))


def counters(shape: Sequence[Dim]) -> Dims:
    """An index that ranges over `shape`. Equal shapes get equal symbols, so equal kernels look alike."""
    return tuple(0 if extent == 1 else counter(axis, extent) for axis, extent in enumerate(shape))


_counters: dict[tuple[Any, int], Symbol] = {}


def counter(role: Any, extent: Dim) -> Symbol:
    key = role, max(dims.bounds(extent)[1] - 1, 1)
    return _counters[key] if key in _counters else _counters.setdefault(key, Symbol(f"i{role}", most=key[1]))


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    base = storage_of(x)
    if isinstance(base, Literal):
        return literal(base.value, shape, x.dtype)
    return base if base.shape == tuple(shape) else Reshape([base], tuple(shape), x.dtype)


def affine(x: Tensor, shape: Sequence[Dim], axes: Sequence[tuple[Dim, dict[int, int]]]) -> Tensor:
    """A view. For each axis of `x`: its offset, and the weight of each axis of the view that moves it."""
    if isinstance(x, Literal):
        return literal(x.value, shape, x.dtype)
    offsets = [offset for offset, _ in axes]
    rows = [tuple(moves.get(a, 0) * (n != 1) for a, n in enumerate(shape)) for _, moves in axes]
    if isinstance(x, Affine):
        columns = [[row[a] for row in rows] for a in range(len(shape))]
        rows = [tuple(dot(column, inner) for column in columns) for _, inner in x.axes]
        offsets, x = [offset + dot(offsets, inner) for offset, inner in x.axes], x.inputs[0]
    view = Affine([x], tuple(shape), x.dtype, tuple(zip(offsets, rows, strict=True)))
    index = counters(view.shape)
    if view.size == x.size and flat_index(view.source_index(index), x.shape) == flat_index(index, shape):
        return reshape(x, shape)
    return view


def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return affine(x, [x.shape[a] for a in axes], [(0, {list(axes).index(a): 1}) for a in range(x.rank)])


def transposed(x: Tensor) -> Tensor:
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def broadcast(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    lead = len(shape) - x.rank
    return affine(x, shape, [(0, {lead + a: int(extent != 1)}) for a, extent in enumerate(x.shape)])


def window(x: Tensor, ranges: dict[int, tuple[Dim, Dim, int]]) -> Tensor:
    """A slice, given the first position, the length and the step along some axes."""
    spans = [ranges.get(axis, (0, extent, 1)) for axis, extent in enumerate(x.shape)]
    axes = [(first, {axis: step}) for axis, (first, _, step) in enumerate(spans)]
    return affine(x, [length for _, length, _ in spans], axes)


def literal(value: Any, shape: Sequence[Dim], dtype: str) -> Tensor:
    return Literal((), tuple(shape), dtype, value)


def before(shape: Sequence[Dim], weights: dict[int, int], limit: Dim) -> Tensor:
    return Before((), tuple(shape), "bool", tuple(weights.get(a, 0) for a in range(len(shape))), limit)


def number(value: Any, like: Tensor) -> Tensor:
    """A Python number or a dimension, in the shape of `like`."""
    if isinstance(value, dims.Symbolic):
        return Position((), like.shape, like.dtype, (0,) * like.rank, value)
    return literal(value, like.shape, like.dtype)


def apply(name: str, *given: Any, dtype: str | None = None, shape: Sequence[Dim] | None = None) -> Tensor:
    """A scalar function over broadcast tensors and numbers. By default it has the first tensor's shape.

    The numbers have the last tensor's dtype, and by default so has the result.
    """
    tensors = [x for x in given if isinstance(x, Tensor)]
    shape, dtype = tensors[0].shape if shape is None else shape, dtype or tensors[-1].dtype
    inputs = [broadcast(x if isinstance(x, Tensor) else number(x, tensors[-1]), shape) for x in given]
    last = next((axis for axis in map(innermost_axis, inputs) if axis is not None), None)
    if last is None or last == len(shape) - 1:
        return Map(inputs, tuple(shape), dtype, name)
    order = [*range(last), *range(last + 1, len(shape)), last]
    result = Map([permute(x, order) for x in inputs], tuple(shape[a] for a in order), dtype, name)
    result.keeps_layout = True
    return permute(result, list(map(order.index, range(len(shape)))))


def innermost_axis(x: Tensor) -> int | None:
    """The axis of `x` that runs along memory, if it is a view of a tensor that keeps its layout."""
    if not base_of(x).keeps_layout:
        return None
    first = place_in_base(x, (0,) * x.rank)
    steps = ((a, tuple(int(a == b) for b in range(x.rank))) for a in range(x.rank) if x.shape[a] != 1)
    return next((axis for axis, step in steps if place_in_base(x, step) == first + 1), None)


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else apply("astype", x, dtype=dtype)


def storage_of(x: Tensor) -> Tensor:
    """The tensor whose memory `x` shares when it is stored: a reshape needs none of its own."""
    return x.inputs[0] if isinstance(x, Reshape) else x


def base_of(x: Tensor) -> Tensor:
    """The tensor below the views that `x` is."""
    while isinstance(x, View):
        x = x.inputs[0]
    return x


def place_in_base(x: Tensor, index: Dims) -> Dim:
    """The flat position of an element of `x` in `base_of(x)`."""
    while isinstance(x, View):
        index, x = x.source_index(index), x.inputs[0]
    return flat_index(index, x.shape)


def reachable(results: Sequence[Tensor]) -> list[Tensor]:
    """The results and all that they read, in order."""
    seen, stack = set(results), list(results)
    while stack:
        new = [each for each in stack.pop().inputs if each not in seen]
        seen.update(new)
        stack += new
    return sorted(seen, key=lambda x: x.order)


class Window(NamedTuple):
    """An array that a kernel is given: strided elements of a stored tensor."""

    base: Tensor
    shape: Dims
    strides: Dims
    offset: Dim = 0

    @staticmethod
    def dense(x: Tensor, shape: Sequence[Dim] | None = None) -> Window:
        extents = x.shape if shape is None else tuple(shape)
        return Window(storage_of(x), extents, dense_strides(extents))


def strided(x: Tensor) -> Window | None:
    """`x` as forward strides into the tensor below its views, if it can be."""
    own = index = counters(x.shape)
    base = x
    while isinstance(view := base, View) and isinstance(storage_of(view), View):
        if any(isinstance(i, dims.Symbolic) and i.expr.size > 64 for i in index):
            return None
        base, index = view.inputs[0], view.source_index(index)
    flat, origin = flat_index(index, base.shape), {i: 0 for i in own if isinstance(i, Symbol)}
    offset, strides = dims.substitute(flat, origin), [1]
    for i, inner in zip(reversed(own), (1, *x.shape[:0:-1]), strict=False):
        step = dims.substitute(flat, {**origin, i: 1}) - offset if i in origin else strides[-1] * inner
        strides.append(dims.as_dim(step))
    found = tuple(strides[:0:-1])
    if flat != offset + dot(own, found) or any(dims.bounds(s)[0] < 0 or s == 0 for s in found):
        return None
    return Window(storage_of(base), x.shape, found, offset)
