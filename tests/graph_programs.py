"""Small graphs, inputs and comparisons that the graph tests share."""

import numpy as np

from zellige import dtypes, graph
from zellige.graph import R, dims
from zellige.graph.arrays import NDArray, to_torch
from zellige.graph.dpl import PatternContext, is_op, wildcard


def function_of(operands, body):
    """`body` as a function. An operand is a shape, in which strings are symbols, or a shape and a dtype."""
    symbols, params = {}, []
    for index, operand in enumerate(operands):
        shape, dtype = operand if operand and isinstance(operand[0], tuple) else (operand, "float32")
        shape = [symbols.setdefault(d, graph.Symbol(d)) if isinstance(d, str) else d for d in shape]
        params.append(graph.Var(f"x{index}", R.Tensor(shape, dtype)))
    builder = graph.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params), "out")
        builder.emit_func_output(result)
    return builder.get()["main"]


def random_arrays(function, seed=0, **sizes):
    rng, arrays = np.random.default_rng(seed), []
    for param in function.params:
        type_, dtype = param.struct_info, dtypes.parse(param.struct_info.dtype)
        shape = [dims.substitute(d, {s: sizes[s.name] for s in dims.symbols(d)}) for d in type_.dims]
        values = rng.standard_normal(shape) if dtype.is_float else rng.integers(-9, 10, shape)
        arrays.append(np.asarray(values).astype(dtype.as_numpy()))
    return arrays


def on_device(arrays, device):
    return [to_torch(array).to(device) for array in arrays]


def assert_close(found, expected):
    """Equal shapes and dtypes, and values as close as two orders of summation in that dtype are."""
    if isinstance(expected, tuple | list):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
        return
    found, expected = NDArray(found).numpy(), NDArray(expected).numpy()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    dtype = dtypes.parse(expected.dtype)
    if not dtype.is_float:
        np.testing.assert_array_equal(found, expected)
        return
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    tolerance = {64: 1e-12, 32: 2e-5}.get(dtype.bits, 2.0 ** (1.5 - dtype.mantissa_bits))
    finite = np.abs(expected[np.isfinite(expected)])
    np.testing.assert_allclose(found, expected, tolerance, tolerance * (finite.mean() if finite.size else 0))


def three_matmuls():
    """The pattern of three matmuls on one input: the context, the input, the weights and the products."""
    with PatternContext() as context:
        x, weights = wildcard(), [wildcard() for _ in range(3)]
        products = [is_op("relax.matmul")(x, weight) for weight in weights]
    return context, x, weights, products


def naive_merger():
    """A rewriter that takes equal widths, a rank of 3 and no `out_dtype` for granted."""
    context, x, weights, products = three_matmuls()

    def merge(found, values):
        width = found[weights[0]].struct_info.shape[1]
        merged = R.matmul(found[x], R.concat([found[weight] for weight in weights], axis=1))
        return {
            found[product]: R.strided_slice(merged, [2], [width * i], [width * (i + 1)])
            for i, product in enumerate(products)
        }

    return context, merge


def operator_names(function):
    calls = [binding.value for binding in function.body.bindings if isinstance(binding.value, graph.Call)]
    return [getattr(call.op, "name", "").removeprefix("relax.") for call in calls]
