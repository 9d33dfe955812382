"""Struct info: the type of a graph value. Types are immutable and compare by structure."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from zellige import dtypes
from zellige.errors import DTypeError
from zellige.graph import dims
from zellige.graph.dims import Dim, Symbol
from zellige.graph.errors import GraphTypeError

MOST_AXES = 64
MOST_TUPLE_DEPTH = 64
MOST_TUPLE_LEAVES = 1_000_000

MATRIX_DTYPES = ("float16", "bfloat16", "float32")
"""What the kernels for matrix products and attention take."""

Dims = tuple[Dim, ...]
ShowDim = Callable[[Dim], str]


@functools.cache
def dtype_name(spelling: object) -> str:
    """The name of a dtype, or "" for an unknown one. Vector types such as `int4x8` can be named only."""
    if spelling is None or spelling in ("", "void"):
        return ""
    if isinstance(spelling, str) and re.fullmatch(r"(u?int|b?float)\d{1,2}x\d{1,2}|u?int[124]", spelling):
        return spelling
    try:
        return str(dtypes.parse(spelling))
    except DTypeError as error:
        raise GraphTypeError(error.message, hint=error.hint) from None


def is_float(dtype: str) -> bool:
    return "float" in dtype


def widened(dtype: str) -> str:
    """The dtype that arithmetic on `dtype` is done in."""
    return "float32" if dtypes.parse(dtype).is_narrow_float else dtype


class StructInfo:
    """The base of all types."""

    __slots__ = ("_hash", "_key")
    _key: tuple[Any, ...]
    may_be_a_condition = False
    """Of any other value, as in `matches.get(pattern) or default`, Python can only ask the presence."""

    def _identify(self, *key: Any) -> None:
        self._key, self._hash = key, hash(key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, type(self)) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return self.text(dims.show)

    def text(self, show: ShowDim) -> str:
        raise NotImplementedError

    def each_dim(self) -> Iterable[Dim]:
        return ()

    def map_dims(self, change: Callable[[Dim], Dim | None]) -> StructInfo:
        """The type with each dimension changed. A None makes the shape that holds it unknown."""
        return self

    def is_base_of(self, other: StructInfo) -> bool:
        return fits(other, self) is True


class ObjectStructInfo(StructInfo):
    """Any value."""

    __slots__ = ()

    def __init__(self) -> None:
        self._identify()

    def text(self, show: ShowDim) -> str:
        return "R.Object"


class _Shaped(StructInfo):
    __slots__ = ("dims", "ndim")

    def _set_shape(self, shape: Any, ndim: int) -> None:
        if isinstance(inner := getattr(shape, "struct_info", None), ShapeStructInfo):
            shape, ndim = inner.dims, inner.ndim if ndim == -1 else ndim
        self.dims: Dims | None = None if shape is None else tuple(map(dims.as_dim, shape))
        self.ndim: int = int(ndim) if self.dims is None else len(self.dims)
        if ndim not in (-1, self.ndim):
            raise GraphTypeError(f"the shape {self.dims} does not have ndim={ndim}")
        if not -1 <= self.ndim <= MOST_AXES:
            raise GraphTypeError(f"a shape has from 0 to {MOST_AXES} axes, not {self.ndim}")

    def each_dim(self) -> Iterable[Dim]:
        return self.dims or ()

    def _mapped(self, change: Callable[[Dim], Dim | None]) -> Dims | None:
        changed = None if self.dims is None else tuple(map(change, self.dims))
        return None if changed is None or any(dim is None for dim in changed) else changed


class TensorStructInfo(_Shaped):
    """A tensor. Its shape (None), dtype ("") and rank (-1) may each be unknown."""

    __slots__ = ("dtype",)

    def __init__(self, shape: Any = None, dtype: Any = "float32", vdevice: None = None, ndim: int = -1):
        self._set_shape(shape, ndim)
        self.dtype = dtype_name(dtype)
        self._identify(self.dims, self.dtype, self.ndim)
        for dim in self.dims or ():
            if type(dim) is int and dim < 0:
                raise GraphTypeError(f"the shape {self.dims} has a negative dimension")

    @property
    def shape(self) -> Any:
        """The shape as a `ShapeExpr`, or None."""
        from zellige.graph.nodes import ShapeExpr

        return None if self.dims is None else ShapeExpr(self.dims)

    @property
    def may_be_a_condition(self) -> bool:  # type: ignore[override]
        return self.dtype == "bool" or self.ndim == 0 or set(self.dims or ()) == {1}

    def with_dtype(self, dtype: str) -> TensorStructInfo:
        return self if dtype == self.dtype else TensorStructInfo(self.dims, dtype, ndim=self.ndim)

    def map_dims(self, change: Callable[[Dim], Dim | None]) -> StructInfo:
        shape = self._mapped(change)
        return self if shape == self.dims else TensorStructInfo(shape, self.dtype, ndim=self.ndim)

    def text(self, show: ShowDim) -> str:
        parts = []
        if self.dims is not None:
            parts.append(f"({', '.join(map(show, self.dims))}{',' * (self.ndim == 1)})")
        if self.dtype:
            parts.append(f'dtype="{self.dtype}"')
        if self.dims is None and self.ndim >= 0:
            parts.append(f"ndim={self.ndim}")
        return f"R.Tensor({', '.join(parts)})" if parts else "R.Tensor"


class ShapeStructInfo(_Shaped):
    """A shape as a value."""

    __slots__ = ()

    def __init__(self, values: Any = None, ndim: int = -1) -> None:
        self._set_shape(values, ndim)
        self._identify(self.dims, self.ndim)

    @property
    def values(self) -> Dims | None:
        return None if self.dims is None else tuple(map(dims.public, self.dims))

    def map_dims(self, change: Callable[[Dim], Dim | None]) -> StructInfo:
        return ShapeStructInfo(self._mapped(change), self.ndim)

    def text(self, show: ShowDim) -> str:
        if self.dims is None:
            return f"R.Shape(ndim={self.ndim})"
        return f"R.Shape([{', '.join(map(show, self.dims))}])"


class PrimStructInfo(StructInfo):
    """A scalar outside any tensor. An integer's `value` may be known as a dimension."""

    __slots__ = ("dtype", "value")
    may_be_a_condition = True

    def __init__(self, dtype: Any = None, value: Dim | None = None) -> None:
        if isinstance(dtype, dims.PrimExpr):
            dtype, value = None, dtype
        self.value = None if value is None else dims.public(dims.as_dim(value))
        self.dtype = dtype_name(dtype) if value is None else "int64"
        self._identify(self.dtype, self.value)

    def each_dim(self) -> Iterable[Dim]:
        return () if self.value is None else (self.value,)

    def map_dims(self, change: Callable[[Dim], Dim | None]) -> StructInfo:
        return self if self.value is None else PrimStructInfo(self.dtype, change(self.value))

    def text(self, show: ShowDim) -> str:
        return f'R.Prim("{self.dtype}")' if self.value is None else f"R.Prim(value={show(self.value)})"


class TupleStructInfo(StructInfo):
    __slots__ = ("_depth", "_leaves", "fields")

    def __init__(self, fields: Iterable[StructInfo]) -> None:
        self.fields = tuple(map(as_type, fields))
        self._identify(*self.fields)
        inner = [field for field in self.fields if isinstance(field, TupleStructInfo)]
        self._depth: int = 1 + max((field._depth for field in inner), default=0)
        self._leaves: int = len(self.fields) + sum(field._leaves for field in inner)
        if self._depth > MOST_TUPLE_DEPTH or self._leaves > MOST_TUPLE_LEAVES:
            limits = f"{MOST_TUPLE_DEPTH} deep, with at most {MOST_TUPLE_LEAVES:,} values"
            raise GraphTypeError(f"a tuple nests at most {limits}")

    def each_dim(self) -> Iterable[Dim]:
        return [dim for field in self.fields for dim in field.each_dim()]

    def map_dims(self, change: Callable[[Dim], Dim | None]) -> StructInfo:
        return TupleStructInfo(field.map_dims(change) for field in self.fields)

    def text(self, show: ShowDim) -> str:
        return f"R.Tuple({', '.join(each.text(show) for each in self.fields)})" if self.fields else "R.Tuple"


class FuncStructInfo(StructInfo):
    """A function. Without `params`, it takes any arguments."""

    __slots__ = ("params", "purity", "ret")

    def __init__(self, params: Iterable[Any] | None = None, ret: Any = None, purity: bool = True) -> None:
        self.params = None if params is None else tuple(map(as_type, params))
        self.ret = OBJECT if ret is None else as_type(ret)
        self.purity = bool(purity)
        self._identify(self.params, self.ret, self.purity)

    def each_dim(self) -> Iterable[Dim]:
        return [dim for part in (*(self.params or ()), self.ret) for dim in part.each_dim()]

    def map_dims(self, change: Callable[[Dim], Dim | None]) -> StructInfo:
        params = None if self.params is None else [param.map_dims(change) for param in self.params]
        return FuncStructInfo(params, self.ret.map_dims(change), self.purity)

    def text(self, show: ShowDim) -> str:
        params = None if self.params is None else f"[{', '.join(p.text(show) for p in self.params)}]"
        return f"R.Callable({params}, {self.ret.text(show)}, {self.purity})"


def as_type(annotation: Any) -> StructInfo:
    """The type that an annotation stands for. `R.Tensor` and its kin may be left uncalled."""
    if isinstance(annotation, StructInfo):
        return annotation
    if getattr(annotation, "makes_a_type", False):
        return annotation()
    if annotation is None:
        return VOID
    raise GraphTypeError(f"expected a type such as R.Tensor(shape, dtype), got {annotation!r}")


OBJECT = ObjectStructInfo()
VOID = TupleStructInfo(())


def _part_fits(found: Any, wanted: Any, unknown: Any) -> bool | None:
    return True if wanted == unknown else None if found == unknown else found == wanted


def fits(
    found: StructInfo, wanted: StructInfo, same: Callable[[Dim, Dim], bool | None] = dims.compare
) -> bool | None:
    """Whether a value of type `found` always (True), never (False) or perhaps (None) has type `wanted`.

    `same(wanted_dim, found_dim)` judges the dimensions.
    """
    if isinstance(wanted, ObjectStructInfo) or (same is dims.compare and found == wanted):
        return True
    if type(found) is not type(wanted):
        return None if isinstance(found, ObjectStructInfo) else False
    verdicts: list[bool | None] = []
    if isinstance(wanted, TensorStructInfo | PrimStructInfo):
        verdicts.append(_part_fits(found.dtype, wanted.dtype, ""))  # type: ignore[attr-defined]
    if isinstance(found, _Shaped) and isinstance(wanted, _Shaped):
        verdicts.append(_part_fits(found.ndim, wanted.ndim, -1))
        if wanted.dims is not None:
            verdicts += [None] if found.dims is None else map(same, wanted.dims, found.dims)
    elif isinstance(found, PrimStructInfo) and isinstance(wanted, PrimStructInfo):
        if wanted.value is not None:
            if not is_float(found.dtype):
                verdicts.clear()
            verdicts.append(None if found.value is None else same(wanted.value, found.value))
    elif isinstance(found, TupleStructInfo) and isinstance(wanted, TupleStructInfo):
        verdicts.append(len(found.fields) == len(wanted.fields))
        verdicts += (fits(a, b, same) for a, b in zip(found.fields, wanted.fields, strict=False))
    elif isinstance(found, FuncStructInfo) and isinstance(wanted, FuncStructInfo):
        verdicts.append(found == wanted or (wanted.params is None and found.purity >= wanted.purity) or None)
    return False if False in verdicts else None if None in verdicts else True


def equations(found: StructInfo, wanted: StructInfo, into: list[tuple[Dim, Dim]]) -> bool | None:
    """As `fits`, but each dimension of `wanted` that holds symbols goes `into` a list for `dims.solve`."""

    def same(wanted_dim: Dim, found_dim: Dim) -> bool | None:
        if isinstance(wanted_dim, int):
            return dims.compare(wanted_dim, found_dim)
        into.append((wanted_dim, found_dim))
        return True

    return fits(found, wanted, same)


def proves(found: StructInfo, wanted: StructInfo, known: dict[Symbol, Dim]) -> bool:
    """Whether `found` is proof of `wanted`, whose new symbols it binds in `known`."""
    pairs: list[tuple[Dim, Dim]] = []
    return bool(equations(found, wanted, pairs)) and dims.solve(pairs, known) is None


def common_type(a: StructInfo, b: StructInfo) -> StructInfo:
    """The most exact type that holds both."""
    if a == b:
        return a
    if isinstance(a, TensorStructInfo) and isinstance(b, TensorStructInfo):
        dtype, ndim = a.dtype if a.dtype == b.dtype else "", a.ndim if a.ndim == b.ndim else -1
        return TensorStructInfo(a.dims if a.dims == b.dims else None, dtype, ndim=ndim)
    if isinstance(a, ShapeStructInfo) and isinstance(b, ShapeStructInfo):
        return ShapeStructInfo(None, a.ndim if a.ndim == b.ndim else -1)
    if isinstance(a, PrimStructInfo) and isinstance(b, PrimStructInfo) and a.dtype == b.dtype:
        return PrimStructInfo(a.dtype)
    if isinstance(a, TupleStructInfo) and isinstance(b, TupleStructInfo) and len(a.fields) == len(b.fields):
        return TupleStructInfo(map(common_type, a.fields, b.fields))
    return OBJECT


def symbols_in(type_: StructInfo | None) -> Iterator[Symbol]:
    for dim in () if type_ is None else type_.each_dim():
        if not isinstance(dim, int):
            yield from dims.symbols(dim)


def bare_symbols(type_: StructInfo | None) -> list[Symbol]:
    """The symbols that a parameter or a cast of this type can define: those that are a whole dimension."""
    return [] if type_ is None else [dim for dim in type_.each_dim() if isinstance(dim, Symbol)]


def substitute(type_: StructInfo, values: Mapping[Symbol, Dim]) -> StructInfo:
    return type_.map_dims(lambda dim: dims.substitute(dim, values)) if values else type_


def keep_only(type_: StructInfo, known: Container[Symbol]) -> StructInfo:
    """The type without the shapes that mention other symbols."""
    return type_.map_dims(lambda dim: dim if all(s in known for s in dims.symbols(dim)) else None)
