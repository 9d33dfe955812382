"""Models written as Python classes, whose methods are recorded as graph functions. See docs/importing.md."""

# ruff: noqa: F401, F403
from zellige.graph.nn import core, modules, op, spec
from zellige.graph.nn.core import Module, ModuleDict, ModuleList, Mutator, ParameterDict, ParameterList
from zellige.graph.nn.effects import Effect, IOEffect, KVCache
from zellige.graph.nn.modules import *
from zellige.graph.nn.op import *
from zellige.graph.nn.tensors import Object, Parameter, Tensor

__all__ = [*modules.__all__, *op.__all__, "Effect", "Module", "ModuleDict", "ModuleList", "Mutator", "Object"]
__all__ += ["Parameter", "ParameterDict", "ParameterList", "Tensor", "spec"]
