"""`IRModule`, a set of named functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from zellige.graph.errors import GraphTypeError
from zellige.graph.nodes import RENDERERS, Expr, Function, GlobalVar, PrimFunc, Printable


def _name(key: str | GlobalVar) -> str:
    return key.name_hint if isinstance(key, GlobalVar) else key


class IRModule(Printable):
    """Graph functions and kernels, by name."""

    def __init__(self, functions: Mapping[Any, Any] | None = None, attrs: Mapping[str, Any] | None = None):
        self._functions: dict[str, Any] = {}
        self.attrs = dict(attrs or {})
        self.update(functions or {})

    @staticmethod
    def from_expr(expr: Expr, functions: Mapping[Any, Any] | None = None) -> IRModule:
        """A module that holds `expr` under its `global_symbol`, or as `main`."""
        if not isinstance(expr, Function):
            from zellige.graph.analysis import free_vars
            from zellige.graph.builder import BlockBuilder

            expr = BlockBuilder().normalize(Function(free_vars(expr), expr))
        assert isinstance(expr, Function)
        return IRModule({**(functions or {}), expr.attrs.get("global_symbol", "main"): expr})

    def __getitem__(self, key: str | GlobalVar) -> Any:
        if key not in self:
            raise KeyError(f"the module has no function {_name(key)!r}; it has {list(self._functions)}")
        return self._functions[_name(key)]

    def __setitem__(self, key: str | GlobalVar, function: Any) -> None:
        node = function if isinstance(function, Function | PrimFunc) else PrimFunc.of(function)
        if node is None:
            found = type(function).__name__
            raise GraphTypeError(f"{_name(key)!r} must be an R.function or a T.prim_func, not {found}")
        self._functions[_name(key)] = node

    update_func = __setitem__

    def __delitem__(self, key: str | GlobalVar) -> None:
        del self._functions[_name(key)]

    def __contains__(self, key: Any) -> bool:
        return _name(key) in self._functions

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def items(self) -> list[tuple[str, Any]]:
        return list(self._functions.items())

    @property
    def functions(self) -> dict[GlobalVar, Any]:
        return {self.get_global_var(name): function for name, function in self.items()}

    def functions_items(self) -> list[tuple[GlobalVar, Any]]:
        return list(self.functions.items())

    def get_global_var(self, name: str) -> GlobalVar:
        return GlobalVar(name, self[name].struct_info)

    def get_global_vars(self) -> list[GlobalVar]:
        return list(self.functions)

    def update(self, other: Any) -> None:
        for key, function in other.items():
            self[key] = function

    def clone(self) -> IRModule:
        return IRModule(self._functions, self.attrs)

    def __deepcopy__(self, memo: object) -> IRModule:
        return self.clone()

    def with_attr(self, key: str | Mapping[str, Any], value: Any = None) -> IRModule:
        return IRModule(self._functions, {**self.attrs, **({key: value} if isinstance(key, str) else key)})

    with_attrs = with_attr

    def is_public(self, key: str | GlobalVar) -> bool:
        member = self[key]
        return "global_symbol" in member.attrs if isinstance(member, Function) else not member.is_private

    def unused_name(self, hint: str, separator: str = "_", ending: str = "") -> str:
        name, suffix = hint, 0
        while name in self or name + ending in self:
            suffix += 1
            name = f"{hint}{separator}{suffix}"
        return name + ending

    def graph_functions(self) -> dict[str, Function]:
        return {name: member for name, member in self.items() if isinstance(member, Function)}

    def map_functions(self, change: Callable[[Function], Function]) -> IRModule:
        """A copy with each graph function changed."""
        return IRModule({n: change(f) if isinstance(f, Function) else f for n, f in self.items()}, self.attrs)

    def _repr_svg_(self) -> str | None:
        return RENDERERS["svg"](self)


def as_module(graph: Any) -> IRModule:
    if not isinstance(graph, IRModule | Function):
        raise GraphTypeError(f"expected an IRModule or an R.function, got {type(graph).__name__}")
    return graph if isinstance(graph, IRModule) else IRModule.from_expr(graph)


def entry_of(module: IRModule) -> str:
    """The function to run when none is named: `main`, else the only public one, else the only one."""
    functions = list(module.graph_functions())
    public = list(filter(module.is_public, functions))
    for candidates in (["main"] * ("main" in functions), public, functions):
        if len(candidates) == 1:
            return candidates[0]
    raise GraphTypeError(f"the module has no `main`: name one of its functions, {functions}")
