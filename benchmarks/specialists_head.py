"""Sampling beside FlashInfer, and the fused loss beside Liger."""

from functools import partial
from unittest import mock

import torch
from harness import DEVICE
from specialist_rows import Row

from zellige import kernels
from zellige.kernels import _cross_entropy

VOCABULARY = 128256


def sampling(batch, top_k=50, top_p=0.9):
    logits = 3 * torch.randn(batch, VOCABULARY, device=DEVICE, dtype=torch.bfloat16).float()

    def prepare_peer():
        from flashinfer import sampling as peer

        if top_k:
            return lambda: peer.top_k_top_p_sampling_from_logits(logits, top_k, top_p)
        return lambda: peer.top_p_sampling_from_probs(peer.softmax(logits), top_p)

    def compare(ours, _):
        """The two draw other random numbers, so the CPU is the judge."""
        assert torch.equal(ours.cpu(), kernels.sample(logits.cpu(), 1.0, top_k, top_p, seed=0))

    ours = partial(kernels.sample, logits, 1.0, top_k, top_p, seed=0)
    return Row(ours, "FlashInfer", prepare_peer, bytes=logits.nbytes, compare=compare)


def linear_cross_entropy(tokens=8192, hidden=2048):
    x, weight = (
        torch.randn(rows, hidden, device=DEVICE, dtype=torch.bfloat16) for rows in (tokens, VOCABULARY)
    )
    inputs = x.requires_grad_(), (weight / 45).requires_grad_()
    labels = torch.randint(VOCABULARY, (tokens,), device=DEVICE)

    def ours(**options):
        return torch.autograd.grad(kernels.linear_cross_entropy(*inputs, labels, **options), inputs)

    def prepare_peer():
        from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss

        loss = LigerFusedLinearCrossEntropyLoss()
        return lambda: torch.autograd.grad(loss(*inputs[::-1], labels), inputs)

    def with_tiles(**fields):
        """Other tiles for the weight's gradient, in a program that has a cache of its own."""
        choose = _cross_entropy._tiles
        program = _cross_entropy.Program(_cross_entropy._chunk_loss.__wrapped__)

        def tiles(machine, problem):
            return choose(machine, problem)._replace(**({} if problem.transpose_b else fields))

        return mock.patch.multiple(_cross_entropy, _tiles=tiles, _chunk_loss=program)(lambda: ours())

    variants = {f"chunk_size={size}": partial(ours, chunk_size=size) for size in (1024, 4096)}
    for fields in ({"cols": 128}, {"cols": 256}, {"depth": 32}, {"rows": 192, "cols": 128, "threads": 384}):
        variants[str(fields)] = with_tiles(**fields)
    return Row(ours, "Liger", prepare_peer, 6 * tokens * hidden * VOCABULARY, 2 * weight.nbytes, variants)


ROWS = {
    "top-k top-p sampling 64": partial(sampling, 64),
    "top-k top-p sampling 1": partial(sampling, 1),
    "top-p sampling 64": partial(sampling, 64, None),
    "linear cross-entropy": linear_cross_entropy,
}
