"""The rewriters: where replacements go, and each case in which TVM is wrong, aborts or hangs."""

import sys

import numpy as np
import pytest
from graph_programs import (
    assert_close,
    function_of,
    naive_merger,
    operator_names,
    random_arrays,
    three_matmuls,
)

from zellige import graph
from zellige.errors import ZelligeWarning
from zellige.graph import I, R, RewriteError, T, rewrite_bindings, rewrite_call
from zellige.graph.dpl import is_const, is_op, wildcard
from zellige.graph.dpl.search import Search
from zellige.graph.nodes import MatchCast

Vector = R.Tensor((4,), "float32")


def projections(x_shape, widths, dtype="float32", **options):
    weights = [((x_shape[-1], width), dtype) for width in widths]
    return function_of(
        [(x_shape, dtype), *weights], lambda x, *ws: tuple(R.matmul(x, w, **options) for w in ws)
    )


def assert_same_values(before, after, **sizes):
    arrays = random_arrays(before, **sizes)
    assert_close(graph.evaluate(after, *arrays), graph.evaluate(before, *arrays))


def test_a_replacement_waits_for_what_it_needs_and_nothing_else_moves():
    @R.function(private=True)
    def before(x: R.Tensor((1, 2, 4), "float32"), w: R.Tensor((4, 4), "float32")):
        with R.dataflow():
            q = R.matmul(x, w)
            early = R.exp(q)
            late = R.negative(w)
            k = R.matmul(x, late)
            last = R.abs(w)
            lv = R.matmul(x, last)
            out = (early, k, lv)
            R.output(out)
        return out

    text = before.script()
    after = rewrite_bindings(*naive_merger(), before, verify=True)
    names = [line.split(":")[0].strip() for line in after.script().splitlines()[5:-2]]
    assert names == ["late", "last", "lv", "lv1", "q", "early", "k", "lv_1", "out"]
    assert before.script() == text


def test_a_function_that_calls_itself_does_not_wait_for_itself():
    @R.function
    def before(x: Vector):
        early = R.exp(x)

        @R.function
        def again(y: Vector) -> Vector:
            return again(y)

        late = R.negative(x)
        return (again(early), late)

    late = before.body.bindings[2].var
    after = rewrite_call(is_op("relax.exp")(wildcard()), lambda expr, found: R.abs(late), before)
    assert [binding.var.name for binding in after.body.bindings[:3]] == ["again", "late", "early"]


@pytest.mark.parametrize(
    ("function", "difference"),
    [
        (
            projections((2, 3, 8), (8, 4, 4)),
            r"lv1 has another shape: .*\(2, 3, 8\).* instead of .*\(2, 3, 4\)",
        ),
        (projections((2, 3, 5, 8), (8, 8, 8)), "lv has another shape"),
        (
            projections((2, 3, 8), (8, 8, 8), "float16", out_dtype="float32"),
            "another dtype: .*float16.*float32",
        ),
    ],
)
def test_an_ill_typed_replacement_is_refused(function, difference):
    with pytest.raises(RewriteError, match=difference):
        rewrite_bindings(*naive_merger(), function)


def test_an_unprovable_type_stays_behind_a_run_time_check():
    before = projections((2, 3, 8), ("n", "m", "n"))
    after = rewrite_bindings(*naive_merger(), before)
    assert any(isinstance(binding, MatchCast) for binding in after.body.bindings)
    assert after.ret_struct_info == before.ret_struct_info
    built = graph.build(after)
    arrays = random_arrays(before, n=4, m=4)
    assert_close(built(*arrays), graph.evaluate(before, *arrays))
    with pytest.raises(ValueError, match=r"match_cast to 'lv1'.*\(2, 3, 5\).*\(2, 3, 4\)"):
        built(*random_arrays(before, n=4, m=5))


def test_an_ill_typed_match_on_its_own_result_is_dropped_with_a_warning():
    before = projections((2, 3, 8), [8] * 5)
    with pytest.warns(ZelligeWarning, match="dropped"):
        after = rewrite_bindings(*naive_merger(), before)
    assert operator_names(after).count("matmul") == 3
    assert_same_values(before, after)


def test_a_match_that_would_form_a_cycle_is_skipped():
    def body(x, y, w):
        q = R.matmul(x, w)
        return (
            q,
            R.matmul(x, -w),
            R.matmul(x, R.reshape(q, (4, 4))),
            *(R.matmul(y, v) for v in (w, -w, R.abs(w))),
        )

    before = function_of([(1, 4, 4), (1, 4, 4), (4, 4)], body)
    after = rewrite_bindings(*naive_merger(), before)
    assert operator_names(after).count("matmul") == 4
    assert_same_values(before, after)


def test_a_cycle_through_an_earlier_replacement_is_seen():
    def body(x, y, w):
        a, c = R.matmul(x, w), R.matmul(y, w)
        from_a, from_c = (R.reshape(each, (4, 4)) for each in (a, c))
        return a, R.matmul(x, -w), c, R.matmul(y, from_a), R.matmul(y, R.abs(w)), R.matmul(x, from_c)

    before = function_of([(1, 4, 4), (1, 4, 4), (4, 4)], body)
    after = rewrite_bindings(*naive_merger(), before)
    assert operator_names(after).count("matmul") == 4
    assert_same_values(before, after)


def test_a_declined_match_is_offered_once_and_later_ones_still_are():
    context, merge = naive_merger()
    before = function_of(
        [(1, 2, 4), (1, 2, 4), *[(4, 4)] * 3],
        lambda x, y, *ws: tuple(R.matmul(v, w) for v in (x, y) for w in ws),
    )
    offers = []

    def spare_x(found, values):
        offers.append(tuple(found.values()))
        return {} if before.params[0] in found.values() else merge(found, values)

    assert operator_names(rewrite_bindings(context, spare_x, before)).count("matmul") == 4
    assert [offer[0].name for offer in offers] == ["x0", "x1"]


def test_a_declined_group_is_offered_in_another_order_if_its_types_differ():
    context, _, weights, _ = three_matmuls()
    orders = []

    def record(found, values):
        orders.append([found[weight].struct_info.shape[1] for weight in weights])

    rewrite_bindings(context, record, projections((1, 2, 4), (2, 2, 8)))
    assert orders == [[2, 2, 8], [2, 8, 2], [8, 2, 2]]


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: R.add(b, a),
        lambda a, b: R.add(R.negative(a), b),
        lambda a, b: R.add(R.add(a, b), R.add(b, R.exp(a))),
    ],
    ids=["swaps", "grows", "multiplies"],
)
def test_a_rewriter_that_never_settles_is_stopped(change):
    a, b = wildcard(), wildcard()
    with pytest.raises(RewriteError, match="does not converge"):
        rewrite_call(a + b, lambda _, found: change(found[a], found[b]), function_of([(4,), (4,)], R.add))


def test_a_rewriter_that_rebuilds_the_same_call_settles():
    a, b, before = wildcard(), wildcard(), function_of([(4,), (4,)], R.add)
    graph.assert_structural_equal(rewrite_call(a + b, lambda _, found: found[a] + found[b], before), before)


def test_an_example_pattern_compares_attributes_after_resolving_them():
    @R.rewriter
    class Rule:
        @R.function
        def pattern(x: R.Tensor((3, 3), "float32")):
            return R.sum(R.permute_dims(x, [1, 0]), axis=-1)

        @R.function
        def replacement(x: R.Tensor((3, 3), "float32")):
            return R.sum(x, axis=0)

    def fires(axes, axis):
        function = function_of([(3, 3)], lambda x: R.sum(R.permute_dims(x, axes), axis))
        return operator_names(Rule(function, verify=True)) == ["sum"]

    assert [fires([1, 0], 1), fires(None, -1), fires([-1, -2], [1])] == [True] * 3
    assert [fires([0, 1], 1), fires([1, 0], 0)] == [False] * 2


def test_a_repeated_symbol_fires_only_on_a_proved_equality():
    @R.rewriter
    class Rule:
        @R.function
        def pattern(x: R.Tensor(("m", "m"), "float32")):
            return R.negative(x)

        @R.function
        def replacement(x: R.Tensor(("m", "m"), "float32")):
            m = T.int64()
            return R.zeros((m, m), "float32") - x

    results = [
        operator_names(Rule(function_of([s], R.negative))) for s in (("n", "k"), (3, 4), ("n", "n"), (3, 3))
    ]
    assert results == [["negative"]] * 2 + [["zeros", "subtract"]] * 2


def test_a_tuple_pattern_matches_any_number_of_separate_bindings():
    @R.rewriter
    class Rule:
        @R.function
        def pattern(x: Vector):
            return (R.exp(x), R.sin(x), R.cos(x), R.tanh(x), R.abs(x))

        @R.function
        def replacement(x: Vector):
            return R.call_pure_packed("all_five", x, sinfo_args=[Vector] * 5)

    def spread(x):
        return R.concat([R.abs(x), R.cos(x), R.exp(x), R.tanh(x), R.sin(x)])

    assert operator_names(Rule(function_of([(4,)], spread))) == ["call_pure_packed", "concat"]
    consumed = function_of([(4,)], lambda x: R.abs(x) + R.cos(x) + R.exp(x) + R.tanh(x) + R.sin(x))
    assert Rule(consumed) is consumed


def test_helpers_join_the_module_only_when_their_rule_fires():
    @R.rewriter
    class Rule:
        @R.function
        def pattern(x: Vector):
            return x + x

        @R.function
        def replacement(x: Vector):
            return Rule.twice(x)

        @R.function(private=True)
        def twice(x: Vector) -> Vector:
            return x * R.const(2.0)

    other, doubling = function_of([(4,)], R.exp), function_of([(4,)], lambda x: x + x)
    assert list(Rule(graph.IRModule({"main": other}))) == ["main"]
    after = Rule(graph.IRModule({"main": doubling, "twice": other}), verify=True)
    assert operator_names(after["main"]) == ["twice_1"]
    with pytest.raises(RewriteError, match="needs an IRModule"):
        Rule(doubling)


@pytest.mark.parametrize(("dtype", "matches"), [("float32", True), ("int32", False)])
def test_only_floats_are_reassociated(dtype, matches):
    a, b, c = (graph.Var(name, R.Tensor((4,), dtype)) for name in "abc")
    assert ((wildcard() * wildcard()) / wildcard()).match(a * (b / c)) == matches
    assert (wildcard() * (wildcard() / wildcard())).match((a * b) / c) == matches


@pytest.mark.parametrize("is_chained", [False, True])
def test_the_search_does_work_in_proportion_to_the_groups(is_chained, monkeypatch):
    def steps_for(count):
        def body(w, *inputs):
            results = []
            for x in inputs:
                x = results[-1] if is_chained and results else x
                results += [R.matmul(x, R.add(w, R.const(float(len(results) + i)))) for i in range(3)]
            return tuple(results)

        function, steps = function_of([(4, 4), *[(1, 2, 4)] * count], body), []
        with monkeypatch.context() as patch:
            fits = Search._fits
            patch.setattr(Search, "_fits", lambda *args: steps.append(1) or fits(*args))
            assert operator_names(rewrite_bindings(*naive_merger(), function)).count("matmul") == count
        return len(steps)

    assert steps_for(200) <= 10.5 * steps_for(20)


def test_a_chain_of_50000_bindings_parses_prints_and_rewrites():
    lines = "".join(f"        v{i + 1} = R.{'abs' if i % 100 else 'negative'}(v{i})\n" for i in range(50_000))
    header = '@R.function\ndef main(v0: R.Tensor((4,), "float32")):\n    with R.dataflow():\n'
    function, x = graph.from_source(f"{header}{lines}        R.output(v50000)\n    return v50000"), wildcard()
    assert sys.getrecursionlimit() < 50_000
    after = rewrite_call(is_op("relax.negative")(x), lambda _, found: R.exp(found[x]), function)
    text = after.script()
    assert (text.count("R.exp("), text.count("R.abs(")) == (500, 49_500)


def test_a_deeply_nested_expression_is_normalised_without_recursion():
    def body(x):
        for _ in range(5000):
            x = -x
        return x

    assert len(function_of([(4,)], body).body.bindings) == 5000


def test_verify_reports_a_rewrite_that_changes_values():
    a, b, before = wildcard(), wildcard(), function_of([("n",), ("n",)], R.subtract)
    with pytest.raises(RewriteError, match=r"changes what main computes(.|\n)*differs in 3 of 3"):
        rewrite_call(a - b, lambda _, found: -found[a] + found[b], before, verify=True)
    assert operator_names(rewrite_call(a - b, lambda _, m: -m[b] + m[a], before, verify=True)) == [
        "negative",
        "add",
    ]


def test_a_callbacks_exception_passes_through():
    context = three_matmuls()[0]
    with pytest.raises(ZeroDivisionError):
        rewrite_bindings(context, lambda *_: 1 / 0, projections((1, 2, 4), [4] * 3))


def test_matches_stay_between_impure_calls_and_reach_into_branches():
    @R.function(pure=False)
    def before(x: Vector, flag: R.Prim("bool")):
        a = R.negative(x)
        R.print(a)
        b = R.negative(a)
        if flag:  # noqa: SIM108
            c = R.negative(R.negative(b))
        else:
            c = R.exp(b)
        return c

    x, negative = wildcard(), is_op("relax.negative")
    after = rewrite_call(negative(negative(x)), lambda _, found: found[x], before)
    assert after.script().count("R.negative") == 2
    assert graph.analysis.well_formed(after)


def test_a_replacement_cannot_read_a_variable_from_elsewhere():
    with pytest.raises(RewriteError, match="stranger, which is not visible"):
        rewrite_call(
            is_op("relax.exp")(wildcard()),
            lambda *_: -graph.Var("stranger", Vector),
            function_of([(4,)], R.exp),
        )


def test_fusing_by_pattern_makes_functions_that_still_build():
    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor(("n", 4), "float32"), w: R.Tensor((4, 4), "float32")):
            with R.dataflow():
                y = R.matmul(x, w)
                z = R.nn.relu(y + R.const(1.0))
                again = R.nn.relu(R.matmul(z, w) + R.const(1.0))
                out = again * y
                R.output(out)
            return out

    product = is_op("relax.matmul")(wildcard(), wildcard())
    pattern, seen = is_op("relax.nn.relu")(product + is_const()), []
    rule = ("mine.dense", pattern, {"product": product}, lambda match: not seen.append(match.annotated_expr))
    arrays = random_arrays(Module["main"], n=3)
    for options in {}, {"bind_constants": False}, {"annotate_codegen": True}:
        fused = graph.FuseOpsByPattern([rule], **options)(Module)
        graph.assert_structural_equal(graph.from_source(fused.script()), fused)
        assert_close(graph.build(fused)(*arrays), graph.evaluate(Module, *arrays))
    plain, name = graph.FuseOpsByPattern([rule])(Module), "fused_relax_matmul_relax_add_relax_nn_relu"
    assert operator_names(plain["main"]) == [name, f"{name}1", "multiply"]
    assert plain[name].attrs == {"Composite": "mine.dense", "Primitive": 1}
    assert len(plain[name].ret_struct_info.fields) == 2
    assert fused[f"{name}_mine"].attrs["Codegen"] == "mine"
    assert seen[0]["product"].op.name == "relax.matmul"


def test_a_fusion_that_would_form_a_cycle_is_skipped():
    function = function_of([(4,)], lambda x: (y := R.exp(x)) + R.sin(y))
    fused = graph.FuseOpsByPattern([("pair", is_op("relax.exp")(wildcard()) + wildcard())])(function)
    assert list(fused) == ["main"]
    assert np.isfinite(graph.evaluate(fused, np.ones(4, "float32"))).all()
