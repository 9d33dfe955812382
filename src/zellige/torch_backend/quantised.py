"""Linear layers that own their weights in fp8, so that no call has to quantise them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from zellige.errors import ArgumentError
from zellige.torch_backend.fp8 import block_side, fp8_linear, quantised_weight


class Fp8Linear(nn.Module):
    """It has no `weight`, since a write to one could not reach `values` and `scales`."""

    values: torch.Tensor
    scales: torch.Tensor

    def __init__(self, layer: nn.Linear, side: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self.side = layer.in_features, layer.out_features, side
        values, scales = quantised_weight(layer.weight, False, side)
        self.register_buffer("values", values)
        self.register_buffer("scales", scales)
        self.register_parameter("bias", layer.bias)
        self.train(layer.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return fp8_linear(input, self.values, self.scales, self.bias, self.side)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise ArgumentError("a quantised layer has no weight to set", hint="use load_state_dict")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        """`half()` and its like convert only floats, so the buffers pass through as bytes."""
        dtypes = {name: getattr(self, name).dtype for name in self._buffers}
        self._buffers.update({name: getattr(self, name).view(torch.uint8) for name in dtypes})
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update({name: getattr(self, name).view(dtype) for name, dtype in dtypes.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (weight := state_dict.pop(f"{prefix}weight", None)) is not None:
            parts = quantised_weight(weight.to(self.values.device), False, self.side)
            state_dict[f"{prefix}values"], state_dict[f"{prefix}scales"] = parts
        super()._load_from_state_dict(state_dict, prefix, *rest)


def quantise(model: nn.Module, format: str = "fp8", *, skip: Iterable[str] = ()) -> nn.Module:
    """Replace the `nn.Linear` layers of `model` by ones that hold only quantised weights, and return it.

    `skip` names layers to leave alone, as `model.named_modules()` does. So are those with hooks, and
    those whose input width is no multiple of 32. If `model` is itself a layer, the result is a new one.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if format != "fp8":
        raise ArgumentError(f"expected the format 'fp8', got {format!r}")
    layers = dict(model.named_modules(remove_duplicate=False))
    skipped = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [name for name in skipped if name not in layers]:
        raise ArgumentError(f"skip: the model has no layer {unknown[0]!r}")
    converted: dict[int, nn.Module] = {}
    for name in list(layers):
        layer = layers.pop(name)  # So that each weight is freed as soon as it is converted.
        if (
            type(layer) is not nn.Linear
            or name in skipped
            or layer._forward_hooks
            or layer._forward_pre_hooks
        ):
            continue
        if side := block_side(layer.weight.shape, layer.weight.dtype):
            if id(layer) not in converted:
                converted[id(layer)] = Fp8Linear(layer, side)
            if not name:
                return converted[id(layer)]
            model.set_submodule(name, converted[id(layer)])
    return model
