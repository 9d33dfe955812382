"""`tvm_ffi`, as far as graph programs use it."""

from zellige.compat.aliases import missing_names
from zellige.graph.equality import structural_equal, structural_hash
from zellige.graph.ops.calls import register_func as register_global_func

Array = tuple

__all__ = ["Array", "register_global_func", "structural_equal", "structural_hash"]
__getattr__ = missing_names("tvm_ffi")
