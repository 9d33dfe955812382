"""`tvm.ir.transform`."""

from zellige.compat.aliases import missing_names
from zellige.graph.module import Pass, Sequential

__all__ = ["Pass", "Sequential"]
__getattr__ = missing_names("tvm.ir.transform")
