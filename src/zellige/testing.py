"""Checks for the results of kernels."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

__all__ = ["set_random_seed", "torch_assert_close"]


def set_random_seed(seed: int = 42) -> None:
    """Seed Python, NumPy and torch on every device."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, in a dtype that torch can do arithmetic on."""
    if tensor.dtype == torch.float4_e2m1fn_x2:
        return tensor.view(torch.uint8).int()
    if tensor.is_floating_point():
        return tensor if tensor.dtype == torch.float64 else tensor.float()
    return tensor.long()


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> None:
    """Assert that `|a - b| <= atol + rtol * |b|`, except in `max_mismatched_ratio` of the elements.

    The parameters and their defaults are TileLang's.
    """
    wanted = {"shape": True, "device": check_device, "dtype": check_dtype, "layout": check_layout}
    pairs = {name: (getattr(tensor_a, name), getattr(tensor_b, name)) for name in wanted if wanted[name]}
    if check_stride:
        pairs["strides"] = tensor_a.stride(), tensor_b.stride()
    for name, (ours, theirs) in pairs.items():
        if ours != theirs:
            raise AssertionError(f"{base_name} has the {name} {ours}, and {ref_name} has {theirs}")

    got, want = (comparable(each.detach().to_dense().to(tensor_a.device)) for each in (tensor_a, tensor_b))
    common = torch.promote_types(got.dtype, want.dtype)
    got, want = got.to(common), want.to(common)
    differs = ~torch.isclose(got, want, rtol=rtol, atol=atol, equal_nan=equal_nan)
    count, allowed = int(differs.sum()), int(got.numel() * max_mismatched_ratio)
    summary = f"{count} of {got.numel()} elements differ, and {allowed} may ({rtol=}, {atol=})"
    if verbose:
        print(summary)
    if count > allowed:
        gaps = (got - want).abs().double().nan_to_num(torch.inf, torch.inf).masked_fill(~differs, -1)
        worst = tuple(map(int, np.unravel_index(int(gaps.argmax()), tuple(got.shape))))
        raise AssertionError(
            f"{summary}; the worst is at {list(worst)}, "
            f"where {base_name} is {got[worst].item()} and {ref_name} is {want[worst].item()}"
        )
