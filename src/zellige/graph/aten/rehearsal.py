"""Torch's own kernels, run while compiling: to try a call's dtypes and options, and to fold single numbers.

Fake tensors let much pass that a kernel rejects. So it is tried once on tensors of zeros: tiny ones on the
CPU, and only if those fail, which the shrinking may have caused, ones of the real sizes.
"""

import functools
import re
import warnings
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from zellige.graph.aten.conversions import Unsupported, require
from zellige.graph.aten.program import SYMBOLIC, Node, Value, aten, map_leaves, map_values
from zellige.graph.dims import LARGEST_SYMBOL

_TINY, _ALIGNED = 2, 16
"""Some kernels want rows of whole vectors."""
_NOT_TRIED = ("arange", "_scaled_dot_product")
"""A range cannot be made tiny, and torch picks a kernel for attention only after checking its arguments."""
_DEEPEST_CONSTANT = 8
_objections: dict[str, str | None] = {}


class _Zeros(NamedTuple):
    shape: list[int]
    dtype: torch.dtype
    device: torch.device


@functools.cache
def _declared_types(op: Any) -> dict[str, str]:
    """Only the schema's text tells a size, `SymInt`, from an axis, `int`."""
    schema = str(op._schema)
    return {each.name: re.findall(rf"([^\s(]+) {each.name}[,=)]", schema)[0] for each in op._schema.arguments}


def _stand_ins(node: Node, largest: int | None) -> dict[str, Any]:
    def plain(leaf: Any, is_size: bool) -> Any:
        if type(leaf) is Value:
            x = leaf.example
            if not isinstance(x, torch.Tensor):
                return plain(x, is_size)
            return _Zeros([plain(n, True) for n in x.shape], x.dtype, plain(x.device, False))
        if isinstance(leaf, torch.device) and largest:
            return torch.device("cpu")
        leaf = leaf.node.hint if isinstance(leaf, SYMBOLIC) else leaf
        return min(leaf, largest) if largest and is_size and type(leaf) is int else leaf

    def stand_in(given: Any, type_: str) -> Any:
        if isinstance(given, torch.SymInt) and "Scalar" in type_:
            return LARGEST_SYMBOL  # A later call's number may overflow the tensor's dtype.
        return map_leaves(given, lambda leaf: plain(leaf, "SymInt" in type_))

    types = _declared_types(node.op)
    return {name: stand_in(given, types[name]) for name, given in node.arguments.items()}


def _try(op: Any, arguments: dict[str, Any]) -> str | None:
    def real(given: Any) -> Any:
        if isinstance(given, _Zeros):
            return torch.zeros(given.shape, dtype=given.dtype, device=given.device)
        return [real(item) for item in given] if isinstance(given, tuple | list) else given

    if (key := repr((op, arguments))) not in _objections:
        _objections[key] = None
        with _disable_current_modes(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            try:
                op(**{name: real(given) for name, given in arguments.items()})
            except Exception as error:
                _objections[key] = str(error).partition("\n")[0] or type(error).__name__
    return _objections[key]


def objection_to(node: Node) -> str | None:
    """What torch's kernel says against this call, if anything."""
    is_kernel = isinstance(node.op, torch._ops.OpOverload) and node.op.namespace == "aten"
    if not is_kernel or node.is_view or node.op._opname.startswith(_NOT_TRIED):
        return None
    if "backward" in node.op._opname:  # These trust their shapes, and their forward calls have been tried.
        return None
    fails_small = all(_try(node.op, _stand_ins(node, largest)) for largest in (_TINY, _ALIGNED))
    return _try(node.op, _stand_ins(node, None)) if fails_small else None


def _constant(value: Value, depth: int) -> torch.Tensor:
    node = value.producer
    require(isinstance(value.example, torch.Tensor) and value.example.dim() == 0, "it is no single number")
    require(node and node.result is value and not node.has_effects and depth < _DEEPEST_CONSTANT, "it varies")
    assert node is not None
    if node.op is aten.lift_fresh_copy.default and type(node.args[0].data) is torch.Tensor:
        return node.args[0].data  # A literal. Any other captured tensor may change between calls.
    require(node.op is aten._to_copy.default or torch.Tag.pointwise in node.op.tags, "it varies")
    require(not any(isinstance(argument, SYMBOLIC) for argument in node.args), "it follows from a size")
    args, kwargs = map_values((node.args, node.kwargs), lambda operand: _constant(operand, depth + 1))
    return node.op(*args, **kwargs)


def scalar_constant(value: Value) -> Any:
    """The number in a tensor such as `torch.tensor(64.0).sqrt()`, or None."""
    try:
        with unset_fake_temporarily():  # AOTAutograd calls its compilers in a fake mode.
            return _constant(value, 0).item() if value.producer else None
    except Unsupported:
        return None
