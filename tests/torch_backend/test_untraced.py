"""A graph that is left to torch as a whole behaves as in eager mode, whatever it holds."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from zellige.errors import UnsupportedError
from zellige.torch_backend import report


def left_to_torch(function):
    def step(count, *args):
        count.add_(1)  # It has gaps.
        return function(*args)

    return functools.partial(torch.compile(step, backend="zellige", fullgraph=True), torch.zeros(4)[::2])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x)
        ctx.slope, rounded = 2 * gain, x.round()
        ctx.mark_non_differentiable(rounded)
        return gain * x * x, rounded

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.slope * ctx.saved_tensors[0], None


def test_a_function_gives_its_gradient_or_raises():
    square, x = (
        left_to_torch(lambda x: Square.apply(x, torch.full((3,), 5.0))),
        torch.ones(3, requires_grad=True),
    )
    with report() as seen:
        y, rounded = square(x)
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert gradient.eq(10).all() and not rounded.requires_grad and "a whole graph" in str(seen)
    with pytest.raises(UnsupportedError, match="has no gradient"):
        (gradient + x).sum().backward()
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_nested_region_is_part_of_its_graph(is_whole):
    region = torch.compiler.nested_compile_region(lambda x: F.dropout(x))

    def twice(x):
        return region(x) + region(x * 3)

    x = torch.ones(64, requires_grad=True)
    y = (left_to_torch(twice) if is_whole else torch.compile(twice, backend="zellige"))(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and set(y.tolist()) <= {0, 2, 6, 8}


def cast_product(x, weight):
    with torch.autocast("cpu"):
        return x @ weight


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: sdpa_kernel(SDPBackend.MATH),
    ],
)
def test_an_error_leaves_the_modes_that_the_graph_entered(mode):
    def pick(x, index):
        with mode():
            return x[index]

    with pytest.raises(IndexError):
        left_to_torch(pick)(torch.ones(2), torch.tensor([9]))
    assert torch.backends.cuda.flash_sdp_enabled()
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    weight = torch.ones(1, 1, requires_grad=True)
    for value in (2, 3):  # Autocast keeps its copy of a weight until it is left.
        weight.detach().fill_(value)
        assert cast_product(torch.ones(1), weight) == value


def test_a_checkpoint_that_stops_early_leaves_its_autocast():
    step = left_to_torch(lambda x, weight: checkpoint(cast_product, x, weight, use_reentrant=False))
    x, weight = torch.ones(1, requires_grad=True), torch.ones(1, 1, requires_grad=True)
    for value in (2.0, 3.0, 4.0):
        weight.detach().fill_(value)
        y = step(x, weight)
        assert_close((y.item(), torch.autograd.grad(y, x)[0].item()), (value, value))


def test_a_view_of_an_input_with_gaps_shows_a_write_through_data():
    def step(x, count):
        x.data.add_(1)
        torch._foreach_add_([count], 1)
        return x[:2]

    x = torch.arange(24.0).view(3, 8)[:, ::2]
    want = x[:2] + 1
    assert torch.equal(torch.compile(step, backend="zellige")(x, torch.zeros(3)), want)
