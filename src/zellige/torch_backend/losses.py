"""The cross-entropy over many classes, in a form that reads the logits once on the way forward and once back.

Torch's own form saves the log-probabilities in float32, and sums their gradient along each row.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_MANY_CLASSES = 256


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


def shorten_losses(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=F.cross_entropy):
        with module.graph.inserting_after(node):
            short = module.graph.call_function(_cross_entropy, node.args, node.kwargs)
        node.replace_all_uses_with(short, propagate_meta=True)
        module.graph.erase_node(node)
    module.recompile()
