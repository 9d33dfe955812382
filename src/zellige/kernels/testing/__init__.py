"""Comparisons for tests of the library's results."""

from zellige.kernels.testing import numeric, quant
from zellige.kernels.testing.quant import clear_unused_sf, clear_unused_sf_col_pack

__all__ = ["clear_unused_sf", "clear_unused_sf_col_pack", "numeric", "quant"]
