"""The parser and the printer."""

import functools
import runpy

import ml_dtypes
import numpy as np
import pytest
from graph_programs import function_of

from zellige import graph
from zellige.graph import GraphError, I, R, ScriptError, T, from_source, nodes
from zellige.graph.script.text import MOST_CHARACTERS

TEXT = """\
# from tvm.script import ir as I
# from tvm.script import tir as T
# from tvm.script import relax as R

@I.ir_module
class Module:
    @R.function(private=True)
    def halve(x: R.Tensor(("n", 4), dtype="float32")) -> R.Tensor(("n", 4), dtype="float32"):
        n = T.int64()
        y: R.Tensor((n, 4), dtype="float32") = R.multiply(x, R.const(0.5, "float32"))
        return y

    @R.function(pure=False)
    def main(x: R.Tensor(dtype="float32", ndim=2), flag: R.Prim("bool")) -> R.Tensor(dtype="float32", ndim=2):
        m = T.int64()
        R.func_attr({"note": "é"})
        cls = Module
        with R.dataflow():
            a: R.Tensor((m, 4), dtype="float32") = R.match_cast(x, R.Tensor((m, 4), dtype="float32"))
            b: R.Tensor((m * 2, 4), dtype="float32") = R.concat((a, a), axis=0)
            c: R.Tuple(R.Tensor((m * 2, 4), dtype="float32")) = (b,)
            d: R.Tensor((m * 2, 4), dtype="float32") = c[0]
            R.output(a, d)
        _: R.Tuple = R.print(d, format="d = {}")
        if flag:
            e: R.Tensor((m * 2, 4), dtype="float32") = cls.halve(d)
        else:
            e = a
        return e"""


def with_body(*lines):
    return '@R.function\ndef f(x: R.Tensor((2, 3), "float32")):\n' + "".join(
        f"    {line}\n" for line in lines
    )


def assert_round_trip(node, **options):
    graph.assert_structural_equal(from_source(node.script(**options)), node)


def test_a_printout_is_reproduced_to_the_letter():
    assert from_source(TEXT).script() == TEXT


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace("\n        ", "\n\t    "),
        lambda text: text.replace("\n", "\n   "),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("def", "\x1b[32;01mdef\x1b[39;00m"),
        lambda text: text.replace("# from", "from"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(respell):
    assert from_source(respell(TEXT)).script() == TEXT


def test_decorators_see_closures_and_later_functions():
    width, dtype = 3, "float16"

    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor(("n", width * 2), dtype)):
            n = T.int64()
            low, high = R.split(x, 2, axis=1)
            low = R.concat([Module.same(part) for part in (low, high)])
            y: R.Tensor((2 * n, width), dtype) = low + low
            return y

        @R.function(private=True)
        def same(x: R.Tensor(("rows", "columns"), dtype)):
            return x

    assert str(Module["main"].ret_struct_info) == 'R.Tensor((n * 2, 3), dtype="float16")'
    assert_round_trip(Module)


def test_the_new_spelling_means_the_same():
    old = with_body(
        "y = R.strided_slice(x, (R.prim_value(0),), (R.prim_value(1),), (R.prim_value(2),))",
        "w = R.permute_dims(y)",
        'return R.call_pure_packed("f", R.matmul(y, w, out_dtype="void"), sinfo_args=R.Object)',
    ).replace("(2, 3)", '("n", 3)')
    new = 'n = TypeVar("n")\n' + with_body(
        "y = R.strided_slice(x, (0,), (1,), (2,))",
        "w = R.permute_dims(y)",
        'return R.call_pure_packed("f", R.matmul(y, w, out_dtype=None), ty_args=R.Any)',
    ).replace("(2, 3)", "(n, 3)")
    graph.assert_structural_equal(from_source(old), from_source(new))


def test_awkward_names_and_constants_parse_back():
    params = [
        graph.Var(name, R.Tensor((graph.Symbol(name),), "float32"))
        for name in ("in", "0.weight", "R", "", "名")
    ]
    builder = graph.BlockBuilder()
    with builder.function('my "layer".0', params, {"scale": float("inf"), "tags": ["a\n", None]}):
        numbers = [R.const(v) for v in (float("inf"), -float("inf"), float("nan"), -0.0, 1e-45, True)]
        wide = [R.const(2**63 - 1, "int64"), R.const(0.1, "bfloat16"), R.const(448, "float8_e4m3fn")]
        builder.emit_func_output(builder.emit((*params, *numbers, *wide), "lambda"))
    assert_round_trip(builder.get())
    assert_round_trip(builder.get()['my "layer".0'])


def test_array_constants_need_show_meta():
    function = function_of([((2,), "bfloat16")], lambda x: x + R.const(np.array([1, 2], ml_dtypes.bfloat16)))
    assert_round_trip(function, show_meta=True)
    with pytest.raises(ScriptError, match="'metadata' is not defined"):
        from_source(function.script())


def test_nested_functions_and_a_contradicting_annotation_parse_back():
    @R.function
    def outer(x: R.Tensor(("n",), "float32")) -> R.Tensor:
        @R.function
        def inner(y: R.Tensor(("n",), "float32")):
            return x + y

        return (inner(x), x)

    assert_round_trip(outer)
    assert graph.evaluate(outer, np.ones(2, "float32"))[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("R.sum(x, 0)", "R.sum(x, -2)"),
        ("x + R.const(0.0)", "x + R.const(-0.0)"),
        ("x - R.exp(x)", "R.exp(x) - x"),
    ],
)
def test_structural_equality_sees_small_differences(one, other):
    a, b, again = (
        from_source(with_body(f"{name} = {e}", f"return {name}"))
        for name, e in zip("yzw", (one, other, one), strict=True)
    )
    assert graph.structural_equal(a, again) and not graph.structural_equal(a, b)
    assert not graph.structural_equal(a, a.without_attr("global_symbol"))


def test_normalising_types_variables_binds_nested_calls_and_merges_blocks():
    x, a, b = graph.Var("x", R.Tensor((4,), "float32")), graph.DataflowVar("a"), graph.Var("b")
    shared = R.exp(x)
    blocks = [nodes.DataflowBlock([nodes.VarBinding(*pair)]) for pair in ((a, shared * shared), (b, a))]
    function = graph.Function([x], nodes.SeqExpr([*blocks, nodes.BindingBlock([])], b))
    normal = graph.BlockBuilder().normalize(function)
    assert [[each.var.name for each in block.bindings] for block in normal.body.blocks] == [["lv", "a", "b"]]
    assert normal.ret_struct_info == x.struct_info
    assert graph.analysis.well_formed(normal) and not graph.analysis.well_formed(function)


def test_a_type_mistake_names_the_operator_the_types_and_the_line():
    with pytest.raises(TypeError) as caught:

        @R.function
        def broken(x: R.Tensor((2, 3), "float32"), w: R.Tensor((4, 5), "float32")):
            y = R.matmul(x, w)
            return y

    text = str(caught.value)
    assert text.startswith("R.matmul: the contracted dimensions differ: 3 and 4")
    assert all(part in text for part in (__file__, "y = R.matmul(x, w)", 'R.Tensor((4, 5), dtype="float32")'))
    with pytest.raises(
        ValueError, match=r"R\.add: the dtypes float16 and float32 differ(.|\n)*lambda a, b: a \+ b"
    ):
        function_of([(2,), ((2,), "float16")], lambda a, b: a + b)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            ["y = R.reshape(x, (4, 2))"],
            r"R.reshape: the numbers of elements differ(.|\n)*<script>:3\n +y = R.resh",
        ),
        (["y = R.matmull(x, x)"], "did you mean 'matmul'"),
        (["y = x + 1"], "R.const"),
        (["y = R.sum(x, axes=1)"], r"axes(.|\n)*<script>:3"),
        (['y: R.Tensor((9,), "float32") = R.exp(x)'], "y is declared as"),
        (["with R.dataflow():", "    y = R.exp(x)"], r"R.output\(y\)"),
        (["y = R.print(x)"], "without pure=False"),
        (["n = T.int64()", 'y = R.zeros((n,), "int8")'], "the symbol n"),
        (["for i in x:", "    y = x"], "cannot hold this statement"),
        (["y = (x"], "<script>:3"),
    ],
)
def test_a_mistake_in_text_is_explained(lines, message):
    with pytest.raises(GraphError, match=message):
        from_source(with_body(*lines, "return y"))


@pytest.mark.parametrize(
    "line",
    [
        "y = open('{}', 'w')",
        "y = __import__('os').mkdir('{}')",
        "y = R.ops.calls.re",
        "y = R.const.__globals__",
        "y = R.const(1).array.tofile('{}')",
        "y = [open(p, 'w') for p in ['{}']]",
        "y = R.Tensor((\"open('{}', 'w')\",))",
        "import pathlib",
    ],
)
def test_text_is_never_executed(line, tmp_path):
    with pytest.raises(ScriptError):
        from_source(with_body(line.format(tmp_path / "made"), "return x"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "lines",
    [
        ["y = " + "R.exp(" * 150 + "x" + ")" * 150],
        ["y = " + "(" * 5000 + "x" + ")" * 5000],
        ["y = x" + " + x" * 100_000],
        ["y = 9 ** 9 ** 9"],
        ["y = [0] * 10000000000"],
        ["y = 2", *["y = y * y"] * 40],
        ["y = x", *["y = (y, y)"] * 40],
        ["y = [1]", *["y = [y, y]"] * 40, "y = R.const(y)"],
        ["y = R.split(x, 1000000000)"],
        ["#" * MOST_CHARACTERS],
    ],
    ids=range(10),
)
def test_text_that_is_too_large_or_too_deep_is_refused(lines):
    with pytest.raises(GraphError):
        from_source(with_body(*lines, "return x"))


Vector, Flag = R.Tensor((4,), "float32"), R.Tensor((), "bool")


def decorated(tmp_path, body):
    """`body` as that of a function in a file, which unlike text may use all of Python."""
    head = "@R.function\ndef f(x: Vector, y: R.Tensor(('n',), 'float32'), c: Flag):\n    n = T.int64()\n    "
    (path := tmp_path / "user.py").write_text(head + body.replace("\n", "\n    "))
    return runpy.run_path(str(path), globals())["f"]


@pytest.mark.parametrize(
    "line",
    [
        "z = x if c else y",
        "z = x if not c else y",
        "z = c and c",
        "z = x < x < x",
        "z = max(x, x)",
        "z = [x for v in (c,) if v]",
        "z = x if n == 4 else y",
        "z = x if [n != 4][0] else y",
        "if n % 2:\n    z = x\nelse:\n    z = y",
        "z = R.sum(x, keepdims=n == 4)",
    ],
)
def test_python_never_decides_on_what_is_known_only_at_run_time(tmp_path, line):
    with pytest.raises(ScriptError, match=r"known only at run time.*\n.*user.py:4"):
        decorated(tmp_path, f"{line}\nreturn z")


@pytest.mark.parametrize(
    "condition",
    [
        "n == n",
        "n + 1 != n",
        "x is not None and x.struct_info.shape[0] == 4",
        "x != None",
        "1 < 2 < 3",
        "not ()",
    ],
)
def test_python_decides_what_is_known_while_parsing(tmp_path, condition):
    function = decorated(tmp_path, f"return x if {condition} else y")
    assert function.body.body is function.params[0]


@pytest.mark.parametrize(
    ("text", "expected"), [("x == x * x", [1, 1, 0, 0]), ("[x != x * x for _ in 'a'][0]", [0, 0, 1, 1])]
)
def test_equality_of_tensors_is_elementwise(tmp_path, text, expected):
    x = np.arange(4, dtype="float32")
    assert graph.evaluate(decorated(tmp_path, f"return {text}"), x, x, np.array(True)).tolist() == expected


@pytest.mark.parametrize(("flag", "factor"), [(True, 4), (False, 2)])
def test_an_output_may_be_bound_under_a_python_condition(tmp_path, flag, factor):
    body = f"with R.dataflow():\n  z = x + x\n  if {flag}:\n    z = z + z\n  R.output(z)\nreturn z"
    x = np.arange(4, dtype="float32")
    assert graph.evaluate(decorated(tmp_path, body), x, x, np.array(True)).tolist() == (factor * x).tolist()


def test_a_function_in_a_class_that_is_no_module_is_parsed():
    @functools.total_ordering
    class Holder:
        __lt__ = lambda self, other: False  # noqa: E731

        @R.function
        def same(x: Vector):
            return x

    assert isinstance(Holder.same, graph.Function) and Holder.same is Holder().same


def test_odd_member_names_and_nested_attributes_survive_printing():
    @I.ir_module
    class Named:
        @R.function(name="layer.0")
        def layer_0(x: Vector):
            return x

    function = Named["layer.0"].with_attr("tiles", {"m": (64, 128)})
    module = graph.IRModule({"layer.0": function, "layer.1": R.kernel("k", "digest")}, {"sizes": (1, 2)})
    graph.assert_structural_equal(from_source(module.script()), module)


@pytest.mark.parametrize(
    ("rest", "message"),
    [(", x: R.Tensor):\n  return x", "two parameters"), ("):\n  return R.sum(x, axis=0, axis=1)", "twice")],
)
def test_text_cannot_repeat_a_parameter_or_a_keyword(rest, message):
    with pytest.raises(ScriptError, match=message):
        from_source("@R.function\ndef f(x: R.Tensor" + rest)


def test_a_symbol_declared_atop_the_text_keeps_its_name():
    function = from_source("rows = T.int64()\n@R.function\ndef f(x: R.Tensor((rows,))):\n  return x")
    assert 'R.Tensor(("rows",))' in function.script()


def test_an_error_with_no_line_of_its_own_names_the_callers():
    with pytest.raises(graph.GraphTypeError, match="has no type") as caught:
        graph.BlockBuilder().normalize(graph.Var("x"))
    assert caught.value.span.file == __file__
    assert "normalize" in caught.value.span.text
