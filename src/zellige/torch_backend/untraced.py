"""Runs Dynamo's graphs as eager mode would. They and their operators are made only for being traced."""

from typing import Any

import torch
from torch._functorch.autograd_function import autograd_function_apply
from torch.nn import attention
from torch.utils.checkpoint import checkpoint, noop_context_fn

from zellige.runtime.autograd import is_differentiated
from zellige.torch_backend.derivatives import Anchor, mark_gradients


def run(module: torch.fx.GraphModule, *args: Any) -> Any:
    """In a graph, leaving a `with` is just a later call. Errors and a checkpoint's early stop skip it."""
    interpreter, had_gradients = torch.fx.Interpreter(module), torch.is_grad_enabled()
    interpreter.extra_traceback, kernels = False, attention._cur_sdpa_kernel_backends()
    try:
        return interpreter.run(*args)
    except BaseException:
        for value in reversed(interpreter.env.values()):
            if isinstance(value, torch.autocast | torch.inference_mode):
                value.__exit__(None, None, None)
        torch.set_grad_enabled(had_gradients)
        attention._sdpa_kernel(kernels)
        raise


class _Together(torch.autograd.Function):
    """If one result has a gradient, the others get zeros."""

    @staticmethod
    def forward(ctx: Any, *results: torch.Tensor) -> Any:
        return tuple(x.clone() for x in results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients


def _checkpoint(traced: Any, body: Any, *args: Any, use_reentrant: bool | None = None, **kwargs: Any) -> Any:
    if torch._guards.TracingContext.try_get():
        results = list(traced(body, *args, use_reentrant=False, **kwargs))
    else:  # The operator would draw anew in the backward pass.
        contexts = body.meta.get("_checkpoint_context_fn", noop_context_fn)
        results = list(checkpoint(run, body, *args, use_reentrant=False, context_fn=contexts, **kwargs))
    places = [n for n, x in enumerate(results) if getattr(x, "requires_grad", False)]
    if use_reentrant is not False and len(places) > 1:  # In eager mode it is one `autograd.Function`.
        for n, x in zip(places, _Together.apply(*(results[n] for n in places)), strict=True):
            results[n] = x
    return results


class _Applied(torch.autograd.Function):
    """Dynamo's own misses writes to the saved tensors, and takes a second derivative for zero."""

    @staticmethod
    def forward(ctx: Any, parts: Any, *args: Any) -> Any:
        forward, ctx.derivative, marks, ctx.anchor = parts
        results, kept = run(forward, *args)
        each = results if isinstance(results, tuple | list) else [results]
        ctx.mark_dirty(*(each[n] for n in marks.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(each[n] for n in marks["non_differentiable_idx"]))
        saved = marks["saved_for_backward_idx"]
        ctx.save_for_backward(*(x if n in saved else None for n, x in enumerate(kept)))
        ctx.others = {n: x for n, x in enumerate(kept) if n not in saved}
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        kept = (ctx.others.get(n, x) for n, x in enumerate(ctx.saved_tensors))
        results = run(ctx.derivative, *gradients, *kept)
        return None, *(mark_gradients(ctx.anchor, results, gradients) or results)


def _function(traced: Any, forward: Any, backward: Any, *args: Any, **marks: Any) -> Any:
    if torch._guards.TracingContext.try_get() or not is_differentiated(args):
        return traced(forward, backward, *args, **marks)
    return _Applied.apply((forward, backward, marks, Anchor.apply(*args)), *args)


MENDS: dict[Any, Any] = {
    torch.ops.higher_order.tag_activation_checkpoint: _checkpoint,
    torch.ops.higher_order.invoke_subgraph: lambda _, body, name, *args: run(body, *args),
    autograd_function_apply: _function,
}
"""What is called in place of each operator. It gets that operator, and then its arguments."""
