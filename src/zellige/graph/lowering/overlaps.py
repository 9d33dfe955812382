"""Whether a graph may write to its arguments: it takes each of them to be memory of its own."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch

from zellige.graph.lowering.routines import remember


def _span(x: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size() * (x.numel() > 0))


class Writable:
    """Tests whether the tensors at the `written` positions overlap no other, and torch would write them."""

    def __init__(self, written: Collection[int]) -> None:
        self._written, self._verdicts = written, dict[Any, bool]()

    def __call__(self, tensors: Sequence[torch.Tensor], layouts: Hashable) -> bool:
        """`layouts` must differ wherever the shapes or the strides do."""
        if not torch.is_inference_mode_enabled() and any(tensors[n].is_inference() for n in self._written):
            return False
        key = layouts, *map(torch.Tensor.data_ptr, tensors)
        verdict = self._verdicts.get(key)
        return remember(self._verdicts, key, self._are_apart(tensors)) if verdict is None else verdict

    def _are_apart(self, tensors: Sequence[torch.Tensor]) -> bool:
        end_of_any = end_of_written = 0
        spans = ((span.start, span.stop, n) for n, span in enumerate(map(_span, tensors)) if span)
        for start, stop, position in sorted(spans):
            is_written = position in self._written
            if start < (end_of_any if is_written else end_of_written):
                return False
            end_of_any, end_of_written = max(end_of_any, stop), stop if is_written else end_of_written
        return True
