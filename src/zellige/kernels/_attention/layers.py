"""The public functions of attention, and their gradient for autograd."""

from typing import Any

import torch

from zellige.kernels import config
from zellige.kernels._attention import operators
from zellige.kernels._checks import shape_of
from zellige.kernels._dispatch import apply, layer, needs_gradient


def _run(q: Any, k: Any, v: Any, mask: Any, starts: Any, options: tuple[Any, ...], with_lse: bool) -> Any:
    if starts[0] is None:
        return operators.attention(q, k, v, mask, None, options, with_lse)
    return operators.varlen_attention(q, k, v, None, starts, options, with_lse)


@layer
class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Any, k: Any, v: Any, mask: Any, query_starts: Any, key_starts: Any, *options: Any
    ) -> Any:
        results = _run(q, k, v, mask, (query_starts, key_starts), options, True)
        ctx.save_for_backward(q, k, v, mask, query_starts, key_starts, *results)
        ctx.set_materialize_grads(False)
        ctx.options = options
        return results[:2]

    @staticmethod
    def backward(ctx: Any, out_grad: Any, lse_grad: Any) -> tuple[torch.Tensor | None, ...]:
        q, k, v, mask, query_starts, key_starts, *results = ctx.saved_tensors
        in_order = torch.are_deterministic_algorithms_enabled() or config.get_deterministic_algorithms()
        out_grad = torch.zeros_like(results[0]) if out_grad is None else out_grad
        out_grad = out_grad if out_grad.stride(-1) == 1 else out_grad.contiguous()
        results += out_grad, None if lse_grad is None else lse_grad.contiguous()
        starts = None if query_starts is None else (query_starts, key_starts)
        gradients = operators.attention_backward((q, k, v), mask, starts, results, ctx.options, in_order)
        return *gradients, *[None] * (3 + len(ctx.options))


def _attend(
    q: Any, k: Any, v: Any, mask: Any, starts: Any, options: tuple[Any, ...], return_lse: bool
) -> Any:
    # A mask gets no gradient, so one that needs it leaves the call to the operator, whose history raises.
    if needs_gradient(q, k, v) and not needs_gradient(mask):
        results = apply("_Attention", q, k, v, mask, *starts, *options)
    else:
        results = _run(q, k, v, mask, starts, options, bool(return_lse))
    return results[:2] if return_lse else results[0]


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q @ k.mT + mask) @ v` for tensors `(batch, heads, length, channels)`.

    `k` and `v` may have fewer heads, each serving neighbouring heads of `q`. A boolean `mask` is true
    where a key is seen. The queries stand at the last positions of the keys' sequence. With `causal` they
    see no later key, and with `window` none that many positions away or more. With `softcap`, a score
    becomes `softcap * tanh(score / softcap)` before the mask. `return_lse` adds each query's log-sum-exp.
    """
    return _attend(q, k, v, mask, (None, None), (bool(causal), scale, window, softcap), return_lse)


def varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` within each of the sequences that lie end to end in tensors `(tokens, heads, channels)`.

    Sequence `n` has the queries from `query_starts[n]` up to `query_starts[n + 1]`, and likewise its keys.
    """
    shape_of(query_starts, "query_starts")
    starts = query_starts, query_starts if key_starts is None else key_starts
    return _attend(q, k, v, None, starts, (bool(causal), scale, window, softcap), return_lse)


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    causal: bool = True,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` of `q` `(batch, queries, heads, channels)` over caches `(pages, page, heads, channels)`.

    Sequence `n` has `lengths[n]` keys, the queries' own among them, in the pages `page_table[n]`. The
    cached numbers are multiplied by `k_scale` and `v_scale`. With one query, `q` may leave out that axis.
    """

    def as_row(factor: Any) -> Any:
        if isinstance(factor, int | float):
            return q.new_full((1,), factor, dtype=torch.float32)
        return factor[None] if isinstance(factor, torch.Tensor) and not factor.dim() else factor

    is_single, options = len(shape_of(q, "q", 3, 4)) == 3, (bool(causal), scale, window, softcap)
    tensors = k_cache, v_cache, page_table, lengths, as_row(k_scale), as_row(v_scale)
    out, lse = operators.paged_attention(q[:, None] if is_single else q, *tensors, options, return_lse)
    if not return_lse:
        return out[:, 0] if is_single else out
    return (out[:, 0], lse[:, 0]) if is_single else (out, lse)
