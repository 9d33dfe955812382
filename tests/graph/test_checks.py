"""Indices, sizes and declarations that a graph cannot honour are refused."""

import numpy as np
import pytest
import torch
from graph_programs import function_of

import zellige.language as T
from zellige import export, graph
from zellige.errors import ArgumentError, ZelligeError
from zellige.graph import R

TABLE = np.array([10, 20, 30], "float32")


def runners(function):
    return graph.build(function), lambda *args: graph.evaluate(function, *args)


@pytest.mark.parametrize(
    ("dtype", "valid", "invalid"),
    [("int64", -3, 2**32), ("int32", -3, -4), ("int8", 0, 3), ("uint64", 0, 2**64 - 1)],
)
def test_take_refuses_an_index_outside_its_axis(dtype, valid, invalid):
    for run in runners(function_of([("n",), ((2,), dtype)], R.take)):
        assert run(TABLE, np.array([2, valid], dtype)).tolist() == [30, 10]
        with pytest.raises(ZelligeError, match="index is out of range"):
            run(TABLE, np.array([2, invalid], dtype))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: R.take(x, 3),
        lambda x: R.take(x, R.arange(4)),
        lambda x: R.take(x, R.const([0, -4])),
        lambda x: R.take(x, R.arange(x.struct_info.shape[0]) + R.const(1, "int64")),
        lambda x: R.take(x, R.arange(254, 256).astype("int8").astype("int64") - R.const(254, "int64")),
        lambda x: R.strided_slice(x, [0], [1], [4], assume_inbound=True),
        lambda x: R.argmax(R.strided_slice(x, [0], [3], [9])),
    ],
)
def test_positions_that_the_graph_computes_are_checked_too(body):
    for run in runners(function_of([("n",)], body)):
        with pytest.raises((ZelligeError, ValueError)):
            run(TABLE)


@pytest.mark.parametrize(
    "index",
    [
        lambda at, n: R.arange(n - 1, -1, -1),
        lambda at, n: R.clip(at, 0, n - 1),
        lambda at, n: R.floor_mod(at, R.const(3, "int64")),
        lambda at, n: R.const([0, -1]),
    ],
)
def test_an_index_that_is_certainly_in_range_costs_no_check(index):
    function = function_of([("n",), ((2,), "int64")], lambda x, at: x)
    n = function.params[0].struct_info.shape[0] + 3
    table = graph.Var("table", R.Tensor((n,), "float32"))
    function = graph.Function([*function.params, table], R.take(table, index(function.params[1], n)))
    assert "check_indices" not in graph.build(function).kernel_names()


def test_an_assertion_outlives_rewriting_and_inlining():
    module = graph.from_source("""
@I.ir_module
class Module:
    @R.function(private=True)
    def short(x: R.Tensor(("n",), "float32")):
        n = T.int64()
        unused = R.assert_le(n, 4, "a short vector")
        return x

    @R.function
    def main(x: R.Tensor(("m",), "float32")):
        return Module.short(R.concat([x, x]))
""")
    for run in runners(module.map_functions(graph.analysis.remove_all_unused)):
        assert run(TABLE[:2]).tolist() == [10, 20, 10, 20]
        with pytest.raises(ArgumentError, match="requires a short vector; got"):
            run(TABLE)


def test_a_declared_result_is_checked(tmp_path):
    @R.function
    def main(x: R.Tensor(("n",), "float32"), y: R.Tensor(("m",), "float32")) -> R.Tensor(("n",), "float32"):
        return y

    export.save(graph.build(main), tmp_path / "main", target="cpu")
    for run in (*runners(main), export.load(tmp_path / "main")):
        assert run(TABLE, -TABLE).tolist() == [-10, -20, -30]
        with pytest.raises(ArgumentError, match=r"returned value|n equal to m"):
            run(TABLE, TABLE[:2])


def test_a_kernel_may_not_write_to_its_arguments():
    @T.prim_func
    def clears(x: T.Tensor((3,), "float32"), out: T.Tensor((3,), "float32")):
        with T.Kernel(1):
            T.copy(x, out)
            T.clear(x)

    with pytest.raises(graph.GraphTypeError, match="clears writes to its argument 'x'"):
        graph.build(function_of([(3,)], lambda x: R.call_tir(clears, x, x.struct_info)))


def test_a_symbolic_limit_does_not_wrap_in_a_narrow_dtype():
    function = function_of([(("n",), "int8")], lambda x: R.clip(x, 0, x.struct_info.shape[0]))
    assert graph.build(function)(np.full(300, 100, "int8")).tolist() == [100] * 300


def test_results_beside_a_branch_share_no_memory_with_arguments_or_constants():
    @R.function
    def main(c: R.Tensor((), "bool"), x: R.Tensor((3,), "float32")):
        if c:  # noqa: SIM108
            y = -x
        else:
            y = x
        return y, x, R.const(TABLE)

    built, arguments = graph.build(main), (torch.tensor(True), torch.ones(3))
    for result in built(*arguments):
        result.zero_()
    assert [result.tolist() for result in built(*arguments)] == [[-1] * 3, [1] * 3, [10, 20, 30]]


def test_equal_values_normalise_to_the_shift():
    function = function_of([(2, 768), (768,)], lambda x, w: R.nn.layer_norm(x, w, w, epsilon=1e-12))
    assert (graph.build(function)(torch.full((2, 768), 700.7), torch.ones(768)) == 1).all()


@pytest.mark.parametrize("keys", [5, 0])
def test_a_fused_softmax_keeps_the_nan_of_a_row_that_is_all_masked(keys, device):
    function = function_of(
        [(1, 2, 8), (1, 8, "n"), (2, "n"), (1, "n", 8)], lambda q, k, mask, v: R.nn.softmax(q @ k + mask) @ v
    )
    mask = torch.tensor([[0.0], [-torch.inf]]).repeat(1, keys)
    q, k, mask, v = (
        x.to(device) for x in (torch.ones(1, 2, 8), torch.ones(1, 8, keys), mask, torch.ones(1, keys, 8))
    )
    built = graph.build(function)
    assert built.kernel_names()[-1] == "attention"
    torch.testing.assert_close(built(q, k, mask, v), (q @ k + mask).softmax(-1) @ v, equal_nan=True)
