"""The dataflow pattern language."""

# ruff: noqa: F403

from zellige.graph.dpl import patterns
from zellige.graph.dpl.context import PatternContext
from zellige.graph.dpl.patterns import *

__all__ = ["PatternContext"]
__all__ += patterns.__all__
