"""Random graphs print and parse back, and compute the same before and after the stock rules and fusion."""

import random

import numpy as np
import pytest
from graph_programs import function_of, on_device, random_arrays

from zellige import graph
from zellige.graph import R, stock


def shape_of(x):
    return list(x.struct_info.dims)


def constant(rng, *shape):
    return R.const(np.random.default_rng(rng.randrange(99)).uniform(-1, 1, shape), "float32")


def reshaped(rng, x):
    shape = shape_of(x)
    axis = rng.randrange(len(shape))
    if isinstance(shape[axis], int) and shape[axis] % 2 == 0 and len(shape) < 4:
        return R.reshape(x, [*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :]])
    return R.reshape(x, [*shape[:axis], -1])


def norm(rng, x):
    x = x - R.mean(x, -1, True) if rng.random() < 0.5 else x
    weight = constant(rng, *shape_of(x)[-1:])
    return x * R.rsqrt(R.mean(x * x, -1, True) + R.const(0.1)) * weight + weight


def attention(rng, x, other):
    scores = x @ R.permute_dims(other, [*range(len(shape_of(other)) - 2), -1, -2]) * R.const(0.3)
    if rng.random() < 0.5:
        scores += R.triu(R.full(shape_of(scores)[-2:], -np.inf, "float32"), rng.choice([1, 2]))
    return R.nn.softmax(scores) @ other


def projections(rng, x):
    a, b, c = (R.linear(x, constant(rng, 4, shape_of(x)[-1])) for _ in range(3))
    return R.nn.silu(a) * b + c if rng.random() < 0.5 else a * R.sigmoid(a) * b


def random_step(rng, x, other):
    rank = len(shape_of(x))
    axis = rng.randrange(rank)
    steps = [
        lambda: rng.choice([R.tanh, R.nn.relu, R.negative, R.sin, R.nn.gelu_tanh])(x),
        lambda: rng.choice([R.add, R.subtract, R.multiply, R.maximum])(x, other),
        lambda: x + other,
        lambda: R.permute_dims(x, rng.sample(range(rank), rank)),
        lambda: reshaped(rng, x),
        lambda: R.strided_slice(
            x, [axis], *rng.choice([([1], [99], [1]), ([0], [3], [2]), ([-1], [-99], [-1])])
        ),
        lambda: R.concat([x, other], axis),
        lambda: R.split(x, 2, axis)[0],
        lambda: rng.choice([R.sum, R.mean, R.max])(x, axis, keepdims=rank == 1 or rng.random() < 0.7),
        lambda: x - R.max(x, axis, keepdims=True),
        lambda: R.nn.softmax(x, axis),
        lambda: R.repeat(x, 2, axis),
        lambda: R.tril(x, rng.randrange(-1, 2)),
        lambda: R.take(x, R.const([0, -1, 0]), axis),
        lambda: R.tanh(x @ other),
        lambda: x @ constant(rng, shape_of(x)[-1], 6),
        lambda: norm(rng, x),
        lambda: attention(rng, x, other),
        lambda: projections(rng, x),
    ]
    return rng.choice(steps)()


def random_function(seed, length=10):
    rng = random.Random(seed)

    def body(*values):
        values = list(values)
        while len(values) < 3 + length:
            try:
                with graph.dims.assumptions() as unproved:
                    value = random_step(rng, rng.choice(values[-3:]), rng.choice(values))
                    shape = value.struct_info.dims
            except (TypeError, ValueError, IndexError):
                continue
            if shape and not unproved and not any(isinstance(dim, int) and dim == 0 for dim in shape):
                values.append(value)
        return values[-1], *rng.sample(values, 2)

    rows = rng.choice(["n", "n", 5, 1])
    return function_of([(2, rows, 4), (rows, 4), (4, 4)], body)


def assert_same_values(run, function, device="cpu"):
    arrays = random_arrays(function, n=6)
    for found, expected in zip(
        run(*on_device(arrays, device)), graph.evaluate(function, *arrays), strict=True
    ):
        found = found if isinstance(found, np.ndarray) else found.cpu().numpy()
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_printing_then_parsing_gives_an_equal_function(seed):
    module = graph.FuseOpsByPattern(stock.FUSIONS)(stock.RULES(random_function(seed)))
    for each in random_function(seed), module:
        graph.assert_structural_equal(graph.from_source(each.script(show_meta=True)), each)
    assert_same_values(lambda *args: graph.evaluate(module, *args), random_function(seed))


@pytest.mark.parametrize("seed", range(40))
def test_fusion_keeps_the_values(seed):
    function = random_function(seed)
    assert_same_values(graph.build(function, "interpreter"), function)


@pytest.mark.parametrize("seed", range(40, 46))
def test_the_compiled_kernels_keep_the_values(seed, device):
    function = random_function(seed)
    assert_same_values(graph.build(function), function, device)
