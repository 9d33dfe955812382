"""An operator is one entry: declared here, it prints, parses, matches, evaluates and builds."""

import subprocess
import sys

import numpy as np
import pytest
from graph_programs import assert_close, function_of, on_device, operator_names, random_arrays

from zellige import graph
from zellige.graph import R, ops
from zellige.graph.dpl import is_op, wildcard
from zellige.graph.nodes import Op
from zellige.graph.ops import elementwise, registry, rules
from zellige.graph.ops.deferred import T, t
from zellige.graph.ops.reductions import reduce
from zellige.graph.ops.registry import typed


@pytest.fixture(autouse=True)
def _forget_new_operators():
    known, scalars = set(Op.registry), set(elementwise.SCALARS)
    yield
    for name in Op.registry.keys() - known:
        prefix, _, short = Op.registry.pop(name).name.removeprefix("relax.").rpartition(".")
        del registry._offered[prefix][short]
        for space in registry._namespaces[prefix]:
            del space[short]
            space["__all__"].remove(short)
    for name in elementwise.SCALARS.keys() - scalars:
        del elementwise.SCALARS[name]


def declare_sum_of_squares():
    @typed(
        "sum_of_squares",
        reference=lambda x, axis: np.sum(x * x, axis, keepdims=True),
        lower=lambda call, x: reduce("sum", t.apply("square", x), [call.attrs.axis]),
        gradient=lambda call, upstream: [upstream * (call.args[0] + call.args[0])],
    )
    def sum_of_squares(x: rules.Floats, axis: int = -1):
        return rules.shaped(rules.with_axis(x.dims, rules.axis_of(axis, x.ndim), 1), x.dtype)


def test_one_entry_prints_parses_evaluates_and_builds(device):
    declare_sum_of_squares()
    function = function_of([("n", 6)], lambda x: R.sqrt(R.sum_of_squares(x)) + R.sum_of_squares(x, 0))
    assert 'R.Tensor((1, 6), dtype="float32") = R.sum_of_squares(x0, axis=0)' in function.script()
    graph.assert_structural_equal(graph.from_source(function.script()), function)
    (x,) = random_arrays(function, n=5)
    expected = np.linalg.norm(x, axis=1, keepdims=True) + (x * x).sum(0)
    assert_close(graph.evaluate(function, x), expected)
    assert_close(graph.build(function)(*on_device([x], device)), expected)


def test_a_new_operator_is_matched_and_reports_its_mistakes():
    declare_sum_of_squares()
    x = wildcard()
    function = function_of([(2, 3)], ops.sum_of_squares)
    pattern = is_op("relax.sum_of_squares")(x)
    rewritten = graph.rewrite_call(pattern, lambda _, found: R.sum(R.square(found[x]), -1, True), function)
    assert operator_names(rewritten) == ["square", "sum"]
    with pytest.raises(graph.GraphTypeError, match=r"R\.sum_of_squares: a tensor of rank 2 has no axis 2"):
        function_of([(2, 3)], lambda x: R.sum_of_squares(x, 2))
    with pytest.raises(graph.GraphTypeError, match=r"R\.sum_of_squares: expected a floating-point tensor"):
        function_of([((2, 3), "int32")], R.sum_of_squares)
    with pytest.raises(graph.GraphTypeError, match=r"R\.sum_of_squares: .*keyword argument 'axes'"):
        function_of([(2, 3)], lambda x: R.sum_of_squares(x, axes=1))


def test_a_gradient_is_found_from_a_call():
    declare_sum_of_squares()
    function = function_of([(2, 3), (2, 1)], lambda x, g: (y := R.sum_of_squares(x)).op.gradient(y, g)[0])
    x, g = random_arrays(function)
    assert_close(graph.evaluate(function, x, g), 2 * x * g)


def test_one_line_declares_an_elementwise_operator_that_fuses(device):
    elementwise.unary("nn.softsign", lambda x: x / (1 + abs(x)), lambda x: x / (1 + T.abs(x)))
    function = function_of([(4, 8), (8, 8)], lambda x, w: R.nn.softsign(x @ w))
    graph.assert_structural_equal(graph.from_source(function.script()), function)
    x, w = random_arrays(function)
    built, expected = graph.build(function), x @ w / (1 + abs(x @ w))
    assert_close(graph.evaluate(function, x, w), expected)
    assert_close(built(*on_device([x, w], device)), expected)
    assert [name for _, groups in built.fused_groups() for name, _ in groups] == ["matmul_softsign"]


@pytest.mark.parametrize("name", ["exp", "nn.relu", "Tensor"])
def test_a_name_cannot_be_taken_twice(name):
    scalars = dict(elementwise.SCALARS)
    with pytest.raises(graph.GraphError, match=f"there is an R.{name} already"):
        elementwise.unary(name, np.negative, lambda x: -x)
    assert scalars.items() <= elementwise.SCALARS.items()


def test_every_operator_with_a_meaning_can_be_built_and_the_reverse():
    for op in Op.registry.values():
        assert op.is_on_host or (op.lower is None) == (op.reference is None and op.run is None), op.name


def test_writing_and_rewriting_graphs_loads_no_compiler():
    program = "import sys, zellige.graph.dpl, zellige.graph.stock; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = ("language", "graph.lowering", "templates", "kernels", "interpreter", "cpu", "cuda")
    assert [
        name for name in loaded if name.startswith(("torch", *(f"zellige.{each}" for each in ours)))
    ] == []


def test_a_bare_call_has_the_attributes_that_default():
    x = graph.Var("x", R.Tensor((1, 2, 3, 4), "float32"))
    assert graph.Call(Op.get("relax.print"), [x]).attrs == {"format": ""}
    attention = graph.Call(Op.get("relax.nn.attention"), [x, x, x])
    assert attention.attrs == {"scale": None, "causal_mask": None, "window_size": None}
