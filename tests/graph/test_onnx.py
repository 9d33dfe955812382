"""ONNX models: the standard's node cases, whole models beside ONNX Runtime, and what is refused."""

import io
import random
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_cases
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from graph_programs import assert_close, on_device, operator_names
from torch import nn

import zellige
from zellige import graph
from zellige.compat.tvm.graphs import detach_params
from zellige.errors import ArgumentError, ExecutionError, UnsupportedError
from zellige.graph import from_onnx
from zellige.graph.onnx.converters import CONVERTERS


def parsed(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]> main {text}')


def in_onnx_runtime(model, arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    results = session.run(
        None, {value.name: x for value, x in zip(session.get_inputs(), arrays, strict=True)}
    )
    return results if results[1:] else results[0]


def floats(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def test_a_sample_of_the_node_cases_is_right_or_refused_by_name():
    cases = random.Random(0).sample(sorted(onnx_cases.all_cases(), key=lambda case: case.name), 300)
    verdicts = [onnx_cases.outcome(case, "cpu" if n < 12 else None) for n, case in enumerate(cases)]
    assert sum(verdict.startswith("right") for verdict in verdicts) > 200


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(40, 32)
        self.qkv, self.norm, self.up = nn.Linear(32, 96), nn.LayerNorm(32), nn.Linear(32, 70)

    def heads(self, ids, first):
        x = self.words(ids) + self.places(torch.arange(first, first + ids.shape[1]))
        return x, *(part.view(*ids.shape, -1, 16).transpose(1, 2) for part in self.qkv(x).split(32, -1))

    def finish(self, x, mixed):
        return F.gelu(self.up(self.norm(x + mixed.transpose(1, 2).flatten(2))))


class Bert(Layer):
    axes = ({0: "batch", 1: "length"},) * 2

    @staticmethod
    def inputs(batch, length):
        ids = np.random.default_rng(0).integers(0, 50, (batch, length))
        return ids, ids % 4

    def forward(self, ids, mask):
        x, q, k, v = self.heads(ids, 0)
        return self.finish(x, F.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0))


class Decoder(Layer):
    axes = ({0: "batch", 1: "length"}, *[{0: "batch", 2: "past"}] * 2)

    @staticmethod
    def inputs(batch, length):
        cache = floats(2, batch, 2, 3 * (batch - 1), 16)
        return Bert.inputs(batch, length)[0], *cache

    def forward(self, ids, keys, values):
        x, q, k, v = self.heads(ids, past := keys.shape[2])
        k, v = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        is_seen = torch.arange(k.shape[2]) <= torch.arange(past, k.shape[2])[:, None]
        return self.finish(x, F.scaled_dot_product_attention(q, k, v, is_seen)), k, v


class ResNet(nn.Module):
    axes = ({0: "batch", 2: "height", 3: "width"},)

    @staticmethod
    def inputs(batch, length):
        return (floats(batch, 3, length + 3, 11),)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 20, 3, 2, 1), nn.BatchNorm2d(20), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(20, 20, 3, 1, 1, groups=20), nn.Conv2d(20, 20, 3, 1, 2, 2))
        self.classes = nn.Linear(20, 5)

    def forward(self, pixels):
        x = self.stem(pixels)
        return self.classes(F.adaptive_avg_pool2d(F.relu(x + self.block(x)), 1).flatten(1))


def exported(kind):
    torch.manual_seed(0)
    file, names = io.BytesIO(), [f"input.{n}" for n in range(len(kind.axes))]
    options = {"input_names": names, "dynamic_axes": dict(zip(names, kind.axes, strict=True))}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = tuple(map(torch.from_numpy, kind.inputs(2, 5)))
        torch.onnx.export(kind().eval(), example, file, opset_version=17, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("kind", [Bert, Decoder, ResNet])
def test_one_build_matches_onnx_runtime_at_several_sizes(kind, device):
    built = graph.build(from_onnx(model := exported(kind)))
    assert ("attention" in built.kernel_names()) == (kind is not ResNet)
    for sizes in (1, 7), (3, 1):
        arrays = kind.inputs(*sizes)
        assert_close(built(*on_device(arrays, device)), in_onnx_runtime(model, arrays))


@pytest.mark.parametrize("kind", [Bert, Decoder, ResNet])
def test_the_gpu_kernels_match_onnx_runtime_on_the_simulator(kind):
    model, arrays = exported(kind), kind.inputs(2, 3)
    assert_close(graph.build(from_onnx(model), "simulator")(*arrays), in_onnx_runtime(model, arrays))


def test_a_model_with_packed_weights_can_be_saved_and_exported(tmp_path):
    model, arrays = exported(Bert), Bert.inputs(1, 7)
    graph.save(from_onnx(model), tmp_path / "model")
    built = graph.build(graph.load(tmp_path / "model"), "cpu")
    assert_close(built(*arrays), expected := in_onnx_runtime(model, arrays))
    zellige.export.save(built, tmp_path / "built")
    assert_close(zellige.export.load(tmp_path / "built")(*on_device(arrays, "cpu")), expected)


def test_weights_can_be_inputs_and_sizes_can_be_fixed():
    model, arrays = exported(ResNet), ResNet.inputs(2, 4)
    module, weights = detach_params(from_onnx(model, {"input.0": ["n", 3, 7, 11]}, keep_params_in_input=True))
    first, *others = module["main"].params
    assert (first.name, first.struct_info.dims[1:], len(others)) == ("input_0", (3, 7, 11), 8)
    assert_close(graph.evaluate(module, *arrays, *weights["main"]), in_onnx_runtime(model, arrays))


def test_arithmetic_on_shapes_folds_into_symbols():
    main = from_onnx(parsed("""(float[n, 6] x) => (float[] y) <int64[1] three = {3}, int64[1] rest = {-1}> {
        rows = Shape<end = 1>(x)
        more = Mul(rows, three)
        shape = Concat<axis = 0>(more, rest)
        y = Reshape(x, shape)
    }"""))["main"]  # fmt: skip
    assert operator_names(main) == ["reshape"]
    assert main.ret_struct_info.dims == (main.params[0].struct_info.dims[0] * 3, 2)


SMALL = {
    "an old softmax flattens": (11, "(float[2, 3, 4] x) => (float[] y) { y = Softmax(x) }", [(2, 3, 4)]),
    "old attributes": (9, """(float[n, 5] x) => (float[] y) {
        a = Slice<starts = [1], ends = [-1], axes = [1]>(x)
        b = Pad<pads = [0, 1, 1, 0], value = 2.0>(a)
        y = Clip<max = 0.5>(b) }""", [(3, 5)]),
    "sizes in floats": (17, """(float[n] x) => (float[] y) <float half = {0.5}, float two = {2}> {
        size = Shape(x)
        real = Cast<to = 1>(size)
        a = Mul(real, half)
        first = Cast<to = 7>(a)
        b = Div(real, two)
        c = Ceil(b)
        end = Cast<to = 7>(c)
        y = Slice(x, first, end) }""", [(7,)]),
    "either size may be 1": (17, "(float[n] a, float[m] b) => (float[] y) { y = Add(a, b) }", [(1,), (4,)]),
    "same padding on a dynamic axis": (17, """(float[1, 2, n] x, float[3, 2, 4] w) => (float[] y) {
        y = Conv<auto_pad = "SAME_LOWER", strides = [3]>(x, w) }""", [(1, 2, 10), (3, 2, 4)]),
    "a choice by the data": (17, """(float[n, 2] x) => (float[] y) <float zero = {0}> {
        total = ReduceSum<keepdims = 0>(x)
        is_positive = Greater(total, zero)
        chosen = If(is_positive) <
            then_branch = a () => (float[] p) { p = Concat<axis = 0>(x, x) },
            else_branch = b () => (float[] q) { q = Neg(x) } >
        y = Exp(chosen) }""", [(3, 2)]),
    "a function of the model's own": (17, """(float[4] x) => (float[] y) { y = own.Leak<slope = 0.25>(x) }
        <domain: "own", opset_import: ["": 17]> Leak <slope> (a) => (b) {
            b = LeakyRelu<alpha: float = @slope>(a) }""", [(4,)]),
}  # fmt: skip


@pytest.mark.parametrize("name", SMALL)
def test_small_models_match_onnx_runtime(name):
    opset, text, shapes = SMALL[name]
    built = graph.build(from_onnx(model := parsed(text, opset)))
    for sign in 1, -1:
        arrays = [sign * floats(*shape) for shape in shapes]
        assert_close(built(*arrays), in_onnx_runtime(model, arrays))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Frobnicate(x)", "Frobnicate cannot be imported: opset 17 has no such operator"),
        ("own.Relu(x)", "own.Relu cannot be imported"),
        ("NonZero(x)", "NonZero cannot be imported: it is not supported"),
        ("Relu<slope = 2>(x)", "Relu cannot be imported: .*slope"),
        ("MaxPool<kernel_shape = [2], storage_order = 1>(x)", "its attribute storage_order is not supported"),
        ("Squeeze(x, i)", "Squeeze cannot be imported: its input 'axes' is known only at run time"),
        ("Add(x, lost)", "damaged: 'lost' is used but not defined"),
    ],
)
def test_what_cannot_be_imported_is_named(node, message):
    with pytest.raises(UnsupportedError, match=message):
        from_onnx(parsed(f"(float[1, 2, 4] x, int64[1] i) => (float[] y) {{ y = {node} }}"))


@pytest.mark.parametrize(
    "node", ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, v)"]
)
def test_an_index_out_of_range_is_an_error(node):
    text = f"(float[4] x, int64[1] i) => (float[] y) <float[1] v = {{1}}> {{ y = {node} }}"
    with pytest.raises(ExecutionError, match="out of range"):
        graph.build(from_onnx(parsed(text)), "cpu")(floats(4), np.array([4]))


@pytest.mark.parametrize("node", ["y = Pad(x, cuts)", "y, z = Split(x)"])
def test_sizes_that_do_not_fit_an_operator_are_an_error(node):
    module = from_onnx(parsed(f"(float[n] x) => (float[] y) <int64[2] cuts = {{-3, -1}}> {{ {node} }}"))
    with pytest.raises(ArgumentError, match="the graph requires that"):
        graph.build(module)(floats(3))


def test_a_long_product_of_bytes_is_exact():
    model = parsed("(uint8[n, 900] a, uint8[900, 3] b) => (int32[] y) { y = MatMulInteger(a, b) }")
    a, b = (np.random.default_rng(0).integers(200, 256, shape, np.uint8) for shape in ((5, 900), (900, 3)))
    assert_close(graph.build(from_onnx(model))(a, b), a.astype(np.int32) @ b)


def weighted():
    model = parsed("(float[4] x) => (float[4] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(4), "w"))
    return model


def test_a_damaged_file_is_an_error():
    data = weighted().SerializeToString()
    for damaged in (*(data[:length] for length in range(0, len(data) - 12, 5)), b"not a model"):
        with pytest.raises(graph.GraphError, match="the ONNX model cannot be read"):
            from_onnx(damaged)
    (model := weighted()).graph.initializer[0].dims[0] = 5
    with pytest.raises(graph.GraphError, match="the ONNX tensor 'w' cannot be read"):
        from_onnx(model)


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(
        weighted(), path := folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    assert_close(graph.evaluate(from_onnx(path), floats(4)), 2 * floats(4))
    with pytest.raises(graph.GraphError, match="pass the model's path"):
        from_onnx(model := onnx.load(path, load_external_data=False))
    (folder / "w").rename(tmp_path / "w")
    (folder / "link").symlink_to(tmp_path / "w")
    for location in "../w", str(tmp_path / "w"), "link", "missing":
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(graph.GraphError, match="the ONNX model cannot be read"):
            from_onnx(path)


def test_the_work_of_importing_and_building_is_linear_in_the_layers():
    def calls(layers):
        layer = "p{0} = MatMul(x{0}, w) s{0} = Shape(p{0}) r{0} = Reshape(x{0}, s{0}) x{1} = Add(r{0}, p{0}) "
        body = "".join(layer.format(n, n + 1) for n in range(layers))
        model = parsed(f"(float[n, 2] x0) => (float[] x{layers}) <float[2, 2] w = {{1, 2, 3, 4}}> {{{body}}}")
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            graph.build(from_onnx(model), "cpu")
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(60) < 11 * calls(6)


def test_the_manual_lists_the_operators():
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text("utf-8")
    converted, expanded = (
        set(re.findall(r"\w+", re.search(rf"\*\*{title}:\*\*(.*?)\n\n", page, re.DOTALL)[1]))
        for title in ("Converted", "Expanded")
    )
    assert converted == {"If", *CONVERTERS}
    assert all(
        onnx.defs.get_schema(name).all_function_opset_versions for name in expanded if onnx.defs.has(name)
    )


@pytest.mark.parametrize("spoilt", ["nothing", "query", "key", "value", "mask"])
def test_fused_attention_zeroes_nan_weights_as_the_model_says(spoilt):
    model = parsed("""
        (float[2,3,16] q, float[2,16,5] k, float[2,5,16] v, float[2,3,5] mask) => (float[2,3,16] y)
        <float zero = {0}> {
        product = MatMul(q, k)  scores = Add(product, mask)  weights = Softmax(scores)
        lost = IsNaN(weights)  kept = Where(lost, zero, weights)  y = MatMul(kept, v)
    }""")
    shapes = {"query": (2, 3, 16), "key": (2, 16, 5), "value": (2, 5, 16), "mask": (2, 3, 5)}
    arrays = {name: floats(*shape) for name, shape in shapes.items()}
    arrays["mask"][1, 2] = -np.inf
    if spoilt in arrays:
        arrays[spoilt][:, 1, 0] = np.nan
    built = graph.build(graph.from_onnx(model), "cpu")
    assert any("attention" in name for name in built.kernel_names())
    want = in_onnx_runtime(model, [*arrays.values()])
    np.testing.assert_allclose(built(*arrays.values()), want, atol=1e-4)
