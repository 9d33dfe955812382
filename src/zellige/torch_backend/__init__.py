"""Zellige inside PyTorch: the backend of `torch.compile`, its report, and tile kernels as operators."""

from zellige.torch_backend.operators import custom_op

__all__ = ["custom_op"]
