"""Attention that needs gradients, as two operators that AOTAutograd keeps whole and graphs then compute.

Torch would choose one of its own kernels, each with statistics of its own, or else spell the scores out.
"""

from __future__ import annotations

import functools
import math
import operator
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

import zellige
from zellige.graph import ops as R
from zellige.graph.aten import program
from zellige.graph.aten.attention import as_truths, split_mask
from zellige.graph.aten.conversions import dtype_name, shape_of, swap
from zellige.graph.aten.importer import EXPANDERS, Importer
from zellige.graph.nodes import Expr
from zellige.graph.types import MATRIX_DTYPES
from zellige.templates.attention_schedules import LARGEST_HEAD
from zellige.templates.machines import machine_for

_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? draws, float p, bool causal, float scale"
_THREE = "(Tensor, Tensor, Tensor)"
_MULTIPLIERS = -1640531535, -2048144789, -1028477387
"""The golden ratio and MurmurHash3's two constants, as int32."""


def _keep(draws: Tensor, keys: Any, p: float) -> Tensor:
    """Dropout's factors: a hash of each query's draw and the key, which the backward pass can repeat."""
    first, second, third = _MULTIPLIERS
    bits = (draws ^ torch.arange(keys, dtype=torch.int32, device=draws.device) * first) * second
    return torch.where((bits ^ bits >> 15) * third >= int((p - 0.5) * 2**32), 1 / (1 - p), 0.0).float()


def _in_torch(q: Any, k: Any, v: Any, mask: Any, draws: Any, p: float, causal: bool, scale: float) -> Any:
    """For a call that no graph can take: the operands in float32, the weights, and dropout's factors."""
    q, k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT * scale
    mask = torch.ones_like(scores, dtype=torch.bool).tril() if causal else mask
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return q, k, v, scores, 1 if draws is None else _keep(draws, k.shape[2], p)


def _like(x: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


@torch.library.custom_op(
    "zellige_graphs::attention", mutates_args=(), schema=f"({_ARGUMENTS}, int[] order) -> {_THREE}"
)
def _forward(q: Any, k: Any, v: Any, *options: Any) -> Any:
    _, _, values, scores, keep = _in_torch(q, k, v, *options[:-1])
    out, lse, rest = _results(q, k, v, *options)
    exact = scores.double().logsumexp(3).mT
    out.copy_(torch._safe_softmax(scores, 3) * keep @ values)
    return out, lse.copy_(exact), rest.copy_((exact - lse).nan_to_num())


@torch.library.custom_op(
    "zellige_graphs::attention_backward",
    mutates_args=(),
    schema=f"({_ARGUMENTS}, int[] order, Tensor out, Tensor grad, Tensor lse, Tensor? rest) -> {_THREE}",
)
def _backward(*args: Any) -> Any:
    (q, k, v, scores, keep), grad = _in_torch(*args[:8]), args[10].float()
    weights = torch._safe_softmax(scores, 3)
    of_scores = weights * (grad @ v.mT * keep - (grad * args[9]).sum(3, keepdim=True)) * args[7]
    pairs = zip(_gradients(*args), (of_scores @ k, of_scores.mT @ q, (weights * keep).mT @ grad), strict=True)
    return tuple(x.copy_(found.unflatten(1, (x.shape[1], -1)).sum(2)) for x, found in pairs)


def _results(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    lse = q.new_empty(q.transpose(1, 2).shape[:3], dtype=torch.float32)
    return _like(q[..., :1].expand(-1, -1, -1, v.shape[3]), options[-1]), lse, torch.empty_like(lse)


def _gradients(*args: Any) -> Any:
    return tuple(_like(x, args[8]) for x in args[:3])


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    is_added = inputs[3] is not None and inputs[3].is_floating_point()
    ctx.save_for_backward(*inputs[:5], *output[:2], output[2] if is_added else None)
    ctx.mark_non_differentiable(*output[1:])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> Any:
    *inputs, result, lse, remainder = ctx.saved_tensors
    return *_backward(*inputs, *ctx.options, result, grad, lse, remainder), *[None] * 6


_forward.register_fake(_results)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_remember)


def attend(importer: Importer, node: program.Node, given: dict[str, Any], **attrs: Any) -> list[Expr]:
    """`R.nn.attend` for a node that starts with queries, keys and values. Those have their heads first."""
    given = {role: swap(x, 1, 2) if "result" in role else x for role, x in given.items() if x is not None}
    qkv = [swap(importer.expression(x), 1, 2) for x in node.args[:3]]
    order = program.dense_order(node.result[0].example)
    attrs["heads_first"] = bool(order and order.index(1) < order.index(2))
    attrs["in_order"] = "result" in given and torch.are_deterministic_algorithms_enabled()
    found = R.nn.attend(*qkv, *given.values(), roles=given, **attrs)
    return [swap(found[n], 1, 2) if n == 0 or "result" in given else found[n] for n in range(3)]


def _expand(importer: Importer, node: program.Node) -> list[Expr]:
    q, k, _, mask, draws, p, is_causal, scale, _, *saved = node.args
    roles, causal = ("result", "result_grad", "lse", "remainder"), "TopLeft" if is_causal else None
    given = {role: x and importer.expression(x) for role, x in zip(roles, saved, strict=False)}
    if mask is not None:
        queries, keys = (shape_of(importer.expression(x))[2] for x in (q, k))
        bias, causal = split_mask(importer.expression(mask), queries, keys, importer.shared)
        is_added = bias is None or (visible := as_truths(bias)) is None
        given |= {"bias": bias} if is_added else {"visible": visible, "remainder": None}
    if draws is not None:
        given["keep"] = importer.traced(_keep, (draws, k.example.shape[2], p), node)
    return attend(importer, node, given, scale=scale, causal_mask=causal)


EXPANDERS.update({_forward._opoverload: _expand, _backward._opoverload: _expand})


def _attention(
    order: list[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None for a call that is left to torch."""
    tensors, device = [x for x in (query, key, value, attn_mask) if x is not None], query.device
    if any(type(x) is not FunctionalTensor or has_free_unbacked_symbols(x) or 0 in x.shape for x in tensors):
        return None
    if torch.is_autocast_enabled(device.type):
        tensors = torch.amp.autocast_mode._cast(tensors, device.type, torch.get_autocast_dtype(device.type))
    q, k, v, mask, *_ = *tensors, None
    if (mask is not None and (mask.requires_grad or is_causal)) or {q.dim(), k.dim(), v.dim()} != {4}:
        return None
    # `int` makes each a constant of the graph.
    heads, key_heads, _, *sizes = (int(n) for n in (*(x.shape[1] for x in (q, k, v)), q.shape[3], v.shape[3]))
    fits = q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3] and heads % key_heads == 0
    if not fits or max(sizes) > LARGEST_HEAD or dtype_name(q.dtype) not in MATRIX_DTYPES:
        return None
    p, draws = float(dropout_p), None
    if p:
        # On the CPU, torch's own draws cost less than a kernel's would save, and give eager mode's values.
        if p == 1 or not machine_for(zellige.default_target(device.type), device.index or 0).is_gpu:
            return None
        draws = torch.randint(-(2**31), 2**31, (*q.shape[:3], 1), dtype=torch.int32, device=device)
    scale = sizes[0] ** -0.5 if scale is None else float(scale)
    return _forward(q, k, v, mask, draws, p, bool(is_causal), scale, order)[0]


def _mended(order: list[int], heads: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`heads` are the keys and values before a model repeated them, if it did."""
    own = [x.flatten(1, 2) if x.dim() == 5 else x for x in heads]
    result = _attention(order, *args[:1], *own, *args[1 + len(own) :], **kwargs)
    return F.scaled_dot_product_attention(*args, **kwargs) if result is None else result


def _mended_layer(*args: Any, **kwargs: Any) -> Any:
    """What `nn.MultiheadAttention` calls. Dynamo does not look inside it."""
    usual, ours = F.multi_head_attention_forward, functools.partial(_mended, [0, 2, 1, 3], ())
    # A tracer's own mode would lead back to the usual function.
    names = usual.__globals__ | {"scaled_dot_product_attention": ours, "has_torch_function": lambda _: False}
    return types.FunctionType(usual.__code__, names, argdefs=usual.__defaults__)(*args, **kwargs)


def _unrepeated(x: Any) -> Any:
    """The node whose heads `x` repeats, each for several neighbours. It may have a third axis of length 1."""
    if x.target in ("repeat_interleave", torch.repeat_interleave) and x.args:
        named = dict(zip(("repeats", "dim"), x.args[1:], strict=False)) | x.kwargs
        return x.args[0] if type(named.get("repeats")) is int and named.get("dim") in (1, -3) else None
    if x.target not in ("reshape", "flatten") or x.args[0].target != "expand":
        return None
    first, middle, last = (each.meta["example_value"].shape for each in (x.args[0].args[0], x.args[0], x))
    wanted = [*last[:1], *middle[1:2], 1, *last[2:], *first[:2], *first[3:]]
    same = map(statically_known_true, map(operator.eq, wanted, [*first, *middle[:2], *middle[3:]]))
    return x.args[0].args[0] if (len(first), len(middle), len(last)) == (5, 5, 4) and all(same) else None


def keep_whole(graph: Any) -> bool:
    """Let the calls in Dynamo's graph that need gradients use these operators. Returns whether it has any."""
    calls = graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    calls = [node for node in calls if getattr(node.meta.get("example_value"), "requires_grad", False)]
    for node in calls:
        example, heads = node.meta["example_value"], tuple(map(_unrepeated, node.args[1:3]))
        both: Any = [x and x.meta["example_value"] for x in (*heads, *node.args[1:3])]
        alike = (
            x is not None and not x._version and x.requires_grad == both[n % 2].requires_grad
            for n, x in enumerate(both)
        )
        order = None if example.is_nested else program.dense_order(example)
        node.args = order or [0, 1, 2, 3], heads if heads[1:] and all(alike) else (), *node.args
        node.target = _mended
    layers = graph.find_nodes(op="call_function", target=F.multi_head_attention_forward)
    for node in (layers := [node for node in layers if node.meta["example_value"][0].requires_grad]):
        node.target = _mended_layer
    return bool(calls or layers)
