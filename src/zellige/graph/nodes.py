"""The graph IR. Nodes are immutable, and compare and hash by identity, except as `decisions` says.

A constructor only builds a node. The type of a call is inferred when it is first asked for.
"""

from __future__ import annotations

import difflib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from operator import attrgetter
from typing import Any, ClassVar, Literal

import numpy as np

from zellige import dtypes
from zellige.errors import Span
from zellige.graph import dims, types
from zellige.graph.arrays import NDArray
from zellige.graph.decisions import is_writing, undecidable, user_asks
from zellige.graph.errors import GraphError, GraphTypeError, user_span
from zellige.graph.types import ShapeStructInfo, StructInfo, TensorStructInfo, TupleStructInfo

RENDERERS: dict[Literal["script", "svg"], Callable[..., Any]] = {}
"""Printing and drawing know every kind of node, so they register here instead of being imported."""
TRANSFORMS: dict[str, Callable[..., Any]] = {}
"""So do the passes that are methods of a function."""


class Printable:
    """What can be shown as script text."""

    __slots__ = ()

    def script(self, *, show_meta: bool = False) -> str:
        """The script text. With `show_meta` it includes the data of array constants."""
        return RENDERERS["script"](self, show_meta)

    def show(self, style: str | None = None, black_format: bool = False, *, show_meta: bool = False) -> None:
        """Print the script text. `style` and `black_format` are TVM's, and change nothing."""
        print(self.script(show_meta=show_meta), end="\n\n")

    def __repr__(self) -> str:
        return self.script()

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def same_as(self, other: object) -> bool:
        return self is other


class Attrs(dict[str, Any]):
    """Attributes, read as items or as fields. Sequences are kept as tuples, and integers have a `value`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"no attribute {name!r} among {', '.join(self) or 'none'}") from None

    def _refuse(self, *args: Any, **named: Any) -> Any:
        raise GraphError("attributes are immutable", hint="use with_attr, or build a new call")

    __setitem__ = __delitem__ = update = pop = popitem = clear = setdefault = _refuse


def freeze_attr(value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        return tuple(map(freeze_attr, value))
    return dims.public(value.item() if isinstance(value, np.generic) else value)


def _attrs(given: Mapping[str, Any] | None) -> Attrs:
    if isinstance(given, Attrs):
        return given
    return Attrs({key: freeze_attr(value) for key, value in given.items()}) if given else _NO_ATTRS


_NO_ATTRS = Attrs()
_SEQUENCES, _NUMBERS = (tuple, list), (int, float, dims.PrimExpr, np.integer)


def _operator(name: str, swapped: bool = False) -> Callable[[Any, Any], Call]:
    def apply(self: Expr, other: Any) -> Call:
        if not isinstance(other, Expr):
            hint = "write a number as R.const(value, dtype)"
            raise GraphTypeError(f"R.{name} takes two graph expressions, got {other!r}", hint=hint)
        return Call(Op.get(f"relax.{name}"), (other, self) if swapped else (self, other))

    return apply


class Expr(Printable):
    """A value in a graph."""

    __slots__ = ("_type",)
    _type: StructInfo | None

    @property
    def struct_info(self) -> Any:
        """The type, or None for a variable that has none."""
        if self._type is None:
            self._type = self._infer()
        return self._type

    ty = struct_info

    def _infer(self) -> StructInfo | None:
        return None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("mod")
    __pow__, __matmul__ = _operator("power"), _operator("matmul")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __array_function__(self, function: Any, *details: Any) -> Any:
        """NumPy would take the value for one number, and so give `x` for `np.sum(x)`."""
        return NotImplemented

    def __neg__(self) -> Call:
        return Call(Op.get("relax.negative"), (self,))

    def __getitem__(self, index: int) -> Any:
        return TupleGetItem(self, index)

    def __iter__(self) -> Iterator[Any]:
        type_ = self.struct_info
        if not isinstance(type_, TupleStructInfo):
            raise GraphTypeError(f"only a tuple can be unpacked, not {type_}")
        return (self[index] for index in range(len(type_.fields)))

    def __call__(self, *args: Any) -> Call:
        return Call(self, args)

    def astype(self, dtype: Any) -> Call:
        return Call(Op.get("relax.astype"), (self,), {"dtype": types.dtype_name(dtype)})

    @property
    def dtype(self) -> Any:
        from zellige.graph.ops.host import DTypeOf

        return DTypeOf(self)


_IN_THE_GRAPH = (
    "in the graph, use R.where, R.equal, R.logical_and, R.logical_or, R.logical_not, R.maximum or a script's "
    "`if`; for the node itself, write `is None` or `a.same_as(b)`"
)


def _equality(name: str, is_equal: bool) -> Callable[[Any, Any], Any]:
    def compare(self: Data, other: Any) -> Any:
        if user_asks():
            if isinstance(other, Data) and is_writing():
                return Call(Op.get(f"relax.{name}"), (self, other))
            if isinstance(other, Real | np.generic | dims.Symbolic):
                raise undecidable(self, f"write R.{name}(x, R.const({other}, dtype))")
        return (self is other) == is_equal

    return compare


class Data(Expr):
    """A value that exists only when the graph runs."""

    __slots__ = ()
    __eq__, __ne__ = _equality("equal", True), _equality("not_equal", False)
    __hash__ = Expr.__hash__

    def __bool__(self) -> bool:
        if user_asks() and (is_writing() or (self.ty and self.ty.may_be_a_condition)):
            raise undecidable(self, _IN_THE_GRAPH)
        return True


def _as_keys(*values: Any) -> tuple[Any, ...]:
    if is_writing() and (symbolic := [each for each in values if isinstance(each, dims.Symbolic)]):
        raise undecidable(f"the dimension {symbolic[0]}", _IN_THE_GRAPH)
    return values


def type_of(expr: Expr) -> StructInfo:
    """The type of an expression that must have one."""
    type_ = expr._type or expr.struct_info
    if type_ is None:
        raise GraphTypeError(f"the variable {expr} has no type", hint="create it as Var(name, R.Tensor(...))")
    return type_


def known_type(expr: Any) -> Any:
    """The type, or None for an expression that has none or is wrongly typed."""
    try:
        return getattr(expr, "struct_info", None)
    except GraphTypeError:
        return None


class Var(Data):
    """A name bound once. `name_hint` is only for printing."""

    __slots__ = ("name_hint",)
    name = property(attrgetter("name_hint"))

    def __init__(self, name_hint: str, struct_info: Any = None, *, ty: Any = None) -> None:
        given = struct_info or ty
        self.name_hint, self._type = name_hint, None if given is None else types.as_type(given)

    @property
    def vid(self) -> Var:
        """TVM's key for a variable in `set_var_remap`."""
        return self


class DataflowVar(Var):
    """A variable that is visible only in its dataflow block."""

    __slots__ = ()


class GlobalVar(Expr):
    """A function of the module, by name."""

    __slots__ = ("name_hint",)
    name = property(attrgetter("name_hint"))

    def __init__(self, name_hint: str, struct_info: StructInfo | None = None) -> None:
        self.name_hint, self._type = name_hint, struct_info or types.FuncStructInfo()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GlobalVar) and other.name_hint == self.name_hint

    def __hash__(self) -> int:
        return hash(self.name_hint)


class Constant(Data):
    """A tensor whose data is part of the graph."""

    __slots__ = ("_digest", "array")

    def __init__(self, data: Any, copy: bool = True) -> None:
        """Without `copy`, the caller promises never to change `data`."""
        values = NDArray(data).numpy(copy=False)
        self.array: np.ndarray = np.array(values, order="C", copy=copy or None).view()
        self.array.flags.writeable = False
        self._type = TensorStructInfo(self.array.shape, self.array.dtype)
        self._digest: bytes | None = None

    @property
    def data(self) -> NDArray:
        return NDArray(self.array)

    @property
    def digest(self) -> bytes:
        """Stands for the data when constants are compared."""
        if self._digest is None:
            raw = self.array.reshape(-1).view(np.uint8)
            self._digest = raw.tobytes() if raw.size <= 32 else hashlib.sha256(raw.data).digest()
        return self._digest


@functools.lru_cache(maxsize=4096)
def _integer_type(value: int) -> types.PrimStructInfo:
    return types.PrimStructInfo(value=value)


_tuple_type = functools.lru_cache(maxsize=4096)(TupleStructInfo)


class PrimValue(Expr):
    """A scalar outside any tensor: a dimension, a float or a bool."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        if isinstance(value, bool | float):
            self.value: Any = value
            self._type = types.PrimStructInfo("bool" if isinstance(value, bool) else "float64")
        else:
            is_constant = type(value) is int or type(value) is dims.IntImm
            self._type = _integer_type(value) if is_constant else types.PrimStructInfo(value=value)
            self.value = self._type.value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PrimValue | Real | dims.Symbolic) or not user_asks():
            return self is other
        a, b = self.value, other.value if isinstance(other, PrimValue) else other
        return a == b if isinstance(a, Real) and isinstance(b, Real) else dims.equal_now(a, b)

    def __hash__(self) -> int:
        return hash(*_as_keys(self.value)) if user_asks() else Expr.__hash__(self)

    def __bool__(self) -> bool:
        return not user_asks() or self.value > 0 or self.value < 0


class _Listed(Expr):
    """An expression that Python can index and unpack."""

    __slots__ = ()
    _items: Any

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __bool__(self) -> bool:
        return bool(self._items) or not user_asks()


class ShapeExpr(_Listed):
    __slots__ = ("dims",)

    def __init__(self, values: Iterable[Any]) -> None:
        self._type = ShapeStructInfo(values)
        self.dims: types.Dims = self._type.dims or ()

    @property
    def values(self) -> types.Dims:
        return tuple(map(dims.public, self.dims))

    _items = values

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ShapeExpr | tuple | list) or not user_asks():
            return self is other
        return len(self) == len(other) and all(map(dims.equal_now, self, map(dims.as_dim, other)))

    def __hash__(self) -> int:
        return hash(_as_keys(*self.dims)) if user_asks() else Expr.__hash__(self)


class StringImm(Expr):
    __slots__ = ("value",)

    def __init__(self, value: str) -> None:
        self.value, self._type = str(value), types.OBJECT


class DataTypeImm(StringImm):
    """A dtype as an operand, which is passed on as its name."""

    __slots__ = ()


class ExternFunc(Expr):
    """A Python function given to `register_func`, by name."""

    __slots__ = ("global_symbol",)

    def __init__(self, global_symbol: str) -> None:
        self.global_symbol, self._type = str(global_symbol), types.FuncStructInfo(purity=False)


class PrimFunc(Expr):
    """A kernel that `R.call_tir` can call.

    `program` is a tile program. It is None for a kernel that script text only names, and for a
    function in TVM's own loop language, which keeps its `source` and can be matched but not built.
    """

    __slots__ = ("digest", "is_private", "name", "program", "source")

    def __init__(
        self, name: str, digest: str, program: Any = None, source: str | None = None, is_private: bool = True
    ) -> None:
        self.name, self.digest, self.program, self.source = name, digest, program, source
        self.is_private = is_private
        self._type = types.FuncStructInfo(purity=False)

    @staticmethod
    def of(kernel: Any) -> PrimFunc | None:
        """The node for a `T.prim_func` or a compiled kernel; None for anything else."""
        program = getattr(kernel, "prim_func", kernel)
        if not type(program).__module__.startswith("zellige.language") or not hasattr(program, "func"):
            return None
        digest = hashlib.sha256(program.script().encode()).hexdigest()[:16]
        return PrimFunc(program.func.name, digest, program)


@dataclass(eq=False, repr=False)
class Op(Expr):
    """All that is known about a built-in operator. `ops.registry` says how to declare one."""

    name: str
    rule: Callable[..., StructInfo] | None
    """The result's type, from the operands' types and the attributes as keywords."""
    defaults: Mapping[str, Any]
    """The attributes that every call has. Unless given, the defaults of the rule's ordinary parameters."""
    _: KW_ONLY
    reference: Callable[..., Any] | None = None
    """The meaning, from NumPy operands and the attributes as keywords."""
    run: Callable[..., Any] | None = None
    """`run(host, call, environment, *operands)` is the meaning, where that needs the interpreter."""
    lower: Callable[..., Any] | None = None
    """`lower(call, *operands)` gives the result's elements in order, as `lowering.tensors`; they are then
    cast and reshaped to the call's type. A tuple gives several results, as they are."""
    gradient: Callable[[Call, Expr], Sequence[Expr | None]] | None = None
    """From a call and the gradient of its result, a graph expression for that of each operand."""
    spell_out: Callable[[Mapping[str, Any], Call], Mapping[str, Any]] | None = None
    """The one form, at a call's operands, of attributes that have several. Rewriters compare these."""
    is_pure: bool = True
    is_check: bool = False
    """Whether it may stop the graph, and so runs though nothing reads its result."""
    is_exact: bool = False
    """Whether it only moves elements, so that `reference` needs no wider floats and no rounding."""
    is_view: bool = False
    """Whether it is free at run time. It is then not folded, so a weight keeps the layout that it came in."""
    is_commutative: bool = False
    """Whether a pattern may match its two operands in either order."""
    fills_results: bool = False
    """Whether its callee is given new arrays of the declared types to fill."""

    registry: ClassVar[dict[str, Op]] = {}
    _type = types.OBJECT

    @property
    def is_on_host(self) -> bool:
        """Whether even a build runs it in Python, between kernels."""
        return self.run is not None and self.lower is None

    @staticmethod
    def get(name: str) -> Op:
        if name not in Op.registry:
            hints = (f"did you mean {close!r}?" for close in difflib.get_close_matches(name, Op.registry))
            raise GraphError(f"there is no operator {name!r}", hint=next(hints, None))
        return Op.registry[name]

    @property
    def attrs(self) -> Attrs:
        return Attrs(name=self.name, FPurity=self.is_pure)


def as_expr(value: Any) -> Expr:
    """The node for a Python value: a tuple for a sequence, a `PrimValue` for a number."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, _SEQUENCES):
        return Tuple(value)
    if isinstance(value, _NUMBERS):
        return PrimValue(value)
    if isinstance(value, str):
        return StringImm(value)
    if (kernel := PrimFunc.of(value)) is not None:
        return kernel
    hint = "write an array as R.const(array)" if hasattr(value, "shape") else None
    raise GraphTypeError(f"expected a graph expression, got {type(value).__name__}", hint=hint)


class Call(Data):
    __slots__ = ("args", "attrs", "op", "sinfo_args", "span")
    ty_args = property(attrgetter("sinfo_args"))

    def __init__(
        self,
        op: Any,
        args: Iterable[Any],
        attrs: Mapping[str, Any] | None = None,
        sinfo_args: Iterable[Any] | None = None,
        span: Span | None = None,
        *,
        ty_args: Iterable[Any] | None = None,
    ) -> None:
        self.op: Any = as_expr(op)
        self.args: tuple[Any, ...] = tuple(map(as_expr, args))
        if type(self.op) is Op and not self.op.defaults.keys() <= (attrs or _NO_ATTRS).keys():
            attrs = {**self.op.defaults, **(attrs or {})}
        self.attrs = _attrs(attrs)
        self.sinfo_args = tuple(map(types.as_type, sinfo_args or ty_args or ()))
        self.span = span or user_span()
        self._type = None

    @property
    def is_pure(self) -> bool:
        return self.op.is_pure if isinstance(self.op, Op) else getattr(self.op.struct_info, "purity", False)

    def _infer(self) -> StructInfo:
        from zellige.graph.ops.registry import infer_call

        return infer_call(self)


class Tuple(_Listed):
    __slots__ = ("fields",)
    _items = property(attrgetter("fields"))

    def __init__(self, fields: Iterable[Any]) -> None:
        self.fields: tuple[Any, ...] = tuple(map(as_expr, fields))
        self._type = None

    def _infer(self) -> StructInfo:
        return _tuple_type(tuple(map(type_of, self.fields)))


class TupleGetItem(Data):
    __slots__ = ("index", "tuple_value")

    def __init__(self, tuple_value: Any, index: int) -> None:
        if not isinstance(index, int | np.integer):
            hint = "slice a tensor with R.strided_slice"
            raise GraphTypeError(f"a tuple's index is an integer, not {index!r}", hint=hint)
        self.tuple_value, self.index, self._type = as_expr(tuple_value), int(index), None
        if self.index < 0:
            self.index += len(self._fields(self.index))

    def _fields(self, index: int) -> tuple[StructInfo, ...]:
        whole = type_of(self.tuple_value)
        if not isinstance(whole, TupleStructInfo) or not -len(whole.fields) <= index < len(whole.fields):
            raise GraphTypeError(f"a value of type {whole} has no item {index}")
        return whole.fields

    def _infer(self) -> StructInfo:
        is_unknown = type_of(self.tuple_value) == types.OBJECT
        return types.OBJECT if is_unknown else self._fields(self.index)[self.index]


class Binding(Printable):
    __slots__ = ("value", "var")

    def __init__(self, var: Var, value: Any) -> None:
        self.var: Var = var
        self.value: Any = as_expr(value)


class VarBinding(Binding):
    __slots__ = ()


class MatchCast(Binding):
    """Checks `value` against `struct_info` at run time, and defines the symbols that are new in it."""

    __slots__ = ("struct_info",)
    ty = property(attrgetter("struct_info"))

    def __init__(self, var: Var, value: Any, struct_info: Any) -> None:
        super().__init__(var, value)
        self.struct_info = types.as_type(struct_info)


class BindingBlock(Printable):
    __slots__ = ("bindings",)

    def __init__(self, bindings: Iterable[Binding]) -> None:
        self.bindings = tuple(bindings)


class DataflowBlock(BindingBlock):
    """Bindings with no `If` and no impure call."""

    __slots__ = ()


class SeqExpr(Expr):
    __slots__ = ("blocks", "body")

    def __init__(self, blocks: Iterable[BindingBlock], body: Any) -> None:
        self.blocks, self._type = tuple(blocks), None
        self.body: Any = as_expr(body)

    @property
    def bindings(self) -> list[Binding]:
        return [binding for block in self.blocks for binding in block.bindings]

    def _infer(self) -> StructInfo:
        result = type_of(self.body)
        casts = (binding for binding in self.bindings if isinstance(binding, MatchCast))
        local = {symbol for cast in casts for symbol in types.bare_symbols(cast.struct_info)}
        return types.keep_only(result, set(types.symbols_in(result)) - local)


def _sequence(body: Any) -> SeqExpr:
    return body if isinstance(body, SeqExpr) else SeqExpr((), body)


class If(Data):
    __slots__ = ("cond", "false_branch", "true_branch")

    def __init__(self, cond: Any, true_branch: Any, false_branch: Any) -> None:
        self.cond, self._type = as_expr(cond), None
        self.true_branch, self.false_branch = _sequence(true_branch), _sequence(false_branch)

    def _infer(self) -> StructInfo:
        cond = type_of(self.cond)
        is_single = isinstance(cond, TensorStructInfo) and all(dim == 1 for dim in cond.dims or ())
        is_scalar = is_single or isinstance(cond, types.PrimStructInfo)
        if cond != types.OBJECT and not (is_scalar and getattr(cond, "dtype", "") in ("bool", "")):
            raise GraphTypeError(f"`if` takes one bool, got {cond}")
        return types.common_type(type_of(self.true_branch), type_of(self.false_branch))


class Function(Expr):
    """A function. It is public when it has the attribute `global_symbol`."""

    __slots__ = ("attrs", "body", "checks_result", "is_pure", "params", "ret_struct_info")
    ret_ty = property(attrgetter("ret_struct_info"))

    def __init__(
        self,
        params: Iterable[Var],
        body: Any,
        ret_struct_info: Any = None,
        is_pure: bool = True,
        attrs: Mapping[str, Any] | None = None,
        *,
        ret_ty: Any = None,
    ) -> None:
        self.params, self.body = tuple(params), _sequence(body)
        self.is_pure, self.attrs = bool(is_pure), _attrs(attrs)
        param_types = [type_of(param) for param in self.params]
        known = {symbol for type_ in param_types for symbol in types.bare_symbols(type_)}
        try:
            inferred = types.keep_only(type_of(self.body.body), known)
        except GraphTypeError:  # Normalising types the body's variables, or reports the mistake.
            inferred = types.OBJECT
        declared = types.as_type(ret_struct_info or ret_ty or types.OBJECT)
        is_proven = types.fits(inferred, declared)
        self.ret_struct_info = inferred if is_proven else declared
        # TVM's own programs annotate a tuple as R.Tensor, which says nothing about it.
        self.checks_result = not is_proven and type(inferred) in (type(declared), types.ObjectStructInfo)
        self._type = types.FuncStructInfo(param_types, self.ret_struct_info, self.is_pure)

    def with_body(self, body: SeqExpr) -> Function:
        return Function(self.params, body, self.ret_struct_info, self.is_pure, self.attrs)

    def _with_attrs(self, attrs: Mapping[str, Any]) -> Function:
        return Function(self.params, self.body, self.ret_struct_info, self.is_pure, attrs)

    def with_attr(self, key: str | Mapping[str, Any], value: Any = None) -> Function:
        return self._with_attrs({**self.attrs, **({key: value} if isinstance(key, str) else key)})

    with_attrs = with_attr

    def without_attr(self, key: str) -> Function:
        return self._with_attrs({name: value for name, value in self.attrs.items() if name != key})

    def bind_params(self, binding_map: Mapping[Any, Any]) -> Function:
        """A copy in which parameters, given by name or as variables, are constants."""
        return TRANSFORMS["bind_params"](self, binding_map)

    def bind_symbolic_vars(self, binding_map: Mapping[Any, Any]) -> Function:
        return TRANSFORMS["bind_symbolic_vars"](self, binding_map)

    def inline_functions(self, function_map: Mapping[Any, Function]) -> Function:
        return TRANSFORMS["inline_functions"](self, function_map)

    def _repr_svg_(self) -> str | None:
        return RENDERERS["svg"](self)


def const(value: Any, dtype: Any = None) -> Constant:
    """A constant from a number, a nested list or an array. Python numbers default to 32 bits."""
    name = types.dtype_name(dtype)
    if isinstance(value, Constant):
        value = value.array
    is_array = isinstance(value, np.generic) or hasattr(value, "__dlpack__")
    array = NDArray(value).numpy(copy=False) if is_array else np.asarray(value)
    if not name and not is_array:
        name = {"f": "float32", "i": "int32"}.get(array.dtype.kind, "")
    if array.dtype.kind in "OUS":
        raise GraphTypeError(f"R.const takes numbers, got {value!r}")
    if not name:
        return Constant(array)
    wanted = dtypes.parse(name)
    extremes = (array.min().item(), array.max().item()) if wanted.is_integer and array.size else ()
    if not all(wanted.lowest <= each <= wanted.highest for each in extremes):
        raise GraphTypeError(f"R.const: {value!r} does not fit {name}")
    with np.errstate(over="ignore"):
        return Constant(array.astype(wanted.as_numpy(), copy=False))
