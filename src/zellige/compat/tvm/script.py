"""`tvm.script`."""

from zellige.compat.aliases import missing_names
from zellige.graph.script import from_source, ir, ir_module, relax, tir
from zellige.graph.script import tir as tirx

__getattr__ = missing_names("tvm.script")
