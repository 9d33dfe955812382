"""Manifold hyper-connections: several residual streams, mixed before and after each layer."""

from zellige.kernels.mhc._chains import mhc_multilayer_recompute, mhc_pre_big_fuse_fwd
from zellige.kernels.mhc._mixes import (
    mhc_head_compute_mix_bwd,
    mhc_head_compute_mix_fwd,
    mhc_pre_split_mixes_bwd,
    mhc_pre_split_mixes_fwd,
)
from zellige.kernels.mhc._projection import (
    mhc_fn_normw_merge_bwd,
    mhc_fn_normw_merge_fwd,
    mhc_reduce_partials_and_rmsnorm_bwd,
    mhc_reduce_partials_and_rmsnorm_fwd,
)
from zellige.kernels.mhc._sinkhorn import mhc_sinkhorn_bwd, mhc_sinkhorn_fwd
from zellige.kernels.mhc._streams import (
    expand_to_mhc_bwd,
    expand_to_mhc_fwd,
    mhc_post_bwd,
    mhc_post_fwd,
    mhc_pre_apply_mix_bwd,
    mhc_pre_apply_mix_fwd,
)

__all__ = [name for name in dir() if name[0].isalpha()]
