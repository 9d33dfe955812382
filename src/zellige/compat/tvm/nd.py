"""`tvm.nd`, the old home of arrays."""

from zellige.compat.aliases import missing_names
from zellige.compat.tvm.runtime import NDArray, empty, from_dlpack
from zellige.compat.tvm.runtime import tensor as array

__getattr__ = missing_names("tvm.nd")
