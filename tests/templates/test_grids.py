"""Templates open no launch of their own, so they compose."""

import pytest
import torch

import zellige.language as T
from zellige import ir
from zellige.templates import attention, attention_schedules, matmul, matmul_schedules
from zellige.templates.grids import launch, side_by_side


@pytest.mark.parametrize("stages", [0, 2])
def test_a_product_and_an_attention_share_one_launch(backend, stages):
    m, heads = T.dynamic("m"), T.Tensor((1, 2, 40, 32), T.float16)

    @T.prim_func
    def both(
        a: T.Tensor((m, 64), T.float16),
        b: T.Tensor((64, 96), T.float16),
        q: heads,
        product: T.Tensor((m, 96), T.float16),
        attended: heads,
    ):
        factors, tiles = (
            (matmul.Factor(a, True), matmul.Factor(b, False)),
            matmul_schedules.Tiles(64, 64, 32, stages),
        )
        (first,) = matmul.multiply_factors(*factors, product, tiles, matmul.unchanged)
        (second,) = attention.attend(q, q, q, attended, attention_schedules.Tiles(64, 32, stages), scale=0.2)
        launch(side_by_side(first, second))

    assert [type(stmt) for stmt in both.func.body] == [ir.Kernel]
    torch.manual_seed(0)
    a, b = (torch.randint(-2, 3, shape).half() for shape in ((130, 64), (64, 96)))
    q = torch.randn(1, 2, 40, 32).half()
    results = backend.compile(both, out_idx=[3, 4])(*(x.to(backend.device) for x in (a, b, q)))
    product, attended = (x.cpu() for x in results)
    assert torch.equal(product, a @ b)
    expected = torch.nn.functional.scaled_dot_product_attention(*[q.float()] * 3, scale=0.2)
    torch.testing.assert_close(attended.float(), expected, rtol=2e-3, atol=2e-3)
