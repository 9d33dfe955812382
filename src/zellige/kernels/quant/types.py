"""The type of a quantised tensor."""

import torch

__all__ = ["QuantTensor"]

QuantTensor = tuple[torch.Tensor, torch.Tensor]
"""`(data, scales)`. A value is its datum times the scale of its block."""
