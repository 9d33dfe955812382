"""The calls of `quant`, `transform` and `moe`."""

import torch
from torch.utils._pytree import tree_map_only

from library_calls.draw import BF16, E4M3, F32, PACKED_TMA, PLAIN, ROUNDED, Call, call
from zellige.kernels import config
from zellige.kernels import torch as ref
from zellige.kernels.testing import clear_unused_sf_col_pack
from zellige.kernels.utils import align, ceil_div, str_to_dtype


def quantize(x, fmt, block, options, e4m3_scales=False, **more):
    col_major, rounds, packed = options
    layout = {"use_tma_aligned_col_major_sf": col_major, "use_packed_ue8m0": packed}
    return ref.cast(x, fmt, block, round_sf=rounds, use_e4m3_sf=e4m3_scales, **layout, **more)


@call("quant.cast")
def _(d):
    target = d.pick("target", E4M3, BF16, F32, torch.float16)
    return Call(
        (d.normal(d.tokens, d.hidden, dtype=d.dtype), target), lambda x, dtype: x.to(dtype), exact=True
    )


@call("quant.unpack_from_e2m1fn_x2")
def _(d):
    def reference(x, dtype):
        return ref.cast_back((x, x.new_ones(len(x), 1, dtype=F32)), "fp32", (1, 2 * x.shape[1])).to(dtype)

    return Call((d.integers(-128, 128, d.tokens, d.hidden // 2, dtype=torch.int8), d.dtype), reference, True)


def _blocks(d, name):
    """The block, the argument that names it, the format and the scale options."""
    group = d.pick("group", 128, 32, 16, 64)
    block = (1, group) if "token" in name else (d.pick("block_rows", 128, 32), group)
    e4m3_scales = "token" in name and not d.scale_options[1] and d.flag("e4m3_scales")
    options = (*d.scale_options, e4m3_scales) if "token" in name else d.scale_options
    return block, group if "token" in name else block, d.pick("fmt", "e4m3", "e2m1"), options


@call("quant.per_token_cast")
def _(d):
    block, group, fmt, options = _blocks(d, "token")
    given = d.pick("given_block", None, None, (32, 32), (1, 64))
    x = d.quantized(d.pick("given_fmt", "e4m3", "e2m1"), given) if given else d.matrix()

    def reference(x, *_):
        return quantize(x, fmt, block, options[:3], options[3], x_block_size=given)

    return Call((x, fmt, group, given, *options), reference, exact=True)


@call("quant.per_block_cast", "quant.per_token_cast_with_sf_only", "quant.per_block_cast_with_sf_only")
def _(d, name):
    block, size, fmt, options = _blocks(d, name)

    def reference(x, *_):
        result = quantize(x, fmt, block, options[:3], *options[3:])
        return result[1] if "only" in name else result

    return Call((d.matrix(), fmt, size, *options), reference, exact=True)


@call("quant.per_token_cast_with_precomputed_sf", "quant.per_block_cast_with_precomputed_sf")
def _(d, name):
    block, size, fmt, options = _blocks(d, name)
    _, sf = quantize(d.matrix(), fmt, block, options[:3], *options[3:])
    return Call((d.matrix(), fmt, size, sf, *options), lambda x, *_: ref.cast(x, fmt, block, sf), exact=True)


@call("quant.per_token_cast_and_cast_back")
def _(d):
    block, group, fmt, (_, rounds, _, e4m3_scales) = _blocks(d, "token")

    def reference(x, *_):
        x.copy_(
            ref.cast_back(ref.cast(x, fmt, block, round_sf=rounds, use_e4m3_sf=e4m3_scales), "fp32", block)
        )

    return Call((d.matrix(), fmt, group, rounds, e4m3_scales), reference, exact=True)


@call("quant.per_channel_cast")
def _(d):
    rows, group, (_, rounds, packed) = (
        d.pick("block_rows", 128, 32),
        d.pick("group", None, 32, 128),
        d.scale_options,
    )
    x = d.quantized("e4m3", (1, group)) if group else d.matrix()

    def reference(x, *_):
        return quantize(x, "e4m3", (rows, 1), (False, rounds, packed), x_block_size=(1, group))

    def defined(result, args):
        return result[0], clear_unused_sf_col_pack(result[1], d.tokens, rows) if packed else result[1], args

    return Call((x, "e4m3", rows, rounds, group, packed), reference, True, defined)


@call("quant.cast_back", "quant.per_token_cast_back")
def _(d, name):
    group = d.pick("group", 128, 32, 16, 1, 48, 256)
    block = (1, group) if "token" in name else (d.pick("block_rows", 128, 32, 5), group)
    x, result = d.quantized(d.pick("fmt", "e4m3", "e2m1"), block), d.pick("result", "bf16", "fp32")
    args = x, result, group if "token" in name else block
    return Call(args, lambda x, *_: ref.cast_back(x, result, block), exact=True)


@call("quant.per_block_cast_lossless")
def _(d):
    block, options = d.pick("block", (128, 128), (1, 128), (32, 32)), d.pick("scales", ROUNDED, PACKED_TMA)
    data = d.integers(-128, 128, d.tokens, d.hidden // 2, dtype=torch.int8)
    sf = d.integers(-8, 3, d.tokens, ceil_div(d.hidden, 32)).float().exp2()

    def reference(x, *_):
        # 448 / 64 in place of each value leads the usual rule to 1 / 64 of a block's largest scale.
        sevens = ref.cast_back((torch.full_like(x[0], 0x22), x[1] * 7), "fp32", (1, 32))
        _, scales = quantize(sevens, "e4m3", block, options)
        return ref.cast(ref.cast_back(x, "fp32", (1, 32)), "e4m3", block, scales), scales

    return Call(((data, sf), "e4m3", (1, 32), block, *options), reference, exact=True)


@call("quant.batched_transpose_weight_sf")
def _(d):
    side, flips = d.pick("side", 32, 128), [False, True]
    down, across = ceil_div(d.tokens, 32), ceil_div(d.hidden, 32)
    sf = [d.integers(-20, 20, *lead, down, across).float().exp2() for lead in ((8,), ())]
    return Call(
        (sf, side, flips, [None, None]), lambda *args: ref.batched_transpose_weight_sf(*args[:3]), True
    )


def _routing(d):
    """The three routing arguments, and the mask of live rows as a column."""
    psum = None
    if d.flag("routed"):
        step, ends = config.get_token_alignment(), [0]
        for share in d.integers(0, 200, d.pick("experts", 32, 1, 3)).tolist():
            size = share * max(d.tokens - step * len(ends), d.tokens // 2) // (100 * d.fixed["experts"])
            ends.append(min(align(ends[-1], step) + size, d.tokens))
        psum = torch.tensor(ends[1:], dtype=torch.int32, device=d.device)
    weights = d.positive(d.tokens) if d.flag("weighted") else None
    rows = torch.empty(d.tokens, device=d.device)
    live = torch.ones_like(rows).bool() if psum is None else ref.get_mapping_from_psum(rows, psum)
    return (psum, weights, 1.5 if weights is not None and d.flag("factor") else None), live[:, None]


@call("quant.swiglu_forward", "quant.swiglu_forward_and_per_token_cast")
def _(d, name):
    (routing, live), limit = _routing(d), d.pick("limit", None, 1.0)
    counts = d.integers(0, 9, 4, dtype=torch.int64) if limit and d.flag("counts") else None
    x, fmt = d.rows(d.tokens, 2 * d.hidden, dtype=d.dtype), d.pick("result", "bf16", "fp32")

    def defined(result, args):
        return tree_map_only(torch.Tensor, lambda part: part[live[:, 0]], result), args

    if "cast" not in name:
        args = x, fmt, *routing, limit, counts
        return Call(
            args, lambda x, fmt, *rest: ref.swiglu_forward(x, *rest).to(str_to_dtype(fmt)), False, defined
        )
    group, options = d.pick("group", 128, 32, 64, 48), d.scale_options

    def reference(x, *rest):
        return quantize(ref.swiglu_forward(x, *routing, *rest[-2:]), "e4m3", (1, group), options)

    return Call((x, "e4m3", group, *routing, *options, limit, counts), reference, False, defined)


@call("quant.swiglu_backward", "quant.swiglu_backward_and_per_token_cast")
def _(d, name):
    (routing, live), limit, recomputes = _routing(d), d.pick("limit", None, 1.0), d.flag("recomputes")
    grad, fmt = d.rows(d.tokens, d.hidden, dtype=d.dtype), d.pick("result", "bf16", "fp32")

    def backward(x, grad, dtype):
        x_grad, *weight_grad, act = ref.swiglu_backward(x, grad, *routing, limit)
        return x_grad, *weight_grad, *[act.to(dtype)] * recomputes

    if "cast" not in name:

        def plain(x, grad, *_):
            x_grad, *rest = backward(x, grad, str_to_dtype(fmt))
            return x_grad.to(str_to_dtype(fmt)), *rest

        return Call(
            (d.rows(d.tokens, 2 * d.hidden, dtype=d.dtype), grad, fmt, *routing, limit, recomputes), plain
        )
    block, options = (1, d.pick("group", 128, 32)), d.scale_options

    def fused(x, grad, *_):
        x_grad, *rest = backward(ref.cast_back(x, "fp32", block), grad, BF16)
        data, sf = quantize(x_grad, "e4m3", block, options)
        return x_grad.to(BF16), (data, sf.masked_fill_(~live, 0)), *rest

    x = d.quantized("e4m3", block, 2 * d.hidden, PLAIN)
    return Call((x, grad, "e4m3", block[1], *routing, *options, limit, recomputes), fused)


@call("quant.norm_forward", "quant.norm_forward_and_per_token_cast")
def _(d, name):
    shape = (*d.pick("batch", (), (2,)), d.tokens, d.hidden)
    weight = d.normal(d.hidden, dtype=d.dtype) if d.flag("weight", True) else None
    residual = d.rows(*shape, dtype=d.dtype) if d.flag("residual") else None
    x, scale, with_rstd = d.rows(*shape, dtype=d.dtype), d.pick("out_scale", 1.0, 0.7), d.flag("rstd", True)

    def plain(x, weight, eps, residual, *_):
        out, rstd, z = ref.norm_forward_ref(x, weight, eps, residual, scale)
        return out, rstd if with_rstd else None, z

    if "cast" not in name:
        return Call((x, weight, 1e-6, residual, scale, None, None, with_rstd), plain)
    group, options, with_bf16 = d.pick("group", 32, 128, 24), d.scale_options, d.flag("bf16")

    def fused(x, weight, eps, fmt, group, residual, *_):
        out, rstd, z = plain(x, weight, eps, residual)
        if out.dim() == 2:
            quantized = quantize(out, fmt, (1, group), options)
        else:
            parts = zip(*(quantize(part, fmt, (1, group), options) for part in out), strict=True)
            quantized = tuple(map(torch.stack, parts))
        return quantized, out.to(BF16) if with_bf16 else None, rstd, z

    args = (
        x,
        weight,
        1e-6,
        "e4m3",
        group,
        residual,
        scale,
        *options,
        with_bf16,
        None,
        None,
        None,
        None,
        0,
        with_rstd,
    )
    return Call(args, fused)


@call("quant.norm_backward")
def _(d):
    weight = d.normal(d.hidden, dtype=d.dtype) if d.flag("weight", True) else None
    kept = d.pick("kept", None, F32, BF16) if weight is not None else None

    def reference(*args):
        x_grad, weight_grad = ref.norm_backward_ref(*args[:-1])
        if weight is None:
            return x_grad, None
        return x_grad, args[-1].add_(weight_grad) if kept else weight_grad.to(d.dtype)

    residual, scale = d.matrix() if d.flag("residual") else None, d.pick("out_scale", 1.0, 0.7)
    total = d.normal(d.hidden, dtype=kept) if kept else None
    return Call((d.matrix(), d.matrix(), weight, d.positive(d.tokens), residual, scale, total), reference)


@call("transform.apply_rotary")
def _(d):
    lead, size = (*d.pick("batch", (), (2,)), d.tokens), d.pick("size", 64, 128, 2, 20, 96)
    query = d.rows(*lead, d.pick("heads", 32, 1, 5), size, dtype=d.dtype)
    key = d.rows(*lead, heads, size, dtype=d.dtype) if (heads := d.pick("key_heads", 8, 0, 1)) else None
    kind, offset = d.pick("positions", torch.int32, torch.int64, None), d.pick("offset", 0, 3)
    positions = d.integers(0, d.tokens + 1, *lead, dtype=kind) if kind else None

    def reference(query, cache, key, positions, *options):
        for x in (query, key) if heads else (query,):
            x.copy_(ref.rotary_embedding_ref(x, *cache.chunk(2, dim=1), positions, offset, *options[:2]))

    cache = d.rows(d.tokens + 4, size, dtype=F32)
    return Call((query, cache, key, positions, d.flag("interleaved"), d.flag("conjugate"), offset), reference)


def _experts(d):
    experts = d.pick("experts", 256, 1, 7, 72, 385)
    return experts, min(d.pick("topk", 8, 1, 6, 33), experts)


@call("moe.topk_gate")
def _(d):
    experts, count = _experts(d)
    scores = d.rows(d.tokens, experts, dtype=F32)
    return Call((scores.round() if d.flag("ties") else scores, count), ref.stable_topk, exact=True)


@call("moe.normalize_weight")
def _(d):
    return Call((d.positive(d.tokens, _experts(d)[1]),), ref.normalize_weight)


@call("moe.moe_topk_gate_forward", "moe.moe_topk_gate")
def _(d, name):
    (experts, count), shared = _experts(d), d.pick("shared", 0, 1, 2)
    image, fixed, physical = d.mask("image"), d.mask("fixed"), d.flag("physical")
    given = d.integers(0, experts, d.tokens, count, dtype=torch.int64)
    args = (
        *(
            d.rows(d.tokens, experts, dtype=F32),
            count,
            shared > 0,
            shared,
            2.5,
            3,
            "sqrtsoftplus",
            d.mask("mask"),
        ),
        *(
            d.normal(experts) if d.flag("bias", True) else None,
            None if image is None else d.normal(experts),
            image,
        ),
        *(fixed, d.integers(0, 999, experts + shared, 3) if physical else None),
        d.integers(1, 4, experts + shared) if physical else None,
        given if fixed is not None or d.flag("unmapped") else None,
    )
    return Call(args, ref.moe_topk_gate_forward)


@call("moe.moe_topk_gate_backward")
def _(d):
    (experts, count), mask = _experts(d), d.mask("auxiliary")
    chosen = d.integers(-1, experts, d.tokens, count, dtype=torch.int64)
    chosen[:, 0] = chosen[:, 0].abs() % experts
    sums = None if mask is None else d.normal(2 - d.tokens % 2, experts)
    weights = d.positive(d.tokens, count), d.normal(d.tokens, count)
    args = d.positive(d.tokens, experts), chosen, *weights, 1.5, "sqrtsoftplus", mask, sums
    return Call(args, ref.moe_topk_gate_backward)
