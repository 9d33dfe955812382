"""Fast maths in a graph's kernels keeps the whole range of bfloat16."""

import torch

from zellige import graph
from zellige.graph import R


def test_quotients_and_roots_take_huge_and_subnormal_numbers(device):
    @R.function
    def main(a: R.Tensor((6,), "bfloat16"), b: R.Tensor((6,), "bfloat16")):
        return R.concat([a / b, R.sqrt(b), R.rsqrt(b)])

    b = torch.tensor([3e38, 1e38, 1e-39, 3, 0, torch.inf], device=device).bfloat16()
    want = torch.cat((b / 2 / b, b.sqrt(), b.rsqrt()))
    torch.testing.assert_close(graph.build(main)(b / 2, b), want, atol=0, rtol=1e-2, equal_nan=True)
