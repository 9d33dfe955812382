"""Indices that are certain to lie on their axis: by what made them, or else by a kernel that checks them."""

from zellige import dtypes
from zellige.graph import dims
from zellige.graph.dims import Dim
from zellige.graph.lowering import tensors as t

Range = tuple[Dim, Dim]

_DEEPEST_PROOF = 10


def _is_at_most(a: Dim, b: Dim) -> bool:
    return dims.bounds(b - a)[0] >= 0


def _computed_range(name: str, ranges: list[Range]) -> Range | None:
    match name, ranges:
        case "astype" | "copy", [only]:
            return only
        case "abs", [(a, b)]:
            return 0, dims.maximum(-a, b)
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "subtract", [(a, b), (c, d)]:
            return a - d, b - c
        case "multiply", [(a, b), (c, d)] if _is_at_most(0, a) and _is_at_most(0, c):
            return a * c, b * d
        case "floor_divide", [(a, b), (int(c), d)] if c == d and c > 0:
            return a // c, b // c
        case "floor_mod", [_, (c, d)] if _is_at_most(1, c):
            return 0, d - 1
        case "maximum" | "minimum", [(a, b), (c, d)]:
            return getattr(dims, name)(a, c), getattr(dims, name)(b, d)
        case "choose" | "where", [_, (a, b), (c, d)]:
            return dims.minimum(a, c), dims.maximum(b, d)
    return None


def _range(x: t.Tensor, depth: int = 0) -> Range:
    """The least and the greatest that an element can be, or worse."""
    dtype, found = dtypes.parse(x.dtype), None
    whole = (-(2**64), 2**64) if dtype.is_float else (int(dtype.lowest), int(dtype.highest))
    if dtype.is_float or depth > _DEEPEST_PROOF:
        return whole
    match x:
        case t.Affine() | t.Reshape() | t.Gather():
            return _range(x.inputs[0], depth + 1)
        case t.Result():
            return x.bounds or whole
        case t.Check():
            return 0, x.length - 1
        case t.Literal(value=int()):
            found = int(x.value), int(x.value)
        case t.Data() if x.size:
            found = int(x.constant.array.min()), int(x.constant.array.max())
        case t.Position():
            last = [extent - 1 for extent in x.shape]
            found = tuple(x.offset + t.dot(last, [side(w, 0) for w in x.weights]) for side in (min, max))
        case t.Map():
            found = _computed_range(x.function, [_range(each, depth + 1) for each in x.inputs])
    # What depends on sizes counts elements in memory, so it fits 64 bits.
    fits = found and all(
        (dtype == "int64" and abs(dims.bounds(end)[0]) < 2**62 and not isinstance(end, int))
        or (_is_at_most(whole[0], end) and _is_at_most(end, whole[1]))
        for end in found
    )
    return found if found and fits else whole


def checked(indices: t.Tensor, length: Dim, from_end: bool, message: str) -> t.Tensor:
    """`indices` as positions from the start of an axis of `length`. One outside it stops the program."""
    low, high = _range(indices)
    if _is_at_most(0, low) and _is_at_most(high, length - 1):
        return indices
    if from_end and _is_at_most(-length, low) and _is_at_most(high, length - 1):
        return t.apply("floor_mod", t.cast(indices, "int64"), t.Position((), (), "int64", (), length))
    from_end = from_end and not indices.dtype.startswith("uint")
    return t.Check([indices], indices.shape, "int64", length, from_end, message)


def taken(x: t.Tensor, indices: t.Tensor, axis: int, message: str) -> t.Tensor:
    length, (low, high) = x.shape[axis], _range(indices)
    if not (_is_at_most(-length, low) and _is_at_most(high, length - 1)):
        indices = checked(indices, length, True, message)
    cast = t.storage_of(x)
    if isinstance(cast, t.Map) and cast.function == "astype":  # Convert only what is taken.
        return t.cast(taken(t.reshape(cast.inputs[0], x.shape), indices, axis, message), x.dtype)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return t.Gather([x, indices], shape, x.dtype, axis)
