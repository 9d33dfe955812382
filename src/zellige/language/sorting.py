"""Sorting a tile, its greatest elements, and where they are.

Each element becomes unsigned words whose order is the one that is wanted, with its position below its
value, so that no two tie. The operation "sort" only has to find the greatest words.
"""

from zellige import dtypes
from zellige.dtypes import DType, float32, uint8, uint32, uint64
from zellige.errors import DTypeError, ProgramError, ShapeError
from zellige.ir import Call, Expr, Scope, arith, blocks, build
from zellige.language import arrays, boxes, reductions, tracer, values
from zellige.language.arrays import Tile
from zellige.passes import networks
from zellige.passes.narrow_floats import op

Result = Tile | None


class _Code:
    """Between an element and its words. The value's key is at the top of the first.

    If there are positions, the last word ends with one, counted from the end, and with a bit for -0.0,
    whose key is then that of 0.0.
    """

    def __init__(self, dtype: DType, length: int, has_positions: bool, least_first: bool) -> None:
        is_odd = dtype in ("tfloat32", "float8_e8m0fnu", "float4_e2m1fn")
        self.dtype = dtype = float32 if is_odd else uint8 if dtype.kind == "bool" else dtype
        self.key, self.last, self.flip = dtypes.unsigned(dtype.bits), length - 1, -least_first
        self.sign = dtype.is_signed << dtype.bits - 1
        self.tail_bits = has_positions * (self.last.bit_length() + 1)
        self.words = [uint32 if dtype.bits + self.tail_bits <= 32 else uint64]
        self.shift = self.words[0].bits - dtype.bits
        self.words += [uint32] * (self.shift < self.tail_bits)

    def _where(self, condition: Expr, bits: int, otherwise: Expr) -> Expr:
        return build.select(condition, build.const(bits, self.key), otherwise)

    def _mask(self, is_positive: Expr) -> Expr:
        """What turns a number's bits into its key, and back."""
        negative = build.const(~self.flip if self.dtype.is_float else self.sign ^ self.flip, self.key)
        return self._where(is_positive, self.sign ^ self.flip, negative)

    def encode(self, element: Expr, position: Expr, nan_is_least: bool) -> list[Expr]:
        bits = build.reinterpret(element := build.cast(element, self.dtype), self.key)
        is_zero = op("eq", bits, self.sign) if self.dtype.is_float and self.tail_bits else build.FALSE
        if self.dtype.is_float:
            nan = -1 if nan_is_least else self.sign - 1
            bits = self._where(build.compare("ne", element, element), nan, self._where(is_zero, 0, bits))
        key = build.op("bit_xor", bits, self._mask(op("lt", bits, self.sign)))
        head = op("shl", build.cast(key, self.words[0]), self.shift)
        tail = arith.mul_add(arith.sub(self.last, position), 2, build.cast(is_zero, dtypes.index))
        tail = build.cast(tail if self.tail_bits else arith.ZERO, self.words[-1])
        return [head, tail] if self.words[1:] else [build.op("bit_or", head, tail)]

    def element(self, *words: Expr) -> Expr:
        key = build.cast(op("shr", words[0], self.shift), self.key)
        is_positive = build.not_(op("lt", op("bit_xor", key, self.flip), self.sign))
        bits = build.op("bit_xor", key, self._mask(is_positive))
        if self.dtype.is_float and self.tail_bits:
            bits = self._where(op("eq", op("bit_and", words[-1], 1), 1), self.sign, bits)
        return build.reinterpret(bits, self.dtype)

    def position(self, *words: Expr) -> Expr:
        tail = op("bit_and", build.cast(words[-1], uint32), (1 << self.tail_bits) - 1)
        return build.op("sub", build.const(self.last, uint32), op("shr", tail, 1))


def _select(
    what: str, src: Tile, k: int | None, found: Result, indices: Result, dim: int, least: bool
) -> None:
    now, source = tracer.in_kernel(what), boxes.box_of(src, f"the source of {what}")
    extents, axis = source.region(what).extents, reductions.axis_of(source, dim, what)
    length = extents[axis]
    if not 0 < (count := values.to_constant(length if k is None else k, f"k of {what}")) <= length:
        raise ShapeError(f"{what} cannot take {count} of the {length} elements along axis {axis} of {source}")
    code = _Code(source.buffer.dtype, length, indices is not None, least)
    asked = (found, code.element), (indices, code.position)
    targets = [(boxes.box_of(tile, f"a result of {what}"), read) for tile, read in asked if tile is not None]
    if not targets:
        raise ProgramError(f"{what} has nowhere to put its result", hint="pass values=, indices= or both")
    for target, read in targets:
        shape, dtype = (*extents[:axis], count, *extents[axis + 1 :]), target.buffer.dtype
        if target.region(what).tile_shape != tuple(extent for extent in shape if extent != 1):
            raise ShapeError(f"{what} of {source} along axis {axis} gives {shape}, not {target}")
        if read == code.position and (dtype.is_float or dtype.highest < length - 1):
            message = f"{what} gives integer indices up to {length - 1}, and {target.buffer.name} is {dtype}"
            raise DTypeError(message, notes=[arrays.describe(target.buffer)], hint="use int32")
    rows, along = [extents[n] for n in source.axes if n != axis], sum(n < axis for n in source.axes)

    def in_tile(at: tuple[Expr, ...], size: int) -> tuple[Expr, ...]:
        """The words have the axis last."""
        return (*at[:along], *at[-1:] * (size > 1), *at[along:-1])

    def emit(alone: bool) -> None:
        scope: Scope = "local" if alone else "fragment"
        words = [build.buffer("keys", word, (*rows, length), scope) for word in code.words]
        best = [build.buffer("best", word, (*rows, count), scope) for word in code.words]
        regions = tuple(build.whole(tile) for pair in zip(best, words, strict=True) for tile in pair)
        call, at = Call("sort", regions, span=now.span()), blocks.counters((*rows, length))
        keys = code.encode(source.load(in_tile(at, length)), at[-1], nan_is_least=what == "T.argmin")
        now.emit(*networks.loop(call, scope, at, networks.stores(call, networks.elements(words, at), keys)))
        now.emit(*networks.expand(call, scope) if alone else (call,))
        for target, read in targets:
            at = blocks.counters((*rows, count))
            store = target.store(in_tile(at, count), read(*networks.elements(best, at)))
            now.emit(*networks.loop(call, scope, at, (store,)))

    if all(rows):
        boxes.operate(what, targets[0][0], [source, *(target for target, _ in targets[1:])], emit)


def sort(
    src: Tile, values: Result = None, indices: Result = None, dim: int = -1, descending: bool = False
) -> None:
    """Sort along `dim`, as `torch.sort(stable=True)` does. With neither result given, in place."""
    in_place = values is None and indices is None
    _select("T.sort", src, None, src if in_place else values, indices, dim, least=not descending)


def topk(
    src: Tile, k: int, values: Result = None, indices: Result = None, dim: int = -1, largest: bool = True
) -> None:
    """The `k` greatest along `dim`, greatest first. NaN is above all, and of equals the first comes first."""
    _select("T.topk", src, k, values, indices, dim, least=not largest)


def argmax(src: Tile, out: Tile, dim: int = -1) -> None:
    """The index along `dim` of the first NaN, or else of the first of the greatest elements."""
    _select("T.argmax", src, 1, None, out, dim, least=False)


def argmin(src: Tile, out: Tile, dim: int = -1) -> None:
    """The index along `dim` of the first NaN, or else of the first of the least elements."""
    _select("T.argmin", src, 1, None, out, dim, least=True)
