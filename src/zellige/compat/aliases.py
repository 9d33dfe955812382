"""An import hook under which `tile_kernels.quant` is the very module `zellige.kernels.quant`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from zellige.compat import tilelang
from zellige.errors import ArgumentError, ZelligeError

NAMES = ("tilelang", "tile_kernels", "tvm")
"""The packages that Zellige can stand in for."""

_COMPANIONS = {"tvm": ("tvm_ffi",)}

_ROOTS = {
    "tilelang.language": "zellige.language",
    "tilelang.cuda.language": "zellige.language",
    "tilelang.env": "zellige.compat.tilelang.environment",
    "tilelang.tvm": "zellige.compat.tvm",
    "tile_kernels": "zellige.kernels",
    "tvm": "zellige.compat.tvm",
    "tvm.relax.dpl.pattern": "zellige.graph.dpl.patterns",
    "tvm.relax.frontend.nn": "zellige.graph.nn",
    "tvm.relax.op": "zellige.graph.ops",
    "tvm.script.ir": "zellige.graph.script.ir",
    "tvm.script.relax": "zellige.graph.script.relax",
    "tvm.script.tir": "zellige.graph.script.tir",
    "tvm.script.tirx": "zellige.graph.script.tir",
    "tvm.tirx": "zellige.compat.tvm.tir",
    "tvm_ffi": "zellige.compat.tvm_ffi",
}
"""Aliases and the modules that they stand for, submodules included. The longest prefix wins."""
_SECOND_NAMES = {
    "dlight": "s_tir.dlight tir.transform s_tir.transform",
    "error": "_ffi _ffi.base base",
    "ir": "ir.base ir.expr ir.module ir.op",
    "ir.transform": "instrument ir.instrument relax.ir relax.ir.instrument transform",
    "relax": "relax.binding_rewrite relax.block_builder relax.expr relax.expr_functor relax.pipeline "
    "relax.struct_info relax.ty relax.type",
    "relax.backend": "relax.backend.pattern_registry",
    "relax.transform": "relax.transform.transform",
    "script": "script.parser",
    "tir": "s_tir tir.expr tir.function",
}
"""TVM spreads over several modules what each of these holds."""
for _real, _names in _SECOND_NAMES.items():
    _ROOTS |= {f"tvm.{name}": f"zellige.compat.tvm.{_real}" for name in _names.split()}


class _AlreadyImported(ZelligeError, ImportError):
    """The real package is loaded, and half of a program would go on using it."""


def missing_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the alias `module`, which finds its submodules or says why a name is not there."""

    def find(name: str) -> Any:
        if name == "__path__":  # Python imports submodules only from a package.
            return []
        if (inner := f"{module}.{name}") in _ROOTS:
            return importlib.import_module(_ROOTS[inner])
        return tilelang.refuse(inner)

    return find


def _real_name(alias: str) -> str | None:
    prefixes = [root for root in _ROOTS if f"{alias}.".startswith(f"{root}.")]
    if not prefixes or tilelang.provides(alias):
        return None
    prefix = max(prefixes, key=len)
    return _ROOTS[prefix] + alias.removeprefix(prefix)


class _Aliases(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.roots: set[str] = set()

    def find_spec(
        self, alias: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if alias.partition(".")[0] not in self.roots:
            return None
        real = _real_name(alias)
        if tilelang.provides(alias) or (real and (real in sys.modules or importlib.util.find_spec(real))):
            return ModuleSpec(alias, self, is_package=True)
        if "." not in alias:
            return None
        # With no `name`, the error survives `from package import module` and keeps its words.
        raise ModuleNotFoundError(tilelang.out_of_scope(alias))

    def exec_module(self, module: ModuleType) -> None:
        alias = module.__name__
        if (real := _real_name(alias)) is None:
            tilelang.fill(module)
            return
        sys.modules[alias] = importlib.import_module(real)
        # Importing a submodule binds its name in the package, where a function may have that name.
        for name, loaded in list(sys.modules.items()):
            if name.startswith(f"{real}.") and _real_name(inner := alias + name.removeprefix(real)) == name:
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
