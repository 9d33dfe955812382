"""Measures of how two tensors differ."""

from typing import Any

import torch

__all__ = ["assert_equal", "calc_diff", "check_bias", "count_bytes"]


def raw_bytes(x: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order, with a row of bytes for each."""
    flat = x.new_empty(x.numel())
    flat.view(x.shape).copy_(x.detach())
    return flat.unsqueeze(1).view(torch.uint8)


def assert_equal(
    x: torch.Tensor,
    y: torch.Tensor,
    check_dtype: bool = True,
    check_shape: bool = True,
    check_stride: bool = True,
) -> None:
    """Raise `AssertionError` unless the tensors have the same device, dtype, shape, strides and bits."""
    for what, is_checked, ours, theirs in (
        ("devices", True, x.device, y.device),
        ("dtypes", check_dtype, x.dtype, y.dtype),
        ("shapes", check_shape, x.shape, y.shape),
        ("strides", check_stride and x.numel() > 0, x.stride(), y.stride()),
        ("sizes in bytes", True, x.nbytes, y.nbytes),
    ):
        if is_checked and ours != theirs:
            raise AssertionError(f"the {what} differ: {ours} and {theirs}")
    (places,) = (raw_bytes(x).flatten() != raw_bytes(y).flatten()).nonzero(as_tuple=True)
    if len(places):
        first = [t.flatten()[int(places[0]) // t.element_size()].item() for t in (x, y)]
        where = [int(i) for i in torch.unravel_index(places[0] // x.element_size(), x.shape)]
        raise AssertionError(
            f"{len(places)} of {x.nbytes} bytes differ, first at {where}: {first[0]} and {first[1]}"
        )


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor | int:
    """`sum((x - y)**2) / sum(x**2 + y**2)` in float64, or 0 if both are zero."""
    x, y = x.double(), y.double()
    size = x.square().sum() + y.square().sum()
    return 0 if size == 0 else (x - y).square().sum() / size


def check_bias(x: torch.Tensor, ref_x: torch.Tensor) -> None:
    """Raise `AssertionError` if `x` is on one side of `ref_x` far more often than chance allows."""
    excess = int((x > ref_x).sum()) - int((x < ref_x).sum())
    if excess and abs(excess) >= 20 * x.numel() ** 0.5:
        side = "high" if excess > 0 else "low"
        raise AssertionError(f"of {x.numel()} values, {abs(excess)} more are too {side}")


def count_bytes(*tensors: Any) -> int:
    """The bytes of the tensors, which may be None or nested in tuples and lists."""
    return sum(count_bytes(*t) if isinstance(t, tuple | list) else t.nbytes for t in tensors if t is not None)
