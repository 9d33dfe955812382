"""`@R.function` and `@I.ir_module`: find a definition's source and the names that it can see."""

from __future__ import annotations

import ast
import builtins
import contextlib
import dataclasses
import inspect
import linecache
from collections import ChainMap
from collections.abc import Mapping
from types import FrameType
from typing import Any

from zellige.graph.errors import ScriptError, user_span
from zellige.graph.module import IRModule
from zellige.graph.nodes import Function, PrimFunc
from zellige.graph.script.source import Source

MODULE_ATTRS = "__module_attrs__"


def definition_of(function: Any) -> ast.FunctionDef:
    """The syntax tree of a Python function, with the line numbers of its file."""
    try:
        lines, first_line = inspect.getsourcelines(function)
    except (OSError, TypeError):
        raise ScriptError(
            f"the source of {getattr(function, '__name__', function)!r} cannot be read",
            user_span(),
            hint="define it in a file or a notebook cell, or pass its text to from_source",
        ) from None
    # Dedenting would break multi-line strings and comments at the margin, so open a block instead.
    is_indented = lines[0][0].isspace()
    tree: Any = ast.parse("if 1:\n" * is_indented + "".join(lines)).body[0]
    return ast.increment_lineno(tree.body[0] if is_indented else tree, first_line - 1 - is_indented)


def _is_class_body(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED and "__qualname__" in frame.f_locals


def _visible_names(function: Any, frame: FrameType) -> Mapping[str, Any]:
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
    from zellige.graph.script.definitions import Definition

    return isinstance(value, Definition | Function | PrimFunc)


def function(python_function: Any, frame: FrameType, options: Mapping[str, Any]) -> Any:
    from zellige.graph.script.definitions import Definition

    if python_function is None:
        return lambda decorated: function(decorated, frame, options)
    tree = definition_of(python_function)
    source = Source(python_function.__code__.co_filename, is_trusted=True)
    definition = Definition(tree, source, _visible_names(python_function, frame), options)
    # The functions of a module may name each other, so they wait for the decorator of their class.
    header = linecache.getline(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_globals)
    return definition if _is_class_body(frame) and header.lstrip().startswith("@") else definition.parse()


def module(cls: type, check_well_formed: bool = True) -> IRModule:
    from zellige.graph.script.definitions import Definition, parse_module

    members = {}
    for name, value in vars(cls).items():
        if isinstance(value, Definition) and not check_well_formed:
            value = dataclasses.replace(value, options={**value.options, "check_well_formed": False})
        if member := value if _is_member(value) else PrimFunc.of(value):
            members[member.options.get("name", name) if isinstance(member, Definition) else name] = member
        elif inspect.isfunction(value):
            raise ScriptError(f"{cls.__name__}.{name} needs @R.function or @T.prim_func", user_span())
    return parse_module(cls.__name__, members, vars(cls).get(MODULE_ATTRS))
