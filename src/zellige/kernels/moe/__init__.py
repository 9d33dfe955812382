"""Routing for mixtures of experts."""

from zellige.kernels.moe._gate import moe_topk_gate, moe_topk_gate_backward, moe_topk_gate_forward
from zellige.kernels.moe._select import normalize_weight, topk_gate

__all__ = [name for name in dir() if name[0].isalpha()]
