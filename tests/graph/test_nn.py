"""Models written with `nn`, against the same layers in torch."""

import pytest
import torch
import torch.nn.functional as F

import zellige.language as T
from zellige import graph
from zellige.errors import ArgumentError
from zellige.graph import nn


def random_weights(model):
    weights = {name: torch.randn(weight.shape) for name, weight in model.named_parameters()}
    model.load_state_dict(weights)
    return weights


class Of(nn.Module):
    def __init__(self, function):
        self.forward = lambda x: function(x)


def run(model, x):
    return model.jit({"forward": {"x": nn.spec.Tensor(("n", *x.shape[1:]), "float32")}})["forward"](x)


LAYERS = {
    "linear": (nn.Linear(6, 5), (3, 4, 6), F.linear),
    "layer norm": (nn.LayerNorm(6), (3, 6), lambda x, *w: F.layer_norm(x, [6], *w)),
    "plain layer norm": (nn.LayerNorm(6, elementwise_affine=False), (3, 6), lambda x: F.layer_norm(x, [6])),
    "rms norm": (nn.RMSNorm(6, -1), (3, 6), lambda x, w, b: F.rms_norm(x, [6], w, 1e-5) + b),
    "group norm": (nn.GroupNorm(2, 6), (3, 6, 5), lambda x, *w: F.group_norm(x, 2, *w)),
    "conv1d": (nn.Conv1D(4, 6, 3, 2, 1, 2, 2), (2, 4, 9), lambda x, *w: F.conv1d(x, *w, 2, 1, 2, 2)),
    "conv2d": (nn.Conv2D(3, 4, [3, 2], padding=1), (2, 3, 5, 6), lambda x, *w: F.conv2d(x, *w, padding=1)),
    "transposed": (
        nn.ConvTranspose1D(4, 6, 3, 2, 1, 1, groups=2),
        (2, 4, 5),
        lambda x, *w: F.conv_transpose1d(x, *w, 2, 1, 1, 2),
    ),
    "resized": (
        Of(lambda x: nn.interpolate(x, scale_factor=1.5, mode="bilinear")),
        (1, 2, 4, 6),
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    ),
    "attention": (
        Of(lambda x: nn.scaled_dot_product_attention(x, x, x, is_causal=True)),
        (2, 5, 3, 16),
        lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2),
    ),
    "arithmetic": (
        Of(lambda x: nn.where(x == x.maximum(0), 1 - x, 2 / (x - 1)) * -nn.chunk(x, 4, 1)[3]),
        (3, 4),
        lambda x: torch.where(x >= 0, 1 - x, 2 / (x - 1)) * -x[:, 3:],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_torchs(name):
    torch.manual_seed(0)
    layer, shape, reference = LAYERS[name]
    x, weights = torch.randn(shape), random_weights(layer)
    torch.testing.assert_close(run(layer, x), reference(x, *weights.values()), atol=1e-4, rtol=1e-4)


class Stack(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(10, 4)
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2, bias=False)])
        self.extras = nn.ModuleDict({"shift": nn.Parameter([2])})

    def forward(self, ids):
        return self.layers(self.embed(ids)) + self.extras["shift"]


@pytest.mark.parametrize("mode", ["plain", "packed"])
def test_weights_are_passed_in_the_order_of_their_names(mode):
    model, ids = Stack(), torch.tensor([[1, 9, 0]])
    w = random_weights(model)
    spec = {"forward": {"ids": nn.spec.Tensor(("b", "n"), "int64"), "$": {"param_mode": mode}}}
    module, named = model.export_tvm(spec)
    names = ["embed.weight", "layers.0.weight", "layers.0.bias", "layers.2.weight", "extras.shift"]
    assert [name for name, _ in named] == names
    table, first, bias, second, shift = weights = tuple(w.values())
    want = F.linear(table[ids], first, bias).relu() @ second.T + shift
    torch.testing.assert_close(graph.build(module)(ids, *(weights if mode == "plain" else [weights])), want)
    torch.testing.assert_close((forward := model.jit(spec)["forward"])(ids), want)
    model.load_state_dict({names[-1]: shift + 1}, strict=False)
    torch.testing.assert_close(forward(ids), want + 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0], "weight", nn.Parameter([2])),
        lambda model: setattr(model[0], "epsilon", 1.0),
        lambda model: model[0].axes.append(0),
        lambda model: model.__setitem__(1, nn.SiLU()),
        lambda model: model.append(nn.ReLU()),
    ],
)
def test_a_built_model_follows_its_weights_and_refuses_other_changes(device, change):
    model, x = nn.ModuleList([nn.RMSNorm(2, [1], bias=False), nn.ReLU()]), torch.ones(1, 2, device=device)
    model.load_state_dict({"0.weight": torch.ones(2)})
    forward = model.jit({"forward": {"x": nn.spec.Tensor((1, 2), "float32")}}, device)["forward"]
    for gain in (2.0, 3.0):
        model[0].weight.data.copyfrom(torch.full((2,), gain))
        torch.testing.assert_close(forward(x), x * gain, atol=1e-4, rtol=0)
    change(model)
    with pytest.raises(graph.GraphError, match="call jit again"):
        forward(x)


def test_a_built_model_notices_the_python_state_that_it_read():
    class Config:
        gain = 2.0

    class Scaled(nn.Module):
        shift = 1.0

        def __init__(self):
            self.config = Config()

        def forward(self, x):
            return x * self.config.gain + self.shift + offsets[0]

    model, offsets = nn.ModuleList([Scaled()]), [0.0]
    for change in (
        lambda: setattr(model[0].config, "gain", 3.0),
        lambda: setattr(Scaled, "shift", 2.0),
        lambda: offsets.insert(0, 1.0),
    ):
        forward = model.jit({"forward": {"x": nn.spec.Tensor([1], "float32")}})["forward"]
        assert forward(torch.ones(1)) == model[0].forward(1)
        change()
        with pytest.raises(graph.GraphError, match="call jit again"):
            forward(torch.ones(1))


class Remembers(nn.Module):
    def __init__(self):
        self.keys, self.values = nn.KVCache(2, [3]), nn.KVCache(2, [3])

    def step(self, x, total):
        self.keys.append(x)
        self.values.append(x * 2)
        return nn.concat([self.keys.view(total), self.values.view(total)], 1)


@pytest.mark.parametrize("mode", ["plain", "packed"])
def test_equal_caches_grow_apart(mode):
    spec = {"step": {"x": nn.spec.Tensor(("n", 3), "float32"), "total": int, "$": {"effect_mode": mode}}}
    step, x = Remembers().jit(spec, pipeline="zero")["step"], torch.randn(7, 3)
    for start, end in [(0, 1), (1, 6), (6, 7)]:
        torch.testing.assert_close(step(x[start:end], end), torch.cat([x, 2 * x], 1)[:end])
    with pytest.raises(ArgumentError, match="'keys' holds 8 rows"):
        step(x[:1], 9)


def test_debugging_calls_run_in_order():
    seen = []
    graph.register_func("test_nn.see", lambda place, x: seen.append((place, x.numpy().item())), override=True)

    def forward(x):
        nn.debug_func("test_nn.see", x + 1)
        nn.debug_func("test_nn.see", x)
        return x

    Of(forward).jit({"forward": {"x": nn.spec.Tensor([1], "float32")}}, debug=True)["forward"](torch.ones(1))
    assert [value for _, value in seen] == [2, 1] and "test_nn.py:" in seen[0][0]


def test_a_tile_program_is_an_operator():
    n = T.dynamic("n")

    @T.prim_func
    def reverse(x: T.Tensor((n, 4)), out: T.Tensor((n, 4))):
        with T.Kernel(n) as row:
            for j in T.Parallel(4):
                out[row, j] = x[row, 3 - j]

    x = torch.randn(5, 4)
    model = Of(lambda x: nn.tensor_ir_op(reverse, "reverse", [x], nn.Tensor.placeholder(x.shape, x.dtype)))
    torch.testing.assert_close(run(model, x), x.flip(1))


def test_a_mutator_replaces_parts_at_any_depth():
    class DropReLU(nn.Mutator):
        def visit_module(self, name, node):
            return nn.Identity() if name == "layers.1" else self.visit(name, node)

    assert isinstance(DropReLU().visit("", Stack()).layers[1], nn.Identity)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x if x > 0 else -x, "known only at run time"),
        (lambda x: x + nn.Parameter([4]), "no part of the model"),
        (lambda x: x.astype("int32") * 0.5, "no value of int32"),
        (lambda x: nn.print_(x), "debug=True"),
        (lambda x: None, "returns nothing"),
    ],
)
def test_mistakes_are_named(forward, message):
    with pytest.raises(graph.GraphError, match=message):
        run(Of(forward), torch.ones(2, 4))


def test_weights_and_specs_must_fit():
    layer = nn.Linear(3, 2)
    with pytest.raises(ArgumentError, match="no data: weight, bias"):
        run(layer, torch.ones(1, 3))
    with pytest.raises(ArgumentError, match="of shape \\(3, 2\\)"):
        layer.weight.data = torch.ones(3, 2)
    with pytest.raises(ArgumentError, match="does not fit forward"):
        layer.export_tvm({"forward": {"input": nn.spec.Tensor((1, 3), "float32")}})
