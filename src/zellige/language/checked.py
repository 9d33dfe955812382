"""The part of the rewriting that leaves a function plain Python. Helpers and nested functions get only this.

    f(x) in s           identity.contained(identity.callee(f)(frame.read("x", x)), s, False)

A name is read through the frame that owns it, if it belongs to a tile program or a macro. Any other
name, item or attribute that holds a `T.alloc_var` gives its present value too.
"""

import ast
import copy
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

from zellige.language import bytecode

IDENTITY = "_zellige_identity"
_COMPARISONS = {
    **{ast.Is: ("identical", False), ast.IsNot: ("identical", True)},
    **{ast.In: ("contained", False), ast.NotIn: ("contained", True)},
}


def name(identifier: str, store: bool = False) -> ast.Name:
    return ast.Name(identifier, ast.Store() if store else ast.Load())


def call(owner: str, method: str, *args: ast.expr | str | int) -> ast.expr:
    operands = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(name(owner), method, ast.Load()), operands, [])


def assign(identifier: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([name(identifier, store=True)], value)


def lambda_of(body: ast.expr, *names: str) -> ast.expr:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, []), body)


def comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if type(op) not in _COMPARISONS:
        return ast.Compare(left, [op], [right])
    method, is_negated = _COMPARISONS[type(op)]
    return call(IDENTITY, method, left, right, is_negated)


def _test_for(pattern: ast.pattern, subject: str) -> ast.expr | None:
    """The condition that a pattern of constants stands for."""
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(name(subject), [ast.Eq()], [value])
        case ast.MatchSingleton(value):
            return ast.Compare(name(subject), [ast.Is()], [ast.Constant(value)])
        case ast.MatchAs(None, None):
            return ast.Constant(True)
        case ast.MatchOr(patterns):
            tests = [test for one in patterns if (test := _test_for(one, subject))]
            return ast.BoolOp(ast.Or(), tests) if len(tests) == len(patterns) else None
    return None


def _asks_for_a_number(node: ast.AST) -> bool:
    if isinstance(node, ast.MatchClass):
        return getattr(node.cls, "id", None) in ("int", "float", "bool")
    return isinstance(node, ast.MatchSingleton) and node.value is not None


def _key(node: ast.FunctionDef | ast.AsyncFunctionDef) -> tuple[str, int]:
    """The name and the first line of its code."""
    return node.name, min(part.lineno for part in (node, *node.decorator_list))


class Checker(ast.NodeTransformer):
    """`owners` maps names to the variables that hold their frames. `inner` collects it for nested code."""

    def __init__(
        self, code: CodeType, owners: Mapping[str, str], inner: dict[tuple[str, int], Mapping[str, str]]
    ) -> None:
        self.code, self.owners, self.inner = code, owners, inner
        self.unread: set[ast.expr] = set()
        """Expressions that are left as the objects that they are, even if they hold a cell."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Constant | ast.pattern):
            return node
        result = super().visit(node)
        if result is not node:
            for made in result if isinstance(result, list) else [result]:
                place(made, node)
        return result

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for stmt in statements:
            made = self.visit(stmt)
            result += made if isinstance(made, list) else [made]
        return result

    def body(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[ast.stmt]:
        """A helper hands on a cell of its own if it returns it, or stores it and never updates it."""
        returned, stored, updated = list[ast.expr](), list[ast.Name](), set[str]()
        for node in ast.walk(function):
            match node:
                case ast.Return(ast.expr() as value):
                    returned += getattr(value, "elts", [value])
                case ast.Assign([ast.Attribute() | ast.Subscript()], ast.Name() as value):
                    stored.append(value)
                case ast.AugAssign(ast.Name(key)) | ast.Subscript(ast.Name(key), _, ast.Store()):
                    updated.add(key)
        own = {key for code in self._codes(function) for key in code.co_varnames}
        handed = (*returned, *(value for value in stored if value.id not in updated))
        self.unread.update(value for value in handed if getattr(value, "id", None) in own)
        return self.block(function.body)

    def _codes(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[CodeType]:
        return (c for c in bytecode.nested(self.code) if (c.co_name, c.co_firstlineno) == _key(node))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Load) and node.id in self.owners:
            return call(self.owners[node.id], "read", node.id, node)
        return self._read(node)

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.expr:
        self.unread.add(node.value)
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            node.value = place(call(IDENTITY, "holder", node.value), node)
        return self._read(node)

    visit_Attribute = visit_Subscript

    def _read(self, node: ast.Name | ast.Subscript | ast.Attribute) -> ast.expr:
        is_read = isinstance(node.ctx, ast.Load) and node not in self.unread
        return call(IDENTITY, "present", node) if is_read else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.unread.add(node.func)
        self.generic_visit(node)
        node.func = place(call(IDENTITY, "callee", node.func), node)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        is_checked = len(node.ops) == 1 and type(node.ops[0]) in _COMPARISONS
        return comparison(node.left, node.ops[0], node.comparators[0]) if is_checked else node

    def visit_Try(self, node: ast.Try) -> Any:
        swallowing = [each for each in node.handlers if not isinstance(each.body[-1], ast.Raise)]
        kinds = ast.Tuple([copy.deepcopy(each.type) or name("Exception") for each in swallowing], ast.Load())
        self.generic_visit(node)
        if swallowing:
            guard = ast.withitem(call(IDENTITY, "handled", lambda_of(kinds)))
            node.body = [place(ast.With([guard], node.body), node)]
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                part.value = self.visit(part.value)
        return call(IDENTITY, "text", call(IDENTITY, "formatted"), node)

    def visit_Match(self, node: ast.Match) -> Any:
        """Cases of constants become `if` and `elif`, which may run in the kernel."""
        subject, chain = f"_zellige_subject_{node.lineno}", list[ast.stmt]()
        for case in reversed(node.cases):
            test, body = _test_for(case.pattern, subject), case.body
            match case:
                case ast.match_case(ast.MatchAs(None, str(captured)), None):
                    test, body = ast.Constant(True), [place(assign(captured, name(subject)), body[0]), *body]
            if test is None:
                patterns = (part for case in node.cases for part in ast.walk(case.pattern))
                self.generic_visit(node)
                asks_for_numbers = any(map(_asks_for_a_number, patterns))
                node.subject = place(call(IDENTITY, "subject", node.subject, asks_for_numbers), node)
                return node
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            chain = [place(ast.If(test, body, chain), case.pattern)]
        steps = [place(assign(subject, node.subject), node), *chain]
        return self.block([ast.fix_missing_locations(step) for step in steps])

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.stmt:
        free = {identifier for code in self._codes(node) for identifier in code.co_freevars}
        owners = self.inner[_key(node)] = {key: frame for key, frame in self.owners.items() if key in free}
        self._defaults(node.args)
        node.body = Checker(self.code, owners, self.inner).body(node)
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        node.body = Checker(self.code, self.owners, self.inner).block(node.body)
        return node

    def _defaults(self, arguments: ast.arguments) -> None:
        arguments.defaults = [self.visit(default) for default in arguments.defaults]
        arguments.kw_defaults = [default and self.visit(default) for default in arguments.kw_defaults]

    def _visit_hiding(self, names: Iterable[str], node: ast.AST) -> Any:
        owners, hidden = self.owners, set(names)
        self.owners = {key: frame for key, frame in owners.items() if key not in hidden}
        result = self.visit(node) if isinstance(node, ast.expr) else self.generic_visit(node)
        self.owners = owners
        return result

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        own = [part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)]
        own += [part.target.id for part in ast.walk(node.body) if isinstance(part, ast.NamedExpr)]
        self._defaults(node.args)
        node.body = self._visit_hiding(own, node.body)
        return node

    def _comprehension(self, node: Any) -> ast.expr:
        """Its first iterable alone is worked out in the scope around it."""
        targets = [part for loop in node.generators for part in ast.walk(loop.target)]
        own = [part.id for part in targets if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
        first, node.generators[0].iter = self.visit(node.generators[0].iter), ast.Constant(None)
        node.generators = [self._visit_hiding(own, loop) for loop in node.generators]
        node.generators[0].iter = first
        for field in ("key", "value") if isinstance(node, ast.DictComp) else ("elt",):
            setattr(node, field, self._visit_hiding(own, getattr(node, field)))
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehension


def place(made: Any, node: Any) -> Any:
    """Put a new node at the start of `node`: a call that spans lines would be reported at the last one."""
    if not hasattr(made, "lineno"):
        ast.copy_location(made, node)
        made.end_lineno = made.lineno
        made.end_col_offset = node.end_col_offset if node.end_lineno == node.lineno else node.col_offset + 1
    return made
