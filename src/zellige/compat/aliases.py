"""An import hook, under which another package's module is one of ours, or a table of names that we have.

`tile_kernels.quant` is the very module `zellige.kernels.quant`. A table says where each name of a module
lives: `{"zellige.graph": "IRModule TVMError=GraphError"}` gives two names, of which the second is renamed.
"*" is all that a home exports, and the home "" lists submodules that `import *` brings in.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn, Self

from zellige.compat import tilelang, tvm
from zellige.errors import ArgumentError, UnsupportedError, ZelligeError

NAMES = ("tilelang", "tile_kernels", "tvm")
"""The packages that Zellige can stand in for."""

_COMPANIONS = {"tvm": ("tvm_ffi",)}
TABLES = tilelang.MODULES | tvm.MODULES

_SECOND_NAMES = {
    "zellige.language": "tilelang.language tilelang.cuda.language",
    "zellige.kernels": "tile_kernels",
    "zellige.graph.dpl.patterns": "tvm.relax.dpl.pattern",
    "zellige.graph.nn": "tvm.relax.frontend.nn",
    "zellige.graph.ops": "tvm.relax.op",
    "zellige.graph.script.ir": "tvm.script.ir",
    "zellige.graph.script.relax": "tvm.script.relax",
    "zellige.graph.script.tir": "tvm.script.tir tvm.script.tirx",
    "tilelang.env": "tilelang.env.env",  # It is both a module and an object in that.
    "tvm": "tilelang.tvm tvm.relax.dpl.tvm",
    "tvm.dlight": "tvm.tir.dlight tvm.tir.transform",
    "tvm.error": "tvm._ffi tvm._ffi.base tvm.base",
    "tvm.ir": "tvm.ir.base tvm.ir.expr tvm.ir.module tvm.ir.op",
    "tvm.ir.transform": "tvm.instrument tvm.ir.instrument tvm.relax.ir tvm.relax.ir.instrument tvm.transform",
    "tvm.relax": "tvm.relax.binding_rewrite tvm.relax.block_builder tvm.relax.expr tvm.relax.expr_functor "
    "tvm.relax.pipeline tvm.relax.struct_info tvm.relax.ty tvm.relax.type",
    "tvm.relax.backend": "tvm.relax.backend.pattern_registry",
    "tvm.relax.transform": "tvm.relax.transform.transform",
    "tvm.script": "tvm.script.parser",
    "tvm.tir": "tvm.s_tir tvm.tir.expr tvm.tir.function tvm.tirx",
}
_FIRST_NAMES = {second: first for first, names in _SECOND_NAMES.items() for second in names.split()}
"""Aliases and the modules that they stand for, submodules included. The longest prefix wins."""

_SELDOM_TAKEN = {
    "tilelang": "ascend carver cuda.intrinsics cuda.language.intrinsics engine.callback engine.lower "
    "intrinsics layout rocm tools utils.language",
    "tvm": "ir.DummyGlobalInfo ir.VDevice relax.analysis.has_reshape_pattern relax.backend.contrib "
    "relax.backend.cuda script.ir_builder te tir.stmt_functor tirx.expr tirx.stmt_functor topi",
}
_REFUSED_ON_USE = [f"{root}.{name}" for root, names in _SELDOM_TAKEN.items() for name in names.split()]
"""Programs import from these for paths that they seldom take, so only a call is an error."""


class _AlreadyImported(ZelligeError, ImportError):
    """The real package is loaded, and half of a program would go on using it."""


def _out_of_scope(name: str) -> str:
    return f"{name} is out of scope for Zellige, which stands in for {name.partition('.')[0]} here"


class _OutOfScope:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):
            raise AttributeError(name)
        return type(self)(f"{self._name}.{name}")

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise UnsupportedError(_out_of_scope(self._name))

    def __mro_entries__(self, bases: object) -> NoReturn:
        self()


def _prefixes(alias: str, among: Iterable[str]) -> list[str]:
    return [prefix for prefix in among if f"{alias}.".startswith(f"{prefix}.")]


def _has_table(alias: str) -> bool:
    return alias in TABLES or bool(_prefixes(alias, _REFUSED_ON_USE))


def _first_name(alias: str) -> str:
    while not _has_table(alias) and (prefix := max(_prefixes(alias, _FIRST_NAMES), key=len, default=None)):
        alias = _FIRST_NAMES[prefix] + alias.removeprefix(prefix)
    return alias


def stand_in(alias: str) -> Any:
    """The module that `import alias` gives under the hook."""
    name = _first_name(alias)
    return _from_table(name) if _has_table(name) else importlib.import_module(name)


@functools.cache
def _from_table(alias: str) -> ModuleType:
    """Each name is imported when it is first read."""
    module, homes = importlib.util.module_from_spec(ModuleSpec(alias, _hook, is_package=True)), {}
    for home, listed in TABLES.get(alias, {}).items():
        for entry in importlib.import_module(home).__all__ if listed == "*" else listed.split():
            homes[entry.partition("=")[0]] = home, entry.rpartition("=")[2]

    def look_up(name: str) -> Any:
        inner, (home, ours) = f"{alias}.{name}", homes.get(name, ("", ""))
        if home:
            value = getattr(importlib.import_module(home), ours)
        elif inner in _FIRST_NAMES or any(_prefixes(each, [inner]) for each in TABLES):
            value = stand_in(inner)
        elif _has_table(inner) and not name.startswith("_"):
            value = _OutOfScope(inner)
        else:
            raise AttributeError(_out_of_scope(inner))
        setattr(module, name, value)
        return value

    names = sorted(name for name in homes if not name.startswith("__"))
    vars(module).update(__getattr__=look_up, __all__=names, __dir__=lambda: names)
    return module


class _Aliases(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.roots: set[str] = set()

    def find_spec(
        self, alias: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if alias.partition(".")[0] not in self.roots:
            return None
        name = _first_name(alias)
        is_ours = name.startswith("zellige.") and (name in sys.modules or importlib.util.find_spec(name))
        if is_ours or _has_table(name):
            return ModuleSpec(alias, self, is_package=True)
        # With no `name`, the error survives `from package import module` and keeps its words.
        raise ModuleNotFoundError(_out_of_scope(alias))

    def exec_module(self, module: ModuleType) -> None:
        alias = module.__name__
        real = sys.modules[alias] = stand_in(alias)
        # Importing a submodule binds its name in the package, where a function may have that name.
        if alias == "tilelang":
            sys.modules["tilelang.jit"] = stand_in("tilelang.jit")
        for name, loaded in list(sys.modules.items()):
            inner = alias + name.removeprefix(real.__name__)
            if name.startswith(f"{real.__name__}.") and _first_name(inner) == name:
                sys.modules.setdefault(inner, loaded)


_hook = _Aliases()


def install(names: str | Iterable[str] = NAMES) -> None:
    """Make `import tilelang`, `import tile_kernels` and `import tvm` give Zellige, in this process.

    `names` picks some of the three; the others import as they did.
    """
    chosen = [names] if isinstance(names, str) else list(names)
    for name in chosen:
        if name not in NAMES:
            raise ArgumentError(f"Zellige cannot stand in for {name!r}", hint=f"use {', '.join(NAMES)}")
    roots = {root for name in chosen for root in (name, *_COMPANIONS.get(name, ()))} - _hook.roots
    if loaded := sorted(roots & sys.modules.keys()):
        raise _AlreadyImported(
            f"the real {loaded[0]} is already imported",
            hint="call zellige.compat.install() before that import, or leave the name out of its list",
        )
    _hook.roots |= roots
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)


def uninstall() -> None:
    """Remove the aliases. Modules that were imported through them go on working."""
    for name in [name for name in sys.modules if name.partition(".")[0] in _hook.roots]:
        del sys.modules[name]
    _hook.roots.clear()
    if _hook in sys.meta_path:
        sys.meta_path.remove(_hook)
