"""The statements of a script: the syntax tree of a function becomes IR."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from zellige.graph import analysis, dims, nodes, types
from zellige.graph.builder import Blocks, Names
from zellige.graph.errors import GraphTypeError, ScriptError
from zellige.graph.nodes import Call, Expr, Function, Var
from zellige.graph.script import relax as R
from zellige.graph.script import tir
from zellige.graph.script.evaluator import Evaluator, Unavailable, is_true, read_dim

_OPTIONS = frozenset({"pure", "private", "name", "check_well_formed"})


def _assigned_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef):
        return [statement.name]
    if isinstance(statement, ast.AnnAssign | ast.Assign):
        target = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
        parts = [target] if isinstance(target, ast.Name) else ast.walk(target)  # A walk is slow.
        return [node.id for node in parts if isinstance(node, ast.Name)]
    return []


def _is_graph_value(value: Any) -> bool:
    if isinstance(value, tuple) and not isinstance(value, R.Cast):
        return not value or any(map(_is_graph_value, value))
    return isinstance(value, Expr | R.Cast)


class FunctionParser:
    def __init__(self, evaluator: Evaluator, hints: Names, is_nested: bool = False) -> None:
        self.evaluator, self.names, self.hints, self.scope = evaluator, evaluator.names, hints, Blocks(hints)
        self.value, self.calls, self.at = evaluator.value, evaluator.calls, evaluator.at
        self.is_nested, self.is_checked = is_nested, True
        self.attrs: dict[str, Any] = {}
        self.declared: dict[str, types.StructInfo] = {}
        self.outputs: set[str] = set()
        """The names that the statement being read binds as outputs of its dataflow block."""

    def nested(self) -> FunctionParser:
        return FunctionParser(self.evaluator.nested(), self.hints, True)

    def annotation(self, node: Any) -> types.StructInfo:
        value = self.value(node)
        if isinstance(value, str):
            value = self.value(ast.parse(value, mode="eval").body)
        return types.as_type(value)

    def parameters(self, tree: ast.FunctionDef) -> list[Var]:
        arguments = tree.args
        if arguments.vararg or arguments.kwarg or arguments.kwonlyargs or arguments.defaults:
            raise ScriptError("a graph function takes positional parameters only, without defaults")
        params: dict[str, Var] = {}
        for argument in (*arguments.posonlyargs, *arguments.args):
            self.at(argument)
            if argument.annotation is None:
                raise ScriptError(f"the parameter {argument.arg!r} needs a type, such as R.Tensor")
            if argument.arg in params:
                raise ScriptError(f"there are two parameters named {argument.arg!r}")
            params[argument.arg] = Var(argument.arg, self.annotation(argument.annotation))
        return list(params.values())

    def signature(self, tree: ast.FunctionDef, options: Mapping[str, Any]) -> types.FuncStructInfo:
        params = [param.struct_info for param in self.parameters(tree)]
        declared = tree.returns and self.annotation(tree.returns)
        return types.FuncStructInfo(params, declared, options.get("pure", True))

    def function(self, tree: ast.FunctionDef, options: Mapping[str, Any]) -> Function:
        if unknown := sorted(set(options) - _OPTIONS):
            raise ScriptError(f"R.function has no option {unknown[0]!r}")
        params = self.parameters(tree)
        declared = tree.returns and self.annotation(tree.returns)
        self.names.update((param.name_hint, param) for param in params)
        if not options.get("private"):
            self.attrs["global_symbol"] = options.get("name", tree.name)
        *statements, last = tree.body
        self.is_checked = options.get("check_well_formed", True)
        self.statements(statements)
        self.at(last)
        match last:
            case ast.With(items=[item], body=[*inner, ast.Return(value=ast.expr() as result) as end]) if (
                self.calls(item.context_expr, R.dataflow)
            ):
                name = result.id if isinstance(result, ast.Name) else "gv"
                named = ast.Assign([ast.Name(name)], result, lineno=end.lineno)
                self.dataflow(inner if isinstance(result, ast.Name) else [*inner, named], [name])
                body = self.scope.finish(self.names[name])
            case ast.Return():
                body = self.scope.finish(() if last.value is None else self.value(last.value))
            case _:
                self.statements([last])
                raise ScriptError(f"{tree.name} must end with `return`")
        if options.get("private") and "global_symbol" in self.attrs and not self.is_nested:
            raise ScriptError(f"the private function {tree.name} cannot have a global_symbol")
        function = Function(params, body, declared, options.get("pure", True), self.attrs)
        if self.is_checked and not self.is_nested:
            self.at(tree)
            analysis.check_well_formed(function)
        return function

    def statements(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.at(statement)
            match statement:
                case ast.AnnAssign(target=ast.Name(id=name), value=None):
                    self.declared[name] = self.annotation(statement.annotation)
                case ast.AnnAssign(target=ast.Name(id=name)):
                    self.bind(name, self.right_side(statement.value), statement.annotation)
                case ast.Assign(targets=[target]):
                    self.assign(target, self.right_side(statement.value))
                case ast.With(items=[item]) if self.calls(item.context_expr, R.dataflow):
                    self.dataflow(statement.body)
                case ast.If():
                    self.conditional(statement)
                case ast.FunctionDef():
                    self.inner_function(statement)
                case ast.Expr(value=ast.Call(args=[attrs]) as call) if self.calls(call, R.func_attr):
                    self.attrs.update(self.value(attrs))
                    if not all(isinstance(key, str) for key in self.attrs):
                        raise ScriptError("the keys of R.func_attr must be strings")
                case ast.Expr(value=ast.Constant()) | ast.Pass():
                    pass
                case ast.Expr(value=value):
                    self.effect(self.value(value))
                case ast.Return():
                    raise ScriptError("`return` must be the function's last statement, outside every block")
                case _:
                    kind = type(statement).__name__
                    raise ScriptError(f"a graph function cannot hold this statement ({kind})")

    def right_side(self, node: Any) -> Any:
        if type(node) is ast.Call and not node.args and not node.keywords:
            # The tile language's `T.int64` declares a symbol as well as the script's own does.
            callee = self.value(node.func)
            if isinstance(callee, str) and "int" in callee:
                return dims.Symbol("")
        if type(node) is ast.Tuple and not any(isinstance(item, ast.Starred) for item in node.elts):
            return tuple(map(self.right_side, node.elts))
        return self.value(node)

    def effect(self, value: Any) -> None:
        if isinstance(value, R.Cast) or (isinstance(value, Call) and not value.is_pure):
            self.bind("_", value)
        elif value is not None:
            raise ScriptError("this value is never used", hint="assign it to a name")

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, value)
            return
        if not isinstance(target, ast.Tuple | ast.List):
            raise ScriptError("graph values are immutable: only names can be assigned to")
        items = list(self.scope.leaf(value) if isinstance(value, Call | nodes.TupleGetItem) else value)
        if len(items) != len(target.elts):
            raise ScriptError(f"{len(items)} values cannot be unpacked into {len(target.elts)} names")
        for each, item in zip(target.elts, items, strict=True):
            self.assign(each, item)

    def bind(self, name: str, value: Any, annotation: Any = None) -> None:
        is_output = name in self.outputs
        if isinstance(value, R.Cast):
            value = self.scope.cast(value.value, value.struct_info, name, is_output)
        elif tir.declares_symbol(value):
            value = read_dim(name)
        elif annotation is not None or _is_graph_value(value):
            value = self.emit(name, nodes.as_expr(value), annotation and self.annotation(annotation))
        self.names[name] = value if isinstance(value, Var) else self.evaluator.named(value)

    def emit(self, name: str, expr: Expr, declared: types.StructInfo | None) -> Var:
        value = self.scope.flatten(expr)
        inferred = nodes.type_of(value)
        if declared is not None and self.is_checked and types.fits(inferred, declared) is False:
            raise GraphTypeError(f"{name} is declared as {declared}, but its value is {inferred}")
        var = self.scope.new_var(declared or inferred, name, name in self.outputs)
        return self.scope.add(nodes.VarBinding(var, value))

    def dataflow(self, body: list[ast.stmt], listed: Sequence[str] = ()) -> Sequence[str]:
        """Read a block, and return the names of its outputs."""
        if self.scope.is_dataflow:
            raise ScriptError("dataflow blocks do not nest")
        ending = body[-1:]
        match ending:
            case [ast.Expr(value=ast.Call(args=args) as call)] if self.calls(call, R.output):
                self.at(call)
                if not all(isinstance(node, ast.Name) for node in args):
                    raise ScriptError("R.output takes the names of variables")
                body, listed = body[:-1], [*listed, *(node.id for node in args)]  # type: ignore[attr-defined]
        outputs = set(listed)
        last = {name: statement for statement in body for name in _assigned_names(statement)}
        self.scope.begin_block(True)
        for statement in body:
            self.outputs = {n for n in _assigned_names(statement) if n in outputs and last[n] is statement}
            self.statements([statement])
        # Which statement binds an output last cannot be foreseen where Python decides an `if`.
        self.outputs = outputs
        for statement in ending:
            self.at(statement)
        for name in listed:
            if isinstance(self.evaluator.look_up(name), nodes.DataflowVar):
                self.bind(name, self.names[name])
        self.outputs = set()
        self.scope.begin_block(False)
        for name in last:
            if isinstance(self.names.get(name), nodes.DataflowVar):
                reason = f"{name} is visible only in its dataflow block"
                self.names[name] = Unavailable(reason, f"list it there: R.output({name})")
        return listed

    def conditional(self, statement: ast.If) -> None:
        cond = self.evaluator.condition(statement.test)
        if not isinstance(cond, Expr):
            self.statements(statement.body if is_true(cond) else statement.orelse)
            return
        if not statement.orelse:
            raise ScriptError("an `if` on a graph value needs an `else`")
        name, then = self.nested().branch(statement.body)
        other, otherwise = self.nested().branch(statement.orelse)
        self.at(statement)
        if name != other:
            raise ScriptError(f"both branches must end by assigning one name, not {name!r} and {other!r}")
        self.names[name] = self.emit(name, nodes.If(cond, then, otherwise), self.declared.pop(name, None))

    def branch(self, body: list[ast.stmt]) -> tuple[str, nodes.SeqExpr]:
        *statements, last = body
        self.statements(statements)
        self.at(last)
        if isinstance(last, ast.Assign) and isinstance(last.targets[0], ast.Name):
            name, value = last.targets[0].id, self.value(last.value)
            if isinstance(value, Call | nodes.TupleGetItem | R.Cast):
                self.bind(name, value)
                value = self.names[name]
            return name, self.scope.finish(value)
        if isinstance(last, ast.With) and self.calls(last.items[0].context_expr, R.dataflow):
            if len(outputs := self.dataflow(last.body)) != 1:
                raise ScriptError("a branch that ends in a dataflow block needs one output there: its result")
            return outputs[0], self.scope.finish(self.names[outputs[0]])
        self.statements([last])
        is_effect = isinstance(last, ast.Expr) and isinstance(last.value, ast.Call)
        if not (is_effect or isinstance(last, ast.AnnAssign | ast.If)) or not self.scope.bindings:
            raise ScriptError("a branch must end by assigning its result to a name")
        result = self.scope.bindings[-1].var
        return result.name_hint, self.scope.finish(result)

    def inner_function(self, tree: ast.FunctionDef) -> None:
        decorator, options = self.evaluator.decorator_of(tree)
        if decorator is not R.function:
            raise ScriptError(f"the nested function {tree.name} needs @R.function")
        inner, options = self.nested(), {**options, "private": True}
        if any(isinstance(node, ast.Name) and node.id == tree.name for node in ast.walk(tree)):
            var = self.scope.new_var(inner.signature(tree, options), tree.name, tree.name in self.outputs)
            self.names[tree.name] = var
            self.scope.add(nodes.VarBinding(var, inner.function(tree, options)))
        else:
            self.names[tree.name] = self.emit(tree.name, inner.function(tree, options), None)
