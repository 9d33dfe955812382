"""No library function drops a gradient, or writes unnoticed."""

import pytest
import torch
import torch.nn.functional as F
from library_calls import CALLS, Draw, resolve
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import zellige
from zellige import kernels
from zellige.errors import UnsupportedError
from zellige.kernels import modeling, quant, transform


@pytest.fixture(autouse=True)
def interpreted():
    with zellige.target("interpreter"):
        yield


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def as_bytes(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class Followed(torch.autograd.Function):
    """Gives a tensor of any layout a history, in place."""

    @staticmethod
    def forward(ctx, tensor, origin):
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx, grad):
        return None, None


def check_refusals(name, wrap):
    call, function = CALLS[name](Draw("cpu", f"{name} 10", tokens=3)), resolve(kernels, name)
    leaves, structure = tree_flatten(call.copy_of_args())
    origin = torch.ones(1, requires_grad=True)
    leaves = [Followed.apply(leaf, origin) if is_float(leaf) else leaf for leaf in leaves]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    before = [(as_bytes(tensor), tensor._version) for tensor in tensors]
    results = tree_leaves(wrap(function)(*tree_unflatten(leaves, structure)))
    touched = [result for result in results if not any(result is tensor for tensor in tensors)]
    for tensor, (contents, version) in zip(tensors, before, strict=True):
        if not torch.equal(as_bytes(tensor), contents):
            assert tensor._version > version
            touched.append(tensor)
    for tensor in filter(is_float, touched if any(map(is_float, tensors)) else ()):
        with pytest.raises(UnsupportedError, match="has no gradient"):
            tensor.backward(torch.ones_like(tensor), retain_graph=True)


@pytest.mark.parametrize("name", sorted(set(CALLS) - {"modeling.engram.engram_gate", "gemm"}))
def test_every_float_that_a_function_gives_or_writes_refuses_a_gradient(name):
    check_refusals(name, lambda function: function)


@pytest.mark.parametrize("name", ["quant.norm_forward", "transform.apply_rotary", "mhc.mhc_sinkhorn_fwd"])
def test_a_compiled_function_refuses_only_in_backward(name):
    check_refusals(name, lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"))


def test_a_compiled_result_that_the_loss_does_not_use_is_harmless():
    x = torch.ones(2, 8, requires_grad=True)
    step = torch.compile(lambda x: (3 * x, quant.norm_forward(x, None, 1e-6)[0]), backend="aot_eager")
    step(x)[0].sum().backward()
    assert (x.grad == 3).all()


def derivatives(function, inputs):
    """The gradients of a loss, and then those of a penalty on them."""
    first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
    return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,)), ((0,), ())]
)
def test_gemm_has_the_derivatives_of_matmul(a_batch, b_batch, transposed):
    shapes = (*a_batch, 3, 5), (*b_batch, *((4, 5) if transposed else (5, 4))), (4,)
    inputs = [torch.randint(-2, 3, shape).float().requires_grad_() for shape in shapes]
    got = derivatives(lambda a, b, bias: kernels.gemm(a, b, bias, transpose_b=transposed), inputs)
    want = derivatives(lambda a, b, bias: a @ (b.mT if transposed else b) + bias, inputs)
    torch.testing.assert_close(got, want)


def test_gemm_has_a_gradient_when_compiled_and_in_mixed_dtypes(device):
    a = torch.randint(-2, 3, (4, 4), device=device).bfloat16().requires_grad_()
    square = torch.compile(
        lambda a: kernels.gemm(a, a, out_dtype=torch.float32), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), a) for y in (square(a), a @ a)))


def test_gemms_activation_has_a_first_derivative_only():
    a = torch.randn(4, 4).bfloat16().requires_grad_()
    layer = torch.compile(lambda a: kernels.gemm(a, a, None, "silu"), fullgraph=True, backend="aot_eager")
    results = layer(a), torch.nn.functional.silu(a.float() @ a.float())
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), a) for y in results), rtol=0.02, atol=0.05)
    (first,) = torch.autograd.grad(kernels.gemm(a, a, None, "silu").sum(), a, create_graph=True)
    with pytest.raises(UnsupportedError, match="has no gradient"):
        first.sum().backward()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: kernels.quantized_gemm(x.view(1, 32), kernels.pack_weight(torch.ones(4, 32), "int8", 32)),
        lambda x: kernels.paged_attention(x, x, x, torch.zeros(1, 1).int(), torch.ones(1).int()),
    ],
)
def test_other_products_refuse_in_both_modes(function):
    x = torch.ones(1, 2, 4, 4)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="has no gradient"):
        function(forward_ad.make_dual(x, x.clone()))
    with pytest.raises(UnsupportedError, match="has no gradient"):
        (function(x.requires_grad_()).sum() + x.sum()).backward()


def engram_gate(x, kv, hidden_weight, embed_weight):
    return modeling.engram.engram_gate(x, kv, hidden_weight, embed_weight, 1e-6, 1e-6, None)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (modeling.rms_norm, [(2, 3, 8), (8,)]),
        (modeling.swiglu, [(2, 3, 8)]),
        (engram_gate, [(1, 3, 2, 8), (1, 3, 24), (2, 8), (2, 8)]),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_second_derivative_of_a_layer_is_refused_for_each_input(layer, shapes, is_compiled):
    call = torch.compile(lambda *xs: layer(*xs), backend="eager", fullgraph=True) if is_compiled else layer
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    (first,) = torch.autograd.grad(call(*inputs).sum(), inputs[0], create_graph=True)
    for tensor in inputs:
        with pytest.raises(UnsupportedError, match="has no gradient"):
            torch.autograd.grad(first.square().sum() + tensor.sum(), tensor, retain_graph=True)


def test_second_derivatives_of_a_product_and_a_rotation_survive_dynamo():
    x, cache = torch.randn(1, 3, 8, 8, requires_grad=True), torch.randn(3, 8)

    def layer(x):
        return modeling.rotary_embedding(kernels.gemm(x, x), cache)

    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    torch.testing.assert_close(derivatives(compiled, [x]), derivatives(layer, [x]))


def test_a_layer_refuses_a_setting_that_is_being_learnt():
    x, learnt = torch.randn(2, 8), torch.tensor(0.1, requires_grad=True)
    for layer in (modeling.rms_norm, modeling.swiglu):
        with pytest.raises(AssertionError, match="gets no gradient"):
            layer(x, None, learnt)


def test_a_rotation_has_second_derivatives_but_none_for_its_cache():
    x, cache = torch.randint(-3, 4, (1, 3, 2, 8)).float().requires_grad_(), torch.randint(-4, 5, (3, 8)) / 2
    got = derivatives(lambda x: modeling.rotary_embedding(x, cache), [x])
    want = derivatives(lambda x: kernels.torch.rotary_embedding_ref(x, *cache.chunk(2, 1)), [x])
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    rotated = modeling.rotary_embedding(x, cache.requires_grad_())
    with pytest.raises(UnsupportedError, match="has no gradient"):
        rotated.sum().backward()


def test_inference_with_parameters_needs_no_no_grad():
    layer, cache = torch.nn.Linear(8, 32), torch.randn(3, 8)
    heads = kernels.gemm(torch.randn(3, 8), layer.weight, layer.bias, "relu", True).view(3, 4, 8)
    want = kernels.torch.rotary_embedding_ref(heads.detach()[None], *cache.chunk(2, 1))[0]
    transform.apply_rotary(heads[:, :3], cache, heads[:, 3:])
    torch.testing.assert_close(quant.norm_forward(heads, None, 1e-6)[0], F.rms_norm(want, (8,), eps=1e-6))
