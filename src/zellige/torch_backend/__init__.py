"""Zellige inside PyTorch: the backend of `torch.compile`, its report, and tile kernels as operators."""

from typing import TYPE_CHECKING, Any

from zellige.torch_backend.operators import custom_op
from zellige.torch_backend.reports import Fallback, Report, report

if TYPE_CHECKING:
    from zellige.torch_backend.quantised import quantise

__all__ = ["Fallback", "Report", "custom_op", "quantise", "report"]


def __getattr__(name: str) -> Any:
    if name != "quantise":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # It loads the kernel library, which would delay every first compilation.
    from zellige.torch_backend.quantised import quantise

    return quantise
