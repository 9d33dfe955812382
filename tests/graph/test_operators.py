"""Each operator: its NumPy reference against torch, its printout, and its kernels against the reference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph_programs import assert_close, function_of, on_device, random_arrays

from zellige import graph
from zellige.graph import R

f32 = "float32"


def attention(q, k, v, bias=None, **options):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True, **options).transpose(1, 2)


def bottom_right(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


# name: (operands, the graph, the same in torch). A string dimension is a symbol.
CASES = {
    "arithmetic": (
        [("n", 5), (5,), ("n", 1)],
        lambda a, b, c: (a + b) * c - a / (R.abs(b) + R.const(1.0)) + -a,
        lambda a, b, c: (a + b) * c - a / (b.abs() + 1) + -a,
    ),
    "functions": (
        [(3, 7)],
        lambda x: (
            R.exp(x) + R.tanh(x) + R.sigmoid(x) + R.erf(x) + R.sin(x) * R.cos(x) + R.square(x),
            R.log(R.abs(x)) + R.sqrt(R.abs(x)) + R.rsqrt(R.abs(x)) + R.power(R.abs(x), x),
        ),
        lambda x: (
            x.exp() + x.tanh() + x.sigmoid() + x.erf() + x.sin() * x.cos() + x.square(),
            x.abs().log() + x.abs().sqrt() + x.abs().rsqrt() + x.abs() ** x,
        ),
    ),
    "activations": (
        [(40,)],
        lambda x: R.nn.relu(x) + R.nn.gelu(x) * R.nn.gelu_tanh(x) - R.nn.silu(x),
        lambda x: F.relu(x) + F.gelu(x) * F.gelu(x, approximate="tanh") - F.silu(x),
    ),
    "steps": (
        [(9, 4), (4,)],
        lambda x, y: (
            R.floor(x) + R.ceil(y) + R.round(x) + R.clip(x, -0.5, 1) + R.maximum(x, y) * R.minimum(x, y)
        ),
        lambda x, y: x.floor() + y.ceil() + x.round() + x.clamp(-0.5, 1) + x.maximum(y) * x.minimum(y),
    ),
    "comparisons": (
        [(6, 5), (5,)],
        lambda x, y: (
            R.where(R.logical_or(x < y, R.logical_and(x >= -y, R.logical_not(R.equal(x, y)))), x, y),
            R.not_equal(x > y, x <= -y),
        ),
        lambda x, y: (torch.where((x < y) | ((x >= -y) & ~(x == y)), x, y), (x > y) != (x <= -y)),
    ),
    "integers": (
        [((7, 3), "int32"), ((3,), "int32")],
        lambda a, b: (a * b - a / (b * b + R.const(1)), R.sum(a, 0), R.astype(a, "int8"), R.max(a)),
        lambda a, b: (
            a * b - a.div(b * b + 1, rounding_mode="trunc"),
            a.sum(0).int(),
            a.to(torch.int8),
            a.max(),
        ),
    ),
    "views": (
        [("n", 4, 6)],
        lambda x: R.squeeze(R.expand_dims(R.reshape(R.permute_dims(x, [2, 0, 1]), [3, -1]), [0, -1]), 0),
        lambda x: x.permute(2, 0, 1).reshape(3, -1)[..., None],
    ),
    "slices": (
        [("n", 9)],
        lambda x: (
            R.strided_slice(x, [0, -1], [1, 7], [100, -100], [2, -3]),
            R.strided_slice(x, [0], [-2], [99]),
        ),
        lambda x: (x[1:100:2].flip(1)[:, 1::3], x[-2:]),
    ),
    "concat": (
        [("n", 3), ("m", 3), (2, 3)],
        lambda a, b, c: (R.concat([a, b, c]), R.concat([a, -a], axis=-1)),
        lambda a, b, c: (torch.cat([a, b, c]), torch.cat([a, -a], -1)),
    ),
    "split": (
        [("n", 10)],
        lambda x: (*R.split(x, 3, 1), R.split(x, [2], 0)[1]),
        lambda x: (*x.split(4, 1), x[2:]),
    ),
    "repeats": (
        [("n", 1, 2)],
        lambda x: (R.repeat(x, 3, 0), R.repeat(x, 2), R.broadcast_to(x, [2, x.struct_info.shape[0], 4, 2])),
        lambda x: (x.repeat_interleave(3, 0), x.repeat_interleave(2), x.expand(2, -1, 4, 2)),
    ),
    "made": (
        [("n", 4)],
        lambda x: (
            R.arange(1, x.struct_info.shape[0] * 2, 2),
            R.tril(x + R.ones([4], f32)) + R.triu(R.full([4, 4], 2.0, f32), 1) @ R.zeros([4], f32),
        ),
        lambda x: (torch.arange(1, len(x) * 2, 2), (x + 1).tril()),
    ),
    "take": (
        [(10, "n", 3), ((2, 4), "int64")],
        lambda x, i: (R.take(x, i, 0), R.take(R.exp(x), 1, -1)),
        lambda x, i: (x[i], x.exp()[..., 1]),
    ),
    "reductions": (
        [(3, "n", 6)],
        lambda x: (R.sum(x, 1), R.mean(x, [0, 2], keepdims=True), R.min(x), R.variance(x, -1)),
        lambda x: (x.sum(1), x.mean((0, 2), True), x.min(), x.var(-1, correction=0)),
    ),
    "argmax": (
        [("n", 37)],
        lambda x: (R.argmax(R.round(x), 1), R.argmax(x), R.argmax(x, 0, keepdims=True)),
        lambda x: (x.round().argmax(1), x.argmax(), x.argmax(0, True)),
    ),
    "softmax": (
        [(2, "n", 20)],
        lambda x: (R.nn.softmax(x), R.nn.softmax(x, 1), R.nn.log_softmax(R.permute_dims(x, [0, 2, 1]))),
        lambda x: (x.softmax(-1), x.softmax(1), x.mT.log_softmax(-1)),
    ),
    "norms": (
        [("n", 3, 40), (40,), (40,), (3, 40)],
        lambda x, g, b, w: (
            R.nn.layer_norm(x, g, b, -1),
            R.nn.rms_norm(x, g),
            R.nn.rms_norm(x, w, [1, 2], 0.1),
        ),
        lambda x, g, b, w: (
            F.layer_norm(x, [40], g, b),
            F.rms_norm(x, [40], g, 1e-5),
            F.rms_norm(x, [3, 40], w, 0.1),
        ),
    ),
    "linear": (
        [(2, "n", 24), (40, 24), (40,)],
        lambda x, w, b: R.nn.relu(R.linear(x, w, b)),
        lambda x, w, b: F.linear(x, w, b).relu(),
    ),
    "batched_matmul": (
        [(2, 1, 9, "n"), (3, "n", 7)],
        R.matmul,
        torch.matmul,
    ),
    "vector_matmul": (
        [(6,), (6, 6)],
        lambda v, m: (v @ m, R.permute_dims(m) @ v, v @ v),
        lambda v, m: (v @ m, m.T @ v, v @ v),
    ),
    "wide_matmul": (
        [((5, 8), "int8"), ((8, 3), "int8"), ((3, 5), "float64")],
        lambda a, b, c: (R.matmul(a, b, "int32"), c @ R.permute_dims(c)),
        lambda a, b, c: (a.int() @ b.int(), c @ c.T),
    ),
    "half_matmul": (
        [(("n", 32), "bfloat16"), ((32, 16), "bfloat16")],
        lambda a, b: (R.matmul(a, b, f32), R.nn.silu(a @ b)),
        lambda a, b: (a.float() @ b.float(), F.silu(a @ b)),
    ),
    "attention": (
        [(2, "n", 4, 16), (2, "m", 2, 16), (2, "m", 2, 8)],
        lambda q, k, v: R.nn.attention(q, k, v, causal_mask="BottomRight"),
        lambda q, k, v: attention(q, k, v, bottom_right(q.shape[1], k.shape[1])),
    ),
    "biased_attention": (
        [(1, "n", 2, 8), (2, 1, "n")],
        lambda x, bias: R.nn.attention(x, x, x, R.tanh(bias), 0.3),
        lambda x, bias: attention(x, x, x, bias.tanh()[None], scale=0.3),
    ),
    "attention_with_symbolic_heads": (
        [(1, 5, 2, "n")],
        lambda x: R.nn.attention(x, x, x, causal_mask="TopLeft"),
        lambda x: attention(x, x, x, is_causal=True),
    ),
    "conv2d": (
        [("n", 4, 9, 8), (6, 2, 3, 2)],
        lambda x, w: R.nn.conv2d(x, w, (2, 1), (1, 2), (1, 2), groups=2),
        lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2),
    ),
    "other_convolutions": (
        [(2, 4, "n"), (6, 2, 3), (1, 2, 4, 5, 3), (3, 2, 2, 3, 1)],
        lambda x, w, y, v: (R.nn.conv1d(x, w, 2, 1, groups=2), R.nn.conv3d(y, v, (1, 2, 1), 1)),
        lambda x, w, y, v: (F.conv1d(x, w, None, 2, 1, groups=2), F.conv3d(y, v, None, (1, 2, 1), 1)),
    ),
    "transposed_convolutions": (
        [(2, 4, "n"), (4, 3, 5), (1, 2, 4, 5), (2, 3, 2, 3)],
        lambda x, w, y, v: (
            R.nn.conv1d_transpose(x, w, 3, 2, 1, groups=2),
            R.nn.conv2d_transpose(y, v, (3, 2), (0, 1), (2, 0), (1, 2)),
        ),
        lambda x, w, y, v: (
            F.conv_transpose1d(x, w, None, 3, 2, 1, 2),
            F.conv_transpose2d(y, v, None, (3, 2), (0, 1), (2, 0), 1, (1, 2)),
        ),
    ),
    "pooling": (
        [(2, 3, "n", 8)],
        lambda x: (
            R.nn.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            R.nn.avg_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True),
            R.nn.avg_pool1d(R.reshape(x, [0, 0, -1]), 30, 4, 2, count_include_pad=True),
            R.nn.adaptive_avg_pool2d(x, (3, 4)),
        ),
        lambda x: (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (3, 2), (2, 3), 1, True, False),
            F.avg_pool1d(x.flatten(2), 30, 4, 2),
            F.adaptive_avg_pool2d(x, (3, 4)),
        ),
    ),
    "padding": (
        [(2, "n", 6)],
        lambda x: [R.nn.pad(x, [0, 0, 3, 1, 0, 2], m, 1.5) for m in ("constant", "reflect", "circular")],
        lambda x: [F.pad(x, [0, 2, 3, 1], *m) for m in (("constant", 1.5), ["reflect"], ["circular"])],
    ),
    "resizing": (
        [(1, 2, "n", 6)],
        lambda x: (
            R.image.resize2d(x, (9, 4)),
            R.image.resize2d(x, 8, None, "NCHW", "cubic", "align_corners"),
            R.image.resize2d(x, (10, 3), None, "NCHW", "nearest_neighbor", "asymmetric", "floor"),
        ),
        lambda x: (
            F.interpolate(x, (9, 4), mode="bilinear"),
            F.interpolate(x, 8, mode="bicubic", align_corners=True),
            F.interpolate(x, (10, 3)),
        ),
    ),
    "batch_and_group_norms": (
        [("n", 6, 5), (6,), (6,)],
        lambda x, g, b: (
            *R.nn.batch_norm(x, g, b, b, g * g, 1, momentum=1.0),
            R.nn.batch_norm(x, g, b, b, g * g, 1, training=False)[0],
            R.nn.group_norm(x, g, b, 2, 1, [2]),
        ),
        lambda x, g, b: (
            F.batch_norm(x, None, None, g, b, True),
            *torch.var_mean(x, (0, 2), correction=0)[::-1],
            F.batch_norm(x, b, g * g, g, b),
            F.group_norm(x, 2, g, b),
        ),
    ),
    "gathers": (
        [(10, 10, "n"), ((4, 3, 2), "int64")],
        lambda x, i: (R.gather_elements(x, i, 1), R.gather_nd(x, i), R.flip(R.tile(x, [2, 1]), 2)),
        lambda x, i: (x.gather(1, i % 10), x[i[..., 0], i[..., 1]], x.tile(2, 1).flip(2)),
    ),
    "scatters": (
        [(10, "n"), ((30, 1), "int64"), (30, "n")],
        lambda x, i, y: (
            R.scatter_nd(x, i, y, "add"),
            R.scatter_elements(x, R.broadcast_to(i, y.struct_info.shape), y, 0, "max"),
            R.scatter_elements(x, R.argsort(x, 0), x),
        ),
        lambda x, i, y: (
            x.index_add(0, i[:, 0] % 10, y),
            x.scatter_reduce(0, i.expand_as(y) % 10, y, "amax"),
            x.scatter(0, x.argsort(0), x),
        ),
    ),
    "scans": (
        [("n", "m")],
        lambda x: (R.cumsum(R.abs(x), 1), R.cumprod(x, 0, exclusive=True), R.prod(x, 0)),
        lambda x: (x.abs().cumsum(1), F.pad(x[:-1], (0, 0, 1, 0), value=1).cumprod(0), x.prod(0)),
    ),
    "sorting": (
        [("n", "m")],
        lambda x: (R.argsort(R.round(x), 1, True, "int64"), R.sort(x, 0), *R.topk(x, 3, dtype="int64")),
        lambda x: (x.round().argsort(dim=1, descending=True, stable=True), x.sort(0)[0], *x.topk(3)),
    ),
    "einsum": (
        [(2, "n", 3, "n"), (2, 3, 4), (4,)],
        lambda x, y, z: (R.einsum([x, y, z], "...iji,...jk,k->i..."), R.einsum([y, y], "bij,bkj")),
        lambda x, y, z: (torch.einsum("...iji,...jk,k->i...", x, y, z), torch.einsum("bij,bkj", y, y)),
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    operands, body, in_torch = CASES[request.param]
    return function_of(operands, body), in_torch


def test_the_reference_agrees_with_torch(case):
    function, in_torch = case
    arrays = random_arrays(function, n=5, m=8)
    assert_close(graph.evaluate(function, *arrays), in_torch(*on_device(arrays, "cpu")))


def test_the_printout_parses_back(case):
    graph.assert_structural_equal(graph.from_source(case[0].script()), case[0])


def test_one_build_agrees_with_the_reference_at_several_sizes(case, device):
    function, _ = case
    built = graph.build(function)
    for n, m in (5, 8), (7, 300):
        arrays = random_arrays(function, n=n, m=m)
        assert_close(built(*on_device(arrays, device)), graph.evaluate(function, *arrays))


@pytest.mark.parametrize(
    "name", ["concat", "take", "softmax", "norms", "half_matmul", "biased_attention", "scatters", "sorting"]
)
@pytest.mark.parametrize("backend", ["simulator"], indirect=True)
def test_the_gpu_kernels_agree_on_the_simulator(name, backend):
    function = function_of(*CASES[name][:2])
    arrays = random_arrays(function, n=3, m=4)
    assert_close(graph.build(function, backend.name)(*arrays), graph.evaluate(function, *arrays))


@pytest.mark.parametrize("name", ["arithmetic", "concat", "linear", "reductions", "attention"])
def test_a_size_of_zero_gives_empty_results(name, device):
    function = function_of(*CASES[name][:2])
    arrays = random_arrays(function, n=0, m=2)
    assert_close(graph.build(function)(*on_device(arrays, device)), graph.evaluate(function, *arrays))


def test_nan_survives_maxima_and_relu(device):
    function = function_of([(2, 3)], lambda x: (R.max(x, 1), R.nn.relu(x), R.minimum(x, -x), R.argmax(x, 1)))
    x = torch.tensor([[1, np.nan, 3], [-np.inf, -1, -2]])
    assert_close(graph.build(function)(x.to(device)), (x.amax(1), x.relu(), x.minimum(-x), x.argmax(1)))


def test_a_long_sum_is_split_and_a_long_row_is_swept(device):
    function = function_of([(2, 70_000)], lambda x: (R.mean(x), R.nn.softmax(x)))
    (x,) = random_arrays(function)
    assert_close(graph.build(function)(*on_device([x], device)), graph.evaluate(function, x))
