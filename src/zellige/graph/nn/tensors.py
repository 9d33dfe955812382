"""The values that a model's methods see while they are recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from numbers import Real
from typing import Any, NamedTuple

from zellige import dtypes
from zellige.errors import ArgumentError
from zellige.graph import arrays, dims, nodes, ops, types
from zellige.graph.builder import BlockBuilder
from zellige.graph.decisions import undecidable
from zellige.graph.errors import GraphError, GraphTypeError

_default_dtype = "float32"


def get_default_dtype() -> str:
    return _default_dtype


def set_default_dtype(dtype: str) -> None:
    global _default_dtype
    _default_dtype = dtypes.parse(dtype)


class Recording(NamedTuple):
    """One method on its way to a function. `weights` has the variable of each parameter, by its `id`."""

    builder: BlockBuilder
    weights: dict[int, nodes.Var]
    io: Any


recording: ContextVar[Recording | None] = ContextVar("zellige.graph.nn.recording", default=None)


def current() -> Recording:
    if (found := recording.get()) is None:
        hint = "call the model through its export_tvm or jit"
        raise GraphError("an operator of nn is recorded, and computes nothing", hint=hint)
    return found


def tensor_type(shape: Iterable[Any], dtype: Any, symbols: dims.Symbols) -> types.TensorStructInfo:
    """Equal names in shapes stand for one size."""
    return types.TensorStructInfo([symbols[dim] if isinstance(dim, str) else dim for dim in shape], dtype)


def unwrap(value: Any) -> Any:
    """`value` with a graph expression in place of each tensor."""
    if isinstance(value, tuple | list):
        return [*map(unwrap, value)]
    return value._expr if isinstance(value, Object) else value


def wrap_nested(expr: Any, name: str) -> Any:
    """Bind `expr` in the function being recorded. A tuple comes back as a Python tuple of tensors."""
    var = expr if isinstance(expr, nodes.Var) else current().builder.emit(expr, name)
    if isinstance(var.struct_info, types.TupleStructInfo):
        return tuple(wrap_nested(field, f"{name}.{position}") for position, field in enumerate(var))
    return Tensor(_expr=var)


class Object:
    """Any value of the graph."""

    def __init__(self, *, _expr: nodes.Expr, _name: str = "") -> None:
        self._value = _expr

    @property
    def _expr(self) -> Any:
        return self._value


def _method(name: str, is_swapped: bool = False) -> Callable[..., Any]:
    def apply(self: Tensor, other: Any) -> Any:
        if isinstance(other, Real):
            if not types.is_float(self.dtype) and not float(other).is_integer():
                hint = "convert the tensor with astype"
                raise GraphTypeError(f"{other} is no value of {self.dtype}", hint=hint)
            other = Tensor.from_scalar(other, self.dtype)
        operands = unwrap((other, self) if is_swapped else (self, other))
        return wrap_nested(getattr(ops, name)(*operands), name)

    return apply


class Tensor(Object):
    """A tensor of known shape and dtype, whose values exist only when the graph runs."""

    def __init__(self, *, _expr: nodes.Expr) -> None:
        if getattr(_expr.struct_info, "dims", None) is None:
            raise GraphTypeError(f"expected a tensor with a shape, got {_expr.struct_info}")
        super().__init__(_expr=_expr)

    @staticmethod
    def from_const(data: Any) -> Tensor:
        return Tensor(_expr=nodes.const(data))

    @staticmethod
    def from_scalar(data: Any, dtype: str) -> Tensor:
        return Tensor(_expr=nodes.const(data, dtype))

    @staticmethod
    def placeholder(shape: Sequence[Any], dtype: str, name: str = "tensor") -> Tensor:
        return Tensor(_expr=nodes.Var(name, tensor_type(shape, dtype, dims.Symbols())))

    @property
    def shape(self) -> list[Any]:
        return [int(dim) if isinstance(dim, int) else dim for dim in self._expr.struct_info.dims]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        return self._value.struct_info.dtype

    def __repr__(self) -> str:
        return f'Tensor({self.shape}, "{self.dtype}")'

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", True)
    __lt__, __le__, __gt__, __ge__ = map(_method, ("less", "less_equal", "greater", "greater_equal"))
    __matmul__, maximum, minimum = map(_method, ("matmul", "maximum", "minimum"))
    __hash__ = Object.__hash__

    def __eq__(self, other: object) -> Any:
        return _method("equal")(self, other) if self._is_compared_with(other) else self is other

    def __ne__(self, other: object) -> Any:
        return _method("not_equal")(self, other) if self._is_compared_with(other) else self is not other

    def _is_compared_with(self, other: object) -> bool:
        return recording.get() is not None and isinstance(other, Tensor | Real)

    def __bool__(self) -> bool:
        raise undecidable(self, "use nn.where, or write `is None`")

    def __neg__(self) -> Tensor:
        return wrap_nested(-self._expr, "negative")

    def astype(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else wrap_nested(self._expr.astype(dtype), "astype")

    def reshape(self, *shape: Any) -> Tensor:
        return wrap_nested(ops.reshape(self._expr, shape), "reshape")

    def permute_dims(self, *axes: int) -> Tensor:
        return wrap_nested(ops.permute_dims(self._expr, axes), "permute_dims")

    def repeat(self, repeats: int, axis: int | None = None) -> Tensor:
        return wrap_nested(ops.repeat(self._expr, repeats, axis), "repeat")


class Parameter(Tensor):
    """A weight. It becomes a parameter of each exported function; `data` is what `jit` passes for it."""

    def __init__(self, shape: Sequence[Any], dtype: str | None = None) -> None:
        self.declared_shape, self.attrs = tuple(shape), dict[str, Any]()
        self._data: arrays.NDArray | None = None
        self.to(dtype or _default_dtype)

    @property
    def _expr(self) -> Any:
        if (found := recording.get()) is None:
            return self._value
        if id(self) not in found.weights:
            hint = "keep it in an attribute, a ModuleList or a ModuleDict, and make it in __init__"
            raise GraphError("this parameter is no part of the model being exported", hint=hint)
        return found.weights[id(self)]

    def __bool__(self) -> bool:
        """As in `if self.bias:`, which asks whether there is one."""
        return True

    @property
    def data(self) -> arrays.NDArray | None:
        return self._data

    @data.setter
    def data(self, data: Any) -> None:
        array = None if data is None else arrays.NDArray(data)
        if array and types.fits(types.TensorStructInfo(array.shape, array.dtype), self._value.ty) is False:
            raise ArgumentError(f"expected data for {self}, got {array.dtype} of shape {array.shape}")
        self._data = array

    def _moved_to(self, device: str) -> Any:
        """The data as a torch tensor. It stays on the device, so that a write to it reaches later calls."""
        assert self._data is not None
        self._data.data = arrays.as_torch(self._data).detach().to(device)
        return self._data.data

    def to(self, dtype: str | None = None) -> None:
        if dtype is not None:
            if self._data is not None and dtype != self.dtype:
                raise ArgumentError(f"{self} has data already", hint="change dtypes before loading weights")
            self._value = nodes.Var("param", tensor_type(self.declared_shape, dtype, dims.Symbols()))
