"""Plain PyTorch references for the library's functions. No kernel uses them."""

# ruff: noqa: F403, F405
from zellige.kernels.torch._engram import *
from zellige.kernels.torch._mhc import *
from zellige.kernels.torch._moe import *
from zellige.kernels.torch._quant import *

__all__ = [
    "batched_transpose_weight_sf",
    "cast",
    "cast_back",
    "engram_gate_ref",
    "engram_hash_ref",
    "engram_sinkhorn_finalize_ref",
    "engram_sinkhorn_momentum_update_ref",
    "engram_sinkhorn_step_ref",
    "expand_to_mhc_ref",
    "get_mapping_from_psum",
    "make_offsets",
    "mask_indices_by_tp",
    "mhc_head_compute_mix_ref",
    "mhc_post_ref",
    "mhc_pre_apply_mix_ref",
    "mhc_pre_norm_fn_partials_ref",
    "mhc_pre_norm_fn_ref",
    "mhc_pre_split_mixes_ref",
    "moe_topk_gate_backward",
    "moe_topk_gate_forward",
    "norm_backward_ref",
    "norm_forward_ref",
    "normalize_weight",
    "reduce_fused",
    "rotary_embedding_ref",
    "sinkhorn_normalize_ref",
    "stable_topk",
    "swiglu_backward",
    "swiglu_forward",
]
