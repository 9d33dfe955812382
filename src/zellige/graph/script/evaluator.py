"""The values of a script's expressions.

Text from `from_source` is untrusted, and is never executed. It can name only what the script
namespaces export, and do only arithmetic on 64-bit numbers, dimensions and graph values. A decorated
function is the user's own code, so it may also use anything that Python can see from it.
"""

import ast
import copy
import difflib
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Self

from zellige.errors import Span, ZelligeError
from zellige.graph import decisions, dims, types
from zellige.graph.errors import ScriptError, script_line
from zellige.graph.nodes import Data, Expr, PrimFunc, PrimValue
from zellige.graph.ops.host import DTypeOf, compare

MOST_DEPTH = 100
_MOST_NAMED_ITEMS = 100_000

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.MatMult: operator.matmul,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_PYTHONS_ERRORS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)
_ARITHMETIC = (int, float, dims.Symbolic, Expr)
_DECORATORS = frozenset({"function", "ir_module", "prim_func", "rewriter"})
_TVMS_OWN = frozenset({"alloc_storage", "alloc_tensor", "builtin", "dist", "emit_te", "vm"})
_HAVE_FIELDS = (Expr, types.StructInfo, DTypeOf, dims.PrimExpr)
_FIELDS = frozenset({"struct_info", "ty", "shape", "ndim", "dtype", "bits", "lanes", "astype"})


class Namespace:
    """A group of names that text may use."""

    def __init__(self, name: str, /, **members: Any) -> None:
        self.__dict__.update(members, __name__=name, __all__=list(members))

    def __getitem__(self, name: str) -> Any:
        return {member: self.__dict__[member] for member in self.__dict__["__all__"]}[name]


@dataclass
class Unavailable:
    """Stands for a name that must not be read, and says why."""

    reason: str
    hint: str


current_symbols: ContextVar[dims.Symbols | None] = ContextVar("zellige.graph.symbols", default=None)


def read_dim(value: Any) -> dims.Dim:
    """A dimension that may be written as a string, such as "n * 2"."""
    if not isinstance(value, str):
        return dims.as_dim(value)
    from zellige.graph.script import tir

    known = current_symbols.get()
    symbols = dims.Symbols() if known is None else known
    if value.isidentifier():
        return symbols[value]
    try:
        tree = ast.parse(value.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError, ValueError):
        raise ScriptError(f"{value[:80]!r} is not a dimension") from None
    prefixes = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    used = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    names = {node.id: tir if id(node) in prefixes else symbols[node.id] for node in used}
    return dims.as_dim(Evaluator(ChainMap(names)).value(tree))


def is_true(value: Any) -> bool:
    """`bool(value)`, asked on the user's behalf."""
    return bool(value)


def _is_in(item: Any, container: Any) -> bool:
    """A set or a dict would go by a graph value's hash, and never compare it with its numbers."""
    return operator.contains(list(container) if isinstance(item, Data) else container, item)


class _Membership(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match self.generic_visit(node):
            case ast.Compare(ops=[ast.In() | ast.NotIn() as op], comparators=[container]):
                test = ast.Call(ast.Name("<in>", ast.Load()), [node.left, container], [])
                return test if isinstance(op, ast.In) else ast.UnaryOp(ast.Not(), test)
        return node


def _run_in_python(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """The value of an expression of the user's own code."""
    tree = ast.fix_missing_locations(_Membership().visit(ast.Expression(copy.deepcopy(node))))
    return eval(compile(tree, "<script>", "eval"), {**names, "<in>": _is_in})


@dataclass
class Evaluator:
    """The names that a script sees, and where it comes from. `lines` is given for text, which has no file."""

    names: ChainMap[str, Any]
    file: str = ""
    is_trusted: bool = False
    lines: Sequence[str] = ()
    kernels: Mapping[str, PrimFunc] = field(default_factory=dict)

    def nested(self, /, **names: Any) -> Self:
        return replace(self, names=self.names.new_child(names))

    def at(self, node: Any) -> None:
        script_line.set(Span(self.file, node.lineno))

    @contextmanager
    def reading(self, node: Any) -> Iterator[None]:
        """Within the block, an error is reported at the line that `at` was last given."""
        with decisions.writing(script_line, Span(self.file, node.lineno), Data):
            try:
                yield
            except ZelligeError as error:
                raise self._locate(error) from None
            except _PYTHONS_ERRORS as error:
                raise self._locate(ScriptError(f"{type(error).__name__}: {error}")) from error

    def _locate(self, error: ZelligeError) -> ZelligeError:
        span = error.span = error.span or script_line.get()
        if span and span.file == self.file and span.line <= len(self.lines):
            quote = f"  {self.lines[span.line - 1].strip()[:200]}"
            error.notes = (quote, *(note for note in error.notes if note != quote))
        return error

    def calls(self, node: ast.expr, function: Any) -> bool:
        return isinstance(node, ast.Call) and self.value(node.func) is function

    def decorator_of(self, tree: Any) -> tuple[Any, dict[str, Any]]:
        """The one decorator of a definition, and its keywords."""
        if len(tree.decorator_list) != 1:
            raise ScriptError(f"{tree.name} needs one decorator, such as @R.function or @I.ir_module")
        (node,) = tree.decorator_list
        if not isinstance(node, ast.Call):
            return self.value(node), {}
        if node.args:
            raise ScriptError("a decorator takes keywords only")
        return self.value(node.func), {str(k.arg): self.value(k.value) for k in node.keywords}

    def value(self, node: Any, depth: int = 0) -> Any:
        kind = type(node)
        if kind is ast.Constant:
            return self.checked(node.value)
        if kind is ast.Name:
            return self.look_up(node.id)
        if depth > MOST_DEPTH:
            raise ScriptError(f"an expression nests at most {MOST_DEPTH} deep", hint="name some of its parts")
        depth += 1
        if kind is ast.Attribute:
            return self.attribute(self.value(node.value, depth), node.attr)
        if kind is ast.Call:
            return self.call(node, depth)
        if kind is ast.Tuple or kind is ast.List:
            items = self.values(node.elts, depth)
            return tuple(items) if kind is ast.Tuple else items
        if kind is ast.Subscript and not isinstance(node.slice, ast.Slice):
            return self.value(node.value, depth)[self.value(node.slice, depth)]
        if kind is ast.Dict and None not in node.keys:
            return dict(zip(self.values(node.keys, depth), self.values(node.values, depth), strict=True))
        if kind is ast.UnaryOp and isinstance(node.op, ast.USub):
            return -self.value(node.operand, depth)
        if kind is ast.BinOp and type(node.op) in _BINARY:
            return self.combine(node.op, self.value(node.left, depth), self.value(node.right, depth))
        if kind is ast.Compare and len(node.ops) == 1 and type(node.ops[0]) in _BINARY:
            return self.combine(node.ops[0], *self.values([node.left, node.comparators[0]], depth))
        if not self.is_trusted:
            raise ScriptError(f"script text cannot hold this kind of expression ({kind.__name__})")
        used = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
        return _run_in_python(node, {name: self.look_up(name) for name in used if name in self.names})

    def condition(self, node: Any, depth: int = 0) -> Any:
        """As `value`, but a comparison of dimensions that only their values decide is left to the run."""
        if type(node) is not ast.Compare or len(node.ops) > 1 or type(node.ops[0]) not in _BINARY:
            return self.value(node, depth)
        sides = self.values([node.left, *node.comparators], depth + 1)
        try:
            return self.combine(node.ops[0], *sides)
        except ScriptError:
            if not all(isinstance(side, int | dims.Symbolic | PrimValue) for side in sides):
                raise
            return compare(sides[0], sides[1], _BINARY[type(node.ops[0])].__name__)

    def values(self, nodes: list[Any], depth: int) -> list[Any]:
        found = []
        for node in nodes:
            if type(node) is ast.Starred and self.is_trusted:
                found += self.value(node.value, depth)
            else:
                found.append(self.value(node, depth))
        return found

    def checked(self, value: Any) -> Any:
        if isinstance(value, int) and not -(2**64) < value < 2**64 and not self.is_trusted:
            raise ScriptError("an integer must fit in 64 bits")
        return value

    def named(self, value: Any) -> Any:
        """A Python value that is about to get a name. Names would let a short text build a vast list."""
        items = [value]
        for item in () if self.is_trusted else items:
            if isinstance(item, dict | list | tuple):
                items += item.values() if isinstance(item, dict) else item
            if len(items) > _MOST_NAMED_ITEMS:
                raise ScriptError(f"a named list holds at most {_MOST_NAMED_ITEMS:,} items")
        return value

    def look_up(self, name: str) -> Any:
        try:
            value = self.names[name]
        except KeyError:
            if name not in (symbols := current_symbols.get() or dims.Symbols()):
                raise ScriptError(f"the name {name!r} is not defined") from None
            value = symbols[name]
        if type(value) is Unavailable:
            raise ScriptError(value.reason, hint=value.hint)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        is_namespace = isinstance(owner, ModuleType | Namespace)
        if is_namespace and name not in getattr(owner, "__all__", ()):
            is_ours = isinstance(owner, Namespace) or owner.__name__.startswith("zellige.graph")
            if is_ours or not self.is_trusted:
                names = getattr(owner, "__all__", ())
                close = [f"{n}.{name}" for n in names if name in getattr(getattr(owner, n), "__all__", ())]
                close = close or difflib.get_close_matches(name, names, n=1)
                hint = f"did you mean {close[0]!r}?" if close else None
                why = ": it is out of scope for Zellige" * (name in _TVMS_OWN)
                raise ScriptError(f"there is no {name!r} here{why}", hint=hint)
        elif not (self.is_trusted or is_namespace or (isinstance(owner, _HAVE_FIELDS) and name in _FIELDS)):
            raise ScriptError(f"script text cannot read the attribute {name!r} of a {type(owner).__name__}")
        return owner[name] if isinstance(owner, Namespace) else getattr(owner, name)

    def call(self, node: ast.Call, depth: int) -> Any:
        callee = self.value(node.func, depth)
        if not self.is_trusted and getattr(callee, "__name__", "") in _DECORATORS:
            raise ScriptError(f"{callee.__name__} can only decorate a definition")
        named: dict[str, Any] = {}
        for keyword in node.keywords:
            if keyword.arg in named:
                raise ScriptError(f"the keyword {keyword.arg!r} is given twice")
            value = self.value(keyword.value, depth)
            named.update({keyword.arg: value} if keyword.arg else value)
        asked = node.args[: getattr(callee, "__name__", "") in ("assert_op", "prim_value")]
        asked = [self.condition(arg, depth) for arg in asked if type(arg) is ast.Compare]
        result = callee(*asked, *self.values(node.args[len(asked) :], depth), **named)
        if type(result) is PrimFunc and result.program is None:
            return self.kernels.get(result.name, result)
        return result

    def combine(self, op: ast.AST, left: Any, right: Any) -> Any:
        left, right = (x.value if isinstance(x, PrimValue) else x for x in (left, right))
        if not self.is_trusted and not (isinstance(left, _ARITHMETIC) and isinstance(right, _ARITHMETIC)):
            raise ScriptError("arithmetic takes numbers, dimensions and graph values")
        return self.checked(_BINARY[type(op)](left, right))
