"""Graphs as Python text: the namespaces `R`, `T` and `I`, the parser and the printer."""

from zellige.graph.script import ir, relax, tir
from zellige.graph.script.ir import ir_module
from zellige.graph.script.text import from_source

__all__ = ["from_source", "ir", "ir_module", "relax", "tir"]
