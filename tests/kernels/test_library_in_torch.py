"""The library under torch.compile, fake tensors, autograd, streams and CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F
from library_calls import CALLS, Draw, assert_close, resolve
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import zellige
from zellige import kernels
from zellige.errors import UnsupportedError
from zellige.kernels import modeling, quant, transform
from zellige.kernels.testing.numeric import assert_equal


@pytest.fixture(autouse=True)
def interpreted():
    with zellige.target("interpreter"):
        yield


def usual_call(name, device):
    return CALLS[name](Draw(device, f"{name} 10"))


def describe(results):
    return [
        (t.shape, t.stride(), t.dtype) if isinstance(t, torch.Tensor) else t for t in tree_leaves(results)
    ]


@pytest.mark.parametrize("name", CALLS)
def test_a_full_graph_has_the_results_and_writes_of_an_eager_call(device, name):
    call, function = usual_call(name, device), resolve(kernels, name)
    call.exact = True
    call.check(torch.compile(function, fullgraph=True, backend="aot_eager"), function)


@pytest.mark.parametrize("name", CALLS)
def test_fake_tensors_give_the_real_layouts(name):
    call, function = usual_call(name, "cpu"), resolve(kernels, name)
    with FakeTensorMode() as mode:
        fakes = function(*tree_map_only(torch.Tensor, mode.from_tensor, call.args))
    assert describe(fakes) == describe(function(*call.args))


def test_one_graph_serves_every_token_count_and_offset(device):
    def layer(x, weight, cache, offset, eps):
        out, _, _ = quant.norm_forward(x * 2, weight, eps)
        transform.apply_rotary(out.view(len(x), 4, 16)[..., 8:], cache, seqlen_offset=offset)
        data, sf = quant.per_token_cast(out, "e4m3", 32, use_tma_aligned_col_major_sf=True)
        return quant.per_token_cast_back((data, sf), "fp32", 32) + 1, sf

    compiled, d = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"), Draw(device)
    for tokens, offset in ((5, 2), (9, 7), (32, 3)):
        args = d.normal(tokens, 64), d.normal(64), d.normal(50, 8), offset, 1e-6
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            results = compiled(*args)
        for got, want in zip(results, layer(*args), strict=True):
            assert_equal(got, want)


def test_one_graph_allocates_the_results_of_a_tile_function_for_every_token_count(device):
    def route(scores):
        return *kernels.moe.normalize_weight(scores), kernels.moe.topk_gate(scores, 2)

    compiled = torch.compile(route, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        scores = Draw(device).positive(tokens, 12)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            results = compiled(scores)
        for got, want in zip(results, route(scores), strict=True):
            assert_equal(got, want)


def test_a_compiled_call_still_names_a_bad_argument():
    compiled = torch.compile(
        lambda x, w: quant.norm_forward(x, w, 1e-6)[0], fullgraph=True, backend="aot_eager"
    )
    with pytest.raises(AssertionError, match="'weight'"):
        compiled(torch.ones(2, 8), torch.ones(7))


def rms_norm_by_torch(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def swiglu_by_torch(x, weights):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate.clamp(max=1)) * up.clamp(-1, 1) * weights[..., None]


LAYERS = {
    "rms_norm": (modeling.rms_norm, rms_norm_by_torch, [(2, 5, 50), (50,)]),
    "swiglu": (lambda x, w: modeling.swiglu(x, w, 1.0), swiglu_by_torch, [(2, 5, 48), (2, 5)]),
    "rotary_embedding": (
        lambda x, cache: modeling.rotary_embedding(x, cache.detach(), None, True, 2),
        lambda x, cache: kernels.torch.rotary_embedding_ref(x, *cache.detach().chunk(2, 1), None, 2, True),
        [(2, 5, 3, 12), (9, 8)],
    ),
}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_have_the_gradients_of_autograd(device, name, compiles):
    ours, theirs, shapes = LAYERS[name]
    d = Draw(device)
    inputs = [d.normal(*shape).requires_grad_() for shape in shapes]
    outputs = (
        (torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours)(*inputs),
        theirs(*inputs),
    )
    # An expanded gradient, as the backward pass of a sum gives, has no stride of 1.
    for grad in (d.normal(*outputs[0].shape), d.normal().expand_as(outputs[0])):
        got, want = (torch.autograd.grad(y, inputs, grad, True, materialize_grads=True) for y in outputs)
        torch.testing.assert_close((outputs[0], *got), (outputs[1], *want))


def test_the_engram_gate_adds_to_a_main_gradient(device):
    call = CALLS["modeling.engram.engram_gate"](Draw(device, tokens=5, hidden=64, image=False))
    ours, theirs = call.copy_of_args(), call.copy_of_args()
    for tensor in (*ours[:4], *theirs[:4]):
        tensor.requires_grad_()
    ours[2].main_grad = torch.ones(4, 64, device=device)
    grad = Draw(device, 1).normal(5, 4, 64, dtype=torch.bfloat16)
    modeling.engram.engram_gate(*ours).backward(grad)
    call.reference(*theirs).backward(grad)
    assert ours[2].grad is None
    assert_close((ours[2].main_grad - 1).bfloat16(), theirs[2].grad)
    for position in (0, 1, 3):
        assert_close(ours[position].grad, theirs[position].grad)


def test_a_traced_gate_with_a_main_gradient_refuses_a_second_derivative(device):
    call = CALLS["modeling.engram.engram_gate"](Draw(device, tokens=5, hidden=64, image=False))
    args, gate = call.copy_of_args(), modeling.engram.engram_gate
    args[0].requires_grad_()
    args[2].requires_grad_().main_grad = torch.zeros(4, 64, device=device)
    compiled = torch.compile(lambda *args: gate(*args), fullgraph=True, backend="eager")
    (expected,), once = torch.autograd.grad(gate(*args).sum(), args[0]), args[2].main_grad.clone()
    assert torch.equal(torch.autograd.grad(compiled(*args).sum(), args[0])[0], expected)
    assert once.any() and torch.equal(args[2].main_grad, 2 * once)
    with pytest.raises(UnsupportedError, match="second derivative"):
        torch.autograd.grad(compiled(*args).sum(), args[0], create_graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_cuda_graph_replays_a_call(name):
    call, function = usual_call(name, "cuda"), resolve(kernels, name)

    def replayed(*args):
        function(*call.copy_of_args())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            graph.capture_begin()
            result = function(*args)
            graph.capture_end()
        graph.replay()
        torch.cuda.synchronize()
        return result

    call.exact = True
    call.check(replayed, function)


@pytest.mark.gpu
def test_a_call_waits_for_earlier_work_on_its_stream_and_not_for_the_device():
    x = torch.zeros(64, 128, device=f"cuda:{torch.cuda.device_count() - 1}")
    quant.per_token_cast(x, "e4m3", 128)
    torch.cuda.synchronize(x.device)
    with torch.cuda.stream(stream := torch.cuda.Stream(x.device)):
        torch.cuda._sleep(200_000_000)
        x.fill_(448)
        _, sf = quant.per_token_cast(x, "e4m3", 128)
        assert not stream.query()
    stream.synchronize()
    assert (sf == 1).all()
