"""The calls of `mhc`, `engram` and `modeling`."""

import torch

from library_calls.draw import BF16, F32, Call, call, gradients, overwrite
from zellige.kernels import torch as ref


def _wide(d, *lead):
    return d.normal(*lead, d.tokens, d.streams, d.hidden, dtype=BF16)


def _narrow(d, *lead):
    return d.normal(*lead, d.tokens, d.hidden, dtype=BF16)


def _mixes(d):
    return d.streams * (d.streams + 2)


def _sections(d):
    return [d.normal(d.tokens, width) for width in (d.streams, d.streams, d.streams**2)]


@call("mhc.expand_to_mhc_fwd")
def _(d):
    return Call(
        (_narrow(d), _wide(d)), lambda x, o: overwrite([o], [ref.expand_to_mhc_ref(x, d.streams)]), True
    )


@call("mhc.expand_to_mhc_bwd")
def _(d):
    return Call((_wide(d), _narrow(d)), lambda grad, x_grad: overwrite([x_grad], [grad.float().sum(1)]))


@call("mhc.mhc_fn_normw_merge_fwd")
def _(d):
    shape = _mixes(d), d.streams * d.hidden
    args = d.normal(*shape), d.normal(shape[1]), d.normal(*shape)
    return Call(args, lambda fn, weight, out: overwrite([out], [fn * weight]), exact=True)


@call("mhc.mhc_fn_normw_merge_bwd")
def _(d):
    def reference(fn, weight, grad, fn_grad, weight_grad):
        fn_grad += grad * weight
        weight_grad += (grad * fn).sum(0)

    shape = _mixes(d), d.streams * d.hidden
    return Call(tuple(d.normal(*shape[-rank:]) for rank in (2, 1, 2, 2, 1)), reference)


def _normalized(products, squares):
    return (products * torch.rsqrt(squares / 1024 + 1e-6)[..., None]).sum(1)


@call("mhc.mhc_reduce_partials_and_rmsnorm_fwd")
def _(d):
    def reference(products, squares, *rest):
        overwrite(rest[:3], (products.sum(0), squares.sum(0), _normalized(products.sum(0), squares.sum(0))))

    splits, shape = d.pick("splits", 16, 1, 3), (d.tokens, d.pick("groups", 1, 2), _mixes(d))
    outs = d.normal(*shape), d.normal(*shape[:2]), d.normal(d.tokens, _mixes(d))
    return Call(
        (d.normal(splits, *shape), d.positive(splits, *shape[:2]), *outs, 1024, 1e-6, splits), reference
    )


@call("mhc.mhc_reduce_partials_and_rmsnorm_bwd")
def _(d):
    def reference(grad, products, squares, *rest):
        overwrite(rest[:2], gradients(_normalized, (products, squares), grad))

    shape = d.tokens, d.pick("groups", 1, 2), _mixes(d)
    saved = d.normal(*shape), d.positive(*shape[:2])
    return Call((d.normal(d.tokens, _mixes(d)), *saved, *map(torch.clone, saved), 1024, 1e-6), reference)


def _split(d, x, scale, base):
    return tuple(
        part.flatten(1) for part in ref.mhc_pre_split_mixes_ref(x, scale, base, d.streams, 2.0, 0.01)
    )


@call("mhc.mhc_pre_split_mixes_fwd")
def _(d):
    args = d.normal(d.tokens, _mixes(d)), d.normal(3), d.normal(_mixes(d)), *_sections(d), 2.0, 0.01
    return Call(args, lambda *args: overwrite(args[3:6], _split(d, *args[:3])))


@call("mhc.mhc_pre_split_mixes_bwd")
def _(d):
    def reference(*args):
        overwrite(args[7:10], gradients(lambda *inputs: _split(d, *inputs), (args[3], *args[5:7]), args[:3]))

    x, scale, base = inputs = d.normal(d.tokens, _mixes(d)), d.normal(3), d.normal(_mixes(d))
    post = _split(d, *inputs)[1].contiguous()
    return Call((*_sections(d), x, post, scale, base, *map(torch.clone, inputs), 2.0), reference)


@call("mhc.mhc_head_compute_mix_fwd")
def _(d):
    args = (
        d.normal(d.tokens, d.streams),
        d.normal(1),
        d.normal(d.streams),
        d.normal(d.tokens, d.streams),
        0.01,
    )
    return Call(args, lambda *args: overwrite([args[3]], [ref.mhc_head_compute_mix_ref(*args[:3], 0.01)]))


@call("mhc.mhc_head_compute_mix_bwd")
def _(d):
    def reference(grad, *args):
        x_grad, *sums = gradients(lambda *inputs: ref.mhc_head_compute_mix_ref(*inputs, 0.0), args[:3], grad)
        overwrite([args[3], *(partial.zero_()[0] for partial in args[4:6])], [x_grad, *sums])

    workers, shape = d.pick("workers", 132, 1, 3), (d.tokens, d.streams)
    outs = d.normal(*shape), d.normal(workers, 1), d.normal(workers, d.streams)
    args = d.normal(*shape), d.normal(*shape), d.normal(1), d.normal(d.streams), *outs, workers
    return Call(args, reference, defined=lambda _, args: (args[:5], torch.cat(args[5:7], dim=1).sum(0)))


@call("mhc.mhc_sinkhorn_fwd", "mhc.mhc_sinkhorn_bwd")
def _(d, name):
    repeat = d.pick("repeat", 20, 1, 3)
    first, second, third = (d.normal(d.tokens, d.streams, d.streams) for _ in range(3))

    def forward(x):
        return ref.sinkhorn_normalize_ref(x, repeat, 1e-3)

    if name.endswith("fwd"):
        return Call((first, second, repeat, 1e-3), lambda x, out, *_: overwrite([out], [forward(x)]))
    args = first, second, third, repeat, 1e-3
    return Call(args, lambda grad, x, out, *_: overwrite([out], gradients(forward, [x], grad)))


@call("mhc.mhc_pre_apply_mix_fwd")
def _(d):
    args = _wide(d), d.normal(d.tokens, d.streams), _narrow(d)
    return Call(args, lambda x, mix, out: overwrite([out], [ref.mhc_pre_apply_mix_ref(x, mix[..., None])]))


@call("mhc.mhc_pre_apply_mix_bwd")
def _(d):
    def reference(grad, x, mix, x_grad):
        x_grad.copy_(x_grad + mix[..., None] * grad[:, None])
        return (x.float() * grad[:, None]).sum(2)

    return Call((_narrow(d), _wide(d), d.normal(d.tokens, d.streams), _wide(d)), reference)


def _post_inputs(d, *lead):
    mixes = (d.normal(*lead, d.tokens, d.streams, width) for width in (1, d.streams))
    return _narrow(d, *lead), d.rows(*lead, d.tokens, d.streams, d.hidden), *mixes


@call("mhc.mhc_post_fwd")
def _(d):
    return Call(_post_inputs(d, d.pick("batch", 1, 2)), ref.mhc_post_ref)


@call("mhc.mhc_post_bwd")
def _(d):
    def reference(x, residual, post, comb, grad):
        grad, streams = grad.float(), torch.cat((x[:, :, None], residual), dim=2).float()
        mixes = torch.cat((post.mT, comb), dim=2)
        by_stream = (mixes[..., None] * grad[:, :, None]).sum(3).to(BF16)
        by_mix = (streams[:, :, :, None] * grad[:, :, None]).sum(4)
        return by_stream[:, :, 0], by_stream[:, :, 1:], by_mix[:, :, :1].mT, by_mix[:, :, 1:]

    batch = d.pick("batch", 1, 2)
    return Call((*_post_inputs(d, batch), _wide(d, batch)), reference)


@call("mhc.mhc_pre_big_fuse_fwd")
def _(d):
    splits, repeat = d.pick("splits", 16, 1, 3), d.pick("repeat", 20, 1, 3)

    def reference(products, squares, scale, base, residual, *outs):
        x = products.sum(0) * torch.rsqrt(squares.sum(0) / (d.streams * d.hidden) + 1e-6)[:, None]
        pre, post, comb = ref.mhc_pre_split_mixes_ref(x, scale, base, d.streams, 2.0, 0.01)
        balanced = ref.sinkhorn_normalize_ref(comb, repeat, 1e-3)
        overwrite(outs[:3], (post, balanced, ref.mhc_pre_apply_mix_ref(residual, pre)))

    partials = d.normal(splits, d.tokens, _mixes(d)), d.positive(splits, d.tokens) * d.hidden
    tensors = *partials, d.normal(3), d.normal(_mixes(d)), _wide(d), *_sections(d)[1:], _narrow(d)
    return Call((*tensors, 1e-6, 0.01, 1e-3, 2.0, repeat, splits), reference)


@call("mhc.mhc_multilayer_recompute")
def _(d):
    def reference(residual, pres, outputs, posts, combs, inputs, residuals):
        for layer, pre in enumerate(pres):
            inputs[layer].copy_(ref.mhc_pre_apply_mix_ref(residual, pre))
            if layer < len(outputs):
                residual = residuals[layer].copy_(
                    ref.mhc_post_ref(outputs[layer], residual, posts[layer], combs[layer])
                )

    def mixes(count, width):
        # Quarters keep every sum exact, so that no rounding difference is passed from layer to layer.
        return [d.integers(-2, 3, 1, d.tokens, d.streams, width) / 4 for _ in range(count)]

    layers = d.pick("layers", 4, 1, 2, 9)
    posts = layers - d.flag("open_end", True)
    outputs, inputs = ([_narrow(d, 1) for _ in range(count)] for count in (posts, layers))
    lists = mixes(layers, 1), outputs, mixes(posts, 1), mixes(posts, d.streams), inputs
    return Call((_wide(d, 1), *lists, [_wide(d, 1) for _ in range(posts)]), reference)


@call("engram.engram_hash")
def _(d):
    layers, length, tables = d.pick("layers", 2, 1), d.pick("length", 3, 2, 5), d.pick("tables", 8, 1, 3)
    sizes = d.integers(1, 10**6, layers, length - 1, tables)
    multipliers = d.integers(-(2**62) if d.flag("wraps") else 0, 2**44, layers, length, dtype=torch.int64)
    args = (
        d.integers(0, 10**5, d.tokens, length),
        multipliers,
        sizes,
        ref.make_offsets(sizes),
        d.mask("image"),
    )
    return Call(args, ref.engram_hash_ref, exact=True)


def _weights(d, dtype=BF16):
    return [d.normal(d.streams, d.hidden, dtype=dtype) for _ in range(2)]


@call("engram.fused_weight")
def _(d):
    return Call(tuple(_weights(d)), lambda a, b: a.float() * b, exact=True)


def _gate_inputs(d):
    return _wide(d), d.normal(d.tokens, d.streams + 1, d.hidden, dtype=BF16), _weights(d, F32)[0]


def _gate(x, kv, weight, mask, limit=1e-2):
    return ref.engram_gate_ref(x, kv, weight, torch.ones_like(weight), limit, 1e-6, True, mask)


@call("engram.engram_gate_fwd")
def _(d):
    mask, inplace = d.mask("image"), d.flag("inplace")
    saves = not inplace and d.flag("saves", True)

    def reference(x, kv, weight, *_):
        output, *saved = _gate(x, kv, weight, mask)
        return x.copy_(output) if inplace else output, *(saved if saves else [None] * 4)

    return Call((*_gate_inputs(d), 1e-6, 1e-2, saves, mask, inplace), reference)


@call("engram.engram_gate_bwd")
def _(d):
    def reference(grad, x, kv, weight, *_):
        *grads, by_weight = gradients(lambda *inputs: _gate(*inputs, mask)[0], (x, kv, weight), grad)
        return *grads, by_weight[None]

    mask, inputs = d.mask("image"), _gate_inputs(d)
    saved = [t if mask is None else t.masked_fill(mask[:, None], torch.nan) for t in _gate(*inputs, mask)[1:]]
    args = _wide(d), *inputs, *saved, 1e-2, mask
    return Call(args, reference, defined=lambda result, args: (result[:2], result[2].sum(0), args))


@call("modeling.engram.engram_gate")
def _(d):
    def reference(x, kv, *rest):
        return ref.engram_gate_ref(x, kv.unflatten(1, (d.streams + 1, -1)), *rest[:4], False, rest[4])

    kv = d.normal(d.tokens, (d.streams + 1) * d.hidden, dtype=BF16)
    return Call((_wide(d), kv, *_weights(d), 1e-2, 1e-6, d.mask("image")), reference)


@call("engram.grad_w_reduce")
def _(d):
    def reference(partial, first, second, first_grad, second_grad):
        first_grad += partial.sum(0) * second
        second_grad += partial.sum(0) * first

    partial = d.normal(d.pick("workers", 132, 1, 3), d.streams, d.hidden)
    return Call((partial, *_weights(d), *_weights(d, F32)), reference)


@call("engram.engram_sinkhorn_momentum_update")
def _(d):
    tensors = (d.normal(d.tokens * d.hidden, dtype=dtype) for dtype in (d.dtype, d.pick("kept", F32, BF16)))
    return Call((*tensors, 0.95, d.flag("nesterov", True)), ref.engram_sinkhorn_momentum_update_ref)


def _scaled_matrix(d):
    rows = d.tokens * d.pick("rows_per_token", 1)
    return d.rows(rows, d.hidden, dtype=F32), d.positive(rows), d.positive(d.hidden), 1e-3


@call("engram.engram_sinkhorn_step")
def _(d):
    def reference(matrix, row_scale, col_scale, eps):
        squares = torch.empty_like(col_scale)
        return ref.engram_sinkhorn_step_ref(matrix, row_scale, col_scale, squares, eps), squares[None]

    return Call(
        _scaled_matrix(d), reference, defined=lambda result, args: (result[0], result[1].sum(0), args)
    )


@call("engram.engram_sinkhorn_step_reduce")
def _(d):
    args = d.positive(d.pick("workers", 396, 1, 70), d.hidden), d.normal(d.hidden)
    return Call(args, lambda partial, out: overwrite([out], [partial.sum(0)]))


@call("engram.engram_sinkhorn_finalize")
def _(d):
    return Call((*_scaled_matrix(d), 16.0), ref.engram_sinkhorn_finalize_ref)
