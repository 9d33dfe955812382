"""What passes must keep: checks that nothing reads, callers' types, and the roles of a kernel's operands."""

import numpy as np
import pytest
from graph_programs import assert_close, function_of

import zellige.language as TL
from zellige import graph
from zellige.errors import ArgumentError, ZelligeError
from zellige.graph import GraphError, R, analysis, nn
from zellige.graph import transform as tr
from zellige.graph.dpl import is_op, wildcard

X = np.array([-2, -1, 1, 2], "float32")
ANY, FOUR = 'R.Tensor(("n",), "float32")', 'R.Tensor((4,), "float32")'
CHECK = 'R.assert_le(n, 4, "a short vector")'


def module_of(main, helper="return y", signature=f"(y: {ANY})"):
    main, helper = (f"n = T.int64(); {body}".replace("; ", "\n        ") for body in (main, helper))
    return graph.from_source(f"""
@I.ir_module
class M:
    @R.function(private=True)
    def helper{signature}:
        {helper}

    @R.function(private=True)
    def outer(z: {ANY}):
        return M.helper(z)

    @R.function
    def main(x: {ANY}):
        {main}
""")


UNUSED = "unused = M.outer(x); return -x"
CHECKED = {
    "an assertion": (UNUSED, f"unused = {CHECK}; return y"),
    "a parameter": (UNUSED, "return R.const(1)", f"(y: {FOUR})"),
    "a result": (UNUSED, "return y", f"(y: {ANY}) -> {FOUR}"),
    "a cast": (f"unused = R.match_cast(x, {FOUR}); return -x",),
    "a branch": (f"if n > 1:;     y = R.match_cast(x, {FOUR}); else:;     y = x; return -x",),
    "a local function": (f"@R.function; def inner(y: {FOUR}):;     return y; unused = inner(x); return -x",),
}


@pytest.mark.parametrize("place", CHECKED)
def test_a_check_that_nothing_reads_survives_passes(place):
    rewrite = graph.function_pass(
        lambda f, *_: graph.rewrite_call(
            is_op("relax.negative")(y := wildcard()), lambda e, m: m[y] * R.const(-1.0), f
        )
    )
    for each in (tr.DeadCodeElimination(), tr.FoldConstant(), tr.RemoveUnusedParameters(), rewrite):
        after = each(module_of(*CHECKED[place]))
        assert_close(graph.evaluate(after, X), -X)
        with pytest.raises(ArgumentError):
            graph.evaluate(after, np.ones(5, "float32"))


def test_an_unused_call_that_checks_nothing_is_dropped():
    assert list(tr.DeadCodeElimination()(module_of(UNUSED, "return R.exp(y)"))) == ["main"]


def test_callers_follow_a_type_that_a_pass_changes():
    class Widen(graph.Mutator):
        def visit_call_(self, call):
            call = super().visit_call_(call)
            return R.concat([call, call]) if call.op.name == "relax.abs" else call

    module = module_of("return M.outer(x)", "return R.abs(y)")
    after = graph.function_pass(lambda function, *_: Widen().visit_expr(function))(module)
    assert after["main"].ret_ty.dims == (after["main"].params[0].ty.dims[0] * 2,)
    assert_close(graph.evaluate(after, X), abs(np.tile(X, 2)))
    with pytest.raises(GraphError):
        tr.BindParams("helper", {"y": X})(module)
    module["helper"] = function_of([("n",)], R.sum)
    assert analysis.well_formed(after) and not analysis.well_formed(module)


@pytest.mark.parametrize("body", [lambda x, y: R.exp(x) * R.abs(y), lambda x, y: R.abs(y) * R.exp(x)])
def test_a_kernel_gets_its_operands_in_the_order_of_the_pattern(body):
    @TL.prim_func
    def kernel(a: TL.Tensor((4,)), b: TL.Tensor((4,)), out: TL.Tensor((4,))):
        with TL.Kernel(1):
            for i in TL.Parallel(4):
                out[i] = TL.exp(a[i]) * TL.abs(b[i])

    pattern = is_op("relax.exp")(wildcard()) * is_op("relax.abs")(wildcard())
    fused = tr.FuseOpsByPattern([("mine", pattern)])(function_of([(4,), (4,)], body))
    assert_close(graph.evaluate(tr.CallKernels({"mine": kernel})(fused), X, X + 1), np.exp(X) * abs(X + 1))


def test_a_constant_index_out_of_range_stops_only_the_branch_that_holds_it():
    taken = 'R.take(R.const([1, 2], "float32"), R.const([5], "int64"))'
    built = graph.build(module_of(f"if n > 1:;     y = {taken}; else:;     y = -x; return y"), "interpreter")
    assert_close(built(X[:1]), -X[:1])
    with pytest.raises(ZelligeError, match="out of range"):
        built(X)


def test_options_are_not_misread():
    with graph.PassContext(disabled_pass="DeadCodeElimination"):
        assert "helper" in graph.Sequential([tr.DeadCodeElimination()])(module_of("return x"))
    with pytest.raises(ArgumentError, match="approximate"):
        nn.gelu(None, "Tanh")


def test_a_variable_is_not_replaced_by_one_of_another_type():
    function = function_of([(4,), (2,)], lambda x, y: R.shape_to_tensor(R.shape_of(R.exp(x))))
    with pytest.raises(GraphError, match="cannot stand for"):
        graph.DataflowBlockRewrite(function.body.blocks[0], function).replace_all_uses(*function.params)
