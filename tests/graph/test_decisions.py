import pytest
import torch
from graph_programs import function_of

from zellige import graph
from zellige.graph import GraphError, R
from zellige.graph.dpl import is_op, wildcard

ZERO = R.const(0.0)


def by_matching(value):
    match value:
        case 0:
            return True
    return False


@pytest.mark.parametrize(
    "decide",
    [
        lambda x, n: x,
        lambda x, n: x > ZERO,
        lambda x, n: x == ZERO,
        lambda x, n: x != x,
        lambda x, n: x == 0,
        lambda x, n: x in (0.0, 1.0),
        lambda x, n: ZERO in [x],
        lambda x, n: max(x, ZERO),
        lambda x, n: any([x < ZERO]),
        lambda x, n: by_matching(x),
        lambda x, n: n,
        lambda x, n: n % 2,
        lambda x, n: n == 4,
        lambda x, n: n != 1,
        lambda x, n: n > 4,
        lambda x, n: min(n, 4),
        lambda x, n: n in {1, 2},
        lambda x, n: {1: True}.get(n),
        lambda x, n: by_matching(n),
        lambda x, n: x.struct_info.shape == (4,),
        lambda x, n: R.sum(x) in {0, 1},
        lambda x, n: {True: 1}.get(x > ZERO),
        lambda x, n: ZERO in {0},
        lambda x, n: x.struct_info.shape in {(4,)},
        lambda x, n: R.prim_value(n) in {3},
        lambda x, n: R.prim_value(n),
        lambda x, n: R.prim_value(n) == 3,
    ],
)
def test_python_cannot_decide_on_a_run_time_value_in_a_builder(decide):
    with pytest.raises(GraphError, match=r"known only at run time.*\n.*test_decisions.py"):
        function_of([("n",)], lambda x: x if decide(x, x.struct_info.shape[0]) else -x)


@pytest.mark.parametrize(
    "decide",
    [
        lambda x, n: n + 1 > 0,
        lambda x, n: n + n == 2 * n,
        lambda x, n: n != -1,
        lambda x, n: x.dtype == "float32" and x.dtype != "int32",
        lambda x, n: x.struct_info.shape == (n,),
        lambda x, n: R.prim_value(3) == 3 and not R.prim_value(0),
        lambda x, n: R.prim_value(3) in {3} and {(2, 3): True}.get(R.shape([2, 3])),
        lambda x, n: {ZERO: x} and {key: x for key in [ZERO]},
        lambda x, n: not R.tuple() and x.same_as(x) and {x: 1}[x],
    ],
)
def test_python_decides_on_what_is_certain(decide):
    function = function_of([("n",)], lambda x: x if decide(x, x.struct_info.shape[0]) else -x)
    assert graph.evaluate(function, torch.ones(1)).tolist() == [1]


def test_equality_in_a_builder_goes_element_by_element():
    function = function_of([(3,)], lambda x: (x == ZERO, x != x))
    is_zero, is_nan = graph.evaluate(function, torch.tensor([0, 1, torch.nan]))
    assert (is_zero.tolist(), is_nan.tolist()) == ([True, False, False], [False, False, True])


def test_a_script_looks_up_no_graph_value_among_numbers():
    with pytest.raises(GraphError, match="known only at run time"):

        @R.function
        def main(x: R.Tensor((), "int32")):
            return x if x in {0, 1} else -x


def test_a_helper_of_a_script_looks_up_no_scalar_and_other_code_may_keep_its_node():
    def sign_of(x):
        return {0: x}.get(x, -x)

    with pytest.raises(GraphError, match="known only at run time"):

        @R.function
        def main(x: R.Tensor((), "int32")):
            return sign_of(x)

    assert {ZERO: 1}[ZERO] == 1


def test_a_callback_compares_nodes_but_decides_on_no_value():
    a, b = wildcard(), wildcard()
    pattern = is_op("relax.subtract")(a, b)
    function = function_of([(2,), (2,)], lambda x, y: (x - x) * (x - y))

    def doubled_if_same(expr, found):
        return found[a] + found[a] if found.get(a) and found[a] == found[b] else expr

    rewritten = graph.rewrite_call(pattern, doubled_if_same, function)
    assert graph.evaluate(rewritten, torch.ones(2), -torch.ones(2)).tolist() == [4, 4]
    with pytest.raises(GraphError, match="known only at run time"):
        graph.rewrite_call(pattern, lambda expr, found: found[a] if found[a] > found[b] else expr, function)
