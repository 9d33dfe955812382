"""Tells torch what a kernel did behind its back, so that no gradient is dropped and no trace frozen.

Kernels read and write through addresses, which autograd and tracers do not see. Every door that takes
torch tensors therefore goes through `run_unseen`, or proves by cheaper means that it has nothing to do:

    return run_unseen("gemm", lambda: launch(a, b, out), reads=(a, b), writes=(out,))

This module imports torch: import it only once a call has met a tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from zellige.errors import ArgumentError, UnsupportedError, calling_line

Result = TypeVar("Result")

_HINT = "give it one with zellige.custom_op or a torch.autograd.Function, or detach its arguments"
# Their modes count or recompute operators, and stay right when they miss one.
_ONLOOKERS = ("torch.utils.checkpoint", "torch.utils.flop_counter")
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def tracer() -> str | None:
    """The name of whatever is recording or replacing torch's operators on this thread, if anything is."""
    if torch._C._is_tracing():
        return "torch.jit.trace"
    if torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return "torch.export or make_fx"
    if not torch._C._len_torch_dispatch_stack():
        return None
    modes = map(type, _get_current_dispatch_mode_stack())
    return next((mode.__name__ for mode in modes if mode.__module__ not in _ONLOOKERS), None)


def refuse_tracers(name: str, hint: str = "make it an operator with zellige.custom_op") -> None:
    """For a door that is no torch operator: a trace would hold its result as a constant."""
    if found := tracer():
        raise ArgumentError(f"{name} is called under {found}, which cannot see what it does", hint=hint)


def _followed(values: Iterable[object]) -> list[torch.Tensor]:
    backward, forward = torch.is_grad_enabled(), forward_ad._current_level >= 0
    return [
        t
        for t in (values if backward or forward else ())
        if isinstance(t, torch.Tensor)
        and ((backward and t.requires_grad) or (forward and forward_ad.unpack_dual(t).tangent is not None))
    ]


def is_differentiated(tensors: Iterable[object]) -> bool:
    """Whether autograd, in either mode, follows one of `tensors`. What is no tensor is ignored."""
    return bool(_followed(tensors))


def _without_autograd(run: Callable[[], Result]) -> Result:
    """The context managers for this cost more than a launch."""
    backward, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
    try:
        torch._C._set_grad_enabled(False)
        torch._C._set_fwd_grad_enabled(False)
        return run()
    finally:
        torch._C._set_grad_enabled(backward)
        torch._C._set_fwd_grad_enabled(forward)


def run_unseen(
    name: str,
    run: Callable[[], Result],
    reads: Sequence[object],
    writes: Sequence[object] = (),
    hint: str = _HINT,
) -> Result:
    """Return `run()`, which reads `reads` and changes `writes` in place. What is no tensor is ignored.

    The version of each written tensor goes up. If autograd follows an argument, `run` is called with
    autograd off, and the floats that it writes or returns (in any nest of containers) get a history that
    raises `UnsupportedError` when a gradient reaches it. In forward mode that is at once.
    """
    written = [t for t in writes if isinstance(t, torch.Tensor)]
    given = {id(value): value for value in (*reads, *written)}
    if not (sources := _followed(given.values())):
        torch._C._increment_version(written)
        return run()
    for tensor in written:
        base = tensor if tensor._base is None else tensor._base
        if base.is_leaf and base.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} writes in place to a leaf tensor that requires grad",
                hint="call it under torch.no_grad(), or pass a clone",
            )
    result = _without_autograd(run)
    torch._C._increment_version(written)
    is_bare = result is None or isinstance(result, torch.Tensor)
    leaves, structure = ([result], None) if is_bare else _pytree.tree_flatten(result)
    new = [leaf for leaf in leaves if id(leaf) not in given]
    if not (floats := {id(t): t for t in (*new, *written) if _is_float(t)}):
        return result
    refusal = functools.partial(UnsupportedError, f"{name} has no gradient", calling_line(), hint=hint)
    refusing = dict(zip(floats, _NoGradient.apply(refusal, list(floats.values()), *sources), strict=True))
    for tensor in written:
        if id(tensor) in refusing:
            tensor.copy_(refusing.pop(id(tensor)))  # It is the same memory, so only the history changes.
    leaves = [refusing.get(id(leaf), leaf) for leaf in leaves]
    return leaves[0] if structure is None else _pytree.tree_unflatten(leaves, structure)


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


class _NoGradient(torch.autograd.Function):
    """Gives aliases of `results` that depend on `sources`."""

    @staticmethod
    def forward(ctx: Any, refusal: Any, results: list[Any], *sources: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.refusal = refusal
        ctx.kinds = [None, None, *[(t.shape, t.dtype, t.device) for t in sources]]
        return tuple([result.detach() for result in results])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        arrived = [gradient for gradient in gradients if gradient is not None]
        if arrived and not tracer():
            raise ctx.refusal()
        # A compiler traces the backward pass before anyone asks for it, so the error waits in the graph.
        return tuple(
            _deferred_refusal()(arrived, *kind, str(ctx.refusal())) if arrived and is_needed else None
            for kind, is_needed in zip(ctx.kinds, ctx.needs_input_grad, strict=True)
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ctx.refusal()


@functools.cache
def _deferred_refusal() -> Any:
    def zeros(gradients: Any, shape: Any, dtype: Any, device: Any, message: str) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def refuse(gradients: Any, shape: Any, dtype: Any, device: Any, message: str) -> torch.Tensor:
        # A compiled backward pass gets zeros for the results that the loss does not use.
        if any(gradient.ne(0).any() for gradient in gradients):
            raise UnsupportedError(message)
        return zeros(gradients, shape, dtype, device, message)

    schema = "(Tensor[] gradients, SymInt[] shape, ScalarType dtype, Device device, str message) -> Tensor"
    operator = torch.library.custom_op("zellige::no_gradient", refuse, mutates_args=(), schema=schema)
    operator.register_fake(zeros)
    return operator
