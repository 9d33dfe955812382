import pytest
import torch
from small_programs import add

import zellige
import zellige.language as T
from zellige.errors import ArgumentError
from zellige.torch_backend import custom_op


@zellige.jit
def cube(x, alpha: T.float32):
    rows, width = T.dynamic("rows"), T.const("width")
    x: T.Tensor((rows, width), T.float32)
    out = T.empty((rows, width), T.float32)
    with T.Kernel(rows, threads=32) as row:
        for j in T.Parallel(width):
            out[row, j] = alpha * x[row, j] * x[row, j] * x[row, j]
    return out


@zellige.jit
def cube_gradient(x, alpha: T.float32, incoming):
    rows, width = T.dynamic("rows"), T.const("width")
    x: T.Tensor((rows, width), T.float32)
    incoming: T.Tensor((rows, width), T.float32)
    out = T.empty((rows, width), T.float32)
    with T.Kernel(rows, threads=32) as row:
        for j in T.Parallel(width):
            out[row, j] = 3 * alpha * x[row, j] * x[row, j] * incoming[row, j]
    return out


@T.prim_func
def increment(x: T.Tensor((T.dynamic("n"),), "float32"), step: T.int32):
    with T.Kernel(T.ceildiv(x.shape[0], 32), threads=32) as tile:
        for i in T.Parallel(32):
            x[tile * 32 + i] += step


cube_op = custom_op("zellige_tests::cube", cube, cube_gradient, example=(torch.ones(2, 8), 1.0))
add_op = custom_op("zellige_tests::add", add(), lambda a, b, incoming: (incoming, incoming))
increment_op = custom_op("zellige_tests::increment", increment)


def test_the_operators_pass_torchs_own_checks(device):
    x = torch.randn(5, 12, device=device)
    torch.library.opcheck(cube_op, (x.clone().requires_grad_(), 0.5))
    torch.library.opcheck(add_op, (x[0].clone().requires_grad_(), x[1]))
    torch.library.opcheck(increment_op, (x[2], 3))


def test_the_backward_kernel_gives_the_gradient(device):
    x = torch.randn(12, 5, device=device, requires_grad=True)
    torch.ops.zellige_tests.cube(x.T, 0.5).sum().backward()
    torch.testing.assert_close(x.grad, 1.5 * x**2)


@zellige.jit
def cube_gradient_from_result(x, alpha: T.float32, result, incoming):
    rows, width = T.dynamic("rows"), T.const("width")
    x: T.Tensor((rows, width), T.float32)
    result: T.Tensor((rows, width), T.float32)
    incoming: T.Tensor((rows, width), T.float32)
    out = T.empty((rows, width), T.float32)
    with T.Kernel(rows, threads=32) as row:
        for j in T.Parallel(width):
            out[row, j] = 3 * result[row, j] / x[row, j] * incoming[row, j]
    return out


def test_the_backward_can_use_the_results(device):
    x = torch.rand(5, 8, device=device).add(1).requires_grad_()
    example = {"example": (x.detach(), 1.0), "keeps_results": True}
    operator = custom_op(f"zellige_tests::kept_{device}", cube, cube_gradient_from_result, **example)
    torch.compile(operator, backend="zellige")(x, 0.5).sum().backward()
    torch.testing.assert_close(x.grad, 1.5 * x**2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        operator(x, 0.5).mul_(2).sum().backward()


def test_a_strided_tensor_is_written_in_place(device):
    x = torch.zeros(6, device=device)
    increment_op(x[::2], 2)
    assert x.tolist() == [2, 0, 2, 0, 2, 0]


def test_mistakes_are_named():
    with pytest.raises(ArgumentError, match="library::operator"):
        custom_op("add", add())
    with pytest.raises(ArgumentError, match="writes its input 'x', so it can have no backward"):
        custom_op("zellige_tests::bad", increment, lambda x, step: x)
    with pytest.raises(zellige.errors.ZelligeError, match="example="):
        custom_op("zellige_tests::bad", cube)
    short = custom_op("zellige_tests::short", add(), lambda a, b, incoming: incoming)
    with pytest.raises(ArgumentError, match="returned 1 gradients: expected 2"):
        short(torch.ones(3, requires_grad=True), torch.ones(3)).sum().backward()
