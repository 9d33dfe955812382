"""The cross-entropy over many classes, in a form that reads the logits once on the way forward and once back.

Torch's own form saves the log-probabilities in float32, and sums their gradient along each row. Where nothing
else reads the logits of a linear layer, `kernels.linear_cross_entropy` takes both, and they are never stored.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor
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


def _linear_cross_entropy(dtypes: Any, x: Any, weight: Any, bias: Any, target: Any, **options: Any) -> Any:
    from zellige.kernels import linear_cross_entropy

    x, weight, bias = (each if each is None else each.to(dtypes[0]) for each in (x, weight, bias))
    return linear_cross_entropy(x.reshape(-1, x.shape[-1]), weight, target, bias, **options).to(dtypes[1])


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _last_layer(loss: Node) -> Any:
    """The linear layer whose logits only this loss reads, if chunks of them would take much less memory."""
    node: Any = loss.args[0] if len(loss.args) == 2 else None
    if node is None or not _is_plain(*map(_example, loss.args), **loss.kwargs):
        return None
    if loss.kwargs.get("reduction", "mean") not in ("mean", "sum") or any(
        isinstance(x, Node) for x in loss.kwargs.values()
    ):
        return None
    while len(node.users) == 1 and node.op == "call_method" and node.target in _KEEPS_ELEMENTS:
        old, new = _example(node.args[0]), _example(node)
        if (
            new.dtype not in (old.dtype, torch.float32)
            or new.device != old.device
            or (node.target == "view" and new.dtype != old.dtype)
        ):
            return None
        node = node.args[0]
    if node.target is not F.linear or len(node.users) > 1 or node.kwargs:
        return None
    logits, operands = _example(node), [_example(each) for each in node.args if each is not None]
    (tokens, classes), weight = _example(loss.args[0]).shape, operands[1]
    is_plain = (
        all(type(x) is FakeTensor and not x._version for x in (logits, *operands)) and weight.dim() == 2
    )
    if (
        not is_plain
        or logits.dtype not in (torch.float16, torch.bfloat16)
        or (len(operands) > 2 and operands[2].dim() != 1)
    ):
        return None
    is_constant = all(type(n) is int for n in (classes, *weight.shape)) and classes == len(weight)
    pays = is_constant and usual_size(tokens) >= 2 * weight.shape[1] + _CHUNK_TOKENS
    return node if pays and usual_bytes(logits) >= saving.LARGE_BYTES else None


def shorten_losses(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=F.cross_entropy):
        with module.graph.inserting_after(node):
            if layer := _last_layer(node):
                dtypes, (x, weight, bias) = (
                    (_example(layer).dtype, _example(node).dtype),
                    (*layer.args, None)[:3],
                )
                options = {
                    name: node.kwargs[name] for name in ("ignore_index", "reduction") if name in node.kwargs
                }
                short = module.graph.call_function(
                    _linear_cross_entropy, (dtypes, x, weight, bias, node.args[1]), options
                )
            else:
                short = module.graph.call_function(_cross_entropy, node.args, node.kwargs)
        node.replace_all_uses_with(short, propagate_meta=True)
        module.graph.erase_node(node)
    module.recompile()
