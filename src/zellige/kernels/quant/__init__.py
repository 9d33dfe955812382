"""Casts to and from fp8 and fp4, SwiGLU and RMSNorm."""

from zellige.kernels.quant import types
from zellige.kernels.quant._convert import cast, cast_back, per_token_cast_back, unpack_from_e2m1fn_x2
from zellige.kernels.quant._exponents import batched_transpose_weight_sf, per_block_cast_lossless
from zellige.kernels.quant._norm import norm_backward, norm_forward, norm_forward_and_per_token_cast
from zellige.kernels.quant._quantize import (
    per_block_cast,
    per_block_cast_with_precomputed_sf,
    per_block_cast_with_sf_only,
    per_channel_cast,
    per_token_cast,
    per_token_cast_and_cast_back,
    per_token_cast_with_precomputed_sf,
    per_token_cast_with_sf_only,
)
from zellige.kernels.quant._swiglu import (
    swiglu_backward,
    swiglu_backward_and_per_token_cast,
    swiglu_forward,
    swiglu_forward_and_per_token_cast,
)

__all__ = [name for name in dir() if name[0].isalpha()]
