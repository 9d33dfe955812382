"""What a built or a loaded graph does with tensors that are more than their memory."""

import numpy as np
import pytest
import torch
from graph_programs import function_of
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from zellige import export, graph
from zellige.errors import ArgumentError, UnsupportedError


@pytest.fixture(scope="module", params=["built", "loaded"])
def double(request, tmp_path_factory):
    built, path = graph.build(function_of([(3,)], lambda x: x + x)), tmp_path_factory.mktemp("graph") / "file"
    built(torch.ones(3))
    export.save(built, path)
    return built if request.param == "built" else export.load(path)


@pytest.mark.parametrize("kind", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_a_gradient_that_reaches_a_graph_raises(double, kind):
    x = kind(torch.ones(3))
    y = double(x)
    assert y.tolist() == [2, 2, 2]
    with pytest.raises(UnsupportedError, match="graph has no gradient"):
        (x + y).sum().backward()
    with torch.no_grad():
        assert not double(x).requires_grad


def test_a_tangent_that_reaches_a_graph_raises(double):
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="graph has no gradient"):
        double(forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_lazy_tensors_are_read_as_their_values(double):
    assert double(torch._neg_view(torch.ones(3))).tolist() == [-2] * 3
    assert double(torch.full((3,), 1j).conj().imag).tolist() == [-2] * 3
    assert double(torch._efficientzerotensor(3)).tolist() == [0] * 3


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: make_fx(lambda x: f(x))(x),
        lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x),
        lambda f, x: f(FakeTensorMode().from_tensor(x)),
        lambda f, x: torch.func.vmap(lambda x: f(x))(x[None]),
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.functionalize(lambda x: f(x))(x),
        lambda f, x: f(np.ma.masked_equal(x.numpy(), 1)),
        lambda f, x: f(x.to_sparse()),
    ],
)
def test_what_a_graph_would_misread_is_refused(double, use):
    with pytest.raises(ArgumentError):
        use(double, torch.ones(3))


def test_a_graph_can_be_called_in_a_compiled_function(double):
    compiled = torch.compile(lambda x: double(x + 1) + 1, backend="eager")
    assert [compiled(torch.full((3,), x)).tolist() for x in (1.0, 2.0)] == [[5] * 3, [7] * 3]


@pytest.mark.parametrize("function", [np.sum, np.max, lambda x: np.dot(x, x)])
def test_numpy_does_not_take_a_graph_value_for_one_number(function):
    with pytest.raises(TypeError, match="no implementation"):
        function(graph.Var("x", graph.R.Tensor((4,), "float32")))
