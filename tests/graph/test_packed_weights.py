"""On a CPU, constant weights are laid out anew and images keep their channels last. Results do not change."""

import numpy as np
import pytest
from graph_programs import assert_close, function_of, random_arrays

import zellige
from zellige import graph
from zellige.graph import R


def weights(*shape):
    return R.const(np.random.default_rng(0).standard_normal(shape, np.float32))


def around_a_convolution(x):
    y = R.nn.relu(R.nn.conv2d(x, weights(20, 5, 3, 2), (1, 2), (1, 0, 0, 2)) + weights(20, 1, 1))
    gated = y * R.sigmoid(R.nn.conv2d(R.mean(y, [2, 3], True), weights(20, 20, 1, 1)))
    return R.nn.softmax(R.concat([gated, y], 1), 1), R.flatten(R.nn.avg_pool2d(y, 2))


CASES = {
    "views of a matrix": (
        [("n", 300)],
        lambda x: R.matmul(
            x, R.strided_slice(R.permute_dims(weights(150, 310)), [0, 1], [305, 1], [5, 150], [-1, 2])
        ),
    ),
    "a transposed left factor": ([(7, "n")], lambda x: R.permute_dims(x) @ weights(7, 3)),
    "a dilated signal": ([(2, 5, "m")], lambda x: R.nn.conv1d(x, weights(70, 5, 3), 2, 3, 2)),
    "a volume with its channels last": (
        [("n", 3, 4, 5, 6)],
        lambda x: R.nn.conv3d(x, weights(2, 3, 1, 6, 9), 1, 1, 1, 1, "NDHWC", "DHWIO", "NCDHW"),
    ),
    "a filter to each channel": (
        [(1, 18, "m", 6)],
        lambda x: R.nn.conv2d(x, weights(18, 1, 2, 3), 2, 1, groups=18),
    ),
    "what follows a convolution": ([(2, 5, "m", 6)], around_a_convolution),
}


@pytest.mark.parametrize("name", CASES)
def test_a_build_with_constant_weights_agrees_with_the_reference(name):
    function = function_of(*CASES[name])
    built = graph.build(function, "cpu")
    for n in (1, 300) if "matrix" in name else (3,):
        arrays = random_arrays(function, n=n, m=9)
        assert_close(built(*arrays), graph.evaluate(function, *arrays))


def test_one_build_serves_the_cpu_and_then_another_target():
    function = function_of(*CASES["a transposed left factor"])
    built, arrays = graph.build(function), random_arrays(function, n=5)
    for target in "cpu", "simulator":
        with zellige.target(target):
            assert_close(built(*arrays), graph.evaluate(function, *arrays))
