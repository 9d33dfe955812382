"""Puts back the checks of values that torch's composite functions skip when they are traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _one_hot(function: Callable[..., Any], tensor: torch.Tensor, num_classes: Any = -1) -> Any:
    if num_classes != -1 and tensor.dtype == torch.int64:
        classes = torch.arange(num_classes, device=tensor.device)
        tensor = classes.index_select(0, tensor.flatten()).view(tensor.shape)
    else:
        torch._assert_async((tensor >= 0).all(), "Class values must be non-negative.")
    return function(tensor, num_classes)


def _quantile(function: Callable[..., Any], input: torch.Tensor, q: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(q, torch.Tensor):
        torch._assert_async(((q >= 0) & (q <= 1)).all(), "quantile() q values must be in the range [0, 1]")
    return function(input, q, *args, **kwargs)


_CHECKED: dict[str, Callable[..., Any]] = {
    "one_hot": _one_hot,
    "quantile": _quantile,
    "nanquantile": _quantile,
}


def name_of(node: torch.fx.Node) -> str | None:
    """The name of the torch function, method or operator that one of Dynamo's nodes calls."""
    if node.op == "call_method":
        return str(node.target)
    is_torchs = node.op == "call_function" and str(getattr(node.target, "__module__", "")).startswith("torch")
    is_torchs &= getattr(node.target, "namespace", "aten") == "aten"
    return getattr(node.target, "__name__", "").partition(".")[0] if is_torchs else None


def graphs_in(module: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """It, and the bodies of its branches and checkpoints."""
    return [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]


def restore_value_checks(module: torch.fx.GraphModule) -> None:
    for each in graphs_in(module):
        nodes = [(node, name) for node in each.graph.nodes if (name := name_of(node)) in _CHECKED]
        for node, name in nodes:
            function = getattr(torch.Tensor, name) if node.op == "call_method" else node.target
            node.op, node.target = "call_function", _bound(_CHECKED[name], function)
        if nodes:
            each.recompile()


def _bound(check: Callable[..., Any], function: Any) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        return check(function, *args, **kwargs)

    return checked
