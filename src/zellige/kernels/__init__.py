"""Kernels for language models under the API of TileKernels 2.1.0, on NVIDIA GPUs and CPUs.

Each algorithm is one tile program. The tensors' device picks the backend, and a new token count
never compiles anything.
"""

# ruff: noqa: F403
from zellige.kernels import config, engram, mhc, modeling, moe, quant, rand, testing, torch, transform, utils
from zellige.kernels._attention.layers import attention, paged_attention, varlen_attention
from zellige.kernels._cross_entropy import linear_cross_entropy
from zellige.kernels._matmul.dense import gemm
from zellige.kernels._matmul.grouped import grouped_gemm
from zellige.kernels._matmul.quantized import PackedWeight, pack_weight, quantized_gemm, unpack_weight
from zellige.kernels._matmul.scaled import fp8_gemm, fp8_grouped_gemm
from zellige.kernels._sampling import sample
from zellige.kernels.config import *

__version__ = "2.1.0"
"""The version of TileKernels whose API this is."""

__all__ = [name for name in dir() if name[0].isalpha()]
