"""Tensors and modes that a launcher does not know are refused, also right after a usual call."""

import numpy as np
import pytest
import torch
from small_programs import add
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import zellige
import zellige.language as T
from zellige import kernels
from zellige.errors import ArgumentError, UnsupportedError
from zellige.runtime.arrays import overlaps_itself
from zellige.runtime.signature import Signature


@zellige.jit
def twice(x):
    x: T.Tensor((4,), T.float32)
    out = T.empty((4,), T.float32)
    with T.Kernel(1):
        for i in T.Parallel(4):
            out[i] = 2 * x[i]
    return out


@zellige.jit
def accumulate(x, total):
    x: T.Tensor((4,), T.float32)
    total: T.Tensor((4,), T.float32)
    with T.Kernel(1):
        for i in T.Parallel(4):
            total[i] += x[i]


ADD = zellige.compile(add(), out_idx=-1)
DOORS = {
    "jit": twice,
    "kernel": lambda x: ADD(x, x),
    "library": lambda x: kernels.quant.cast(x, torch.bfloat16),
}


@pytest.fixture(params=DOORS)
def door(request):
    """A function that has just had a usual call."""
    DOORS[request.param](torch.ones(4))
    return DOORS[request.param]


class Scaled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), named=None):
        return super().__torch_function__(function, types, args, named)


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), named=None):
        return function(*args, **(named or {}))


ODD_CALLS = {
    "negated": lambda f, x: f(torch._neg_view(x)),
    "zero": lambda f, x: f(torch._efficientzerotensor(4)),
    "sparse": lambda f, x: f(x.to_sparse()),
    "nested": lambda f, x: f(torch.nested.nested_tensor([x, x])),
    "jagged": lambda f, x: f(torch.nested.nested_tensor([x, x], layout=torch.jagged)),
    "subclass": lambda f, x: f(x.as_subclass(Scaled)),
    "functional": lambda f, x: torch.func.functionalize(f)(x),
    "batched": lambda f, x: torch.vmap(f)(x.repeat(3, 1)),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
    "pre-dispatch": lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x),
}


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:.*nested"
)
@pytest.mark.parametrize("kind", ODD_CALLS)
def test_a_tensor_whose_values_are_not_just_its_memory_is_refused(door, kind):
    with pytest.raises(ArgumentError):
        ODD_CALLS[kind](door, torch.ones(4))


@pytest.mark.parametrize("mode", [Recorder, lambda: FakeTensorMode(allow_non_fake_inputs=True)])
def test_a_mode_that_only_counts_does_not_let_others_in(mode):
    x = torch.ones(4)
    with FlopCounterMode(display=False):
        assert twice(x).tolist() == [2] * 4
    with mode(), pytest.raises(ArgumentError, match="cannot see"):
        twice(x)


def test_a_trace_of_the_library_follows_its_input():
    traced = make_fx(lambda x: DOORS["library"](x) + 1)(torch.ones(4))
    assert traced(torch.full((4,), 5.0)).tolist() == [6] * 4


def test_only_subclasses_with_operators_of_their_own_are_refused(tmp_path):
    twice(np.ones(4, "float32"))
    with pytest.raises(ArgumentError, match="MaskedArray"):
        twice(np.ma.masked_less(np.arange(4, dtype="float32"), 2))
    assert not twice(np.memmap(tmp_path / "zeros", "float32", "w+", shape=4)).any()
    assert twice(torch.ones(4).as_subclass(type("Tagged", (torch.Tensor,), {}))).tolist() == [2] * 4


def test_known_kinds_take_turns_without_the_full_check(monkeypatch):
    kernel, x = zellige.compile(add(), out_idx=-1), torch.ones(8)
    weight, lone = torch.nn.Parameter(x.clone()), torch.ones(1, 3)[:, 0]

    def calls():
        assert kernel(x, x).sum() == 16 and kernel(lone, lone) == 2
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert kernel(x * 1, weight).sum() == kernel(weight, x).sum() == 16

    calls()
    with pytest.raises(ArgumentError, match="strides"):
        kernel(*[torch.ones(2, 3)[:, 0]] * 2)
    monkeypatch.setattr(Signature, "check", None)
    calls()
    assert kernel(x, weight).requires_grad


def test_a_gradient_that_reaches_a_result_raises(door):
    x = torch.ones(4, requires_grad=True)
    with torch.no_grad():
        assert not door(x).requires_grad
    result = door(x)
    (x + result.detach()).sum().backward()
    with pytest.raises(UnsupportedError, match=r"has no gradient\n.*test_foreign_tensors"):
        (x + result).sum().backward()
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(UnsupportedError, match="has no gradient"):
        door(forward_ad.make_dual(torch.ones(4), torch.ones(4)))


def test_a_gradient_that_reaches_a_written_view_raises(device):
    x, rows = torch.ones(4, device=device, requires_grad=True), torch.ones(2, 4, device=device)
    accumulate(x, rows[1])
    assert rows.tolist() == [[1] * 4, [2] * 4]
    with pytest.raises(UnsupportedError, match="accumulate has no gradient"):
        rows.sum().backward()


def test_a_leaf_is_written_only_without_autograd():
    weight = torch.nn.Parameter(torch.ones(4))
    with torch.no_grad():
        accumulate(torch.ones(4), weight)
    with pytest.raises(ArgumentError, match="leaf"):
        accumulate(torch.ones(4), weight)
    assert weight.tolist() == [2] * 4


def test_every_write_to_a_saved_tensor_is_noticed(device):
    weight, x, saved = (torch.ones(4, device=device) for _ in range(3))
    for _ in range(3):
        loss = (weight.requires_grad_() * saved).sum()
        accumulate(x, saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert x._version == 0


def test_a_function_of_kernels_has_one_derivative_and_refuses_the_next():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: twice(x.contiguous()))

    x = torch.ones(4, requires_grad=True)
    (first,) = torch.autograd.grad(Twice.apply(x).square().sum(), x, create_graph=True)
    assert first.tolist() == [8] * 4
    with pytest.raises(UnsupportedError, match="twice has no gradient"):
        (first + x).sum().backward()


@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (1, 1), (2, 1), (4, 2), (3, 1), (1, 2), (3, 2)])
def test_a_written_view_must_have_distinct_elements(strides):
    down, across = T.dynamic("down"), T.dynamic("across")

    @T.prim_func
    def increment(x: T.StridedTensor((2, 3), (down, across), T.float32)):
        with T.Kernel(1):
            for i, j in T.Parallel(2, 3):
                x[i, j] += 1

    kernel, memory = zellige.compile(increment), torch.zeros(12)
    kernel(torch.zeros(2, 3))
    is_distinct = len(torch.arange(12).as_strided((2, 3), strides).unique()) == 6
    assert overlaps_itself((2, 3), strides) != is_distinct
    if is_distinct:
        kernel(memory.as_strided((2, 3), strides))
    else:
        with pytest.raises(ArgumentError, match="distinct elements"):
            kernel(memory.as_strided((2, 3), strides))
    assert memory.sum() == 6 * is_distinct


def test_writing_one_tensor_again_and_again_keeps_one_history_that_knows_every_source():
    x, y = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    accumulate(x, total := torch.zeros(4))
    history, version = total.grad_fn, total._version
    accumulate(x, total)
    assert total.grad_fn is history and total._version > version
    accumulate(y, total)
    assert total.tolist() == [3] * 4
    for source in (x, y):
        with pytest.raises(UnsupportedError, match="accumulate has no gradient"):
            torch.autograd.grad((total + source).sum(), source, retain_graph=True)
