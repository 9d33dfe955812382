"""Plain PyTorch references for the library's functions. No kernel uses them."""

# ruff: noqa: F403
from zellige.kernels.torch._engram import *
from zellige.kernels.torch._mhc import *
from zellige.kernels.torch._moe import *
from zellige.kernels.torch._quant import *

__all__ = [name for name, it in globals().items() if getattr(it, "__module__", "").startswith(__name__)]
