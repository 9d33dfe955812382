"""The definitions of a script: functions that are read on demand, TVM's kernels, and modules of both.

A decorator finds its definition's source, and the names that this can see.
"""

import ast
import builtins
import contextlib
import copy
import dataclasses
import functools
import hashlib
import inspect
import linecache
from collections import ChainMap
from collections.abc import Mapping
from types import FrameType
from typing import Any

from zellige.graph import builder, dims
from zellige.graph.errors import ScriptError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Function, GlobalVar, PrimFunc
from zellige.graph.script.evaluator import Evaluator, Namespace, current_symbols
from zellige.graph.script.parser import FunctionParser

MODULE_ATTRS = "__module_attrs__"


@dataclasses.dataclass(frozen=True)
class Definition:
    """An `@R.function` that is not read yet."""

    tree: ast.FunctionDef
    evaluator: Evaluator
    options: Mapping[str, Any]

    @functools.cached_property
    def _alone(self) -> Function:
        return self.parse()

    def __get__(self, instance: object, owner: type) -> Function:
        """Its class has a decorator, which turned out not to make a module."""
        return self._alone

    def parse(self, extra_names: Mapping[str, Any] = {}, only_signature: bool = False) -> Any:
        parser = FunctionParser(self.evaluator.nested(**extra_names), builder.Names())
        token = current_symbols.set(dims.Symbols())
        try:
            with self.evaluator.reading(self.tree):
                return (parser.signature if only_signature else parser.function)(self.tree, self.options)
        finally:
            current_symbols.reset(token)


def opaque_function(tree: ast.FunctionDef, is_private: bool) -> PrimFunc:
    """A kernel in TVM's loop language. Two are equal when their syntax trees are, names apart."""
    unnamed = copy.copy(tree)
    unnamed.name, unnamed.decorator_list = "_", []
    digest = hashlib.sha256(ast.dump(unnamed).encode()).hexdigest()[:16]
    return PrimFunc(tree.name, digest, None, ast.unparse(unnamed).removeprefix("def _"), bool(is_private))


class _Members(Namespace):
    """What the name of a module's class means inside it. A function is read when it is first named."""

    def __init__(self, class_name: str, members: Mapping[str, Any]) -> None:
        self.__name__, self.__all__ = class_name, list(members)
        self._members, self._underway = dict(members), set[str]()

    def __getattr__(self, name: str) -> GlobalVar:
        member = self._members[name]
        if name in self._underway:
            return GlobalVar(name, member.parse({self.__name__: self}, only_signature=True))
        if isinstance(member, Definition):
            self._underway.add(name)
            member = self._members[name] = member.parse({self.__name__: self})
            self._underway.remove(name)
        return GlobalVar(name, member.struct_info)

    __getitem__ = __getattr__


def parse_module(class_name: str, members: Mapping[str, Any], attrs: Mapping[str, Any] | None) -> IRModule:
    """The module of `Definition`s, functions and kernels."""
    namespace = _Members(class_name, members)
    for name in members:
        namespace[name]
    return IRModule(namespace._members, attrs)


def definition_of(function: Any) -> ast.FunctionDef:
    """The syntax tree of a Python function, with the line numbers of its file."""
    try:
        lines, first_line = inspect.getsourcelines(function)
    except (OSError, TypeError):
        name = getattr(function, "__name__", function)
        hint = "define it in a file or a notebook cell, or pass its text to from_source"
        raise ScriptError(f"the source of {name!r} cannot be read", hint=hint) from None
    # Dedenting would break multi-line strings and comments at the margin, so open a block instead.
    is_indented = lines[0][0].isspace()
    tree: Any = ast.parse("if 1:\n" * is_indented + "".join(lines)).body[0]
    return ast.increment_lineno(tree.body[0] if is_indented else tree, first_line - 1 - is_indented)


def _is_class_body(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED and "__qualname__" in frame.f_locals


def _visible_names(function: Any, frame: FrameType) -> ChainMap[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            cells[name] = cell.cell_contents
    # A name that only an annotation uses is in no closure.
    frames = [frame, frame.f_back] if _is_class_body(frame) and frame.f_back else [frame]
    scopes = [dict(each.f_locals) for each in frames if each.f_locals is not each.f_globals]
    if _is_class_body(frame):
        scopes[0] = {name: value for name, value in scopes[0].items() if not _is_member(value)}
    return ChainMap(cells, *scopes, function.__globals__, vars(builtins))


def _is_member(value: Any) -> bool:
    return isinstance(value, Definition | Function | PrimFunc)


def decorated_function(python_function: Any, frame: FrameType, options: Mapping[str, Any]) -> Any:
    if python_function is None:
        return lambda decorated: decorated_function(decorated, frame, options)
    tree, names = definition_of(python_function), _visible_names(python_function, frame)
    evaluator = Evaluator(names, python_function.__code__.co_filename, is_trusted=True)
    definition = Definition(tree, evaluator, options)
    # The functions of a module may name each other, so they wait for the decorator of their class.
    header = linecache.getline(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_globals)
    return definition if _is_class_body(frame) and header.lstrip().startswith("@") else definition.parse()


def decorated_module(cls: type, check_well_formed: bool = True) -> IRModule:
    members = {}
    for name, value in vars(cls).items():
        if isinstance(value, Definition) and not check_well_formed:
            value = dataclasses.replace(value, options={**value.options, "check_well_formed": False})
        if member := value if _is_member(value) else PrimFunc.of(value):
            members[member.options.get("name", name) if isinstance(member, Definition) else name] = member
        elif inspect.isfunction(value):
            raise ScriptError(f"{cls.__name__}.{name} needs @R.function or @T.prim_func")
    return parse_module(cls.__name__, members, vars(cls).get(MODULE_ATTRS))
