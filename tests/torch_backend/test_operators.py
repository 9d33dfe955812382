"""The converters beside torch. Many calls share one graph, which NumPy evaluates where that is enough."""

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
