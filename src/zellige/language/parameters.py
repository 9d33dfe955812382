"""The annotations of parameters, and dynamic sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zellige import dtypes
from zellige.errors import DTypeError, ProgramError, ShapeError, Span, UnsupportedError
from zellige.ir import Buffer, Var, arith
from zellige.language import arrays, memory, types, values
from zellige.language.arrays import Array
from zellige.language.values import Value


class Tensor:
    """A row-major, contiguous parameter: `T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`."""

    def __new__(cls, *args: Any, **named: Any) -> Any:
        # Given another buffer's `data`, it is no annotation but a view of that buffer.
        data = named.pop("data", args[2] if cls is Tensor and len(args) == 3 else None)
        if data is None:
            return super().__new__(cls)
        form = cls(*args[:2], **named)
        return memory.view(data, form.shape, form.dtype, form.strides)

    def __init__(
        self,
        shape: Any,
        dtype: Any = "float32",
        data: Array | None = None,
        *,
        strides: Any = None,
        scope: Any = None,
    ) -> None:
        self.shape, self.strides, self.dtype = shape, strides, types.dtype(dtype)

    def __class_getitem__(cls, key: Any) -> Tensor:
        is_only_a_shape = not isinstance(key, tuple) or all(map(values.is_scalar, key))
        return cls(key) if is_only_a_shape else cls(*key)

    def __or__(self, other: None) -> Tensor:
        return self

    def buffer(self, name: str, span: Span | None) -> Buffer:
        if isinstance(self.dtype, types.VectorType):
            hint = "declare its scalars, and T.view them"
            raise UnsupportedError(f"{name} cannot be declared as {self.dtype}", hint=hint)
        shape = arrays.shape_of(self.shape)
        strides = arith.dense_strides(shape) if self.strides is None else arrays.shape_of(self.strides)
        if len(strides) != len(shape):
            raise ShapeError(f"{name} has {len(shape)} axes but {len(strides)} strides")
        return Buffer(name, arrays.kind_for(self.dtype)[1], shape, strides, "global", span=span)

    def array(self, buffer: Buffer) -> Array:
        """What a program sees of a buffer of this form."""
        return arrays.kind_for(self.dtype)[0](buffer)


class StridedTensor(Tensor):
    """A parameter whose strides, counted in elements, are given. They may be dynamic."""

    def __init__(self, shape: Any, strides: Any, dtype: Any = "float32") -> None:
        super().__init__(shape, dtype, strides=strides)


class SharedBuffer(Tensor):
    """Documents a macro parameter that is a shared buffer."""


class FragmentBuffer(Tensor):
    """Documents a macro parameter that is a fragment."""


class LocalBuffer(Tensor):
    """Documents a macro parameter that is a local buffer."""


class Ref:
    """Marks a macro parameter that is passed by reference, so that assigning to it stores."""


class Handle:
    """A parameter that is a tensor, whose shape and dtype the body goes on to declare."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._is_declared = buffer, False

    def declare(self, form: Tensor) -> Array:
        buffer, declared = self._buffer, form.buffer(self._buffer.name, None)
        if self._is_declared:
            raise ProgramError(f"the parameter {buffer.name!r} is declared twice", hint="use T.view")
        buffer.dtype, buffer.shape, buffer.strides = declared.dtype, declared.shape, declared.strides
        self._is_declared = True
        return form.array(buffer)


def make_parameter(name: str, annotation: Any, span: Span | None) -> tuple[Buffer | Var, Any]:
    """The IR parameter for an annotation, and the object that the function's body receives."""
    if isinstance(annotation, Tensor):
        buffer = annotation.buffer(name, span)
        return buffer, annotation.array(buffer)
    if annotation is types.ptr:
        buffer = Tensor((0,)).buffer(name, span)
        return buffer, Handle(buffer)
    if isinstance(annotation, Value) and isinstance(annotation.scalar.exact, Var):
        return annotation.scalar.exact, annotation
    try:
        dtype = dtypes.parse(annotation)
    except DTypeError:
        message = f"the parameter {name!r} needs a tensor or scalar annotation, got {annotation!r}"
        raise ProgramError(message, hint="write T.Tensor(shape, dtype), or a dtype such as T.int32") from None
    if dtype.kind == "int":
        var = Var(name, dtypes.index, (dtype.lowest, dtype.highest))
        return var, values.counting(var, dtype)
    var = Var(name, dtype)
    return var, values.from_expr(var)


def for_each_name(names: str, make: Callable[[str], Any]) -> Any:
    """`make` of one name, or a tuple for several."""
    made = tuple(map(make, names.replace(",", " ").split()))
    if not made:
        raise ProgramError(f"expected one or more names, got {names!r}")
    return made if len(made) > 1 else made[0]


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that each call takes from its arguments' shapes or strides, without recompiling.

    Several names, as in "m, n", give a tuple. Equal names are one symbol.
    """
    plain = dtypes.parse(dtype)
    if not plain.is_integer:
        raise DTypeError(f"the dynamic size {name!r} must be an integer, got {plain}")
    return for_each_name(name, lambda one: values.symbol(one, plain))


class dyn:
    """`T.dyn["n"]` is `T.dynamic("n")`."""

    def __class_getitem__(cls, key: Any) -> Any:
        return dynamic(*key) if isinstance(key, tuple) else dynamic(key)
