"""`tvm.relax.analysis`."""

from zellige.compat.aliases import missing_names
from zellige.graph.analysis import *  # noqa: F403
from zellige.graph.analysis import well_formed
from zellige.graph.walk import reads as used_vars


def check_well_formed(obj: object, check_ty: bool = True) -> bool:
    return well_formed(obj, check_ty)  # type: ignore[arg-type]


__getattr__ = missing_names("tvm.relax.analysis")
