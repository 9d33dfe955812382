"""Normal random tensors from torch's generator, on the library's default device."""

from typing import Any

import torch

from zellige.kernels.config import get_device

__all__ = ["randn", "randn_like", "set_seed"]


def randn(*size: Any, dtype: torch.dtype | None = None, device: Any = None) -> torch.Tensor:
    return torch.randn(*(size or [()]), dtype=dtype, device=get_device() if device is None else device)


def randn_like(input: torch.Tensor) -> torch.Tensor:
    return randn(input.shape, dtype=input.dtype, device=input.device)


def set_seed(seed: int) -> None:
    torch.manual_seed(seed)
