"""`tvm.relax.transform`."""

from collections.abc import Callable

from zellige.compat.aliases import missing_names
from zellige.graph.analysis import remove_all_unused
from zellige.graph.module import IRModule
from zellige.graph.rewrite.composites import FuseOpsByPattern, FusionPattern, PatternCheckContext
from zellige.graph.rewrite.driver import normalised

__all__ = [
    "DeadCodeElimination", "FuseOpsByPattern", "FusionPattern", "LegalizeOps", "Normalize",
    "PatternCheckContext",
]  # fmt: skip

Transform = Callable[[IRModule], IRModule]


def Normalize() -> Transform:
    return lambda mod: mod.map_functions(normalised)


def DeadCodeElimination() -> Transform:
    return lambda mod: mod.map_functions(remove_all_unused)


def LegalizeOps() -> Transform:
    """Changes nothing: `build` lowers the operators itself."""
    return IRModule.clone


__getattr__ = missing_names("tvm.relax.transform")
