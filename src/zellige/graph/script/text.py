"""`from_source`: script text to IR, without executing it."""

import ast
import re
import warnings
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from zellige.errors import Span
from zellige.graph import dims
from zellige.graph.errors import ScriptError
from zellige.graph.nodes import PrimFunc
from zellige.graph.script import ir, relax, tir
from zellige.graph.script.definitions import Definition, opaque_function, parse_module
from zellige.graph.script.evaluator import MOST_DEPTH, Evaluator, Namespace
from zellige.runtime.collector import collector_paused

MOST_CHARACTERS = 32 * 2**20

_SCRIPT = Namespace("tvm.script", relax=relax, ir=ir, tir=tir, tirx=tir, ir_module=ir.ir_module)
_IMPORTS = {
    "tvm": Namespace("tvm", script=_SCRIPT),
    "tvm.script": _SCRIPT,
    "typing": Namespace("typing", TypeVar=lambda name: dims.Symbol(str(name))),
    "zellige.graph": Namespace("zellige.graph", R=relax, I=ir, T=tir),
}
_PREDEFINED = dict(R=relax, T=tir, I=ir, tvm=_IMPORTS["tvm"], TypeVar=_IMPORTS["typing"]["TypeVar"])
_BYTE_ORDER_MARKS = {b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


def _decode(source: str | bytes, file: str) -> str:
    if not isinstance(source, str | bytes):
        raise ScriptError(f"from_source takes text, not {type(source).__name__}")
    if len(source) > MOST_CHARACTERS:
        raise ScriptError(f"{file} has {len(source):,} characters; a script has at most {MOST_CHARACTERS:,}")
    if isinstance(source, bytes):
        try:
            source = source.decode(_BYTE_ORDER_MARKS.get(source[:2], "utf-8"))
        except UnicodeDecodeError as error:
            span = Span(file, source.count(b"\n", 0, error.start) + 1)  # type: ignore[arg-type]
            raise ScriptError("the script is not UTF-8 text", span, hint="save it as UTF-8") from None
    text = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # TVM's show() writes colour codes even to a file.
    return re.sub(r"(?m)^[ \t\xa0]*[\t\xa0]", lambda m: m[0].replace("\xa0", " ").expandtabs(4), text)


def _syntax_tree(text: str, file: str) -> list[ast.stmt]:
    first_code = re.search(r"(?m)^( *)[^\s#]", text)
    is_indented = bool(first_code and first_code[1])
    try:
        with warnings.catch_warnings(action="ignore"):
            tree: Any = ast.parse("if 1:\n" * is_indented + text)
    except SyntaxError as error:
        span = Span(file, (error.lineno or 1 + is_indented) - is_indented)
        raise ScriptError(error.msg, span, notes=[f"  {(error.text or '').strip()[:200]}"]) from None
    except (RecursionError, MemoryError):
        raise ScriptError(f"{file}: an expression nests at most {MOST_DEPTH} deep") from None
    except ValueError as error:
        raise ScriptError(f"{file} is not text: {error}") from None
    if not is_indented:
        return tree.body
    ast.increment_lineno(tree, -1)
    return tree.body[0].body + tree.body[1:]


def _import(statement: ast.Import | ast.ImportFrom, evaluator: Evaluator) -> None:
    for alias in statement.names:
        module = statement.module if isinstance(statement, ast.ImportFrom) else alias.name
        if module not in _IMPORTS:
            raise ScriptError(f"script text cannot import {module}", hint="R, T, I and tvm are predefined")
        if isinstance(statement, ast.ImportFrom):
            evaluator.names[alias.asname or alias.name] = evaluator.attribute(_IMPORTS[module], alias.name)
        elif alias.asname:
            evaluator.names[alias.asname] = _IMPORTS[module]


def _definition(tree: ast.FunctionDef, evaluator: Evaluator) -> tuple[str, Any]:
    decorator, options = evaluator.decorator_of(tree)
    if decorator is relax.function:
        return options.get("name", tree.name), Definition(tree, evaluator, options)
    if decorator is tir.prim_func:
        return options.get("name", tree.name), opaque_function(tree, options.get("private", False))
    raise ScriptError(f"{tree.name} needs @R.function or @T.prim_func")


def _module(tree: ast.ClassDef, evaluator: Evaluator) -> Any:
    if evaluator.decorator_of(tree)[0] is not ir.ir_module:
        raise ScriptError(f"the class {tree.name} needs @I.ir_module")
    members: dict[str, Any] = {}
    attrs = None
    for statement in tree.body:
        with evaluator.reading(statement):
            match statement:
                case ast.FunctionDef():
                    name, members[name] = _definition(statement, evaluator)
                case ast.Assign([ast.Name(name)], ast.Call() as call) if evaluator.calls(call, relax.kernel):
                    given = {keyword.arg: keyword.value for keyword in call.keywords}
                    key = str(evaluator.value(given["member"])) if "member" in given else name
                    members[key] = evaluator.value(call)
                case ast.Expr(ast.Call(args=[mapping]) as call) if evaluator.calls(call, ir.module_attrs):
                    attrs = dict(evaluator.value(mapping))
                case ast.Expr(value=ast.Constant()) | ast.Pass():
                    pass
                case _:
                    raise ScriptError("a module holds only functions and kernels")
    return parse_module(tree.name, members, attrs)


def _kernel_node(name: str, kernel: Any) -> PrimFunc:
    node = kernel if isinstance(kernel, PrimFunc) else PrimFunc.of(kernel)
    if node is None:
        raise ScriptError(f"kernels[{name!r}] must be a T.prim_func, not {type(kernel).__name__}")
    return node


@collector_paused()
def from_source(
    source: str | bytes,
    extra_vars: Mapping[str, Any] | None = None,
    *,
    kernels: Mapping[str, Any] | None = None,
    filename: str = "<script>",
) -> Any:
    """The last function or module that the text defines. The text is never executed.

    `R`, `T`, `I`, `tvm` and `extra_vars` are predefined. `kernels` gives the tile kernels that the
    text names with `R.kernel`.
    """
    text = _decode(source, filename)
    nodes = {name: _kernel_node(name, kernel) for name, kernel in (kernels or {}).items()}
    names = ChainMap({**_PREDEFINED, **(extra_vars or {})})
    evaluator = Evaluator(names, filename, lines=text.split("\n"), kernels=nodes)
    result = None
    for statement in _syntax_tree(text, filename):
        with evaluator.reading(statement):
            match statement:
                case ast.FunctionDef():
                    found = _definition(statement, evaluator)[1]
                    result = found.parse() if isinstance(found, Definition) else found
                case ast.ClassDef():
                    result = _module(statement, evaluator)
                case ast.Assign(targets=[ast.Name(id=name)]):
                    value = evaluator.named(evaluator.value(statement.value))
                    names[name] = dims.Symbol(name) if tir.declares_symbol(value) else value
                case ast.Import() | ast.ImportFrom():
                    _import(statement, evaluator)
                case ast.Expr(value=ast.Constant()):
                    pass
                case _:
                    raise ScriptError("script text holds only functions, modules and the values they name")
    if result is None:
        raise ScriptError(f"{filename} defines no @R.function and no @I.ir_module")
    return result
