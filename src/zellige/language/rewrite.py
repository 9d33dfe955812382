"""Rewrites a Python function so that its control flow and its assignments call a `Frame`.

File names and lines are kept, so tracebacks and spans point at the user's source. In outline:

    if c: a             t = frame.branch(c)
    else: b             if t.then(): a
                        if t.otherwise(): b
                        t.close()

    x = y + 1           x = frame.assign("x", frame.read("y", y) + 1)

Nested functions, and helpers that are not macros, keep Python's control flow: see `checked`.
"""

import ast
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from zellige.errors import Span, UnsupportedError
from zellige.language import bytecode, sources
from zellige.language.checked import IDENTITY, Checker, assign, call, comparison, lambda_of, name, place
from zellige.language.tracer import too_deep

_FRAME_CLASS = "_zellige_Frame"
_SEPARATE_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Every node below `node`, without the insides of nested functions and classes."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        yield (child := pending.pop())
        if not isinstance(child, _SEPARATE_SCOPES):
            pending += ast.iter_child_nodes(child)


def _is_sequence_use(node: ast.AST, key: str) -> bool:
    unpacks = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple | ast.List)
    if unpacks or isinstance(node, ast.Subscript | ast.Starred):
        return getattr(node.value, "id", None) == key  # type: ignore[attr-defined]
    return False


class _Rewriter(Checker):
    def __init__(self, function: ast.FunctionDef, plain: Checker) -> None:
        code, arguments = plain.code, function.args
        self.frame = f"_zellige_frame_{code.co_firstlineno}"
        own = dict.fromkeys((*code.co_varnames, *code.co_cellvars), self.frame)
        super().__init__(code, {**plain.owners, **own}, plain.inner)
        self.parameters = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
        self.outer: set[str] = set()
        self.loops: list[str] = []
        self.count = 0

    def temporary(self) -> str:
        self.count += 1
        return f"_zellige_{self.count}"

    def through_frame(self, method: str, key: str, *args: ast.expr | str) -> ast.stmt:
        return assign(key, call(self.frame, method, key, *args))

    def bind(self, target: ast.expr, value: ast.expr, method: str = "assign") -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            if target.id in self.outer:
                return [self.through_frame("assign_outer", target.id, lambda_of(name(target.id)), value)]
            return [self.through_frame(method, target.id, value)]
        if not isinstance(target, ast.Tuple | ast.List):
            return [ast.Assign([self.visit(target)], value)]
        slots: list[ast.expr] = []
        rest: list[ast.stmt] = []
        for part in target.elts:
            slot = name(self.temporary(), store=True)
            slots.append(ast.Starred(slot, ast.Store()) if isinstance(part, ast.Starred) else slot)
            rest += self.bind(part.value if isinstance(part, ast.Starred) else part, name(slot.id), method)
        count = -1 if any(isinstance(slot, ast.Starred) for slot in slots) else len(slots)
        return [ast.Assign([ast.Tuple(slots, ast.Store())], call(self.frame, "unpack", value, count)), *rest]

    def visit_Nonlocal(self, node: ast.Nonlocal | ast.Global) -> ast.stmt:
        self.outer.update(node.names)
        return node

    visit_Global = visit_Nonlocal

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        if len(node.targets) == 1:
            return self.bind(node.targets[0], self.visit(node.value))
        held = self.temporary()
        first = assign(held, self.visit(node.value))
        return [first, *(stmt for target in node.targets for stmt in self.bind(target, name(held)))]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        key, old, new = node.target.id, self.temporary(), self.temporary()
        if key in self.outer:
            present, store = call(IDENTITY, "present", name(key)), self.bind(node.target, name(new))
        else:
            present = call(self.frame, "read", key, name(key))
            store = [self.through_frame("update", key, name(old), name(new))]
        node.target, node.value = name(new, store=True), self.visit(node.value)
        return [assign(old, present), assign(new, name(old)), node, *store]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        annotation = lambda_of(self.visit(node.annotation))
        if node.value is not None:
            return self.bind(node.target, call(self.frame, "annotated", annotation, self.visit(node.value)))
        key = getattr(node.target, "id", "")
        if not any(parameter.arg == key for parameter in self.parameters):
            return [ast.Pass()]
        return [self.through_frame("declare", key, annotation, name(key))]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        key, node.value = node.target.id, self.visit(node.value)
        if self.owners.get(key) != self.frame:
            return node
        node.value = call(self.frame, "assign", key, node.value)
        return call(self.frame, "read", key, node)

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = self.temporary()
        result = [assign(branch, call(self.frame, "branch", self.visit(node.test)))]
        result.append(ast.If(call(branch, "then"), self.block(node.body), []))
        if node.orelse:
            result.append(ast.If(call(branch, "otherwise"), self.block(node.orelse), []))
        return [*result, ast.Expr(call(branch, "close"))]

    def repeat(self, node: ast.For | ast.While, source: ast.expr) -> list[ast.stmt]:
        loop, item = self.temporary(), self.temporary()
        targets = self.bind(node.target, name(item), "item") if isinstance(node, ast.For) else []
        self.loops.append(loop)
        body = [*targets, *self.block(node.body)]
        self.loops.pop()
        otherwise = [ast.Expr(call(loop, "otherwise")), *self.block(node.orelse)] if node.orelse else []
        return [assign(loop, source), ast.For(name(item, store=True), name(loop), body, otherwise)]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        source = node.iter
        is_range = isinstance(source, ast.Call) and getattr(source.func, "id", None) == "range"
        source = self.visit(source)
        if is_range and isinstance(source, ast.Call):
            source.func = call(self.frame, "counting", source.func)
        return self.repeat(node, call(self.frame, "loop", source))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        is_literal = isinstance(node.test, ast.Constant)
        return self.repeat(node, call(self.frame, "loop_while", self.deferred(node.test), is_literal))

    def visit_Break(self, node: ast.Break) -> list[ast.stmt]:
        loop = self.loops[-1]
        leaves = ast.If(call(loop, "jumps", "break"), [ast.Continue()], [])
        return [ast.If(call(loop, "breaks_in_python"), [node], [leaves])]

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.If(call(self.loops[-1], "jumps", "continue"), [node], [])

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        headers = []
        for item in node.items:
            target, context, entered = item.optional_vars, self.visit(item.context_expr), self.temporary()
            key = getattr(target, "id", None) if len(getattr(context, "args", ())) == 2 else None
            if key and not any(_is_sequence_use(inner, key) for inner in ast.walk(node)):
                context = call(self.frame, "entered_as_one", context)
            bindings = self.bind(target, name(entered), "target") if target else []
            context = call(self.frame, "entering", context)
            headers.append((ast.withitem(context, name(entered, store=True)), bindings))
        body = self.block(node.body)
        for item, bindings in reversed(headers):
            body = [ast.With([item], [*bindings, *body])]
        return body

    def visit_Try(self, node: ast.Try) -> Any:
        start, made = self.temporary(), super().visit_Try(node)
        if not node.finalbody:
            return made
        cleaned = ast.Expr(call(self.frame, "cleaned_up", name(start), "finally"))
        node.finalbody.insert(0, place(cleaned, node))
        return [assign(start, call(self.frame, "mark")), made]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(call(self.frame, "returning", self.visit(node.value or ast.Constant(None))))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        text = ast.unparse(node.test)
        message = lambda_of(self.visit(node.msg) if node.msg else ast.Constant(text))
        return ast.Expr(call(self.frame, "check", self.visit(node.test), message))

    def deferred(self, node: ast.expr) -> ast.expr:
        for inner in (part for part in ast.walk(node) if isinstance(part, ast.NamedExpr)):
            message = ":= cannot stand in a part of an expression that may be skipped or repeated"
            span = Span(self.code.co_filename, inner.lineno)
            raise UnsupportedError(message, span, hint="assign it beforehand")
        return lambda_of(self.visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        first, *rest = node.values
        is_and = isinstance(node.op, ast.And)
        return call(self.frame, "connect", is_and, self.visit(first), *map(self.deferred, rest))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = map(self.deferred, (node.body, node.orelse))
        return call(self.frame, "choose", self.visit(node.test), *arms)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return call(self.frame, "negate", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return super().visit_Compare(node)
        links: list[ast.expr] = []
        for op, right in zip(node.ops, node.comparators, strict=True):
            links += lambda_of(comparison(name("a"), op, name("b")), "a", "b"), self.deferred(right)
        return call(self.frame, "chain", self.visit(node.left), *links)

    def function(self, node: ast.FunctionDef) -> None:
        prologue = [assign(self.frame, ast.Call(name(_FRAME_CLASS), [], []))]
        for parameter in self.parameters:
            annotation = ast.unparse(parameter.annotation) if parameter.annotation else ""
            method = "reference" if annotation.strip("'").endswith("Ref") else "target"
            prologue.append(self.through_frame(method, parameter.arg, name(parameter.arg)))
        node.body = [*(place(stmt, node) for stmt in prologue), *self.block(node.body)]


def _rewritten_code(function: Any, is_traced: bool, outer_names: tuple[str, ...]) -> CodeType:
    code, source, node = function.__code__, sources.source_of(function), sources.definition(function)
    checker = Checker(code, source.owners or {}, {})
    if is_traced:
        _Rewriter(node, checker).function(node)
    else:
        node.body = checker.body(node)
    for parameter in ast.walk(node.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    node.name, node.decorator_list, node.returns = "_zellige_traced", [], None
    # Private names are mangled by the class around a function, whose own leading underscores do not count.
    classes = re.findall(r"(\w+)\.(?!<)", code.co_qualname)
    scopes = f"def enclosing({', '.join(outer_names)}):\n class __{''.join(classes[-1:])}: pass"
    module: Any = ast.parse(scopes)
    module.body[0].body[0].body = [node]
    flags = sources.future_flags(code)
    compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True)
    made = next(one for one in bytecode.nested(compiled) if one.co_name == node.name)
    made = made.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    for one in bytecode.nested(made):
        owners = checker.inner.get((one.co_name, one.co_firstlineno), {})
        sources.register(one, sources.Source(source.versions, True, owners))
    return made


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


def rewritten(function: Any, frame_class: type | None, extra: Mapping[str, Any]) -> Callable[..., Any]:
    """`function`, calling a `frame_class`. It shares the original's globals and closure, and sees `extra`.

    Without a class, it keeps Python's control flow and assignments.
    """
    code = function.__code__
    cells = {key: CellType(value) for key, value in extra.items() if key.isidentifier()}
    cells.update(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells[_FRAME_CLASS] = CellType(frame_class)
    cells[IDENTITY] = CellType(importlib.import_module("zellige.language.identity"))  # It imports this.
    forms, key = sources.source_of(function).rewritten, (frame_class is not None, tuple(sorted(cells)))
    try:
        made = forms.get(key) or forms.setdefault(key, _rewritten_code(function, *key))
    except RecursionError:
        raise too_deep(Span(code.co_filename, code.co_firstlineno)) from None
    closure = tuple(cells[free] for free in made.co_freevars)
    result = FunctionType(made, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
