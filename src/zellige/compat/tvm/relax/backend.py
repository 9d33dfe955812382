"""`tvm.relax.backend`: the registry of patterns. TVM's own backends are out of scope."""

from zellige.compat.aliases import missing_names
from zellige.graph.rewrite.composites import (
    get_pattern, get_patterns_with_prefix, register_patterns, remove_patterns,
)  # fmt: skip

__getattr__ = missing_names("tvm.relax.backend")
