"""How an operator is declared, and how a call of one gets its type.

An operator is one entry, in any file that is imported. `nodes.Op` describes its fields.

    @typed("twice", reference=lambda x: 2 * x, lower=lambda call, x: x + x)
    def twice(x: rules.Floats):
        return x

The decorated function is the type rule, and `R.twice` gets its signature: the operands, then each attribute.
Where a call takes more work to make, `operator` decorates the function that does it.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from zellige.graph import dims, types
from zellige.graph.errors import GraphError, GraphTypeError
from zellige.graph.nodes import Call, Op, type_of
from zellige.graph.ops.rules import Mismatch, demand, form_of
from zellige.graph.types import OBJECT, FuncStructInfo, StructInfo, TupleStructInfo

MakeCall = TypeVar("MakeCall", bound=Callable[..., Any])
Declare = Callable[[Callable[..., Any]], Callable[..., Call]]

_offered: dict[str, dict[str, Any]] = defaultdict(dict)
"""The members of `R` under the prefix "", those of `R.nn` under "nn", and so on."""
_namespaces: dict[str, list[dict[str, Any]]] = defaultdict(list)


def operator(
    name: str, rule: Callable[..., StructInfo], reference: Any = None, lower: Any = None, **fields: Any
) -> Callable[[MakeCall], MakeCall]:
    """Declare the operator `relax.<name>`, whose calls the decorated function makes."""
    fields.setdefault("defaults", _defaults(rule))

    def declare(make_call: MakeCall) -> MakeCall:
        op = Op(f"relax.{name}", rule, reference=reference, lower=lower, **fields)
        offer(name, make_call)
        make_call.__name__ = make_call.__qualname__ = name.rpartition(".")[2]
        Op.registry[op.name] = op
        return make_call

    return declare


@functools.cache
def _defaults(rule: Callable[..., StructInfo]) -> dict[str, Any]:
    ordinary = (p for p in inspect.signature(rule).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD)
    return {p.name: p.default for p in ordinary if p.default is not p.empty}


def call_maker(name: str, function: Any, operands: int, spell: Any) -> Callable[..., Call]:
    """A function like `function`, of `operands` and then attributes. `spell` gives them all one form."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def make_call(*args: Any, **named: Any) -> Call:
        try:
            (bound := signature.bind(*args, **named)).apply_defaults()
        except TypeError as error:
            raise GraphTypeError(f"R.{name}: {error}") from None
        given = list(spell(bound.arguments).items())
        return call(name, *(x for _, x in given[:operands]), **_with_dtype_names(dict(given[operands:])))

    return make_call


def _with_dtype_names(attrs: dict[str, Any]) -> dict[str, Any]:
    return attrs | {key: types.dtype_name(attrs[key]) or "void" for key in attrs if key.endswith("dtype")}


def typed(name: str, reference: Any = None, lower: Any = None, spell: Any = dict, **fields: Any) -> Declare:
    """Declare an operator by its type rule. Each parameter is read as `rules.form_of` its annotation says."""

    def declare(body: Callable[..., StructInfo]) -> Callable[..., Call]:
        parameters = inspect.signature(body, eval_str=True).parameters.values()
        forms = {each.name: form_of(each.annotation) for each in parameters}
        checks = [form.check for form in forms.values() if form.check]

        def spelt(given: dict[str, Any]) -> dict[str, Any]:
            return spell({key: forms[key].spell(value) for key, value in given.items()})

        @functools.wraps(body)
        def rule(*operands: StructInfo, **attrs: Any) -> StructInfo:
            demand(len(operands) == len(checks), f"it takes {len(checks)} operands")
            return body(*[check(x) for check, x in zip(checks, operands, strict=True)], **attrs)

        defaults = {key: value for key, value in _defaults(body).items() if not forms[key].check}
        fields["defaults"] = _with_dtype_names(spelt(defaults))
        return operator(name, rule, reference, lower, **fields)(call_maker(name, body, len(checks), spelt))

    return declare


def with_attrs(lower: Callable[..., Any]) -> Callable[..., Any]:
    """An `Op.lower` from a function that, like a reference, takes the operands and then the attributes."""
    return lambda call, *operands: lower(*operands, **call.attrs)


def offer(name: str, member: Any) -> None:
    """Make `member` reachable as `R.<name>`, also from script text."""
    prefix, _, short = name.rpartition(".")
    if any(short in space["__all__"] for space in _namespaces[prefix]) or short in _offered[prefix]:
        raise GraphError(f"there is an R.{name} already")
    _offered[prefix][short] = member
    for space in _namespaces[prefix]:
        space[short] = member
        space["__all__"].append(short)


def offer_in(space: dict[str, Any], prefix: str = "") -> None:
    """Add to a namespace all that is offered under `prefix`, now and later."""
    space.update(_offered[prefix])
    space.setdefault("__all__", []).extend(_offered[prefix])
    _namespaces[prefix].append(space)


def call(name: str, /, *args: Any, **attrs: Any) -> Call:
    return Call(Op.registry[f"relax.{name}"], args, attrs)


def op_name(expr: Any) -> str | None:
    """The operator that `expr` calls, without the prefix `relax.`; None for anything else."""
    return expr.op.name.removeprefix("relax.") if type(expr) is Call and type(expr.op) is Op else None


def op_of(expr: Any) -> Op | None:
    """The operator that `expr` calls; None for anything else."""
    return expr.op if type(expr) is Call and type(expr.op) is Op else None


def _call_function(callee: StructInfo, args: Sequence[StructInfo]) -> StructInfo:
    if not isinstance(callee, FuncStructInfo):
        if callee != OBJECT:
            raise Mismatch(f"the callee is {callee}, not a function")
        return OBJECT
    if callee.params is None:
        return callee.ret
    if len(args) != len(callee.params):
        raise Mismatch(f"it takes {len(callee.params)} arguments")
    pairs: list[tuple[dims.Dim, dims.Dim]] = []
    for position, (found, wanted) in enumerate(zip(args, callee.params, strict=True)):
        if types.equations(found, wanted, pairs) is False:
            raise Mismatch(f"argument {position} must be {wanted}")
    known: dict[dims.Symbol, dims.Dim] = {}
    dims.solve(pairs, known)
    for wanted, found in pairs:
        if dims.compare(dims.substitute(wanted, known), found) is False:
            raise Mismatch(f"the dimension {wanted} is {dims.substitute(wanted, known)}, not {found}")
    return types.substitute(types.keep_only(callee.ret, known), known)


@functools.lru_cache(maxsize=4096)
def _remembered(rule: Callable[..., StructInfo], /, *args: StructInfo, **attrs: Any) -> StructInfo:
    return rule(*args, **attrs)


def infer_call(node: Call) -> StructInfo:
    op, args = node.op, [type_of(arg) for arg in node.args]
    try:
        if type(op) is not Op:
            return declared_type(node.sinfo_args) if node.sinfo_args else _call_function(type_of(op), args)
        if op.rule is None:
            raise Mismatch("it has no type rule")
        attrs = {**node.attrs, "declared": node.sinfo_args} if node.sinfo_args else node.attrs
        try:
            if dims.is_collecting_assumptions():
                return op.rule(*args, **attrs)
            return _remembered(op.rule, *args, **attrs)
        except TypeError as error:
            if not isinstance(error, GraphTypeError):
                _check_signature(op.rule, args, attrs)
            raise
    except (Mismatch, GraphTypeError) as error:
        name = f"R.{op_name(node)}" if type(op) is Op else getattr(op, "name_hint", "call")
        described = [*map(str, args), *(f"{key}={value!r}" for key, value in node.attrs.items())]
        message = f"{name}: {getattr(error, 'message', error)}"
        raise GraphTypeError(message, node.span, notes=[f"given {', '.join(described)}"]) from None


def _check_signature(function: Callable[..., Any], args: Sequence[Any], attrs: Any) -> None:
    try:
        inspect.signature(function).bind(*args, **attrs)
    except TypeError as error:
        raise Mismatch(str(error)) from None


def declared_type(declared: Sequence[StructInfo]) -> StructInfo:
    return OBJECT if not declared else declared[0] if len(declared) == 1 else TupleStructInfo(declared)
