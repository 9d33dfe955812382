"""Expression patterns, graph patterns, and their explanations."""

import pytest
from graph_programs import function_of, three_matmuls

from zellige import graph
from zellige.graph import R, Symbol, Var
from zellige.graph import dpl as p
from zellige.graph.dpl import PatternContext, is_op, wildcard

x, y = Var("x", R.Tensor((2, 3), "float32")), Var("y", R.Tensor((3,), "float32"))
exp, add = is_op("relax.exp"), is_op("relax.add")


@pytest.mark.parametrize(
    ("pattern", "match", "miss"),
    [
        (p.is_var("x"), x, y),
        (p.is_dfv(), graph.DataflowVar("d"), x),
        (p.is_const(), R.const(1), x),
        (p.is_expr(R.const(1.0)), R.const(1.0), R.const(2.0)),
        (add(p.is_var("y"), p.is_var("x")), x + y, x + x),
        (p.is_var("x") - wildcard(), x - y, y - x),
        (add(varg_default_wildcard=True), x + y, x * y),
        (p.is_tuple([p.is_var("y"), wildcard()], unordered=True), R.tuple(x, y), R.tuple(x, x)),
        (p.is_tuple_get_item(wildcard(), 1), R.split(x, 2)[1], R.split(x, 2)[0]),
        (p.is_var() & ~p.has_shape([3]), x, y),
        (p.has_dtype("int32") | p.is_var("x"), R.const(1), y),
        (p.is_shape([2, 3]), R.shape([2, 3]), R.shape([3, 2])),
        (p.has_attr({"axis": [1], "keepdims": False}), R.sum(x, 1), R.sum(x, 0)),
        (p.is_call_dps_packed("f"), R.call_dps_packed("f", x, x.ty), R.call_dps_packed("g", x, x.ty)),
        (
            p.make_fused_bias_activation_pattern("relax.matmul", True, "relax.nn.relu"),
            R.nn.relu(x @ y + x @ y),
            x @ y,
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_pattern_tells_two_expressions_apart(pattern, match, miss):
    assert pattern.match(match)
    assert not pattern.match(miss)


def test_a_pattern_used_twice_matches_one_node_and_backtracks_to_find_it():
    a, b = wildcard(), wildcard()
    assert not (a + a).match(x + y)
    assert ((a + b) - a).extract_matched_expr((x + y) - y)[b] is x


def test_a_failed_branch_forgets_what_it_bound():
    a = wildcard()
    assert a not in ((a + p.is_const()) | wildcard()).extract_matched_expr(x + y)


def test_symbols_bind_over_the_whole_match():
    n = Symbol("n")
    pattern = wildcard().has_struct_info(R.Tensor([2, n])) - wildcard().has_struct_info(R.Tensor([n]))
    assert pattern.match(x - y)
    assert not pattern.match(x - Var("z", R.Tensor([1], "float32")))


def test_variables_stand_for_their_values_only_when_asked():
    function = function_of([(4,)], lambda v: R.exp(R.exp(v)))
    outer, pattern = function.body.bindings[-1].value, exp(exp(p.is_var("x0")))
    assert not pattern.match(outer)
    assert pattern.match(outer, graph.analysis.get_var2val(function))


def test_the_first_match_follows_the_order_of_use():
    context, source, weights, _ = three_matmuls()
    function = function_of([(4, 4)] * 5, lambda a, b, *ws: (a @ ws[0], *(b @ w for w in ws[::-1])))
    found = context.match_dfb(function.body.blocks[0])
    assert [found[each].name for each in (source, *weights)] == ["x1", "x4", "x3", "x2"]


def test_edges_check_position_and_exclusive_use():
    block = function_of([(4,)], lambda v: (R.sin(v) - (e := R.exp(v)), R.cos(e))).body.blocks[0]

    def matches(link):
        with PatternContext() as context:
            link(exp(wildcard()), is_op("relax.subtract")(wildcard(), wildcard(), add_constraint=False))
        return context.match_dfb(block) is not None

    assert matches(lambda a, b: a ^ b) and matches(lambda a, b: a.used_by(b, 1))
    assert not matches(lambda a, b: a >> b) and not matches(lambda a, b: a.used_by(b, 0))


def test_contexts_nest_and_an_incremental_one_inherits():
    block = function_of([(4,)], R.exp).body.blocks[0]
    with PatternContext() as outer:
        is_op("relax.sin")(wildcard())
        with PatternContext() as fresh:
            exp(wildcard())
        with PatternContext(incremental=True) as inheriting:
            exp(wildcard())
        assert PatternContext.current() is outer
    assert fresh.match_dfb(block) and not inheriting.match_dfb(block)


def test_same_shape_needs_a_proof():
    with PatternContext() as context:
        a, b = wildcard(), wildcard()
        add(a, b)
        a.same_shape_as(b)
    assert context.match_dfb(function_of([("n",), ("n",)], R.add).body.blocks[0])
    assert not context.match_dfb(function_of([("n",), ("m",)], R.add).body.blocks[0])


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (
            exp(is_op("relax.sum")(wildcard()).has_attr({"axis": [0]})),
            ["nearest: out = R.exp", "its axis is (1,)"],
        ),
        (exp(is_op("relax.mean")(wildcard())), ["nearest: out", "lv1 calls R.sum, not R.mean"]),
        (
            is_op("relax.sum")(wildcard().has_dtype("float16")),
            ["nearest: lv1", 'dtype="float32"', "has_dtype"],
        ),
        (exp(wildcard()), ["matches", "out = R.exp(lv1)"]),
    ],
)
def test_explain_names_the_nearest_candidate_and_the_failed_constraint(pattern, words):
    text = pattern.explain(function_of([(2, 3)], lambda v: R.exp(R.sum(R.sin(v), 1))))
    assert all(word in text for word in words), text


def test_explain_covers_graph_patterns():
    two = function_of([(4, 4)] * 4, lambda a, b, c, d: (a @ b, a @ c, d @ b))
    text = three_matmuls()[0].explain(two)
    assert "* = x0" in text and "no other reader of x0 is left for R.matmul(*, *)" in text
    with PatternContext() as context:
        exp(wildcard()) >> is_op("relax.sin")(wildcard())
    shared = function_of([(4,)], lambda v: R.sin(e := R.exp(v)) + e)
    assert "only lv1 may read lv, but lv1, out do" in graph.explain(context, shared)


def test_a_misspelt_operator_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"did you mean 'relax\.matmul'"):
        is_op("relax.matmull")


Vector = R.Tensor((4,), "float32")


@R.rewriter
class SumAndProduct:
    @R.function
    def pattern(a: Vector, b: Vector):
        return a + b, a * b

    @R.function
    def replacement(a: Vector, b: Vector):
        return b + a, b * a


def test_explain_and_draw_see_the_separate_members_of_a_tuple_pattern():
    function = function_of([(4,), (4,)], lambda a, b: (a + b) - (a * b))
    assert "matches\n  lv = R.add(x0, x1)" in SumAndProduct.explain(function)
    assert graph.draw(function, SumAndProduct).svg.count('fill="#ffd9a8"') == 3  # Two boxes and the key.
    too_early = function_of([(4,), (4,)], lambda a, b: R.exp(a + b) - (a * b))
    assert SumAndProduct.explain(too_early).endswith("lv1 reads it before lv2 is bound")


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda f: graph.explain(f, wildcard()), "comes before the graph"),
        (lambda f: graph.explain(wildcard() >> wildcard(), f), "pass the context"),
        (lambda f: wildcard().explain(f.script()), "IRModule or an R.function"),
        (lambda f: PatternContext().match_dfb(f), "body.blocks"),
        (lambda f: graph.rewrite_call(PatternContext(), print, f), "to rewrite_bindings"),
        (lambda f: graph.rewrite_bindings(wildcard(), print, f), "to rewrite_call"),
        (lambda f: graph.FuseOpsByPattern([wildcard()]), "name"),
        (lambda f: graph.FuseOpsByPattern(("name", wildcard())), "name"),
        (lambda f: graph.FuseOpsByPattern([(wildcard(), "name")]), "name"),
    ],
)
def test_an_argument_of_the_wrong_kind_gets_a_remedy(mistake, remedy):
    with pytest.raises(graph.GraphTypeError, match=remedy):
        mistake(function_of([(4,)], R.exp))
