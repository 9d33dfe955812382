"""The build: fusion, the stock rules, memory, arguments, control flow and users' kernels."""

import math
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from graph_programs import assert_close, function_of, naive_merger, on_device, operator_names, random_arrays

import zellige.language as T
from zellige import graph
from zellige.errors import ArgumentError, UnsupportedError
from zellige.graph import I, R, stock
from zellige.graph.dpl import is_op, wildcard
from zellige.graph.lowering import memory, programs
from zellige.runtime.collector import collector_paused

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "decoder_layer.py"))


def weight(*shape):
    return R.const(np.random.default_rng(shape).standard_normal(shape), "float32")


def rms_norm(x, w):
    return x / R.sqrt(R.mean(R.power(x, R.const(2.0)), -1, True) + R.const(1e-3)) * w


def layer_norm(x, w):
    centred = x - R.mean(x, -1, True)
    return w * (centred * R.rsqrt(R.mean(centred * centred, -1, True) + R.const(1e-3))) + w


def scores(x):
    return x @ R.permute_dims(x, [0, 2, 1]) / R.const(4.0)


def causal_attention(x):
    n = x.struct_info.shape[1]
    return R.nn.softmax(R.where(R.tril(R.ones((n, n), "bool")), scores(x), R.const(-math.inf))) @ x


def swiglu_quantize(gate, up):
    groups = R.reshape(R.nn.silu(gate) * up, (-1, 2, 32))
    scale = R.maximum(R.max(R.abs(groups), -1, True), R.const(1e-4)) / R.const(448.0)
    return R.reshape(R.astype(groups / scale, "float8_e4m3fn"), (-1, 64)), scale


# name: (operands, the graph, the operator that the stock rules leave, the number of kernels)
LAYERS = {
    "rms_norm": ([("n", 48), (48,)], rms_norm, "nn.rms_norm", 1),
    "layer_norm": ([("n", 48), (48,)], layer_norm, "nn.layer_norm", 1),
    "swiglu": ([("n", 48)] * 2, lambda g, u: g * R.sigmoid(g) * u, "nn.silu", 1),
    "swiglu_quantize": ([("n", 64)] * 2, swiglu_quantize, "nn.silu", 1),
    "dense": ([("n", 8), (8, 6), (6,)], lambda x, w, b: R.nn.gelu(x @ w + b), "matmul", 1),
    "attention": (
        [(2, "n", 16), ("n",)],
        lambda x, b: R.nn.softmax(scores(x) + b) @ x,
        "nn.attention_bias",
        2,
    ),
    "causal_attention": ([(2, "n", 16)], causal_attention, "nn.attention", 2),
    "qkv": (
        [("n", 8)],
        lambda x: R.concat([R.linear(x, weight(n, 8), weight(n)) for n in (6, 2, 3)] + [x], 1),
        "matmul",
        2,
    ),
    "gate_up": ([("n", 8)], lambda x: R.nn.silu(x @ weight(8, 5)) * (x @ -weight(8, 5)), "nn.silu", 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_stock_layer_is_found_and_fused(name, device):
    operands, body, operator, kernels = LAYERS[name]
    function = function_of(operands, body)
    assert operator_names(stock.RULES(function)).count(operator) == 1
    built, arrays = graph.build(function), random_arrays(function, n=19)
    assert len(built.kernel_names()) == kernels, built.explain()
    assert_close(built(*on_device(arrays, device)), graph.evaluate(function, *arrays))


@pytest.mark.parametrize(
    ("name", "composite"),
    [("swiglu_quantize", "swiglu_quantize"), ("gate_up", "swiglu"), ("dense", "matmul_bias_activation")],
)
def test_the_stock_fusions_name_their_groups(name, composite):
    fused = graph.FuseOpsByPattern(stock.FUSIONS)(function_of(*LAYERS[name][:2]))
    assert [f.attrs["Composite"] for n, f in fused.items() if n != "main"] == [f"zellige.{composite}"]


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: x * R.rsqrt(R.mean(x * x, 1, True) + R.const(1.0)) * w,
        lambda x, w: x * R.rsqrt(R.mean(R.power(x, R.const(4.0)), -1, True) + R.const(1.0)) * w,
        lambda x, w: R.nn.softmax(scores(x), 1) @ x,
        lambda x, w: R.nn.softmax(R.where(x > w, scores(x), R.const(-1.0))) @ x,
        lambda x, w: x @ w + x @ -w,
    ],
)
def test_the_stock_rules_leave_lookalikes_alone(body):
    function = function_of([(4, 4, 4), (4,)], body)
    assert stock.RULES(function) is function


@pytest.mark.parametrize("backend", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_bfloat16_layers_stay_within_their_rounding(backend):
    def body(x, w):
        return R.nn.layer_norm(x, w, w), R.nn.silu(x) * R.tanh(x)

    function = function_of([(("n", 768), "bfloat16"), ((768,), "bfloat16")], body)
    arrays = random_arrays(function, n=5)
    found = graph.build(function, backend.name)(*on_device(arrays, backend.device))
    assert_close(found, graph.evaluate(function, *arrays))


def test_the_decoder_layer_matches_torch_at_every_length(device):
    torch.manual_seed(0)
    layer = EXAMPLE["DecoderLayer"](64, 4, 2, 96).to(device).requires_grad_(False)
    for norm in layer.attention_norm, layer.mlp_norm:
        norm.weight.uniform_(0.5, 1.5)
    built = graph.build(EXAMPLE["as_graph"](layer))
    assert [name.partition("_")[0] for name in built.kernel_names()].count("matmul") == 4
    for tokens in 1, 130, 150:
        inputs = layer.example_inputs(tokens)
        assert_close(built(*inputs), layer(*inputs))


def test_merged_projections_agree_with_numpy(device):
    @R.function(private=True)
    def before(x: R.Tensor, a: R.Tensor, b: R.Tensor):
        with R.dataflow():
            y = R.match_cast(x, R.Tensor((2, 70, 48), "float32"))
            u = R.match_cast(a, R.Tensor((48, 48), "float32"))
            v = R.match_cast(b, R.Tensor((48, 48), "float32"))
            out = (R.matmul(y, u), R.matmul(y, R.permute_dims(v)), R.matmul(y, v))
            R.output(out)
        return out

    built = graph.build(graph.rewrite_bindings(*naive_merger(), before))
    x, a, b = (
        np.random.default_rng(i).standard_normal(s, "float32")
        for i, s in enumerate([(2, 70, 48), (48, 48), (48, 48)])
    )
    assert_close(built(*on_device([x, a, b], device)), (x @ a, x @ b.T, x @ b))
    with pytest.raises(ArgumentError, match=r"match_cast to 'y'.*\(2, 70, 48\).*\(2, 7, 48\)"):
        built(*on_device([x[:, :7], a, b], device))


def test_equal_layers_share_a_kernel_and_constants_are_folded(monkeypatch):
    def body(x):
        for n in range(6):
            x = R.tanh(x @ (weight(8, 8) * R.const(n / 8)))
        return x

    function, traced, trace = function_of([(5, 8)], body), [], programs.trace
    monkeypatch.setattr(programs, "trace", lambda *args: traced.append(args[-1]) or trace(*args))
    built = graph.build(function, "cpu")
    assert (built.kernel_names(), traced) == (["matmul_tanh"] * 6, ["matmul_tanh"])


def test_a_long_chain_and_a_wide_concat_are_cut_into_kernels():
    def body(x):
        for _ in range(150):
            x = R.sin(x) + R.permute_dims(x)
            x = x * R.const(0.5)
        return R.concat([x + R.const(float(n)) for n in range(70)])

    function = function_of([(3, 3)], body)
    arrays = random_arrays(function)
    assert_close(graph.build(function, "interpreter")(*arrays), graph.evaluate(function, *arrays))


def test_the_arena_reuses_memory_and_never_overlaps():
    rng = np.random.default_rng(0)
    lives = {n: memory.Lifetime(n, n + int(rng.integers(4)), int(rng.integers(5000))) for n in range(200)}
    places, (total,) = memory.place(lives)
    offsets = {n: offset for n, (_, offset) in places.items()}
    assert total < sum(life.size_bytes for life in lives.values()) / 10
    for a, b in [(n, m) for n in lives for m in range(n + 1, min(lives[n].last + 1, 200))]:
        assert (
            offsets[a] + lives[a].size_bytes <= offsets[b] or offsets[b] + lives[b].size_bytes <= offsets[a]
        )


def test_results_are_fresh_and_repeated_calls_see_new_values(device):
    built = graph.build(function_of([(4, 4)], lambda x: (x, y := R.nn.softmax(x @ x), R.reshape(y, [16]))))
    x, kept = torch.zeros(4, 4, device=device), []
    for step in range(12):
        results = built(x.normal_())
        assert len({tensor.data_ptr() for tensor in (x, *results)}) == 4
        assert_close(results, (x, (x @ x).softmax(-1), (x @ x).softmax(-1).flatten()))
        kept += [(results, [each.clone() for each in results])] if step % 5 == 0 else []
    for results, copies in kept:
        assert_close(results, copies)


def test_results_are_freed_without_the_cycle_collector():
    built = graph.build(function_of([(4,)], lambda x: (R.exp(x), -x)))
    built(torch.ones(4))
    with collector_paused():
        result = weakref.ref(built(torch.ones(4))[0])
        assert result() is None


def test_threads_do_not_share_an_arena():
    function = function_of([("n", 16)], lambda x: R.nn.softmax(x @ weight(16, 16)))
    built, inputs = graph.build(function), [random_arrays(function, seed, n=200)[0] for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(built, inputs)), [graph.evaluate(function, x) for x in inputs])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([torch.ones(2, 3)], r"expected 2 arguments \(x0, x1\), got 1"),
        ([torch.ones(2, 3), torch.ones(2, 1)], r"argument 'x1': expected .*\(n,\).* got .*\(2, 1\)"),
        ([torch.ones(2, 3), torch.ones(2).double()], r"argument 'x1'.*float32.*float64"),
        ([torch.ones(2, 3), torch.ones(5)], r"argument 'x1'.* with n = 2, got .*\(5,\)"),
        ([torch.ones(2, 3), None], "argument 'x1'.*None"),
        ([torch.ones(2, 3), torch.ones(2, device="meta")], "one device"),
    ],
)
def test_arguments_are_checked_on_entry(args, message):
    with pytest.raises(ArgumentError, match=message):
        graph.build(function_of([("n", 3), ("n",)], lambda x, v: v @ x))(*args)


def test_strided_offset_and_trainable_arguments_work(device):
    built, whole = graph.build(function_of([("n", 3)], R.exp)), torch.randn(9, 3, device=device)
    for x in whole[1:], whole[::2], whole[:3].T, torch.nn.Parameter(whole):
        assert_close(built(x), x.exp())


def test_what_the_types_leave_open_is_settled_at_each_call():
    built = graph.build(function_of([("n",), ("m",)], R.add))
    assert (
        built(torch.ones(1), torch.ones(3)).tolist()
        == built(torch.ones(3), torch.ones(3)).tolist()
        == [2] * 3
    )
    with pytest.raises(ValueError, match=r"R\.add: the dimensions 2 and 3 do not broadcast"):
        built(torch.ones(2), torch.ones(3))
    with pytest.raises(ValueError, match=r"R\.matmul: the contracted dimensions differ: 2 and 3"):
        graph.build(function_of([(4, "n"), ("m", 4)], R.matmul))(torch.ones(4, 2), torch.ones(3, 4))


def test_dimensions_that_provably_differ_broadcast_only_if_one_can_be_1():
    with pytest.raises(ValueError, match=r"the dimensions n \+ 4 and 2 do not broadcast"):
        function_of([("n",), (2,)], lambda x, y: R.concat([x, y, y]) + y)
    built = graph.build(function_of([("n",), (3,)], lambda x, y: R.strided_slice(x, [0], [0], [1]) + y))
    assert built(torch.ones(5), torch.ones(3)).tolist() == [2] * 3


def test_an_equality_that_cannot_be_proved_still_gives_one_plan():
    def add_positions(x, table):
        return x + R.strided_slice(table, [0], [0], [x.struct_info.shape[0]])

    built, table = graph.build(function_of([("n", 4), (8, 4)], add_positions)), torch.randn(8, 4)
    assert built.kernel_names() == ["add"]
    assert_close(built(torch.ones(5, 4), table), table[:5] + 1)
    with pytest.raises(ValueError, match="the dimensions 9 and 8 do not broadcast"):
        built(torch.ones(9, 4), table)


def test_branches_recursion_and_python_functions_run_between_kernels(device, capsys):
    graph.register_func("test.reverse", lambda x, out: out.copyfrom(x.numpy()[::-1]), override=True)

    @I.ir_module
    class Module:
        @R.function
        def halve(x: R.Tensor(("n",), "float32")) -> R.Tensor(("n",), "float32"):
            if R.max(x) > R.const(1.0):  # noqa: SIM108
                y = Module.halve(x * R.const(0.5))
            else:
                y = x
            return y

        @R.function(pure=False)
        def main(x: R.Tensor(("n",), "float32"), shape: R.Shape(["a", "b"])):
            y = R.call_dps_packed("test.reverse", Module.halve(x), x.struct_info)
            R.print(R.shape_of(y), format="shape {}")
            return R.reshape(y, shape)

    result = graph.build(Module)(torch.arange(4.0, device=device), (2, 2))
    assert result.tolist() == [[0.75, 0.5], [0.25, 0]]
    assert capsys.readouterr().out == "shape (4,)\n"


def test_a_match_can_become_the_users_own_kernel(device, tmp_path):
    n = T.dynamic("n")

    @T.prim_func
    def softplus(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 256)) as block:
            for i in T.Parallel(256):
                y[block * 256 + i] = T.log1p(T.exp(x[block * 256 + i]))

    before, x = function_of([("n",)], lambda v: -R.log(R.exp(v * v) + R.const(1.0))), wildcard()
    pattern = is_op("relax.log")(is_op("relax.exp")(x) + graph.dpl.is_expr(R.const(1.0)))
    after = graph.rewrite_call(
        pattern, lambda e, found: R.call_tir(softplus, found[x], e.ty), before, verify=True
    )
    graph.assert_structural_equal(graph.from_source(after.script()), after)
    graph.save(after, tmp_path / "saved")
    built, arrays = (
        graph.build(graph.load(tmp_path / "saved", {"softplus": softplus})),
        [np.linspace(-1, 1, 300, dtype="float32")],
    )
    assert built.kernel_names() == ["multiply", "softplus", "negative"]
    assert_close(built(*on_device(arrays, device)), graph.evaluate(before, *arrays))
    with pytest.raises(ValueError, match="pass kernels="):
        graph.build(graph.load(tmp_path / "saved"))


def test_a_kernel_in_tvms_loop_language_is_refused_by_name():
    @I.ir_module
    class Module:
        @graph.T.prim_func
        def loops(a: graph.T.handle, b: graph.T.handle):
            b[0] = a[0]

        @R.function
        def main(x: R.Tensor((1,), "float32")):
            return R.call_tir(Module.loops, x, x.struct_info)

    graph.assert_structural_equal(graph.from_source(Module.script()), Module)
    with pytest.raises(UnsupportedError, match="loops is written in TVM's loop language"):
        graph.build(Module)
