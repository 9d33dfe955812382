"""The definitions of a script: functions that are read on demand, TVM's kernels, and modules of both."""

from __future__ import annotations

import ast
import copy
import functools
import hashlib
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zellige.errors import Span
from zellige.graph.analysis import check_well_formed
from zellige.graph.builder import Names
from zellige.graph.errors import script_line
from zellige.graph.module import IRModule
from zellige.graph.nodes import Function, GlobalVar, PrimFunc
from zellige.graph.script.evaluator import Namespace, Symbols, current_symbols
from zellige.graph.script.parser import FunctionParser
from zellige.graph.script.source import Source


@dataclass(frozen=True)
class Definition:
    """An `@R.function` that is not read yet."""

    tree: ast.FunctionDef
    source: Source
    names: Mapping[str, Any]
    options: Mapping[str, Any]

    @functools.cached_property
    def _alone(self) -> Function:
        return self.parse()

    def __get__(self, instance: object, owner: type) -> Function:
        """Its class has a decorator, which turned out not to make a module."""
        return self._alone

    def parse(self, extra_names: Mapping[str, Any] | None = None, only_signature: bool = False) -> Any:
        names = ChainMap({}, dict(extra_names or {}), self.names)  # type: ignore[arg-type]
        token = current_symbols.set(Symbols())
        try:
            with self.source.reading(self.tree):
                parser = FunctionParser(self.source, names, Names())
                if only_signature:
                    return parser.signature(self.tree, self.options)
                function = parser.function(self.tree, self.options)
                if self.options.get("check_well_formed", True):
                    script_line.set(Span(self.source.file, self.tree.lineno))
                    check_well_formed(function)
                return function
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

    def __getitem__(self, name: str) -> GlobalVar:
        return self.__getattr__(name)


def parse_module(class_name: str, members: Mapping[str, Any], attrs: Mapping[str, Any] | None) -> IRModule:
    """The module of `Definition`s, functions and kernels."""
    namespace = _Members(class_name, members)
    for name in members:
        namespace[name]
    return IRModule(namespace._members, attrs)
