"""Rewrites a Python function so that its control flow and its assignments call a `Frame`.

File names and lines are kept, so tracebacks and spans point at the user's source. In outline:

    if c: a             t = frame.branch(c)
    else: b             if t.then(): a
                        if t.otherwise(): b
                        t.close()

    x = y + 1           x = frame.assign("x", frame.read("y", y) + 1)

Nested functions and classes are left as they are.
"""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from zellige.errors import ProgramError, Span, UnsupportedError

_FRAME_CLASS, _FRAME = "_zellige_Frame", "_zellige_frame"
_SEPARATE_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IN_PLACE = {
    **{ast.Add: "iadd", ast.Sub: "isub", ast.Mult: "imul", ast.Div: "itruediv", ast.FloorDiv: "ifloordiv"},
    **{ast.Mod: "imod", ast.Pow: "ipow", ast.LShift: "ilshift", ast.RShift: "irshift", ast.BitOr: "ior"},
    **{ast.BitXor: "ixor", ast.BitAnd: "iand", ast.MatMult: "imatmul"},
}


def definition(code: CodeType, namespace: dict[str, Any] | None = None) -> ast.FunctionDef:
    """A fresh syntax tree of the function, with the lines and columns of its file."""
    lines = linecache.getlines(code.co_filename, namespace)[code.co_firstlineno - 1 :]
    if lines:
        block = inspect.getblock(lines)
        is_indented = block[0][0].isspace()
        source = "\n" * (code.co_firstlineno - 1 - is_indented) + "if 1:\n" * is_indented + "".join(block)
        node = ast.parse(source, code.co_filename).body[0]
        node = node.body[0] if isinstance(node, ast.If) else node
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            return node
    raise ProgramError(
        f"the source of {code.co_name} cannot be read, and a tile program is traced from its source",
        Span(code.co_filename, code.co_firstlineno),
        hint="define it with `def`, in a file or a notebook cell",
    )


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Every node below `node`, without the insides of nested functions and classes."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        yield (child := pending.pop())
        if not isinstance(child, _SEPARATE_SCOPES):
            pending += ast.iter_child_nodes(child)


def _name(identifier: str, store: bool = False) -> ast.Name:
    return ast.Name(identifier, ast.Store() if store else ast.Load())


def _call(owner: str, method: str, *args: ast.expr | str | int) -> ast.expr:
    operands = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), operands, [])


def _lambda(body: ast.expr, *names: str) -> ast.expr:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, []), body)


def _assign(identifier: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([_name(identifier, store=True)], value)


def _is_sequence_use(node: ast.AST, name: str) -> bool:
    unpacks = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple | ast.List)
    if unpacks or isinstance(node, ast.Subscript | ast.Starred):
        return getattr(node.value, "id", None) == name  # type: ignore[attr-defined]
    return False


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef, code: CodeType) -> None:
        arguments = function.args
        self.parameters = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
        self.tracked = {*code.co_varnames, *code.co_cellvars}
        self.outer: set[str] = set()
        self.loops: list[str] = []
        self.count = 0
        self.file = code.co_filename

    def temporary(self) -> str:
        self.count += 1
        return f"_zellige_{self.count}"

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (*_SEPARATE_SCOPES, ast.Constant)):
            return node
        result = super().visit(node)
        if result is not node:
            for made in result if isinstance(result, list) else [result]:
                if not hasattr(made, "lineno"):
                    ast.copy_location(made, node)
                    # A call that spans lines would be reported at the last one.
                    made.end_lineno, made.end_col_offset = made.lineno, _end_of_first_line(node)
        return result

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for stmt in statements:
            made = self.visit(stmt)
            result += made if isinstance(made, list) else [made]
        return result

    def bind(self, target: ast.expr, value: ast.expr, method: str = "assign") -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            if target.id in self.outer:
                return [
                    _assign(
                        target.id, _call(_FRAME, "assign_outer", target.id, _lambda(_name(target.id)), value)
                    )
                ]
            return [_assign(target.id, _call(_FRAME, method, target.id, value))]
        if not isinstance(target, ast.Tuple | ast.List):
            return [ast.Assign([self.item(target)], value)]
        slots: list[ast.expr] = []
        rest: list[ast.stmt] = []
        for part in target.elts:
            slot = _name(self.temporary(), store=True)
            slots.append(ast.Starred(slot, ast.Store()) if isinstance(part, ast.Starred) else slot)
            rest += self.bind(part.value if isinstance(part, ast.Starred) else part, _name(slot.id), method)
        count = -1 if any(isinstance(slot, ast.Starred) for slot in slots) else len(slots)
        return [ast.Assign([ast.Tuple(slots, ast.Store())], _call(_FRAME, "unpack", value, count)), *rest]

    def item(self, target: Any) -> Any:
        """A target that is a subscript or an attribute."""
        name = getattr(target.value, "id", "")
        self.generic_visit(target)
        if isinstance(target, ast.Subscript):
            target.value = _call(_FRAME, "container", name, target.value)
        return target

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Load) and node.id in self.tracked:
            return _call(_FRAME, "read", node.id, node)
        return node

    def visit_Nonlocal(self, node: ast.Nonlocal | ast.Global) -> ast.stmt:
        self.outer.update(node.names)
        return node

    visit_Global = visit_Nonlocal

    def shadowing(self, node: Any) -> ast.AST:
        parts = [node.args] if isinstance(node, ast.Lambda) else [part.target for part in node.generators]
        names = {getattr(n, "id", None) or getattr(n, "arg", None) for part in parts for n in ast.walk(part)}
        tracked, self.tracked = self.tracked, self.tracked - names
        self.generic_visit(node)
        self.tracked = tracked
        return node

    visit_Lambda = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = shadowing

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        if len(node.targets) == 1:
            return self.bind(node.targets[0], self.visit(node.value))
        held = self.temporary()
        first = _assign(held, self.visit(node.value))
        return [first, *(stmt for target in node.targets for stmt in self.bind(target, _name(held)))]

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            node.target, node.value = self.item(node.target), self.visit(node.value)
            return node
        if node.target.id in self.outer:
            result = ast.BinOp(_name(node.target.id), node.op, self.visit(node.value))
            return self.bind(node.target, result)[0]
        name, operation = node.target.id, _IN_PLACE[type(node.op)]
        old = _call(_FRAME, "read", name, _name(name))
        return _assign(name, _call(_FRAME, "update", name, operation, old, self.visit(node.value)))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        annotation = _lambda(self.visit(node.annotation))
        if node.value is not None:
            return self.bind(node.target, _call(_FRAME, "annotated", annotation, self.visit(node.value)))
        name = getattr(node.target, "id", None)
        if not any(parameter.arg == name for parameter in self.parameters):
            return [ast.Pass()]
        assert name is not None
        return [_assign(name, _call(_FRAME, "declare", name, annotation, _name(name)))]

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = self.temporary()
        result = [_assign(branch, _call(_FRAME, "branch", self.visit(node.test)))]
        result.append(ast.If(_call(branch, "then"), self.block(node.body), []))
        if node.orelse:
            result.append(ast.If(_call(branch, "otherwise"), self.block(node.orelse), []))
        return [*result, ast.Expr(_call(branch, "close"))]

    def repeat(self, node: ast.For | ast.While, source: ast.expr) -> list[ast.stmt]:
        loop, item = self.temporary(), self.temporary()
        targets = self.bind(node.target, _name(item), "target") if isinstance(node, ast.For) else []
        self.loops.append(loop)
        body = [*targets, *self.block(node.body)]
        self.loops.pop()
        otherwise = [ast.Expr(_call(loop, "otherwise")), *self.block(node.orelse)] if node.orelse else []
        return [_assign(loop, source), ast.For(_name(item, store=True), _name(loop), body, otherwise)]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        source = node.iter
        is_range = isinstance(source, ast.Call) and getattr(source.func, "id", None) == "range"
        source = self.visit(source)
        if is_range and isinstance(source, ast.Call):
            source.func = _call(_FRAME, "counting", source.func)
        return self.repeat(node, _call(_FRAME, "loop", source))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        is_literal = isinstance(node.test, ast.Constant)
        return self.repeat(node, _call(_FRAME, "loop_while", _lambda(self.visit(node.test)), is_literal))

    def visit_Break(self, node: ast.Break) -> list[ast.stmt]:
        loop = self.loops[-1]
        leaves = ast.If(_call(loop, "jumps", "break"), [ast.Continue()], [])
        return [ast.If(_call(loop, "breaks_in_python"), [node], [leaves])]

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.If(_call(self.loops[-1], "jumps", "continue"), [node], [])

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        headers = []
        for item in node.items:
            target, context, entered = item.optional_vars, self.visit(item.context_expr), self.temporary()
            name = getattr(target, "id", None) if len(getattr(context, "args", ())) == 2 else None
            if name and not any(_is_sequence_use(inner, name) for inner in ast.walk(node)):
                context = _call(_FRAME, "entered_as_one", context)
            bindings = self.bind(target, _name(entered), "target") if target else []
            headers.append((ast.withitem(context, _name(entered, store=True)), bindings))
        body = self.block(node.body)
        for item, bindings in reversed(headers):
            body = [ast.With([item], [*bindings, *body])]
        return body

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_call(_FRAME, "returning", self.visit(node.value or ast.Constant(None))))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        text = ast.unparse(node.test)
        message = _lambda(self.visit(node.msg) if node.msg else ast.Constant(text))
        return ast.Expr(_call(_FRAME, "check", self.visit(node.test), message))

    def deferred(self, node: ast.expr) -> ast.expr:
        for inner in ast.walk(node):
            if isinstance(inner, ast.NamedExpr):
                message = ":= cannot stand in a part of an expression that may be skipped"
                raise UnsupportedError(message, Span(self.file, inner.lineno), hint="assign it beforehand")
        return _lambda(self.visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        first, *rest = node.values
        is_and = isinstance(node.op, ast.And)
        return _call(_FRAME, "connect", is_and, self.visit(first), *map(self.deferred, rest))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _call(_FRAME, "choose", self.visit(node.test), *map(self.deferred, (node.body, node.orelse)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call(_FRAME, "negate", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        links: list[ast.expr] = []
        for op, right in zip(node.ops, node.comparators, strict=True):
            links += _lambda(ast.Compare(_name("a"), [op], [_name("b")]), "a", "b"), self.deferred(right)
        return _call(_FRAME, "chain", self.visit(node.left), *links)

    def function(self, node: ast.FunctionDef) -> ast.FunctionDef:
        prologue = [_assign(_FRAME, ast.Call(_name(_FRAME_CLASS), [], []))]
        for parameter in self.parameters:
            is_ref = parameter.annotation is not None and ast.unparse(parameter.annotation).strip(
                "'"
            ).endswith("Ref")
            method = "reference" if is_ref else "target"
            prologue.append(
                _assign(parameter.arg, _call(_FRAME, method, parameter.arg, _name(parameter.arg)))
            )
        for stmt in prologue:
            stmt.lineno = stmt.end_lineno = node.lineno
            stmt.col_offset = stmt.end_col_offset = node.col_offset
        for parameter in (*self.parameters, *filter(None, (node.args.vararg, node.args.kwarg))):
            parameter.annotation = None
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        node.body, node.decorator_list, node.returns = [*prologue, *self.block(node.body)], [], None
        return node


def _end_of_first_line(node: Any) -> int:
    return node.end_col_offset if node.end_lineno == node.lineno else node.col_offset + 1


@functools.lru_cache(maxsize=1024)
def _rewritten_code(code: CodeType, file: str, outer_names: tuple[str, ...]) -> CodeType:
    # `file` is part of the key because code objects compare without it.
    node = definition(code)
    function = _Rewriter(node, code).function(node)
    name, function.name = function.name, "_zellige_traced"
    module = ast.parse(f"def enclosing({', '.join((_FRAME_CLASS, *outer_names))}): pass")
    module.body[0].body = [function]  # type: ignore[attr-defined]
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(ast.fix_missing_locations(module), file, "exec", flags, dont_inherit=True)
    for _ in range(2):
        compiled = next(const for const in compiled.co_consts if isinstance(const, CodeType))
    return compiled.replace(co_name=name, co_qualname=code.co_qualname)


def defining_scope(function: Callable[..., Any]) -> dict[str, Any]:
    """The local names around a function that is being decorated, which postponed annotations may use."""
    code = function.__code__
    names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if any(const is code for const in frame.f_code.co_consts):
            if frame.f_locals is frame.f_globals:
                break
            names, code = {**frame.f_locals, **names}, frame.f_code
        frame = frame.f_back
    return names


def rewritten(function: Any, frame_class: type, extra: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """`function`, calling a `frame_class`. It shares the original's globals and closure, and sees `extra`."""
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    cells = {name: CellType(value) for name, value in (extra or {}).items() if name.isidentifier()}
    cells.update(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells.pop(_FRAME_CLASS, None)
    made = _rewritten_code(code, code.co_filename, tuple(sorted(cells)))
    cells[_FRAME_CLASS] = CellType(frame_class)
    closure = tuple(cells[name] for name in made.co_freevars)
    result = FunctionType(made, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
