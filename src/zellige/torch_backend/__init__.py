"""Zellige inside PyTorch: the backend of `torch.compile`, its report, and tile kernels as operators."""

from zellige.torch_backend.operators import custom_op
from zellige.torch_backend.quantised import quantise
from zellige.torch_backend.reports import Fallback, Report, report

__all__ = ["Fallback", "Report", "custom_op", "quantise", "report"]
