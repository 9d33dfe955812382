"""Layers made of the library's forward and backward kernels, for autograd."""

from zellige.kernels.modeling import engram
from zellige.kernels.modeling._layers import rms_norm, rotary_embedding, swiglu

__all__ = ["engram", "rms_norm", "rotary_embedding", "swiglu"]
