"""What `torch.compile(backend="zellige")` promises apart from the arithmetic of each operator."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from small_programs import add
from torch import nn

import zellige
from zellige.errors import ExecutionError
from zellige.graph import R, dpl
from zellige.graph.lowering import programs
from zellige.torch_backend import custom_op, report


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="zellige", fullgraph=True, dynamic=dynamic, options=options)


class Block(nn.Module):
    def __init__(self, width, heads=2):
        super().__init__()
        self.heads, self.before, self.between = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.before(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.between(x))


class SmallGpt(nn.Module):
    def __init__(self, words=50, width=32, length=16):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        self.blocks, self.head = nn.Sequential(Block(width), Block(width)), nn.Linear(width, words)

    def forward(self, tokens):
        logits = self.head(self.blocks(self.words(tokens) + self.places))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def test_the_backend_is_found_without_an_import():
    script = "import torch; print(torch.compile(lambda x: x + 1, backend='zellige')(torch.ones(1)).item())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2.0\n"


def test_twenty_training_steps_follow_eager(device):
    model, batches = SmallGpt().to(device), torch.randint(10, (20, 4, 16), device=device)

    def losses(model, runnable):
        optimizer, found = torch.optim.AdamW(model.parameters(), 3e-3), []
        for tokens in batches:
            optimizer.zero_grad()
            (loss := runnable(tokens)).backward()
            optimizer.step()
            found.append(loss.item())
        return found

    twin = copy.deepcopy(model)
    with report() as seen:
        found = losses(twin, compiled(twin))
    assert found == pytest.approx(losses(model, model), rel=1e-4)
    assert found[-1] < 0.8 * found[0]
    assert all("attention" in each.operator or "embedding" in each.operator for each in seen.fallbacks), str(
        seen
    )


def test_gradients_with_dynamic_shapes(device):
    layer = nn.Sequential(nn.Linear(8, 12), nn.SiLU(), nn.RMSNorm(12)).to(device)
    runnable = compiled(layer, dynamic=True)
    for shape in ((3, 5, 8), (2, 37, 8)):
        x = torch.randn(shape, device=device, requires_grad=True)
        found, expected = (
            torch.autograd.grad(f(x).sin().sum(), [x, *layer.parameters()]) for f in (runnable, layer)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_identical_layers_are_traced_once_and_one_graph_serves_all_lengths(device, monkeypatch):
    traced, trace = [], programs.trace
    monkeypatch.setattr(programs, "trace", lambda *args: traced.append(args) or trace(*args))
    model = nn.Sequential(*(Block(48) for _ in range(6))).to(device)
    runnable = compiled(model)
    for length in (19, 31, 25):
        x = torch.randn(2, length, 48, device=device)
        torch._dynamo.mark_dynamic(x, 1)
        with torch.compiler.set_stance("fail_on_recompile" if length != 19 else "default"):
            torch.testing.assert_close(runnable(x), model(x), rtol=1e-4, atol=1e-4)
    assert 0 < len(traced) <= 7


@torch.no_grad()
def test_repeated_calls_see_new_inputs_and_weights_and_keep_old_results(device):
    model = Block(32).to(device)
    runnable, x, results = compiled(model), torch.empty(1, 8, 32, device=device), []
    for step in range(8):
        x.normal_()
        model.mix.weight.data.normal_()
        torch.testing.assert_close(found := runnable(x), expected := model(x), rtol=1e-4, atol=1e-4)
        results += [(found, expected)] * (step < 2)
    for found, expected in results:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_graph_may_have_hundreds_of_inputs():
    parts = list(torch.randn(300, 2))
    torch.testing.assert_close(compiled(lambda parts: sum(parts))(parts), sum(parts))


def test_the_report_names_what_torch_ran(device):
    def function(x):
        return torch.linalg.cross(x.exp(), x).median(1).values * 2

    x, runnable = torch.randn(5, 3, device=device), compiled(function)
    with report() as seen:
        torch.testing.assert_close(runnable(x), function(x))
        runnable(x)
    (median,) = (each for each in seen.fallbacks if each.operator == "aten::median.dim")
    assert (median.calls, median.reason) == (2, "it has no lowering") and "test_backend.py:" in median.source
    assert 0 < seen.zellige_share < 1 and "%  aten::median.dim, 2 calls" in str(seen)


@torch.no_grad()
def test_a_convolution_stays_with_torch_only_where_that_is_faster():
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 8, 1)
    model, x = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, groups=8)).eval(), torch.randn(2, 3, 11, 9)
    with report() as seen:
        torch.testing.assert_close(compiled(model)(x), model(x))
    assert [(each.calls, each.reason) for each in seen.fallbacks] == [(1, "torch's is faster")]


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_results_have_eagers_strides_and_aliases(device, needs_gradients):
    def function(x, image):
        y = x.T * 2
        return y, y[1:, ::2], x.T, x.clone(), x.clone(), image.relu(), x[:, :1].expand(4, 9) + 1

    x = torch.randn(4, 12, device=device)[:, ::2].requires_grad_(needs_gradients)
    image = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)

    def layouts(results):
        storages = [each.untyped_storage().data_ptr() for each in (x, *results)]
        return [each.stride() for each in results], [storages.index(each) for each in storages]

    found, expected = compiled(function)(x, image), function(x, image)
    torch.testing.assert_close(found, expected)
    assert layouts(found) == layouts(expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_writes_in_place_keep_their_order(device, mode):
    def function(x, state, weight):
        before, y = state * 2, x + 1
        row = y[0]
        y.mul_(3)
        state[1:] += y[:-1]
        fresh = before.sin()
        same = fresh.contiguous()
        fresh += row
        flat = (x - 1).view(-1)
        earlier = flat[2:]
        flat.view(3, 4).neg_().add_(1)
        scalar = torch.tensor(2.0)
        scalar.view(1).add_(1)
        return before, row * state * weight, same.relu_() * scalar, earlier + 1

    x, states = torch.randn(3, 4, device=device), [torch.ones(3, 4, device=device) for _ in range(2)]
    weight = torch.ones(4, device=device, requires_grad=True)
    with mode():
        torch.testing.assert_close(compiled(function)(x, states[0], weight), function(x, states[1], weight))
    torch.testing.assert_close(*states)


def test_random_numbers_are_eagers(device):
    def function(x):
        torch.rand_like(x)
        return x.sin() + torch.rand_like(x) * torch.randn_like(x)

    x, results = torch.zeros(7, device=device), []
    for runnable in (function, compiled(function)):
        torch.manual_seed(1)
        results.append(runnable(x))
    torch.testing.assert_close(*results)


def test_sizes_that_depend_on_data_stay_with_torch(device):
    def function(x, shift):
        return x.exp()[x > 0].sum() * x.cos() + shift

    runnable = compiled(function, dynamic=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for length, shift in ((5, 3), (9, -4), (6, 0.5)):
            x = torch.randn(length, device=device)
            torch.testing.assert_close(runnable(x, shift), function(x, shift))


def test_autocast_is_obeyed(device):
    layer, x = nn.Linear(32, 16).to(device), torch.randn(4, 32, device=device)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(compiled(layer)(x), layer(x), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_is_an_error(index):
    runnable = compiled(lambda ids, table: F.embedding(ids + 1, table))
    assert runnable(torch.tensor([-1, 3]), torch.eye(5)).argmax(1).tolist() == [0, 4]
    with pytest.raises(ExecutionError, match="an index is out of range"):
        runnable(torch.tensor([0, index - 1]), torch.eye(5))


def test_a_rule_and_a_kernel_of_the_users(device):
    a, b = dpl.wildcard(), dpl.wildcard()
    rule = (
        dpl.is_op("relax.subtract")(a, b),
        lambda call, found: R.call_tir(add(), [found[a], -found[b]], call.struct_info),
    )
    runnable = compiled(
        lambda x, y: (x - y) * y, dynamic=True, rules=[rule], kernels={torch.ops.aten.mul: add()}
    )
    x, y = torch.randn(2, 300, device=device)
    with report() as seen:
        torch.testing.assert_close(runnable(x, y), x - y + y)
    assert seen.zellige_share == 1 and "call_tir" in seen.graphs[0].script()


def test_custom_operators_and_the_library_count_as_zelliges_kernels(device):
    operator = custom_op("zellige_tests::plus", add(), lambda a, b, incoming: (incoming, incoming))
    x = torch.randn(40, device=device, requires_grad=True)
    with report() as seen:
        compiled(lambda x: operator(x.sin(), x).sum(), dynamic=True)(x).backward()
        square = x.detach().view(5, 8)
        product = compiled(lambda x: zellige.kernels.gemm(x + 1, x.T.contiguous()) * 2)(square)
    torch.testing.assert_close(x.grad, x.cos() + 1)
    torch.testing.assert_close(product, (square + 1) @ square.T * 2, rtol=1e-4, atol=1e-4)
    assert seen.zellige_share == 1, str(seen)


@torch.no_grad()
def test_fp8_is_close_and_follows_changes_to_the_weights(device):
    model = nn.Sequential(nn.Linear(256, 96), nn.GELU(), nn.Linear(96, 40, bias=False), nn.Linear(40, 8))
    model, x = model.to(device, torch.bfloat16), torch.randn(3, 11, 256, device=device, dtype=torch.bfloat16)
    runnable = compiled(model, fp8=True)
    for _ in range(2):
        with report() as seen:
            found, expected = runnable(x).float(), model(x).float()
        assert 0.005 < (found - expected).norm() / expected.norm() < 0.08
        model[0].weight.normal_()
    assert seen.zellige_share == 1 and seen.graphs[0].script().count("R.call_tir") == 2
    with torch.enable_grad(), pytest.warns(zellige.errors.ZelligeWarning, match="fp8 applies only"):
        runnable(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp16": True}, "no option 'fp16'"),
        ({"fp8": "yes"}, "expected True or False"),
        ({"rules": [3]}, "expected a rewriter"),
        ({"rules": [lambda function: None]}, "must return a function"),
        ({"kernels": {"add": add()}}, "expected an operator"),
        ({"kernels": {torch.ops.aten.neg: lambda x: x[1:]}}, "the kernel for aten::neg returned"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: -x + 1, **options)(torch.ones(3))
