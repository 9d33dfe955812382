"""Makes a derivative of a compiled backward pass raise. AOTAutograd takes many of them for zero."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zellige.runtime.autograd import is_differentiated, run_unseen


class Anchor(torch.autograd.Function):
    """An empty tensor that depends on the inputs, and does not keep their memory."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (None,) * len(ctx.needs_input_grad)


def mark_gradients(anchor: torch.Tensor, outgoing: Sequence[Any], incoming: Sequence[Any]) -> Any:
    if not is_differentiated(sources := (anchor, *incoming)):
        return None
    hint = "differentiate twice through the function itself, without torch.compile"
    return run_unseen("the backward pass of a compiled graph", lambda: tuple(outgoing), sources, hint=hint)


def _compiled_node(tensors: Sequence[Any], first_number: int) -> Any:
    """The node that AOTAutograd has just made. Views of results and writes to inputs come after it."""
    for tensor in tensors:
        pending = [getattr(tensor, "grad_fn", None)]
        while pending:
            node = pending.pop()
            if node is not None and node._sequence_nr() > first_number:
                if hasattr(node, "_forward_cls"):
                    return node
                pending += [earlier for earlier, _ in node.next_functions]
    return None


def refusing_second_derivatives(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        sources = [arg for arg in args if getattr(arg, "requires_grad", False)]
        if not sources:
            return compiled(*args)
        with torch.enable_grad():  # The graph may switch it on.
            anchor = Anchor.apply(*sources)
        results = compiled(*args)
        if anchor.grad_fn and (node := _compiled_node((*results, *args), anchor.grad_fn._sequence_nr())):
            # No saved tensor is overwritten, so any call may retain its graph.
            node._forward_cls.metadata.bw_donated_idxs = []
            node.register_hook(functools.partial(mark_gradients, anchor))
            node.set_materialize_grads(False)  # See unused.py.
        return results

    return run
