"""A derivative through a compiled function or a custom operator is right, or raises."""

import pytest
import torch
from small_programs import add
from torch.autograd import forward_ad
from torch.testing import assert_close

import zellige.language as T
from zellige.errors import ArgumentError, UnsupportedError
from zellige.torch_backend import custom_op, report


@T.prim_func
def accumulate(total: T.Tensor((3,), "float32"), x: T.Tensor((3,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(3):
            total[i] += x[i]


plus = custom_op("zellige_tests::sum_of_two", add(), lambda a, b, incoming: (incoming, incoming))
accumulate_op = custom_op("zellige_tests::accumulate", accumulate)


def energy(x):
    return (x * 2).exp().sin().sum()


def compiled(function):
    return torch.compile(function, backend="zellige")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_tangents_pass_through_a_graph_that_was_compiled_without(device, mode):
    runnable, (x, direction) = compiled(energy), torch.randn(2, 3, device=device)
    with mode():
        runnable(x)
        with forward_ad.dual_level(), report() as seen:
            dual = forward_ad.make_dual(x, direction)
            assert_close(*(tuple(forward_ad.unpack_dual(f(dual))) for f in (runnable, energy)))
    assert "forward-mode" in str(seen)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd, torch.vmap])
def test_torch_func_around_and_within(transform):
    x = torch.randn(3)
    assert_close(transform(compiled(energy))(x), transform(energy)(x))
    assert_close(compiled(transform(energy))(x), transform(energy)(x))


def scaled_in_place(x):
    x.mul_(x.exp())


@pytest.mark.parametrize("function", [energy, lambda x: x.exp()[1:], scaled_in_place])
def test_a_second_derivative_raises_and_the_first_is_right(device, function):
    leaf = torch.randn(3, device=device, requires_grad=True)

    def gradient(function, x):
        result = function(y := x.clone())
        return torch.autograd.grad((y if result is None else result).sum(), x, create_graph=True)[0]

    hidden = leaf * 0.5
    assert_close(first := gradient(compiled(function), hidden), gradient(function, hidden))
    for x in (hidden, leaf):
        with pytest.raises(UnsupportedError, match="backward pass of a compiled graph has no gradient"):
            torch.autograd.grad(first.sum() + x.sum(), x)


def test_a_tangent_that_enters_the_backward_pass_raises():
    x = torch.randn(3, requires_grad=True)
    y = compiled(lambda x: x.sin())(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_a_custom_operator_refuses_tangents(device):
    x = torch.ones(3, device=device)
    with pytest.raises(UnsupportedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: plus(x, x), (x,), (x,))
    with forward_ad.dual_level():
        assert plus(x, x).tolist() == [2, 2, 2]
        for function in (plus, torch.ops.zellige_tests.sum_of_two, accumulate_op, compiled(plus)):
            with pytest.raises(UnsupportedError, match="no forward-mode derivative"):
                function(x.clone(), forward_ad.make_dual(x, x))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled])
@pytest.mark.parametrize("is_the_total_followed", [False, True])
def test_no_gradient_passes_what_a_custom_operator_writes(device, wrap, is_the_total_followed):
    def function(weight, plain):
        total, x = (weight * 2, plain) if is_the_total_followed else (plain * 2, weight)
        accumulate_op(total, x)
        return total.sum() + weight.sum()

    weight = torch.ones(3, device=device, requires_grad=True)
    loss = wrap(function)(weight, torch.ones(3, device=device))
    assert loss.item() == 12
    with pytest.raises(UnsupportedError, match="accumulate has no gradient"):
        loss.backward()
    with pytest.raises(ArgumentError, match="leaf"):
        accumulate_op(weight, weight.detach().clone())


def test_an_operator_refuses_a_scalar_that_is_being_learnt():
    @T.prim_func
    def scaled(x: T.Tensor((4,), T.float32), factor: T.float32, out: T.Tensor((4,), T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                out[i] = factor * x[i]

    operator = custom_op("tests::learnt_scalar", scaled, lambda x, factor, g: factor * g)
    x, learnt = torch.ones(4, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    compiled = torch.compile(lambda x: operator(x, 2.0), backend="aot_eager", fullgraph=True)
    assert compiled(x).tolist() == operator(x, learnt.detach()).tolist() == [2] * 4
    for call in (lambda: operator(x, learnt), lambda: operator(x, factor=learnt)):
        with pytest.raises(UnsupportedError, match="no gradient for its scalar 'factor'"):
            call()
