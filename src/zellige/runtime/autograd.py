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

from zellige.errors import ArgumentError, Span, UnsupportedError, calling_line

Result = TypeVar("Result")
_Refusal = tuple[str, Span | None, str]
"""What has no gradient, where it was called, and a hint."""
_ById = dict[int, Any]

_HINT = "give it one with torch_backend.custom_op or a torch.autograd.Function, or detach its arguments"
# Their modes count or recompute operators, and stay right when they miss one.
_ONLOOKERS = ("torch.utils.checkpoint", "torch.utils.flop_counter")
_ORIGINS = "zellige.origins"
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


def refuse_tracers(name: str, hint: str = "make it an operator with torch_backend.custom_op") -> None:
    """For a door that is no torch operator: a trace would hold its result as a constant."""
    if found := tracer():
        raise ArgumentError(f"{name} is called under {found}, which cannot see what it does", hint=hint)


def followed(values: Iterable[object]) -> list[torch.Tensor]:
    """The tensors among `values` that autograd follows, in either mode."""
    backward = torch.is_grad_enabled()
    if forward_ad._current_level < 0:
        return [t for t in values if isinstance(t, torch.Tensor) and t.requires_grad] if backward else []
    tensors = (t for t in values if isinstance(t, torch.Tensor))
    return [t for t in tensors if (backward and t.requires_grad) or forward_ad.unpack_dual(t)[1] is not None]


def is_differentiated(tensors: Iterable[object]) -> bool:
    """Whether autograd, in either mode, follows one of `tensors`. What is no tensor is ignored."""
    return bool(followed(tensors))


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
    if sources := followed((*reads, *written)):
        return run_followed(name, run, sources, reads, written, hint)
    torch._C._increment_version(written)
    return run()


def run_followed(
    name: str,
    run: Callable[[], Result],
    sources: list[torch.Tensor],
    reads: Sequence[object],
    written: Sequence[Any],
    hint: str = _HINT,
) -> Result:
    """`run_unseen`, for a door that has found the `followed` arguments itself."""
    for tensor in written:
        base = tensor if tensor._base is None else tensor._base
        if base.is_leaf and base.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} writes in place to a leaf tensor that requires grad",
                hint="call it under torch.no_grad(), or pass a clone",
            )
    result: Any = _without_autograd(run)
    if written:
        torch._C._increment_version(written)
    elif _is_float(result) and id(result) not in map(id, reads):
        return _refusing((name, calling_line(), hint), [result], sources)[0]
    changed = {id(t): t for t in written if _is_float(t)}
    if result is None:
        if changed and not _refuse_already(changed, sources):
            _replace_histories(changed, sources, (name, calling_line(), hint), {})
        return result  # type: ignore[return-value]
    leaves, structure = (result, None) if _is_flat(result) else _pytree.tree_flatten(result)
    given = {*map(id, reads), *changed}
    new = {id(leaf): leaf for leaf in leaves if id(leaf) not in given and _is_float(leaf)}
    if new or changed:
        new = _replace_histories(changed, sources, (name, calling_line(), hint), new)
    leaves = [new.get(id(leaf), leaf) for leaf in leaves]
    return tuple(leaves) if structure is None else _pytree.tree_unflatten(leaves, structure)  # type: ignore[return-value]


def _is_flat(value: object) -> bool:
    return type(value) is tuple and all(isinstance(item, torch.Tensor) for item in value)


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _replace_histories(changed: _ById, sources: list[torch.Tensor], refusal: _Refusal, new: _ById) -> _ById:
    """Give the `changed` tensors a history that raises. Returns aliases of the `new` ones with the same."""
    floats, origins = {**new, **changed}, [t.grad_fn or t for t in sources]
    aliases = dict(zip(floats, _refusing(refusal, list(floats.values()), sources), strict=True))
    for key, tensor in changed.items():
        tensor.copy_(aliases.pop(key))  # It is the same memory, so only the history changes.
        if node := tensor.grad_fn:
            node.metadata[_ORIGINS] = origins
    return aliases


def _refuse_already(changed: _ById, sources: list[torch.Tensor]) -> bool:
    """Whether the last write left histories that raise for these sources. A loop must not pile them up."""
    marks = [t.grad_fn and t.grad_fn.metadata.get(_ORIGINS) for t in changed.values()]
    if not marks[0] or forward_ad._current_level >= 0 or any(mark is not marks[0] for mark in marks):
        return False
    known = set(map(id, marks[0]))
    return all(id(t) in changed or id(t.grad_fn or t) in known for t in sources)


def _refusing(refusal: _Refusal, results: list[torch.Tensor], sources: list[torch.Tensor]) -> Any:
    apply = _NoGradient.apply if torch._C._are_functorch_transforms_active() else _apply_directly
    return apply((refusal, results), *sources)


def _error(name: str, span: Span | None, hint: str) -> UnsupportedError:
    return UnsupportedError(f"{name} has no gradient", span, hint=hint)


class _NoGradient(torch.autograd.Function):
    """Gives aliases of results, which depend on `sources`."""

    @staticmethod
    def forward(ctx: Any, details: tuple[_Refusal, list[Any]], *sources: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.refusal, results = details
        ctx.kinds = torch._C._len_torch_dispatch_stack() and [(t.shape, t.dtype, t.device) for t in sources]
        return tuple(map(torch.Tensor.detach, results))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        arrived = [gradient for gradient in gradients if gradient is not None]
        if not arrived:
            return (None,) * len(ctx.needs_input_grad)
        if not (ctx.kinds and tracer()):
            raise _error(*ctx.refusal)
        # A compiler traces the backward pass before anyone asks for it, so the error waits in the graph.
        return None, *[_deferred_refusal()(arrived, *kind, str(_error(*ctx.refusal))) for kind in ctx.kinds]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise _error(*ctx.refusal)


_apply_directly = super(torch.autograd.Function, _NoGradient).apply
"""Without the Python that prepares for `torch.func`, which takes as long as the rest."""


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
