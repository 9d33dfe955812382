"""`tvm.relax.dpl`. As in TVM, `import *` brings in `tvm` itself, and programs rely on that."""

from zellige.compat import tvm
from zellige.compat.aliases import missing_names
from zellige.graph import dpl
from zellige.graph.dpl import *  # noqa: F403
from zellige.graph.rewrite.rules import PatternMatchingRewriter, rewrite_bindings, rewrite_call

__all__ = ["PatternMatchingRewriter", "rewrite_bindings", "rewrite_call", "tvm"]
__all__ += dpl.__all__
__getattr__ = missing_names("tvm.relax.dpl")
