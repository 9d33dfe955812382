"""The kinds of torch tensor that a launcher has seen pass the full check, and so may admit by itself.

A kind is a type, dtype, device, rank, `requires_grad`, the fixed extents and strides, and the dispatch keys
of both the tensor and the thread. The keys tell negated, sparse, wrapped and traced tensors from plain ones,
and whatever torch adds next. Dynamo's guard compares all that in a fifth of the time that Python takes.
Its interface is private: without it every call takes the full check.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zellige.ir import Buffer
from zellige.runtime.arrays import ArrayView
from zellige.runtime.signature import Signature, Views

_MOST_KINDS = 32

Guard = Callable[..., bool]
_Layout = list[int | None]


class Guards(NamedTuple):
    """Ways to admit a call, the quickest first. Only the last knows the grad mode, and earlier kinds."""

    together: Guard
    """For the kinds of one call. It turns away a tensor that is given twice."""
    apart: list[Guard]
    admits: Guard


def _layout(signature: Signature, buffer: Buffer, view: ArrayView) -> tuple[_Layout, _Layout]:
    """The extents and strides that a tensor like `view` must have; None where any will do."""
    fixed: _Layout = [slot.expr.lo if slot.is_fixed else None for slot in signature.slots[buffer]]
    extents, strides = fixed[: len(view.shape)], fixed[len(view.shape) :]
    for axis, stride in enumerate(view.strides):
        if extents[axis] == 1 or strides[axis] not in (None, stride):
            extents[axis], strides[axis] = view.shape[axis], None
    return extents, strides


def _guard(tensors: list[Any], layouts: list[tuple[_Layout, _Layout]]) -> Guard:
    extents, strides = map(list, zip(*layouts, strict=True))
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=extents, dynamic_dims_strides=strides).check


class TensorKinds:
    """For calls that give the tensors `buffers`."""

    def __init__(self, signature: Signature, buffers: tuple[Buffer, ...]) -> None:
        self._signature = signature
        self._guards: list[list[Guard]] = [[] for _ in buffers]

    def admits(self, *tensors: Any) -> bool:
        """Whether each tensor is of a known kind, and autograd's backward mode follows none."""
        records = torch.is_grad_enabled()
        for tensor, guards in zip(tensors, self._guards, strict=False):
            for guard in guards:
                if guard(tensor):
                    break
            else:
                return False
            if records and tensor.requires_grad:
                return False
        return True

    def learn(self, views: Views) -> Guards | None:
        """Admit calls like this valid one from now on. Returns their guards, if they are new."""
        tensors = [view.owner for view in views.values()]
        is_usual = all(view.is_torch and all(view.shape) for view in views.values())
        if not is_usual or torch._C._len_torch_dispatch_stack() or self.admits(*tensors):
            return None
        if max(map(len, self._guards)) >= _MOST_KINDS:
            return None
        layouts = [_layout(self._signature, *pair) for pair in views.items()]
        try:
            apart = [_guard([tensor], [layout]) for tensor, layout in zip(tensors, layouts, strict=True)]
            together = _guard(tensors, layouts)
        except (AttributeError, TypeError):
            return None
        for tensor, new, known in zip(tensors, apart, self._guards, strict=True):
            if not any(guard(tensor) for guard in known):
                known.append(new)
        return Guards(together, apart, self.admits)
