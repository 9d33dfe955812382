"""Checkpoints as eager mode runs them. Dynamo's operator for them is made only for being traced."""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, noop_context_fn


class _Together(torch.autograd.Function):
    """If one result has a gradient, the others get zeros."""

    @staticmethod
    def forward(ctx: Any, *results: torch.Tensor) -> Any:
        return tuple(x.clone() for x in results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients


def mended(traced: Any, body: Any, *args: Any, use_reentrant: bool | None = None, **kwargs: Any) -> list[Any]:
    if torch._guards.TracingContext.try_get():
        results = list(traced(body, *args, use_reentrant=False, **kwargs))
    else:  # The operator would draw anew in the backward pass.
        contexts = body.meta.get("_checkpoint_context_fn", noop_context_fn)
        results = list(checkpoint(body, *args, use_reentrant=False, context_fn=contexts, **kwargs))
    places = [n for n, x in enumerate(results) if getattr(x, "requires_grad", False)]
    if use_reentrant is not False and len(places) > 1:  # In eager mode it is one `autograd.Function`.
        for n, x in zip(places, _Together.apply(*(results[n] for n in places)), strict=True):
            results[n] = x
    return results
