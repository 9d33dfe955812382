"""The door of a built or loaded graph: which arrays come in, and what torch is told about the results."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from zellige.errors import ArgumentError, DTypeError
from zellige.graph.arrays import NDArray, map_arrays, to_numpy, to_torch
from zellige.graph.lowering.launches import remember
from zellige.runtime import autograd
from zellige.runtime.arrays import refuse_other_meanings

_NAME = "a built graph"
_FOR_GRADIENTS = 'train with torch.compile(model, backend="zellige"), or detach the arguments'
_FOR_TRACES = "call it outside, or wrap the call in torch.library.custom_op"
_PLAIN = torch.Tensor, torch.nn.Parameter

Run = Callable[[list[Any], torch.device | None], Any]
"""Takes the arguments, whose arrays are dense tensors, and their device if there are any."""


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    try:
        return to_torch(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))
    except DTypeError:
        raise ArgumentError(f"a graph takes no arrays of dtype {array.dtype}") from None


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentError(f"a graph takes dense tensors, not {tensor.layout} ones", hint="call .to_dense()")
    tensor = tensor.detach() if type(tensor) in _PLAIN else tensor.detach().as_subclass(torch.Tensor)
    return (tensor.clone() if tensor._is_zerotensor() else tensor).resolve_neg().contiguous()


def _call_in_full(run: Run, args: Sequence[Any]) -> Any:
    autograd.refuse_tracers(_NAME, _FOR_TRACES)
    if _are_functorch_transforms_active():
        raise ArgumentError(f"{_NAME} is called under a transform of torch.func", hint=_FOR_TRACES)
    tensors: list[torch.Tensor] = []
    devices: set[torch.device] = set()

    def admit(array: Any) -> torch.Tensor:
        array = array.data if isinstance(array, NDArray) else array
        refuse_other_meanings(array, "of a graph")
        if isinstance(array, torch.Tensor):
            tensors.append(array)
        dense = _dense(array) if isinstance(array, torch.Tensor) else _from_numpy(np.asarray(array))
        devices.add(dense.device)
        return dense

    values = [map_arrays(arg, admit) for arg in args]
    if len(devices) > 1:
        raise ArgumentError(f"expected all tensors on one device, got {', '.join(sorted(map(str, devices)))}")
    device = next(iter(devices), None)
    if not tensors:
        return map_arrays(run(values, device), to_numpy) if devices else run(values, None)
    return autograd.run_unseen(_NAME, lambda: run(values, device), tensors, hint=_FOR_GRADIENTS)


_call_untraced = torch._disable_dynamo(_call_in_full)


def call(run: Run, args: Sequence[Any]) -> Any:
    """`run` on the arguments. The results are NumPy arrays if all the arrays among those are."""
    if torch.compiler.is_dynamo_compiling():
        return _call_untraced(run, args)
    if (
        _len_torch_dispatch_stack()
        or _get_tracing_state()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch._C._is_torch_function_mode_enabled() and autograd.tracer())
    ):
        return _call_in_full(run, args)
    device, values = None, []
    for arg in args:
        if (
            type(arg) not in _PLAIN
            or (arg.requires_grad and torch.is_grad_enabled())
            or arg.is_neg()
            or arg._is_zerotensor()
            or (device is not None and arg.device != device)
        ):
            return _call_in_full(run, args)
        device = device or arg.device
        plain = arg if type(arg) is torch.Tensor else arg.detach()
        values.append(plain if plain.is_contiguous() else _dense(plain))
    return run(values, device)


def _span(x: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size() * (x.numel() > 0))


class Writable:
    """Tests whether the tensors at the `written` positions overlap no other, and torch would write them.

    A graph takes each of its arguments to be memory of its own.
    """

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


def _call_writing(run: Run, writes: Mapping[int, int], writable: Writable, args: Sequence[Any]) -> Any:
    if not all(isinstance(arg, torch.Tensor) for arg in args) or len(args) <= max(writes.values()):
        raise ArgumentError("a graph that writes to its arguments takes a torch tensor for each parameter")
    if torch.is_grad_enabled() and any(args[n].requires_grad for n in writes.values()):
        raise ArgumentError(f"{_NAME} would write to a tensor that requires gradients", hint=_FOR_GRADIENTS)

    def run_apart(values: list[Any], device: torch.device | None) -> Any:
        if not writable(values, tuple([value.nbytes for value in values])):
            values = [value.clone() if n in writes.values() else value for n, value in enumerate(values)]
        return run(values, device)

    found = call(run_apart, args)
    results = list(found) if isinstance(found, tuple) else [found]
    for position, source in writes.items():
        if results[position].data_ptr() != args[source].data_ptr():  # It had a copy, or has control flow.
            args[source].copy_(results[position].detach())
        results[position] = args[source]
    return tuple(results) if isinstance(found, tuple) else results[0]


def door(run: Run, writes: Mapping[int, int]) -> Callable[[Sequence[Any]], Any]:
    """A function of all the arguments. `writes` maps results to the arguments that end up holding them."""
    if not writes:
        return functools.partial(call, run)
    return torch._disable_dynamo(functools.partial(_call_writing, run, writes, Writable(writes.values())))
