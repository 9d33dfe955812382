"""`tvm.relax.transform`."""

from collections.abc import Callable, Iterable

from zellige.compat.aliases import missing_names
from zellige.graph import walk
from zellige.graph.analysis import remove_all_unused
from zellige.graph.module import IRModule
from zellige.graph.nodes import Function, GlobalVar, PrimFunc
from zellige.graph.rewrite.composites import FuseOpsByPattern, FusionPattern, PatternCheckContext
from zellige.graph.rewrite.driver import normalised

Transform = Callable[[IRModule], IRModule]


def Normalize() -> Transform:
    return lambda mod: mod.map_functions(normalised)


def DeadCodeElimination(entry_functions: Iterable[str] | None = None) -> Transform:
    """Drops unused bindings, and the private functions that no public or entry function leads to."""
    entries = list(entry_functions or ())

    def eliminate(mod: IRModule) -> IRModule:
        mod = mod.map_functions(remove_all_unused)
        kept = [*entries, *(name for name, member in mod.items() if _is_public(member))]
        for name in kept:
            called = (node.name for node in walk.descendants(mod[name]) if isinstance(node, GlobalVar))
            kept += [callee for callee in dict.fromkeys(called) if callee not in kept]
        return IRModule({name: member for name, member in mod.items() if name in kept or not kept}, mod.attrs)

    return eliminate


def _is_public(member: Function | PrimFunc) -> bool:
    return "global_symbol" in member.attrs if isinstance(member, Function) else not member.is_private


def LegalizeOps() -> Transform:
    """Changes nothing: `build` lowers the operators itself."""
    return IRModule.clone


__getattr__ = missing_names("tvm.relax.transform")
