"""Results that replace arguments, and kernels with several results."""

import random

import numpy as np
import pytest
import torch
from graph_programs import assert_close, function_of, on_device, random_arrays

import zellige.language as T
from zellige import export, graph
from zellige.errors import ArgumentError
from zellige.graph import GraphError, R


def writing(operands, body, *indices):
    return function_of(operands, body).with_attr("inplace_indices", indices)


def check(function, device="cpu", built=None, arrays=None, **sizes):
    """The build gives the reference's results, and changes the arguments that they replace and no other."""
    arrays = arrays or random_arrays(function, **sizes)
    expected, tensors = graph.evaluate(function, *arrays), on_device([x.copy() for x in arrays], device)
    built = built or graph.build(function)
    found = built(*tensors)
    assert_close(found, expected)
    after = list(arrays)
    for position, source in enumerate(function.attrs.get("inplace_indices", ())):
        if source >= 0:
            assert found[position] is tensors[source] and tensors[source]._version > 0
            after[source] = expected[position]
    assert_close(tuple(tensors), tuple(after))
    return built


def put_rows(cache, rows, at):
    length, width = cache.struct_info.dims
    cache = R.update(cache, R.tanh(rows), 0, (0, 1, width), [R.expand_dims(at, 1)], [length])
    return cache, R.sum(cache, 1)


def cache_function():
    return writing([("n", 24), ("m", 24), (("m",), "int64")], put_rows, 0, -1)


def cache_arrays(function):
    return [*random_arrays(function, n=50, m=3)[:2], np.array([49, 0, 7])]


def test_rows_are_put_in_place(backend):
    function = cache_function()
    built = check(function, backend.device, arrays=cache_arrays(function))
    assert built.kernel_names() == ["check_indices", "tanh_update", "sum"]
    assert graph.structural_equal(graph.from_source(function.script()), function)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int16", "int64", "uint8"])
def test_equal_indices_are_no_race(backend, dtype):
    def put(x, values, at):
        return (R.update(x, values, 0, (0, 1), [at], [4]),)

    built = graph.build(writing([((4,), dtype), ((40,), dtype), ((40,), "int64")], put, 0))
    values = torch.arange(1, 41, dtype=getattr(torch, dtype), device=backend.device)
    (found,) = built(values.new_zeros(4), values, values.long() % 2 * 2)
    assert found[0] in values[1::2] and found[2] in values[::2] and not found[1::2].any()


def test_an_export_writes_in_place(device, tmp_path):
    function = cache_function()
    built = check(function, device, arrays=cache_arrays(function))
    export.save(built, tmp_path / "cache.zellige")
    check(function, device, export.load(tmp_path / "cache.zellige"), cache_arrays(function))


def test_without_the_attribute_an_update_changes_no_argument(backend):
    check(function_of([(6, 8), (2, 3)], lambda x, y: (R.update(x, y, 9, (16, 2)), x)), backend.device)


@pytest.mark.parametrize("seed", range(30))
def test_any_version_may_be_read_at_any_time(seed):
    rng = random.Random(seed)

    def body(*params):
        values, latest = list(params), list(params)
        for _ in range(7):
            a, b, which = rng.choice(values), rng.choice(values), rng.randrange(2)
            corner, base = R.strided_slice(a, [0], [0], [2]), rng.choice([latest[which]] * 3 + [b])
            if rng.random() < 0.4:
                latest[which] = R.update(
                    base, rng.choice([corner, R.sin(corner)]), rng.choice([0, 8]), (4, 1)
                )
                values.append(latest[which])
            else:
                values.append(rng.choice([a + b, a @ b, R.permute_dims(a), a - R.mean(b, 1, True), R.sin(a)]))
        return latest[0], rng.choice([latest[1], values[-1]]), rng.choice(values), values[-1]

    check(writing([(4, 4), (4, 4)], body, 0, 1, -1, -1))


def test_overlapping_and_strided_arguments_are_read_as_they_were(device):
    function = writing([(4, 4), (4, 4)], lambda x, y: (x + R.const(1.0), R.permute_dims(y) * x), 0, -1)
    built = graph.build(function)
    for choose in lambda m: (m[:4], m[1:5]), lambda m: (m[:4], m[:4]), lambda m: (m[:4].T, m[4:]):
        x, y = choose(torch.randn(8, 4, device=device))
        expected = x + 1, y.T * x
        torch.testing.assert_close(built(x, y), expected)
        torch.testing.assert_close(x, expected[0])


@T.prim_func
def count(totals: T.Tensor((8,)), x: T.Tensor((8,)), old: T.Tensor((8,))):
    with T.Kernel(1):
        for i in T.Parallel(8):
            old[i] = totals[i]
            totals[i] += x[i]


@pytest.mark.parametrize(("indices", "kernels"), [((0, -1), ["count"]), ((-1, -1), ["copy", "count"])])
def test_a_users_kernel_writes_in_place(backend, indices, kernels):
    def body(totals, x):
        return R.call_tir_inplace(count, [totals, x], [0, -1], [totals.struct_info] * 2)

    function = writing([(8,), (8,)], body, *indices)
    assert check(function, backend.device).kernel_names() == kernels
    assert graph.structural_equal(graph.from_source(function.script(), kernels={"count": count}), function)


def test_mistaken_writes_are_refused():
    with pytest.raises(GraphError, match="its own parameter of type"):
        graph.build(writing([(4,)], R.sum, 0))
    with pytest.raises(GraphError, match="an entry for each"):
        graph.build(writing([(4,)], R.exp, 0, -1))
    with pytest.raises(GraphError, match="an argument of its own"):
        function_of([(8,)], lambda x: R.call_tir_inplace(count, [x, x], [2], x.struct_info))
    with pytest.raises(GraphError, match="a stride cannot be negative"):
        function_of([(4,), (2,)], lambda x, y: R.update(x, y, 3, (-1,)))
    built = graph.build(writing([("n",), (3,)], lambda x, y: R.update(x, y, 1, (2,)), 0))
    assert built(torch.zeros(6), torch.ones(3)).tolist() == [0, 1] * 3
    with pytest.raises(ArgumentError, match="stays within its tensor; got n = 5"):
        built(torch.zeros(5), torch.ones(3))
    with pytest.raises(ArgumentError, match="a torch tensor for each"):
        built(np.zeros(6, np.float32), np.ones(3, np.float32))
    with pytest.raises(ArgumentError, match="requires gradients"):
        built(torch.zeros(6, requires_grad=True), torch.ones(3))


def residual_and_norm(x, y):
    total = x + y
    scale = R.rsqrt(R.mean(total * total, -1, True) + R.const(0.1))
    return total, total * scale, scale


@pytest.mark.parametrize(
    "body",
    [
        residual_and_norm,
        lambda x, y: (gate := R.sigmoid(x), gate * y),
        lambda x, y: (total := x + y, R.max(total, -1)),
    ],
)
@pytest.mark.parametrize("shape", [("n", 40), (3, 5, 300)])
def test_results_that_share_their_work_come_from_one_kernel(backend, body, shape):
    assert len(check(function_of([shape, shape], body), backend.device, n=7).kernel_names()) == 1
