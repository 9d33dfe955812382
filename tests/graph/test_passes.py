"""Visitors, pipelines, the passes' edges, and composite functions that are given to tile kernels."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
from graph_programs import assert_close, function_of, on_device, operator_names, random_arrays

import zellige.language as TL
from zellige import graph
from zellige.compat.aliases import stand_in
from zellige.errors import ExecutionError, UnsupportedError
from zellige.graph import GraphError, I, R, T, analysis
from zellige.graph import transform as tr
from zellige.graph.dpl import is_op, wildcard

Vector = R.Tensor((4,), "float32")
X = np.array([-2, -1, 1, 2], "float32")


def assert_same_values(before, after, **sizes):
    arrays = random_arrays(before, **sizes)
    assert_close(graph.evaluate(after, *arrays), graph.evaluate(before, *arrays))


def test_a_mutator_infers_the_types_that_follow_a_change():
    class Widen(graph.Mutator):
        def visit_call_(self, call):
            call = super().visit_call_(call)
            return R.concat([call.args[0], -call.args[0]]) if call.op.name == "relax.abs" else call

    function = function_of([("n",)], lambda x: R.exp(R.abs(x)))
    assert graph.Mutator().visit_expr(function) is function
    after = Widen().visit_expr(function)
    assert after.ret_ty.dims == (after.params[0].ty.dims[0] * 2,) and analysis.well_formed(after)
    assert_close(graph.evaluate(after, X), np.exp([*X, *-X]))


def test_a_visitor_meets_the_calls_of_branches_and_inner_functions_in_order():
    @R.function
    def main(x: Vector, flag: R.Prim("bool")):
        @R.function
        def inner(y: Vector):
            return R.abs(y)

        if flag:  # noqa: SIM108
            z = R.exp(x)
        else:
            z = inner(x)
        return z

    class Callees(graph.Visitor, list):
        def visit_call_(self, call):
            self.append(call.op.name)

    (seen := Callees()).visit_expr(main)
    assert seen == ["relax.abs", "relax.exp", "inner"]


@pytest.mark.parametrize("a_pass", [tr.CanonicalizeBindings(), tr.InlinePrivateFunctions()])
def test_a_declared_type_stays_a_check(a_pass):
    @I.ir_module
    class Module:
        @R.function(private=True)
        def checked(x: R.Tensor(ndim=1, dtype="float32")):
            y = x
            z: Vector = R.abs(y)
            return z

        @R.function
        def main(x: R.Tensor(ndim=1, dtype="float32")):
            return Module.checked(x)

    assert graph.evaluate(a_pass(Module), X).shape == (4,)
    with pytest.raises(ValueError, match="expected"):
        graph.evaluate(a_pass(Module), X[:3])


@pytest.mark.parametrize(
    "make",
    [
        tr.CanonicalizeBindings, tr.ConvertToDataflow, tr.EliminateCommonSubexpr, tr.InlinePrivateFunctions,
        tr.RemoveUnusedOutputs, tr.RemoveUnusedParameters, tr.DeadCodeElimination, tr.FoldConstant,
    ],
)  # fmt: skip
def test_functions_as_values_and_recursion_survive_a_pass(make):
    @I.ir_module
    class Module:
        @R.function(private=True)
        def first(x: Vector, unused: Vector):
            return -x

        @R.function(private=True)
        def twice(f: R.Callable([Vector, Vector], Vector), x: Vector, unused: R.Shape(["k"])):
            return f(f(x, x), x), x

        @R.function
        def main(x: Vector):
            step = R.abs(x)

            @R.function
            def grown(y: Vector) -> Vector:
                if R.sum(y) < R.const(20.0):  # noqa: SIM108
                    z = grown(y + step)
                else:
                    z = y
                return z

            return grown(Module.twice(Module.first, x, R.shape([3]))[0])

    analysis.check_well_formed(after := make()(Module), checks_types=True)
    assert graph.build(after, "interpreter")(X).tolist() == (X + 4 * abs(X)).tolist()


def test_a_value_is_computed_again_after_a_call_that_may_write():
    graph.register_func("tests.clear", lambda x: x.copyfrom(np.zeros(4, "float32")) and None, override=True)

    @R.function(pure=False)
    def main(x: Vector):
        before = R.abs(x)
        R.call_packed("tests.clear", x)
        return before, R.abs(x)

    assert graph.evaluate(tr.EliminateCommonSubexpr()(main), X.copy())[1].tolist() == [0] * 4


def test_binding_a_parameter_moves_the_positions_in_attributes():
    @R.function
    def main(row: Vector, cache: R.Tensor(("n", 4), "float32")):
        R.func_attr({"inplace_indices": [1], "num_input": 2})
        return R.update(cache, row, 0, (1,))

    bound = main.bind_params({"row": X}).bind_symbolic_vars({"n": 2})
    assert (bound.attrs.inplace_indices, bound.attrs.num_input, bound.ret_ty.dims) == ((0,), 1, (2, 4))
    for wrong in ({"cache": X[None]}, {"row": X[:3]}, {"row": X.astype("int32")}, {"other": X}):
        with pytest.raises(GraphError):
            main.bind_params(wrong)
    for wrong in ({"n": -1}, {"m": 2}):
        with pytest.raises(GraphError):
            tr.BindSymbolicVars(wrong)(main)


def test_symbols_can_be_exchanged():
    function = function_of([("m", "n")], lambda x: R.reshape(x, x.ty.shape[::-1]))
    m, n = function.params[0].ty.dims
    assert function.bind_symbolic_vars({m: n, n: m}).ret_ty.dims == (m, n)


@pytest.mark.parametrize(
    ("a_pass", "shapes", "body", "names"),
    [
        (tr.AdjustMatmulOrder(), [(8, 2), (2, 8), (8,)], lambda a, b, c: a @ b @ c, "matmul matmul"),
        (tr.AdjustMatmulOrder(), [(3, 9, 2), (2, 9), (3, 9, 1)], lambda a, b, c: a @ b @ c, "matmul matmul"),
        (tr.AdjustMatmulOrder(), [(4, 4), (4,), (4, 4)], lambda a, b, c: a @ b @ c, None),
        (tr.AdjustMatmulOrder(), [(4,), (4, 4, 1), (4, 1, 4)], lambda a, b, c: a @ (b @ c), None),
        (tr.ExpandMatmulOfSum(), [(4,), (4, 3), (4, 3)], lambda x, a, b: x @ (a + b), "matmul matmul add"),
        (tr.ExpandMatmulOfSum(), [(4,), (4, 3), (3,)], lambda x, a, b: x @ (a + b), None),
        (tr.ExpandMatmulOfSum(), [((4, 4), "int8")] * 3, lambda x, a, b: R.matmul(x, a + b, "int32"), None),
        (
            tr.ReorderTakeAfterMatmul(), [(3, 2, 4), (5, 4, 6)],
            lambda x, table: x @ R.take(table, R.const([4, -2, 4]), 0),
            "permute_dims reshape matmul reshape take einsum",
        ),
        (
            tr.CombineParallelMatmul(), [("n", 4), (4, 3), (4, "m"), (3,), ("m",)],
            lambda x, v, w, a, b: (R.nn.relu(x @ w + b), R.nn.relu(a + x @ v)),
            "concat matmul concat add nn.relu split",
        ),
        (tr.CombineParallelMatmul(), [(4, 4), (4, 4)], lambda x, w: x @ (x @ w), None),
        (tr.CombineParallelMatmul(), [(4, 4), (4,), (4,)], lambda x, v, w: x @ v + x @ w, None),
        (tr.FoldConstant(), [(2,)], lambda x: x + R.split(R.exp(R.const(X)), 2)[1], "add"),
        (tr.FoldConstant(), [(4,)], lambda x: x + R.ones([4], "float32"), None),
    ],
)  # fmt: skip
def test_a_rewrite_fires_only_where_it_keeps_the_values(a_pass, shapes, body, names):
    after = a_pass(before := function_of(shapes, body))
    assert graph.structural_equal(before, after) == (names is None)
    assert names is None or operator_names(after) == names.split()
    assert_same_values(before, after, n=2, m=5)


def test_a_context_chooses_the_passes_and_tells_its_instruments():
    events = []

    @graph.module_pass(opt_level=3, name="Costly")
    class Costly:
        def transform_module(self, mod, context):
            events.append(context.config["key"])
            del mod["main"]
            return mod

    class Instrument:
        def should_run(self, mod, info):
            return info.name != "Normalize"

        def run_after_pass(self, mod, info):
            events.append(info.name)

    module = graph.IRModule({"main": function_of([(4,)], R.abs)})
    pipeline = graph.Sequential([tr.Normalize(), tr.FoldConstant(), Costly()], name="all")
    assert "main" in pipeline(module) and not events
    with graph.PassContext(0, ["Costly"], ["FoldConstant"], [Instrument()], {"key": 7}):
        assert "main" not in pipeline(module) and "main" in module
    assert events == [7, "Costly", "all"]


def test_a_pass_that_returns_nothing_or_breaks_its_block_is_named():
    module = graph.IRModule({"main": function_of([(4,)], R.abs)})
    with pytest.raises(GraphError, match="forgetful must return its Function"):
        graph.function_pass(lambda *args: None, name="forgetful")(module)
    with pytest.raises(GraphError, match="not defined"):
        graph.dataflowblock_pass(lambda block, *args: type(block)([]))(module)
    with pytest.raises(UnsupportedError, match="Sequential"):
        graph.module_pass(lambda mod, context: mod, required=["FoldConstant"])


def test_a_block_is_edited_by_hand():
    function = function_of([(4,)], lambda x: R.exp(R.abs(x)))
    edit = graph.DataflowBlockRewrite(block := function.body.blocks[0], function)
    with pytest.raises(GraphError, match="still read"):
        edit.remove_unused(inner := block.bindings[0].var)
    edit.replace_all_uses(inner, function.params[0])
    edit.add(-function.params[0], "spare", is_dfvar=True)
    edit.remove_unused(inner)
    assert operator_names(edit.mutated_root_fn()) == ["exp", "negative"]
    assert_close(graph.evaluate(edit.mutated_root_fn(), X), np.exp(X))


ROWS = TL.dynamic("rows")


@TL.prim_func
def exp_times_sin(a: TL.Tensor((ROWS,)), b: TL.Tensor((ROWS,)), out: TL.Tensor((ROWS,))):
    with TL.Kernel(TL.ceildiv(ROWS, 32)) as block:
        for i in TL.Parallel(32):
            out[block * 32 + i] = TL.exp(a[block * 32 + i]) * TL.sin(b[block * 32 + i])


A, B = wildcard(), wildcard()
PRODUCT = is_op("relax.exp")(A) * is_op("relax.sin")(B)
NAMED = graph.FusionPattern("mine.product", PRODUCT, {"a": A, "b": B, "out": PRODUCT})


def products(x, y):
    return (R.sin(y) * R.exp(x)) * (R.exp(y) * R.sin(y)) + R.exp(x) * R.sin(R.const(X))


@pytest.mark.parametrize("merges", [False, True])
def test_a_kernel_gets_its_operands_by_name_however_the_match_is_spelt(merges, device):
    function = function_of([(4,), (4,)], products)
    fused = tr.FuseOpsByPattern([NAMED])(function)
    fused = tr.MergeCompositeFunctions()(fused) if merges else fused
    built = graph.build(tr.CallKernels({"mine.product": exp_times_sin}, [NAMED])(fused))
    assert built.kernel_names().count("exp_times_sin") == 3
    arrays = random_arrays(function)
    assert_close(built(*on_device(arrays, device)), graph.evaluate(function, *arrays))


def test_a_merged_function_is_given_to_one_kernel():
    patterns = [(f"mine.{name}", is_op(f"relax.{name}")(A)) for name in ("exp", "sin")] + [
        ("mine.times", A * B)
    ]
    function = function_of([("n",), ("n",)], lambda x, y: R.abs(R.exp(x) * R.sin(y)))
    merged = graph.Sequential([tr.FuseOpsByPattern(patterns), tr.MergeCompositeFunctions()])(function)
    mine = tr.CallKernels({"mine": lambda f: exp_times_sin if len(f.params) == 2 else None})(merged)
    assert graph.build(mine).kernel_names() == ["exp_times_sin", "abs"]
    assert_same_values(function, mine, n=5)


@TL.prim_func
def exp_and_its_sin(x: TL.Tensor((4,)), first: TL.Tensor((4,)), second: TL.Tensor((4,))):
    with TL.Kernel(1):
        for i in TL.Parallel(4):
            first[i], second[i] = TL.exp(x[i]), TL.sin(TL.exp(x[i]))


@pytest.mark.parametrize(
    ("body", "fits"),
    [
        (lambda x, y: R.exp(x) * R.sin(y), True),
        (lambda x, y: R.sin(y) * R.exp(x), False),
        (lambda x, y: R.exp(x) * R.exp(y), False),
    ],
)
def test_a_merged_function_that_is_not_what_its_kernel_computes_is_refused(body, fits):
    patterns = [
        ("mine.exp", is_op("relax.exp")(A)),
        ("mine.sin", is_op("relax.sin")(A)),
        ("mine.times", A * B),
    ]
    function = function_of([("n",), ("n",)], body)
    merged = tr.MergeCompositeFunctions()(tr.FuseOpsByPattern(patterns)(function))
    with (
        contextlib.nullcontext()
        if fits
        else pytest.raises(graph.RewriteError, match="exp_times_sin was tried")
    ):
        assert_same_values(function, tr.CallKernels({"mine": exp_times_sin})(merged), n=5)
    assert "call_tir" in tr.CallKernels({"mine": exp_times_sin}, verify=False)(merged).script()


@pytest.mark.parametrize("step", [1, -1])
def test_results_that_are_read_in_another_order_than_the_kernels_are_refused(step):
    def body(x):
        first, second = ((inner := R.exp(x)), R.sin(inner))[::step]
        return R.negative(first) / R.abs(second)

    function = function_of([(4,)], body)
    fused = tr.FuseOpsByPattern([("mine", is_op("relax.sin")(is_op("relax.exp")(A)))])(function)
    with contextlib.nullcontext() if step == 1 else pytest.raises(graph.RewriteError, match="in that order"):
        assert_same_values(function, tr.CallKernels({"mine": exp_and_its_sin})(fused))


def test_a_kernel_that_does_not_fit_is_refused():
    other = ("mine.product", is_op("relax.sin")(A) * is_op("relax.exp")(B))
    swapped = tr.FuseOpsByPattern([other])(function_of([(4,), (4,)], lambda x, y: R.sin(y) * R.exp(x)))
    with pytest.raises(graph.RewriteError, match="changes what"):
        tr.CallKernels({"mine.product": exp_times_sin}, verify=True)(swapped)
    shared = function_of([(4,)], lambda x: ((inner := R.exp(x)) * R.sin(x), inner))
    with pytest.raises(GraphError, match="one result"):
        tr.CallKernels({"mine.product": exp_times_sin}, [NAMED])(tr.FuseOpsByPattern([NAMED])(shared))
    for shape in (4,), (4, 4):
        call = function_of([shape], lambda x: R.call_tir(exp_times_sin, (x, x), x.ty))
        assert analysis.well_formed(graph.IRModule({"main": call})) == (shape == (4,))


def test_one_composite_is_merged_at_two_sizes():
    function = function_of([("n",), ("m",)], lambda x, y: R.sin(R.concat([R.sin(x), R.sin(y)])))
    patterns = [("a.sin", is_op("relax.sin")(A)), ("a.concat", is_op("relax.concat")(A))]
    merged = tr.MergeCompositeFunctions()(tr.FuseOpsByPattern(patterns)(function))
    assert len(list(merged)) == 2
    assert_same_values(function, merged, n=2, m=3)


def test_the_registry_lists_the_latest_pattern_first():
    graph.register_patterns([("tests.a", A), ("tests.b", A), ("tests.a", B)])
    assert [(each.name, each.pattern) for each in graph.get_patterns_with_prefix("tests.")] == [
        ("tests.a", B), ("tests.b", A),
    ]  # fmt: skip
    graph.remove_patterns(["tests.a", "tests.b"])
    assert graph.get_pattern("tests.a") is None


def test_a_script_branches_and_asserts_on_a_dimension():
    @R.function(pure=False)
    def main(x: R.Tensor(("n",), "float32")):
        n = T.int64()
        R.assert_op(n < 4, x, format="too long: {}")
        if n % 2 == 0:
            with R.dataflow():
                y = x + x
                R.output(y)
        else:
            y = -x
        return y

    graph.assert_structural_equal(graph.from_source(main.script()), main)
    built = graph.build(main, "interpreter")
    assert [built(X[:n]).tolist() for n in (1, 2)] == [[2], [-4, -2]]
    with pytest.raises(ExecutionError, match=r"too long: \[-2"):
        built(X)


def test_tvms_passes_run_or_are_left_to_the_build_or_are_refused():
    tvm = stand_in("tvm")
    relax = tvm.relax
    relax.register_pipeline("tests.infer")(relax.transform.DecomposeOpsForInference)
    function = function_of([(3, 2), (2,)], lambda x, w: R.nn.batch_norm(x, w, w, w, w * w, 1)[0])
    wanted = function_of(
        [(3, 2), (2,)], lambda x, w: R.nn.batch_norm(x, w, w, w, w * w, 1, training=False)[0]
    )
    lowering = [relax.transform.FuseOps(), tvm.dlight.ApplyDefaultSchedule(tvm.dlight.gpu.Matmul())]
    module = tvm.transform.Sequential([*lowering, relax.get_pipeline("zero")])(function)
    built, arrays = relax.build(module, "interpreter", relax_pipeline="tests.infer"), random_arrays(function)
    assert_close(built(*arrays), graph.evaluate(wanted, *arrays))
    for refused in (relax.transform.LegalizeOps, relax.transform.RunCodegen, tvm.topi.add):
        with pytest.raises(UnsupportedError):
            refused({"relax.add": print})


def test_tvms_submodules_can_be_imported():
    code = """import zellige.compat; zellige.compat.install()
from tvm.relax.dpl.pattern import is_op
from tvm.script.parser import relax as R
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.relax.backend.pattern_registry import register_patterns
from tvm.relax.ir.instrument import WellFormedInstrument
from tvm._ffi.base import TVMError
from tvm import te, topi
import tvm.script.relax, tvm.ir.base
assert tvm.relax.expr.Var is tvm.relax.Var and tvm.script.relax is R"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
