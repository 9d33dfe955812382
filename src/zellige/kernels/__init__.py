"""Kernels for language models under the API of TileKernels 2.1.0, on NVIDIA GPUs and CPUs.

Each algorithm is one tile program. The tensors' device picks the backend, and a new token count
never compiles anything.
"""

# ruff: noqa: F403, F405
from zellige.kernels import config, engram, mhc, modeling, moe, quant, rand, testing, torch, transform, utils
from zellige.kernels._attention import attention
from zellige.kernels._matmul.gradient import gemm
from zellige.kernels._matmul.scaled import fp8_gemm
from zellige.kernels.config import *

__version__ = "2.1.0"
"""The version of TileKernels whose API this is."""

__all__ = [
    "attention",
    "config",
    "engram",
    "fp8_gemm",
    "gemm",
    "get_amax_clamp_for_quant",
    "get_deterministic_algorithms",
    "get_device_num_sms",
    "get_max_smem_per_sm",
    "get_max_ub_per_vector_core",
    "get_num_ai_cores",
    "get_num_cube_cores",
    "get_num_sms",
    "get_num_vec_cores",
    "get_pdl",
    "get_token_alignment",
    "mhc",
    "modeling",
    "moe",
    "quant",
    "rand",
    "set_amax_clamp_for_quant",
    "set_num_sms",
    "set_pdl",
    "set_token_alignment",
    "testing",
    "torch",
    "transform",
    "use_deterministic_algorithms",
    "utils",
]
