"""A result that the loss does not use has no gradient, which is not one of zero."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from zellige.torch_backend import report


class Biased(torch.autograd.Function):
    """Its derivative is not linear, and one part ignores the gradients."""

    @staticmethod
    def forward(ctx, a, b, c):
        return a * 2, b + c

    @staticmethod
    def backward(ctx, first, second):
        return first * 2, second + 1, torch.ones(4, device=first.device)


class OnlyFirst(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a + b

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def withheld(x, y, z):
    return OnlyFirst.apply(x, Biased.apply(x, y, z)[1] * 2), y.sin(), z.cos()


def singular(x, y, z):
    shared = x * y
    return shared.sum(), (shared * z).sqrt(), torch.cat((y, z.log()))


def custom(x, y, z):
    return *Biased.apply(x, y, z), x.exp()


def written(x, y, z):
    z.mul_(x.sqrt())
    return (y * x,)


def parts(x, y, z):
    first, second = (x * y).chunk(2)
    return first + 1, second.sqrt(), z.sqrt()


def constant(x, y, z):
    return y**0 + x, x.floor() + y, z**0


def reentrant(x, y, z):
    return *checkpoint(lambda a, b: (a.sin(), b.cos()), x, y, use_reentrant=True), z.exp()


def written_in_a_list(x, y, z):
    torch._foreach_mul_([z], [x.sqrt()])
    return (y * x,)


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [
        (singular, False),
        (singular, True),
        (custom, False),
        (withheld, False),
        (written, False),
        (parts, False),
        (constant, False),
        (reentrant, False),
        (written_in_a_list, False),
    ],
)
def test_every_choice_of_results_gives_eager_gradients(device, function, dynamic):
    def gradients(function, chosen):
        leaves = [torch.arange(4.0, device=device).requires_grad_() for _ in range(3)]
        results = function(*leaves[:2], last := leaves[2] * 1)
        sum(x.sum() for x in itertools.compress((*results, last), chosen)).backward()
        return [x.grad for x in leaves]

    compiled = torch.compile(function, backend="zellige", fullgraph=True, dynamic=dynamic)
    for chosen in ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1))[
        : 2 if "written" in function.__name__ else None
    ]:
        with report() as seen:
            found = gradients(compiled, chosen)
        torch.testing.assert_close(found, gradients(function, chosen), equal_nan=True)
        assert seen.zellige_share == 1, str(seen)


class SeesNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.set_materialize_grads(False)
        return a * 2, b * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * (7 if second is None else 2), None if second is None else second + 1


def test_a_function_that_asks_for_none_gets_it():
    x, y = (torch.ones(4, requires_grad=True) for _ in range(2))
    compiled = torch.compile(lambda x, y: SeesNone.apply(x * 1, y), backend="zellige")
    compiled(x, y)[0].sum().backward()
    assert x.grad.eq(7).all() and y.grad is None


def test_so_it_is_with_a_tensor_subclass():
    values = torch.zeros(5, 2, requires_grad=True)
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]))
    used, _ = torch.compile(lambda x: (x * 2, x.sqrt()), backend="zellige")(jagged)
    used.values().sum().backward()
    assert values.grad.eq(2).all()


def test_a_function_that_gets_a_tensor_twice_gives_it_both_gradients(device):
    x = torch.ones(4, device=device, requires_grad=True)
    torch.compile(lambda x: sum(Biased.apply(x, x, x)), backend="zellige")(x).sum().backward()
    assert x.grad.eq(2 + 2 + 1).all()


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        first, second, third = (torch.rand_like(*ctx.saved_tensors) for _ in range(3))
        return (gradient * second).sin() + first.sum(), third


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (Noisy.apply(x, x) * torch.rand_like(x),),
        lambda x: (Noisy.apply(x, x), Noisy.apply(x * 2, x)),
        lambda x: (Noisy.apply(x, x.detach()),),
        lambda x: (torch.rand_like(x), Noisy.apply(x, x))[1:],
        lambda x: (Noisy.apply(checkpoint(lambda y: y.sin().exp(), x, use_reentrant=False), x),),
    ],
)
def test_a_derivative_draws_as_in_eager_mode(device, function):
    def outcome(function):
        torch.manual_seed(0)
        x = torch.ones(4, device=device, requires_grad=True)
        result, between = function(x)[0], torch.rand_like(x)
        result.sum().backward()
        return x.grad, between, torch.rand_like(x)

    torch.testing.assert_close(outcome(torch.compile(function, backend="zellige")), outcome(function))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(x):
    (view := x.view(-1)).register_hook(lambda gradient: -gradient)
    return (view,)


def beside_a_stale_part(x):
    part, _ = (whole := x * 1).chunk(2)
    return whole.neg_(), part


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (Reversed.apply(y := x * 1), y),
        lambda x: (Reversed.apply(x)[:],),
        hooked,
        beside_a_stale_part,
    ],
)
def test_a_result_that_shares_memory_keeps_its_own_derivative(function):
    x = torch.ones(4, requires_grad=True)
    torch.compile(function, backend="zellige")(x)[0].sum().backward()
    assert x.grad.eq(-1).all()
