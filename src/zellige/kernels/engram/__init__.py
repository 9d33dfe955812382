"""Engram memory: n-gram hashing, its gate, and the Sinkhorn optimiser of its tables."""

from zellige.kernels.engram._gate import engram_gate_bwd, engram_gate_fwd, fused_weight, grad_w_reduce
from zellige.kernels.engram._hash import engram_hash
from zellige.kernels.engram._optimizer import (
    engram_sinkhorn_finalize,
    engram_sinkhorn_momentum_update,
    engram_sinkhorn_step,
    engram_sinkhorn_step_reduce,
)

__all__ = [name for name in dir() if name[0].isalpha()]
