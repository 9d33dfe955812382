"""The converters beside torch. Many calls share one graph, which NumPy evaluates where that is enough."""

import math

import pytest
import torch
import torch.nn.functional as F

from zellige import graph
from zellige.torch_backend import report


def arithmetic(x, n):
    wide, narrow, flags = x.double(), x.bfloat16(), n > 2
    return {
        "promotion": (
            x + n,
            n / 2,
            n * 0.5,
            narrow * 0.044715,
            narrow + wide[0, 0],
            n > 2.5,
            flags + flags,
            3 - n,
        ),
        "division": ((n - 3) // 2, (n - 3) % 4, torch.div(n - 3, 2, rounding_mode="trunc"), 1 / x),
        "bits": (n & 3, n | n.flip(1), n ^ 5, ~n, ~flags, flags ^ flags[0], n.bool(), n.to(torch.uint8)),
        "powers": (x**2, x.abs() ** 0.5, x.abs() ** -0.5, x**-2, 2**x, x.abs() ** x),
        "functions": (x.expm1(), x.abs().log1p(), x.atan(), x.sinh(), x.trunc(), x.sign(), x.log().isnan()),
        "limits": (x.clamp(-0.5), x.clamp(max=x[0]), F.hardtanh(x), x.masked_fill(flags, -torch.inf).isinf()),
        "decomposed": (F.softplus(x), F.leaky_relu(x), F.hardswish(x), F.glu(x), x.lerp(x[0], 0.3)),
    }


def movement(x, n):
    return {
        "slices": (x[1:, ::2] + 1, x[-2] + 1, x[:, -50:-1] + 1, *(part + 1 for part in x.split(4, 1))),
        "joins": (
            torch.cat([x, n, x.new_zeros(0)], 1),
            torch.stack([x, -x], -1),
            x.repeat(2, 1, 2),
            x.roll(2, 1),
        ),
        "padding": (F.pad(x, (2, -1, 0, 1), value=3), x.slice_scatter(x[:, :2], 1, 3, 5), x.tril(1)),
        "ranges": (torch.arange(9, 0, -2), torch.arange(0, 1, 0.3), torch.arange(x.shape[0]) * x.shape[0]),
    }


def reductions(x, n):
    cube = x.unflatten(1, (2, 3))
    return {
        "plain": (
            n.sum(),
            (n > 2).sum(0),
            x.mean(1, True),
            cube.amax((0, 2)),
            *x.max(1),
            *x.min(0),
            n.to(torch.uint8).argmin(),
            (n > 4).any(0),
            n.all(1),
        ),
        "moments": (x.var(1), x.std(0, correction=0), x.norm(dim=1), x.softmax(0), x.log_softmax(1)),
        "norms": (
            F.layer_norm(cube, (2, 3)),
            F.rms_norm(x, (6,), x[0]),
            F.group_norm(cube, 2, x[0, :2], x[1, :2]),
        ),
        "batch norm": F.batch_norm(cube, x[0, :2], x[1, :2].exp(), x[2, :2], x[0, 2:4]),
        "products": (x @ x[0], torch.addmm(x[:, 0], x, x.T, beta=0.5, alpha=2), cube @ cube.mT),
        "images": (F.max_pool2d(x[None], 3, 2, 1), F.conv1d(cube, x[:2, :4].reshape(2, 2, 2), x[0, :2], 2)),
        "windows": (
            F.avg_pool2d(x[None], 2),
            F.avg_pool2d(cube, (2, 3), 1, 1),
            F.conv1d(cube, x[:4, :2, None].expand(4, 2, 3), x[0, :4], 2, 2),
            F.conv2d(x[None, None], cube[:, None], x[:, 0], (1, 2), (1, 0), (2, 1)),
            F.conv2d(cube[..., None], x[:4, :1, None, None], groups=2),
            F.conv2d(cube[..., None], x[:, :2, None, None]),
        ),
    }


@pytest.mark.parametrize("function", [arithmetic, movement, reductions])
def test_converters_agree_with_torch(function):
    class Calls(torch.nn.Module):
        def forward(self, x, n):
            return function(x, n)

    x, n = torch.randn(5, 6), torch.randint(6, (5, 6))
    found = graph.evaluate(
        graph.from_exported_program(torch.export.export(Calls(), (x, n))), x.numpy(), n.numpy()
    )
    expected, structure = torch.utils._pytree.tree_flatten(function(x, n))
    tensors = [graph.arrays.to_torch(array.copy()) for array in found]
    torch.testing.assert_close(structure.unflatten(tensors), structure.unflatten(expected), equal_nan=True)


def matches_eager_in_our_kernels(function, *calls, dynamic=None):
    runnable = torch.compile(function, backend="zellige", fullgraph=True, dynamic=dynamic)
    with report() as seen:
        for arguments in calls:
            torch.testing.assert_close(runnable(*arguments), function(*arguments), rtol=1e-4, atol=1e-5)
    assert seen.zellige_share == 1, str(seen)
    return seen.graphs[0].script()


def test_indexing_and_slicing_with_dynamic_shapes(device):
    def function(x, n):
        indexed = x[n[0] - 2], x[:, n[1], None], x[n, :, n[0]], x.gather(2, n[None]), x.index_select(1, n[0])
        return *indexed, torch.cat([x[1:], x[-1:] * x.shape[0]]), F.pad(x.flip(0), (1, 0)), n // 2 % 2 | n

    shapes = (3, 4, 5), (7, 5, 6)
    calls = [(torch.randn(shape, device=device), torch.randint(3, (2, 4), device=device)) for shape in shapes]
    matches_eager_in_our_kernels(function, *calls, dynamic=True)


@pytest.mark.parametrize(
    ("visible", "causal_mask"),
    [
        (lambda i, j: j <= i, '"TopLeft"'),
        (lambda i, j: i + 5 > j, '"BottomRight"'),
        (lambda i, j: (j <= i + 4) & (j > i - 2), '"BottomRight"'),
        (lambda i, j: j < i, "None"),
        (lambda i, j: j >= i, "None"),
        (lambda i, j: (i >= 0) & (j < 8), "None"),
    ],
)
def test_only_a_causal_comparison_becomes_the_causal_mask(device, visible, causal_mask):
    def attend(q, k, padding):
        mask = visible(torch.arange(5, device=device)[:, None], torch.arange(9, device=device))
        shared = k[:, :, None].expand(2, 2, 2, 9, 16).reshape(2, 4, 9, 16)
        return F.scaled_dot_product_attention(q, shared, shared, mask & padding[:, None, None])

    padding = torch.arange(9, device=device) >= torch.tensor([[0], [2]], device=device)
    q, k = torch.randn(2, 4, 5, 16, device=device), torch.randn(2, 2, 9, 16, device=device)
    script = matches_eager_in_our_kernels(attend, (q, k, padding))
    assert f"causal_mask={causal_mask}" in script and "broadcast_to" not in script


def test_running_sums_carry_from_tile_to_tile(backend):
    def function(x, mask):
        return (mask > 0).cumsum(1) - 1, x.cumsum(0)

    x, mask = torch.randn(3, 5, 2, device=backend.device), torch.randn(3, 600, device=backend.device)
    matches_eager_in_our_kernels(function, (x, mask))


def test_floats_that_follow_from_dynamic_sizes(device):
    def function(x):
        return x / math.sqrt(x.shape[1]) + x.shape[0] ** -0.5, x > 2 / x.shape[1]

    calls = [(torch.randn(shape, device=device),) for shape in ((3, 5), (4, 9))]
    matches_eager_in_our_kernels(function, *calls, dynamic=True)


def test_arithmetic_on_a_constant_that_is_left_on_the_cpu(device):
    def function(x):
        return x.exp() / (torch.tensor(x.shape[1], dtype=torch.float32) * 3).sqrt().to(x.dtype)

    matches_eager_in_our_kernels(function, (torch.randn(3, 5, device=device, dtype=torch.float64),))


def test_floats_that_dynamo_leaves_open(device):
    def function(x, shift, scale):
        return F.scaled_dot_product_attention(x + shift, x, x, scale=scale)

    x = torch.randn(1, 1, 5, 16, device=device)
    torch._dynamo.mark_static(x)
    script = matches_eager_in_our_kernels(
        function, (x, 0.5, 0.3), (x, -2.5, 0.3), (x, 0.5, 0.7), dynamic=True
    )
    assert "attention" in script


@pytest.mark.skipif(
    torch.ops.aten._transformer_encoder_layer_fwd.default not in torch._decomp.meta_table,
    reason="this version of Dynamo cannot trace the layer",
)
@torch.no_grad()
def test_torchs_fused_transformer_layers_are_taken_apart(device):
    layers = [
        torch.nn.TransformerEncoderLayer(16, 2, 16, 0, *kind, batch_first=True, device=device).eval()
        for kind in (("relu",), ("gelu",))
    ]
    layers[1].norm_first = True

    def function(x, padding, later):
        x = layers[1](layers[0](x, src_key_padding_mask=padding), later)
        return layers[0].self_attn(x, x, x, padding, attn_mask=later)

    places = torch.arange(6, device=device)
    x, padding = torch.randn(2, 6, 16, device=device), torch.stack([places > 3, places > 5])
    matches_eager_in_our_kernels(function, (x, padding, places > places[:, None]), dynamic=True)


@torch.no_grad()
def test_a_write_that_no_alias_sees_is_fused(device):
    def function(x, weight):
        y = (x @ weight).transpose(0, 1)
        y += 1
        return y.relu_()[1:], torch.zeros_like(x).masked_fill_(x > 0, 2).view(-1).mul_(3)

    matches_eager_in_our_kernels(function, (torch.randn(2, 3, 4, device=device), torch.eye(4, device=device)))


def test_operands_that_torch_takes_and_our_operator_refuses():
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, weight=x, eps=0.1)

    args = torch.randn(1, 4), torch.randn(4), torch.rand(4)
    torch.testing.assert_close(torch.compile(function, backend="zellige")(*args), function(*args))
