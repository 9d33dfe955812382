"""The cross-entropy over many classes, in a form that reads the logits once on the way forward and once back.

Torch's own form saves the log-probabilities in float32, and sums their gradient along each row. Where nothing
else reads the logits of a linear layer, `kernels.linear_cross_entropy` takes both, and they are never stored.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from zellige.graph.aten.program import usual_bytes, usual_size
from zellige.torch_backend import saving

_MANY_CLASSES, _CHUNK_TOKENS = 256, 2048
_KEEPS_ELEMENTS = ("view", "reshape", "flatten", "contiguous", "float", "to")


def _is_plain(input: Any, target: Any, *others: Any, **options: Any) -> bool:
    """Whether a call has one class for each row, and no option but `ignore_index` and `reduction`."""
    usual = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}
    return (
        (input.dim(), target.dtype, target.dim(), others) == (2, torch.int64, 1, ())
        and all(type(x := options.get(name, y)) is type(y) and x == y for name, y in usual.items())
        and statically_known_true(input.shape[1] >= _MANY_CLASSES)
        and not is_traceable_wrapper_subclass(input)
    )


def _cross_entropy(input: Any, target: Any, *others: Any, **options: Any) -> torch.Tensor:
    # Torch checks the arguments and chooses the dtype. Unless it is returned, its result is never computed.
    usual = F.cross_entropy(input, target, *others, **options)
    if not _is_plain(input, target, *others, **options):
        return usual
    ignore_index, reduction = options.get("ignore_index", -100), options.get("reduction", "mean")
    logits, counts = input.to(torch.promote_types(input.dtype, torch.float32)), target != ignore_index
    peak = logits.detach().amax(1, keepdim=True)
    chosen = logits.gather(1, target.where(counts, 0)[:, None])
    losses = ((logits - peak).exp().sum(1, keepdim=True).log() + (peak - chosen))[:, 0].where(counts, 0)
    total = losses if reduction == "none" else losses.sum()
    return (total if reduction in ("none", "sum") else total / counts.sum()).to(usual.dtype)


def _linear_cross_entropy(target: Any, dtypes: Any, *operands: Any, **options: Any) -> Any:
    from zellige.kernels import linear_cross_entropy

    if forward_ad._current_level >= 0:  # Torch then runs the graph, and a kernel would drop the tangents.
        return F.cross_entropy(F.linear(*operands).flatten(0, -2), target, **options).to(dtypes[1])
    x, weight, *bias = (each.to(dtypes[0]) for each in operands if each is not None)
    options = {name: options[name] for name in ("ignore_index", "reduction") if name in options}
    return linear_cross_entropy(x.reshape(-1, x.shape[-1]), weight, target, *bias, **options).to(dtypes[1])


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _last_layer(loss: Node) -> Any:
    """The linear layer whose logits only this loss reads, if chunks of them would take much less memory."""
    is_usual = len(loss.args) == len(loss.all_input_nodes) == 2 and _example(loss).requires_grad
    if not is_usual or _example(loss).dim() or not _is_plain(*map(_example, loss.args), **loss.kwargs):
        return None
    if any(getattr(node.target, "__name__", "") == "_get_data_attr" for node in loss.graph.nodes):
        return None  # A write through `.data` would leave no trace.
    node: Any = loss.args[0]
    tokens, classes = _example(node).shape
    while len(node.users) == 1 and node.target in _KEEPS_ELEMENTS:
        old, new = _example(node.args[0]), _example(node)
        if new.dtype not in (old.dtype, torch.float32) or new.device != old.device:
            return None
        node = node.args[0]
    if node.target is not F.linear or len(node.users) > 1 or node.kwargs:
        return None
    logits, x, weight, *bias = (_example(each) for each in (node, *node.args) if each is not None)
    is_unwritten = all(type(each) is FakeTensor and not each._version for each in (logits, x, weight, *bias))
    is_constant = all(type(size) is int for size in (classes, *weight.shape))
    fits = is_constant and weight.shape[:-1] == (classes,) and all(each.shape == (classes,) for each in bias)
    pays = fits and logits.element_size() == 2 and usual_size(tokens) >= 2 * weight.shape[1] + _CHUNK_TOKENS
    return node if is_unwritten and pays and usual_bytes(logits) >= saving.LARGE_BYTES else None


def shorten_losses(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=F.cross_entropy):
        if layer := _last_layer(node):
            node.args = node.args[1], (_example(layer).dtype, _example(node).dtype), *layer.args
        node.target = _linear_cross_entropy if layer else _cross_entropy
    module.recompile()
