"""The statements that programs are made of, by kind.

Holes: `{t}` any tensor, `{f}` one of floats, `{i}` of integers, `{e}` one whose values are exact, so that
a step function cannot magnify a rounding, `{w}` one that may be written, `{o}` one that does not overlap
`{w}`. A digit after the letter draws again. `{at}` holds indices, which are sometimes out of range, and
`k` is an integer argument.
"""

from typing import NamedTuple

INEXACT = 99


class Form(NamedTuple):
    """Its result needs `grows` more bits than its widest operand, or for None as many as all together.

    If it `checks` values, its result is returned: no compiler runs an operator that nothing needs.
    """

    text: str
    grows: int | None
    checks: bool


def forms(grows, *texts, checks=False):
    return [Form(text, grows, checks) for text in texts]


NUMBERS = {
    "dim": ["0", "-1"],
    "small": ["2", "3", "-1", "0", "0.5", "-2.5", "True"],
    "large": ["127", "255", "300", "-129", "40000", "1103515245", "-2147483648", "2**31", "2**40 + 1"],
    "divisor": ["2", "3", "7", "1000", "-3"],
    "integer": ["torch.int8", "torch.uint8", "torch.int16", "torch.int32", "torch.int32", "torch.int64"],
    "float": ["torch.float32", "torch.float64", "torch.float16", "torch.bfloat16"],
    "truth": ["True", "True", "False"],
    "order": ["<", "<=", "==", ">"],
}

KINDS = {
    "arithmetic": [
        *forms(2, "{t} + {t2}", "{t} - {t2}", "{t} + {small}", "-{t}", "torch.add({t}, {t2}, alpha=2)"),
        *forms(None, "{t} * {t2}", "{t} ** 2"),
        *forms(3, "{t} * {small}", "{t}.sum({dim})", "{t}.sum({dim}, keepdim=True)", "{t}.cumsum({dim})"),
        *forms(0, "{e}.abs()", "{e}.relu()", "{e}.amax({dim})", "{e} {order} {e2}", "{e}.argmax({dim})"),
        *forms(1, "torch.where({e} > 0, {t}, {t2})", "torch.maximum({e}, {e2})", "{e}.clamp(-1, 2)"),
        *forms(1, "torch.cat([{t}, {t2}], {dim})", "{t}.flip({dim})", "{t}.roll(1, {dim})", "{e}.floor()"),
        *forms(1, "F.pad({t}, (1, 0))", "{e}.sort(dim={dim}, stable=True)[0]", "{e}.sign()", "{t}.tril()"),
        *forms(INEXACT, "{f}.tanh()", "{f}.softmax({dim})", "{f} @ {f2}.t()", "{f}.mean({dim})", "{f} / 3"),
        *forms(INEXACT, "F.gelu({f})", "{f}.var({dim}, correction=0)", "F.layer_norm({e}, (4,), eps=0.1)"),
    ],
    "views": forms(
        0,
        *("{t}.t()", "{t}[1:]", "{t}[..., ::2]", "{t}[-1]", "{t}[..., 1]", "{t}[None]", "{t}.view(-1)"),
        *("{t}.reshape(-1)", "{t}.contiguous()", "{t}.detach()", "{t}.chunk(2, {dim})[1]", "{t}.diagonal()"),
        *("{t}[:1].expand_as({t})", "{t}.unfold(-1, 2, 2)", "{t}.clone()", "{t}.squeeze()", "{t}[:0]"),
        *("F.dropout({f}, training=False)", "{t}.flatten()", "{t}.to({t}.dtype)", "{t}.unbind({dim})[0]"),
    ),
    "writes": [
        *forms(2, "{w}.add_({o})", "{w}.sub_({o})", "{w}.add_({small})", "{w}.copy_({o})", "{w}.neg_()"),
        *forms(3, "{w}.mul_({small})", "{w}.zero_()", "{w}.fill_({small})", "{w}.add_({w})"),
        *forms(2, "{w}[0] = {small}", "{w}[..., 1:] = {o}[..., :-1]", "{w}[-1] += 1", "{w}[{e} > 0] = 2"),
        *forms(2, "{w}.masked_fill_({e} > 0, {small})", "torch.add({o}, 1, out={w})", "{w}.tril_()"),
        *forms(2, "torch._foreach_add_([{w}], 1)", "{w}.data.add_(1)", "{w}.copy_({w}.flip(0))"),
        *forms(None, "{w}.mul_({o})"),
        *forms(INEXACT, "{w}.tanh_()", "{w}.lerp_({o}, 0.25)"),
    ],
    "statistics": forms(
        INEXACT,
        "F.batch_norm({e}, mean, variance, training={truth}, momentum=0.5, eps=0.1)",
        "F.batch_norm({e}, mean, variance, {f}, None, {truth}, eps=0.1)",
        "F.instance_norm({e}.t()[None], mean, variance, use_input_stats={truth}, eps=0.1)",
        # Torch's kernels for these two write past the statistics if there are more channels than that.
        "torch.native_batch_norm({e}.reshape(-1, 4), None, None, mean, variance, {truth}, 0.5, 0.1)[0]",
        "torch.batch_norm_update_stats({e}.detach().reshape(-1, 4), mean, variance, 0.5)[0]",
        *("mean.clone()", "mean * 2", "variance + {f}", "mean[1:]", "mean - {f}"),
    ),
    "wrapping": [
        *forms(64, "{i} * {large}", "{i} + {large}", "{i} * {i2}", "{i} * k", "{i} + k", "{i} - {i2}"),
        *forms(64, "torch.arange(4, dtype={integer}, device=device) * {large} + {i}", "~{i}", "{i} << 5"),
        *forms(64, "torch.arange(n, dtype={integer}, device=device)[:, None] * {large}", "{i} ** 3"),
        *forms(64, "({i} * {large}) % {divisor}", "({i} * {large}) // {divisor}", "({i} * {large}).abs()"),
        *forms(64, "{i}.sum({dim}, dtype={integer})", "{i}.cumsum({dim}, dtype={integer})", "{i} ^ {i2}"),
        *forms(64, "torch.div({i}, {divisor}, rounding_mode='trunc')", "torch.maximum({i}, {i2})", "-{i}"),
        *forms(0, "{i} {order} {large}", "{i} {order} k", "{i} * {large} {order} 0", "{i} {order} {i2}"),
    ],
    "conversions": [
        *forms(0, "{e}.to({float})", "{e}.bool()", "{e}.to({e2}.dtype)", "{f}.double()"),
        *forms(16, "{e}.to({integer})", "({e}.float() * 64).to({integer})", "{e}.sum(dtype={integer})"),
        *forms(64, "{i}.to({integer})", "{i}.int().view(torch.uint8)"),
        *forms(16, "torch.empty_like({e}, dtype={integer}).copy_({e})"),
    ],
    "indices": [
        *forms(0, "{t}[..., {at}]", "{t}.index_select(-1, {at})", "{t}.take({at})", checks=True),
        *forms(0, "F.embedding({at}, {f}.t())", "{t}.gather(-1, {at}[None])", checks=True),
        *forms(0, "F.one_hot({at}, 4)", "{t}.index_fill(-1, {at}, 1)", checks=True),
        *forms(0, "{t}.scatter(-1, {at}[:1].expand(n, 1), 2)", checks=True),
        *forms(3, "{w}[..., {at}] = 1", "{w}.index_add_(-1, {at}, {o}[..., :3])", checks=True),
        *forms(INEXACT, "F.cross_entropy({f}[:3], {at})", "F.nll_loss({f}[:3], {at})", checks=True),
        *forms(INEXACT, "F.multi_margin_loss({e}[:3], {at}, margin=0.7)", checks=True),
    ],
    "checks": [
        *forms(64, "{i} // {i2}", "{i} % ({i2} | 1)", "{i} ** {small}", checks=True),
        *forms(64, "torch.full_like({i}, {large})", "{i}.masked_fill({i} > 0, {large})", checks=True),
        *forms(64, "{i}.clamp(max={large})", "F.pad({i}, (1, 1), value={large})", checks=True),
        *forms(INEXACT, "F.binary_cross_entropy({f}.sigmoid() / 2 + 0.25, {e} / 8 + 0.6)", checks=True),
        *forms(INEXACT, "F.softshrink({e}, {small})", "F.hardtanh({e}, 0, {small})", checks=True),
        *forms(INEXACT, "{t}.softmax(0)", "F.silu({t})", "F.elu({t})", "{t}.mean()", checks=True),
        *forms(INEXACT, "F.huber_loss({t}, {t2}, delta={small})", "{t}.lerp({t2}, 0.5)", checks=True),
        *forms(0, "{e}.argmin()", "{e}.ceil()", "{e}.max({dim})[0]", "{e}.abs()", checks=True),
    ],
    "sizes": [
        *forms(4, "{t} + n", "{t} * n", "{t}[: n - 1]", "{t}[n // 2 :]", "{t}[:k]"),
        *forms(4, "{t}[n - 2]", checks=True),
        *forms(
            4, "{t}.new_ones(n, 1)", "{t}.repeat(2, 1)", "{t} + 1 if k > 4 else {t} - 1", "{t}.roll(n, 0)"
        ),
        *forms(INEXACT, "{f} / n", "{f} * n**-0.5"),
    ],
    "random": forms(INEXACT, "torch.rand_like({f})", "F.dropout({f}, 0.5)", "{w}.uniform_()"),
}
WEIGHTS = {"arithmetic": 5, "views": 5, "writes": 7, "wrapping": 3, "conversions": 3, "random": 0.3}
