"""`tvm.relax.analysis`."""

from zellige.compat.aliases import missing_names
from zellige.graph.analysis import *  # noqa: F403

__getattr__ = missing_names("tvm.relax.analysis")
